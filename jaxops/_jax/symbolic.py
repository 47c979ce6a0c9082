"""Patches JAX's class of symbolic sizes, so that `ragged.vmap` can answer for its own sizes.

Sizes of any other scope, such as those of a `jax.export`, behave as before. `save` only watches them.
"""

import contextlib
import contextvars
import functools
import numbers
import threading
import weakref
from collections.abc import Callable, Collection, Iterator
from typing import Any

import jax

from jaxops._jax.private import MovedError, Private, moved

SIZE_CLASS = Private("jax._src.export.shape_poly", "_DimExpr", "ragged.vmap or save")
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
_watched = contextvars.ContextVar[tuple[Any, Any]]("watched", default=(None, None))


def _is_size(value: Any) -> bool:
    return isinstance(value, numbers.Integral) or jax.export.is_symbolic_dim(value)


def _patched(name: str) -> Callable[..., Any]:
    def method(size: Any, *others: Any) -> Any:
        handler = _handlers.get(size.scope)
        answer = handler(name, size, *others) if handler else ORIGINALS[name](size, *others)
        scope, record = _watched.get()
        if size.scope is scope and name == "__bool__":
            record(size, 0)
        elif size.scope is scope and name == "__eq__" and not answer and _is_size(*others):
            record(size, *others)
        return answer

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


@contextlib.contextmanager
def watching_equality(sizes: Collection[Any], record: Callable[[Any, Any], None]) -> Iterator[None]:
    """Records each two sizes of these ones' scope that JAX calls unequal, as they may not be."""
    if sizes:
        with _installing:
            _install()
    token = _watched.set((next((size.scope for size in sizes), None), record))
    try:
        yield
    finally:
        _watched.reset(token)


def constraints_of(size: Any) -> list[str]:
    """Those of its scope, as text."""
    try:
        return [constraint.debug_str for constraint in size.scope._explicit_constraints]
    except AttributeError as error:
        raise MovedError(moved("the constraints of a symbolic scope", "save")) from error


def is_ours(size: Any) -> bool:
    return jax.export.is_symbolic_dim(size) and size.scope in _handlers
