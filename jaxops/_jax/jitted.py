"""Takes a jitted function apart and rebuilds it, as pickle does, so that a model can be copied."""

from typing import Any

import jax

from jaxops._jax.private import MovedError, moved

JITTED: Any = type(jax.jit(print))
_PARTS = "fun", "cache_miss"


def parts_of(jitted: Any) -> tuple[Any, ...]:
    """The Python objects through which it refers to the user's function."""
    try:
        return tuple(map(jitted.__getstate__().__getitem__, _PARTS))
    except (AttributeError, KeyError, TypeError) as error:
        what = "the state of a jitted function"
        raise MovedError(moved(what, "freeze, explain, profile or ragged.vmap")) from error


def with_parts(jitted: Any, parts: tuple[Any, ...]) -> Any:
    rebuilt = JITTED.__new__(JITTED)
    rebuilt.__setstate__(jitted.__getstate__() | dict(zip(_PARTS, parts, strict=True)))
    return rebuilt
