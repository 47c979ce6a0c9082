"""`freeze`: a model for inference, traced once for each kind of input."""

import contextlib
import contextvars
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax

from jaxops._graph.tagging import tagged
from jaxops._jax.core import Tracer, jaxpr_as_fun
from jaxops._jax.tracing import is_eager, jit_settings
from jaxops.dropin import lowering
from jaxops.dropin.freezing.program import FrozenProgram, frozen_p
from jaxops.dropin.freezing.store import Store
from jaxops.dropin.isolation import updates
from jaxops.dropin.isolation.objects import Opaque
from jaxops.dropin.isolation.snapshot import Snapshot, owned

_is_thawed = contextvars.ContextVar("is_thawed", default=False)


@contextlib.contextmanager
def thawed() -> Iterator[None]:
    """Frozen functions show their equations, for a transformation that has to see them."""
    token = _is_thawed.set(True)
    try:
        yield
    finally:
        _is_thawed.reset(token)


def _is_static(leaf: Any) -> bool:
    return isinstance(leaf, bool | str)


def _signature(leaf: Any) -> Hashable:
    """It decides an array's type, and is quicker to find. A decoder's cache has many arrays."""
    if isinstance(leaf, jax.Array) and not isinstance(leaf, Tracer):
        return leaf.shape, leaf.dtype, getattr(leaf, "weak_type", False), leaf.sharding
    return _kind(leaf)


def _kind(leaf: Any) -> Any:
    try:
        return leaf if _is_static(leaf) else jax.typeof(leaf)
    except TypeError as error:
        raise TypeError(
            f"freeze: an argument is not an array, a number, a bool or a string ({error}); "
            "close over it, or use functools.partial."
        ) from None


class Frozen(Opaque):
    """What `freeze` gives."""

    def __init__(self, f: Callable[..., Any]) -> None:
        self._snapshot, self._store = Snapshot(f).detached(owned), Store()
        self._lock = threading.RLock()
        self._programs: dict[Hashable, tuple[FrozenProgram, Any]] = {}
        self._by_signature: dict[Hashable, tuple[FrozenProgram, Any]] = {}

    def _trace(self, structure: Any, kinds: tuple[Any, ...]) -> tuple[FrozenProgram, Any]:
        """`kinds` has each leaf's type, or the leaf itself if it is static."""

        def call(f: Callable[..., Any], *arrays: jax.Array) -> Any:
            traced = iter(arrays)
            args, kwargs = structure.unflatten(k if _is_static(k) else next(traced) for k in kinds)
            return f(*args, **kwargs)

        with tagged(True):
            traced = updates.trace(self._snapshot, call, [k for k in kinds if not _is_static(k)])
        if traced.update:
            raise TypeError(
                f"freeze: f {traced.update}, but a frozen model cannot change. Build it and put it "
                "in evaluation mode before freeze: model.eval() in NNX, training=False in Keras. "
                "For state that must change, pass it as an argument and return its new value."
            )
        return FrozenProgram(traced.jaxpr, self._store), traced.structure

    def _program(self, structure: Any, leaves: list[Any]) -> tuple[FrozenProgram, Any]:
        key = structure, tuple(map(_kind, leaves)), jit_settings()
        with self._lock:
            if key not in self._programs:
                self._programs[key] = self._trace(*key[:2])
            return self._programs[key]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        leaves, structure = jax.tree.flatten((args, kwargs))
        inputs = (leaf for leaf in leaves if not _is_static(leaf))
        if _is_thawed.get():
            program, result_structure = self._trace(structure, tuple(map(_kind, leaves)))
            return result_structure.unflatten(jaxpr_as_fun(program.traced)(*inputs))
        key = structure, tuple(map(_signature, leaves)), jit_settings()
        if (found := self._by_signature.get(key)) is None:
            found = self._by_signature[key] = self._program(structure, leaves)
        program, result_structure = found
        results = program.run(*inputs) if is_eager() else frozen_p.bind(*inputs, program=program)
        return result_structure.unflatten(results)


def freeze(f: Callable[..., Any]) -> Callable[..., Any]:
    """`f` for inference, with the weights that it closes over folded and packed once.

    `f` is a function or a module in evaluation mode. It is copied now, so later changes
    do not reach the result. That compiles once for each shape of input, works under `jit` and
    `vmap` and from several threads, and has no gradient. Bools and strings are static arguments.

    >>> kernel = jax.numpy.ones((8, 4, 3))
    >>> serve = freeze(lambda x: jax.nn.relu(jax.lax.conv(x, kernel, (1,), "VALID") / 2 - 1))
    >>> serve(jax.numpy.ones((1, 4, 6)))[0, 0].tolist()
    [5.0, 5.0, 5.0, 5.0]
    """
    if not callable(f):
        raise TypeError(f"freeze: f is a {type(f).__name__}; pass a function or a module.")
    lowering.install()
    return Frozen(f)
