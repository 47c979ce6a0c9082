"""Takes a model's state through a lifted call, and writes back what the call changed."""

import dataclasses
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxops.dropin.isolation import updates
from jaxops.dropin.isolation.framework_state import FrameworkState
from jaxops.dropin.isolation.snapshot import Change, Copy, Snapshot
from jaxops.ragged.lifting.refusal import OP, Refusal

_FRAMEWORK_PATH = None, "a variable of the Linen, Haiku or Keras call around it"


@dataclasses.dataclass(eq=False)
class Shared:
    """`f` or an unmapped argument. It goes with the modules, so what it holds is copied too."""

    value: Any


def _nnx() -> Any:
    """None if it was never imported, and then there is no such module."""
    return sys.modules.get("flax.nnx")


def _is_nnx(value: object) -> bool:
    return bool(_nnx()) and isinstance(value, _nnx().Module | _nnx().Rngs)


def is_module(value: object) -> bool:
    return isinstance(value, Shared) or _is_nnx(value)


def as_argument(f: Callable[..., Any]) -> tuple[Shared, Any]:
    """`f` as a leaf among the arguments, and the NNX module that it is or is a method of."""
    module = f.__self__ if inspect.ismethod(f) else f
    return Shared(f), module if _is_nnx(module) else None


def _variables(modules: list[Any]) -> dict[Any, Any]:
    nodes = _nnx().iter_graph(modules) if any(map(_is_nnx, modules)) else ()
    return {path: node for path, node in nodes if isinstance(node, _nnx().Variable)}


def _lost_changes(copy: Copy) -> list[Change]:
    """The changes that cannot be written back: all but those to the given modules' variables."""
    given = set(map(id, _variables(copy.root).values()))
    return [change for change in updates.changes_in(copy) if id(change.holder) not in given]


class ModuleState:
    """Every traced call starts from the same state, and only `update` changes the user's.

    Attributes:
      counts: those of the random streams. Each sample starts from a count of its own.
      changed: the paths of the variables that the last traced call gave new values.
    """

    def __init__(self, modules: Sequence[Any]) -> None:
        self._variables = variables = _variables(list(modules))
        self._framework = FrameworkState()
        self._snapshot = Snapshot(list(modules), self._framework.objects, once=True)
        self._loses_nothing = False
        self.count_paths = [p for p, v in variables.items() if isinstance(v, _nnx().RngCount)]
        self.counts = [variables[path].get_value() for path in self.count_paths]
        self.changed: list[Any] = []

    def call(
        self, f: Callable[[list[Any]], Any], counts: Sequence[jax.Array]
    ) -> tuple[Any, list[Any]]:
        """`f` of copies of the modules, which it may change; and the `changed` values."""
        with self._framework.undone(), self._snapshot.copy() as copy:
            variables = _variables(copy.root)
            for path, count in zip(self.count_paths, counts, strict=True):
                variables[path].set_value(count)
            before = {path: variable.get_value() for path, variable in variables.items()}
            result = f(copy.root)
            is_suspect = not self._loses_nothing and _lost_changes(copy)
        after = {path: variable.get_value() for path, variable in _variables(copy.root).items()}
        changed = {path: value for path, value in after.items() if value is not before.get(path)}
        if self._framework.tracers:
            changed[_FRAMEWORK_PATH] = self._framework.tracers
        if is_suspect:
            self._refuse_lost_changes(f)
        self.changed = list(changed)
        return result, list(changed.values())

    def _refuse_lost_changes(self, f: Callable[[list[Any]], Any]) -> None:
        with FrameworkState().undone():
            traced = updates.trace(self._snapshot, f, changes=_lost_changes)
        if change := traced.update or traced.store:
            raise Refusal(
                f"{OP}: f {change}, which would be lost: only the variables of an NNX module that "
                "is f or one of its arguments are updated. Pass the module so, call the model in "
                "evaluation mode, or return the new state, as Keras's stateless_call does."
            )
        self._loses_nothing = True

    def has(self, path: Any) -> bool:
        return path in self._variables or path is _FRAMEWORK_PATH

    def update(self, values: Sequence[Any]) -> None:
        changed = dict(zip(self.changed, values, strict=True))
        self._framework.redo(changed.pop(_FRAMEWORK_PATH, ()))
        for path, value in changed.items():
            self._variables[path].set_value(value)
