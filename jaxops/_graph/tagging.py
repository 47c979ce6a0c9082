"""Marks the equations that `accelerate` may rewrite.

It traces with a tag in the XLA metadata. JAX carries that on every equation, through every
transformation, until the function is lowered.
"""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

from jaxops._jax.core import set_xla_metadata

_TAG = "jaxops_accelerate"
_untagged_too = False
_exporting = contextvars.ContextVar("exporting", default=False)


def tagged(accelerated: bool) -> contextlib.AbstractContextManager[None]:
    return set_xla_metadata(**{_TAG: accelerated})


def untagged() -> contextlib.AbstractContextManager[None]:
    return set_xla_metadata(**{_TAG: None})


def is_accelerated(context: Any) -> bool:
    """For an equation's `ctx`."""
    tag = ((context and context.xla_metadata) or {}).get(_TAG)
    if tag is None:
        return _untagged_too and not _exporting.get()
    return str(tag).lower() == "true"


def accelerate_untagged(accelerated: bool) -> bool:
    """Says whether that is a change."""
    global _untagged_too
    before, _untagged_too = _untagged_too, accelerated
    return before != accelerated


@contextlib.contextmanager
def lowering_for(module: Any) -> Iterator[None]:
    """An export may run where there is no jaxops, so only its tagged equations are accelerated."""
    token = _exporting.set(module.lowering_parameters.for_export)
    try:
        yield
    finally:
        _exporting.reset(token)
