"""A snapshot of a model or a function, from which each trace gets a copy of its own.

An object is copied if it leads to an array or to a layer, or has changed since the snapshot. All
others are shared with the user, so they keep their identity and see side effects.
"""

import contextlib
import copy
from collections.abc import Callable, Container, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxops._jax.core import eval_context
from jaxops.dropin.isolation import classes
from jaxops.dropin.isolation.graph import (
    ObjectGraph,
    is_array,
    is_trace_state,
    is_tracer,
    reachable,
)
from jaxops.dropin.isolation.objects import (
    CONTAINERS,
    Contents,
    Opaque,
    contents_of,
    empty_like,
    fill,
    is_instance,
    package_of,
)

_FRAMEWORKS = "flax", "haiku", "keras"


def _is_framework_object(value: Any) -> bool:
    return any(package_of(kind) in _FRAMEWORKS for kind in type(value).__mro__)


def _read(reference: Any) -> jax.Array:
    with eval_context():
        return reference[...]


class Change(NamedTuple):
    """An array that a call put in `holder`, a part of `layer`, and the one that it replaced."""

    layer: Any
    holder: Any
    old: Any
    new: Any


class Snapshot(Opaque):
    """Records all that `root` refers to. The `excluded` objects, by id, are never copied.

    With `once`, only the first trace has side effects, and every trace starts from the same state.
    """

    def __init__(self, root: Any, excluded: Container[int] = (), once: bool = False) -> None:
        self._excluded, self._once = excluded, once
        members, looked_at = classes.Members(), set[type]()
        while True:
            self._record((root, members))
            kinds = {type(self._graph.values[key]) for key in self._graph.contents} - looked_at
            looked_at |= kinds
            found = {kind: own for kind in kinds if (own := classes.members_with_layers(kind))}
            if not found:
                break
            members = members | found

    def __reduce__(self) -> tuple[Any, ...]:
        """Its records go by address, so they are made anew, from a copy of the model as it was."""
        changed = self._graph.changed(self._graph.contents.keys() - self._copied)
        memo = self._copies(self._copied | self._graph.leading_to(key for key, _ in changed), {})
        return _snapshot_of, (memo.get(id(self._roots), self._roots),)

    def _record(self, roots: tuple[Any, classes.Members]) -> None:
        self._roots, self._graph = roots, ObjectGraph(roots, self._excluded)
        graph = self._graph
        stateful = graph.stateful() | {k for k, v in graph.values.items() if type(v) in roots[1]}
        self._copied = graph.leading_to(stateful | self._internals(stateful))

    def _internals(self, stateful: set[int]) -> set[int]:
        """The containers and helpers inside framework layers, which a copy must not share."""
        values, contents = self._graph.values, self._graph.contents

        def is_internal(part: Any) -> bool:
            return id(part) in contents and (
                issubclass(type(part), (*CONTAINERS, tuple))
                or (bool(contents[id(part)].fields) and _is_framework_object(part))
            )

        layers = [key for key in stateful if _is_framework_object(values[key]) and key in contents]
        return reachable(layers, lambda key: map(id, filter(is_internal, contents[key].parts())))

    def _copies(self, chosen: set[int], memo: dict[int, Any]) -> dict[int, Any]:
        """Adds to `memo` a copy of each chosen object, by the original's id."""
        values, namespaces = self._graph.values, dict[int, Any]()
        made = {key: contents for key, contents in self._graph.contents.items() if key in chosen}

        def clone(part: Any) -> Any:
            """Blank at first, so that cycles do no harm."""
            if type(part) is int and part in made:
                return id(clone(values[part]))
            if id(part) in made and id(part) not in memo:
                fixed = {id(each): clone(each) for each in made[id(part)].fixed}
                if issubclass(type(part), tuple | frozenset):
                    memo[id(part)] = copy.deepcopy(part, fixed)
                else:
                    made_from = tuple(fixed[id(each)] for each in made[id(part)].fixed)
                    memo[id(part)] = empty_like(part, made_from, namespaces)
            return memo.get(id(part), part)

        for key, contents in made.items():
            if is_trace_state(blank := clone(values[key])):
                blank.__init__()
            else:
                fill(blank, contents.mapped(clone))
        return memo

    def detached(self, copy_array: Callable[[Any], Any]) -> "Snapshot":
        """A snapshot that refers to none of the model's own arrays or layers."""
        arrays = {key: copy_array(v) for key, v in self._graph.values.items() if is_array(v)}
        return _snapshot_of(self._copies(self._copied, arrays).get(id(self._roots), self._roots))

    @contextlib.contextmanager
    def copy(self) -> Iterator["Copy"]:
        """Gives a copy, which shares all but the mutable arrays. Enter it inside the trace."""
        graph = self._graph
        plain = graph.contents.keys() - self._copied
        chosen = self._copied | graph.leading_to(key for key, _ in graph.changed(plain))
        references = {key: _read(v) for key, v in graph.values.items() if type(v) is jax.Ref}
        memo = self._copies(chosen, {key: jax.new_ref(v) for key, v in references.items()})
        root, members = memo.get(id(self._roots), self._roots)
        try:
            with classes.overriding(members, memo.values()):
                yield Copy(graph, memo, root, references)
        finally:
            for key, now in list(graph.changed(plain - chosen)):
                if any(map(is_tracer, ObjectGraph(now.parts(), graph.values).values.values())):
                    fill(graph.values[key], graph.contents[key])
                elif not self._once:
                    graph.contents[key] = now


