"""Undoes what a trace does to the Linen module, Haiku transform or Keras stateless call around it.

They keep names, random streams and variables on stacks of their own, which cannot be copied.
"""

import contextlib
import copy
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from jaxops.dropin.isolation.graph import ObjectGraph, is_tracer
from jaxops.dropin.isolation.objects import Contents, fill


def _running() -> tuple[Any, ...]:
    linen, haiku = map(sys.modules.get, ("flax.linen.module", "haiku._src.base"))
    modules = linen._context.module_stack if linen else ()
    return *modules, haiku.current_frame() if haiku and haiku.frame_stack else None


def _stateless_scope() -> Any:
    keras = sys.modules.get("keras.src.backend.common.stateless_scope")
    return keras.get_stateless_scope() if keras else None


class FrameworkState:
    """The objects on those stacks now.

    Attributes:
      objects: them and all that they refer to, by id.
      tracers: the tracers that the last trace left in them.
    """

    def __init__(self) -> None:
        scope = _stateless_scope()
        self._graph = ObjectGraph((*_running(), scope))
        # The scope knows its variables by id, so a copy of one would miss its value.
        self.objects = self._graph.values | dict.fromkeys(scope.state_mapping if scope else ())
        self.tracers: list[Any] = []
        self._changed: dict[int, Contents] = {}
        self._new = ObjectGraph(None)

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        """Restores the objects on exit, and remembers what was changed, for `redo`."""
        graph = self._graph
        try:
            yield
        finally:
            self._changed = dict(graph.changed(graph.contents))
            for key in self._changed:
                fill(graph.values[key], graph.contents[key])
        parts = tuple(contents.parts() for contents in self._changed.values())
        # A new module's own fields are no state: its variables are also in its parent's.
        modules = {key for key, v in ObjectGraph(parts, self.objects).values.items() if callable(v)}
        self._new = ObjectGraph(parts, modules | self.objects.keys())
        self.tracers = list(filter(is_tracer, self._new.values.values()))

    def redo(self, values: Sequence[Any]) -> None:
        """Makes the last trace's changes again, with `values` in place of its `tracers`."""
        objects, changed = self.objects | self._new.values, dict(self._changed)
        memo = dict(zip(map(id, self.tracers), values, strict=True))

        def new(part: Any) -> Any:
            return memo.get(id(part), part)

        holding = self._new.leading_to(memo)
        for key, contents in self._new.contents.items():
            if key in holding and issubclass(type(objects[key]), tuple):
                memo[key] = copy.deepcopy(objects[key], {id(p): new(p) for p in contents.fixed})
            elif key in holding:
                changed[key] = contents
        for key, contents in changed.items():
            fill(objects[key], contents.mapped(new))
