"""Holds a frozen function's weights, and what is made of them, once for all shapes of input.

A constant is known by how it is computed, and from which weights. So a new shape finds its packed
kernels without folding them again.
"""

import abc
import contextlib
import hashlib
import math
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np

from jaxops._core import native
from jaxops._graph.atoms import variables
from jaxops._graph.constants import Constants
from jaxops._graph.function import Function
from jaxops._jax.core import Atom, Literal, Var, eval_context, type_of

_Made = TypeVar("_Made")


class UnreadableWeight(OSError):
    """No pass can do without it, so it is never caught."""


class LazyWeight(abc.ABC):
    """An array that can be dropped from memory, and read again when `np.asarray` asks for it."""

    shape: tuple[int, ...]
    dtype: np.dtype

    @abc.abstractmethod
    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray: ...
    @abc.abstractmethod
    def release(self) -> None: ...


def bytes_of(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _digest(weight: Any) -> Hashable:
    array = np.asarray(weight)
    # A transposed view, as of PyTorch's kernels, is read where it lies.
    if array.flags.f_contiguous and not array.flags.c_contiguous:
        return "transposed", _digest(array.T)
    return array.shape, array.dtype, hashlib.sha256(bytes_of(array).data).digest()


class Store:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._shared: dict[Hashable, Any] = {}
        self._digests: dict[int, Hashable] = {}  # of the shared weights, by id
        self._lazy: set[LazyWeight] = set()
        self._numbers: dict[Hashable, int] = {}  # a short name for each way to compute a constant
        self._made: dict[Hashable, Any] = {}

    def shared(self, weight: Any) -> Any:
        """The first weight that had these values. A model may build its arrays in each trace."""
        if isinstance(weight, LazyWeight):
            self._lazy.add(weight)
        elif not isinstance(weight, jax.Array | jax.Ref):
            with self._lock:
                digest = _digest(weight)
                weight = self._shared.setdefault(digest, weight)
                self._digests[id(weight)] = digest
        return weight

    def _key_of_weight(self, weight: Any) -> Hashable:
        if isinstance(weight, LazyWeight):
            return weight
        if id(weight) in self._digests:
            return self._digests[id(weight)]
        digest = _digest(weight)
        if isinstance(weight, jax.Array) and self._shared.setdefault(digest, weight) is weight:
            self._digests[id(weight)] = digest
        return digest

    def _key(self, function: Function, constant: Atom) -> Hashable:
        """Constants with equal keys are equal."""
        keys: dict[Var, Hashable] = {}

        def key(atom: Atom) -> Hashable:
            if isinstance(atom, Literal):
                return _digest(np.asarray(atom.val, type_of(atom).dtype))
            if atom in keys:
                return keys[atom]
            return self._key_of_weight(function.weights[atom]), type_of(atom).dtype

        for equation in function.needed_for(constant):
            how = equation.primitive, *equation.params.items(), equation.ctx
            step = how, *map(key, equation.invars)
            number = self._numbers.setdefault(step, len(self._numbers))
            keys |= {result: (number, i) for i, result in enumerate(equation.outvars)}
        return key(constant)

    def once(self, make: Callable[..., _Made], *options: Hashable) -> _Made:
        if (make, options) not in self._made:
            self._made[make, options] = make(*options)
        return self._made[make, options]

    def made_from(
        self, function: Function, constant: Atom, make: Callable[..., _Made], *options: Hashable
    ) -> _Made:
        """`make(value, *options)`, for the value of one of the function's constants."""
        key = self._key(function, constant), make, options
        if key not in self._made:
            self._made[key] = make(function.analysis(Constants).value(constant), *options)
        return self._made[key]

    def release(self, function: Function, constant: Atom) -> None:
        """Drops the lazy weights that the constant is made of, but not a stack of other layers."""
        read = (atom for equation in function.needed_for(constant) for atom in equation.invars)
        for weight in map(function.weights.get, variables([constant, *read])):
            if isinstance(weight, LazyWeight) and math.prod(weight.shape) <= type_of(constant).size:
                weight.release()

    def on_device(self, weight: Any) -> Any:
        if isinstance(weight, jax.Array | jax.Ref):
            return weight
        key = self._key_of_weight(weight)
        if key not in self._made:
            with eval_context():
                self._made[key] = jax.block_until_ready(jax.device_put(np.asarray(weight)))
        return self._made[key]

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Around the making of a variant, by one thread at a time. It frees what that left over."""
        with self._lock:
            before = len(self._made)
            yield
            for weight in list(self._lazy):
                weight.release()
            if len(self._made) > before and (cpu := native.BACKENDS["cpu"].module):
                cpu.trim()