def _snapshot_of(roots: tuple[Any, classes.Members]) -> Snapshot:
    snapshot = Snapshot(None)
    snapshot._record(roots)
    return snapshot


class Copy:
    """One trace's copy of the model, which is `root`. It can list what the trace changed."""

    def __init__(
        self, graph: ObjectGraph, memo: dict[int, Any], root: Any, references: dict[int, Any]
    ) -> None:
        self.root, self._graph = root, graph
        self._references = {key: (memo[key], value) for key, value in references.items()}
        clones = {key: memo.get(key, graph.values[key]) for key in graph.contents}
        self._before = {key: (clone, contents_of(clone)) for key, clone in clones.items()}
        self._known = set(map(id, clones.values()))

    def objects(self) -> Iterator[Any]:
        return (clone for clone, _ in self._before.values())

    def _layer(self, key: int) -> Any:
        """The nearest callable object that holds it, if there is one."""
        for _ in range(8):
            value = self._graph.values[key]
            if callable(value) and not is_instance(value, "flax.nnx", "Variable"):
                break
            key = next(iter(self._graph.holders.get(key, ())), key)
        return value

    def _arrays_in(self, contents: Contents, others: Contents) -> dict[Any, Any]:
        """The arrays, by path, in the parts of `contents` that `others` lacks.

        It does not look into the snapshot's other objects, whose changes are listed separately.
        """
        kept, found, seen = others.labelled(), {}, set()
        waiting: list[Any] = [
            ((n,), p) for n, p in contents.labelled().items() if kept.get(n) is not p
        ]
        while waiting:
            path, part = waiting.pop()
            if is_array(part):
                found[path] = part
            elif id(part) not in seen and (
                id(part) not in self._known or type(part) in (*CONTAINERS, tuple)
            ):
                seen.add(id(part))
                inner = contents_of(part) or Contents({})
                parts = inner.labelled() | dict(enumerate(inner.fixed))
                waiting += (((*path, name), each) for name, each in parts.items())
        return found

    def changes(self) -> list[Change]:
        found = [
            Change(self._layer(key), clone, old, clone[...])
            for key, (clone, old) in self._references.items()
        ]
        for key, (clone, before) in self._before.items():
            now = contents_of(clone)
            if before and now and not now.is_same(before):
                old = self._arrays_in(before, now)
                found += (
                    Change(self._layer(key), clone, old.get(path), new)
                    for path, new in self._arrays_in(now, before).items()
                    if new is not old.get(path)
                )
        return found


def owned(array: Any) -> Any:
    """A copy of the array that is safe from the original's mutation, donation or deletion."""
    if isinstance(array, np.ndarray):
        is_file = isinstance(array, np.memmap) and array.mode == "r"
        return array if is_file else array.copy()
    if is_tracer(array):
        return array
    with eval_context():
        if isinstance(array, jax.Ref):
            return jax.new_ref(array[...])
        if array.is_deleted():
            return array
        devices = array.devices()
        if (
            len(devices) > 1
            or devices.pop().platform != "cpu"
            or not jax.numpy.issubdtype(array.dtype, np.number)
            or array.weak_type
        ):
            return array.copy()
        # It cannot change, and memory that NumPy views outlives donation and deletion.
        with jax.enable_x64():
            return jax.device_put(np.asarray(array))
