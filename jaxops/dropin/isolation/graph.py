"""The graph of all Python objects that are reachable from a model."""

import collections
import inspect
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any

import jax
import numpy as np

from jaxops._jax.core import Tracer
from jaxops.dropin.isolation.objects import Contents, contents_of, is_instance

_SCALARS = frozenset((type(None), bool, int, float, complex, str, bytes))
# A larger integer may stand for an object, as in the tables of `nnx.cached_partial`.
_MIN_ID = 1 << 20


def is_array(value: Any) -> bool:
    return issubclass(type(value), np.ndarray | jax.Ref) or (
        type(value).__module__.startswith("jax") and isinstance(value, jax.Array | Tracer)
    )


def is_tracer(value: Any) -> bool:
    return issubclass(type(value), Tracer)


def is_trace_state(value: Any) -> bool:
    """Whether it is NNX's record of the one trace in which an object may be changed."""
    return is_instance(value, "flax.nnx.tracers", "TraceState")


def reachable(starts: Iterable[int], neighbours: Callable[[int], Iterable[int]]) -> set[int]:
    found, waiting = set(), list(starts)
    while waiting:
        if (key := waiting.pop()) not in found:
            found.add(key)
            waiting += neighbours(key)
    return found


class ObjectGraph:
    """The objects reachable from `root` now, keyed by `id`. It skips the `excluded` ones.

    Attributes:
      values: every object but numbers and strings.
      contents: the parts of each one that can be copied. Cycles apart, it comes after its parts.
      holders: for each object, those that refer to it.
    """

    def __init__(self, root: Any, excluded: Container[int] = ()) -> None:
        self.values: dict[int, Any] = {}
        self.contents: dict[int, Contents] = {}
        self.holders: dict[int, list[int]] = collections.defaultdict(list)
        # Without recursion, since a Keras model is a chain as long as its layers are many.
        stack: list[tuple[Any, Contents | None]] = [(root, None)]
        while stack:
            value, contents = stack.pop()
            if contents:
                self.contents[id(value)] = contents
            elif id(value) not in self.values and id(value) not in excluded:
                self.values[id(value)] = value
                if not is_array(value) and (contents := contents_of(value)):
                    stack.append((value, contents))
                    for part in contents.parts():
                        if type(part) not in _SCALARS:
                            self.holders[id(part)].append(id(value))
                            stack.append((part, None))
                        elif type(part) is int and part > _MIN_ID:
                            self.holders[part].append(id(value))

    def leading_to(self, keys: Iterable[int]) -> set[int]:
        """These objects, and all from which one of them can be reached."""
        return reachable(keys, lambda key: self.holders.get(key, ()))

    def stateful(self) -> set[int]:
        """The objects that lead to an array, or to a layer that may come to hold one."""
        return self.leading_to(
            key
            for key, value in self.values.items()
            if is_array(value) or is_trace_state(value) or is_instance(value, "keras", "Layer")
        )

    def layers(self) -> list[int]:
        """The stateful objects that can be called, other than functions."""
        values = {key: self.values[key] for key in self.stateful() if key in self.contents}
        return [key for key, v in values.items() if callable(v) and not inspect.isroutine(v)]

    def changed(self, keys: Iterable[int]) -> Iterator[tuple[int, Contents]]:
        """The objects that have changed since the graph was made, and their new contents."""
        for key in keys:
            now = contents_of(self.values[key])
            if now and not now.is_same(self.contents[key]):
                yield key, now
