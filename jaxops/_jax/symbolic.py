"""Patches JAX's class of symbolic sizes, so that `ragged.vmap` can answer for its own sizes.

Sizes of any other scope, such as those of a `jax.export`, behave as before.
"""

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import jax

from jaxops._jax.private import Private

SIZE_CLASS = Private("jax._src.export.shape_poly", "_DimExpr", "ragged.vmap")
_METHODS = (
    "__ge__",
    "__gt__",
    "__le__",
    "__lt__",
    "__eq__",
    "__floordiv__",
    "max",
    "rmax",
    "min",
    "rmin",
)

# Takes a method's name, the size, and the method's other arguments.
Handler = Callable[..., Any]

ORIGINALS: dict[str, Callable[..., Any]] = {"__bool__": lambda _: True}
_handlers: weakref.WeakKeyDictionary[Any, Handler] = weakref.WeakKeyDictionary()
_installing = threading.Lock()


def _patched(name: str) -> Callable[..., Any]:
    def method(size: Any, *others: Any) -> Any:
        handler = _handlers.get(size.scope)
        return handler(name, size, *others) if handler else ORIGINALS[name](size, *others)

    return method


@functools.cache
def _install() -> None:
    kind = SIZE_CLASS.get()
    if not all(name in vars(kind) for name in _METHODS):
        raise SIZE_CLASS.error()
    ORIGINALS.update(
        {name: vars(kind)[name] for name in (*_METHODS, "__bool__") if name in vars(kind)}
    )
    for name in ORIGINALS:
        setattr(kind, name, _patched(name))


def scope_with(handler: Handler) -> jax.export.SymbolicScope:
    with _installing:
        _install()
    scope = jax.export.SymbolicScope()
    _handlers[scope] = handler
    return scope


def is_ours(size: Any) -> bool:
    return jax.export.is_symbolic_dim(size) and size.scope in _handlers
