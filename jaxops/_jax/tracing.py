"""The context in which JAX traces: its settings, and its named axes."""

import contextlib
import functools
from collections.abc import Hashable
from typing import Any

from jaxops._jax.core import JaxprEqn, eval_context, get_opaque_trace_state
from jaxops._jax.private import Private

TRACE_CONTEXT = Private("jax._src.config", "trace_context", "freeze")
EXTEND_AXES = Private("jax._src.core", "extend_axis_env_nd", "explain, on a shard_map,")


@functools.cache
def _trace_context() -> Any:
    """Looked up once, since a frozen function asks on every call."""
    return TRACE_CONTEXT.get()


def jit_settings() -> Hashable:
    """The settings, mesh and named axes for which `jit` traces again: its own cache key."""
    return _trace_context()()


@functools.cache
def _eager_state() -> Any:
    with eval_context():
        return get_opaque_trace_state()


def is_eager() -> bool:
    """Whether no transformation is under way."""
    return get_opaque_trace_state() == _eager_state()


def axes_of(equation: JaxprEqn) -> contextlib.AbstractContextManager[Any]:
    """Binds a `shard_map`'s axis names, as its lowering does. Other equations have none."""
    if equation.primitive.name != "shard_map":
        return contextlib.nullcontext()
    return EXTEND_AXES.get()(equation.params["mesh"].shape.items())
