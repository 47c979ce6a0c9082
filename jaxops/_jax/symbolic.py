"""Patches JAX's class of symbolic sizes, so that `ragged.vmap` and `save` can answer for theirs.

Sizes of any other scope, such as those of a `jax.export`, behave as before.
"""

import contextlib
import contextvars
import functools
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
# A scope that is not ours, and its handler for the time being.
_borrowed = contextvars.ContextVar[tuple[Any, Handler] | None]("borrowed", default=None)


def _patched(name: str) -> Callable[..., Any]:
    def method(size: Any, *others: Any) -> Any:
        if (borrowed := _borrowed.get()) and borrowed[0] is size.scope:
            token = _borrowed.set(None)  # JAX's arithmetic on formulas asks questions of its own
            try:
                return borrowed[1](name, size, *others)
            finally:
                _borrowed.reset(token)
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


@contextlib.contextmanager
def answering(sizes: Collection[Any], handler: Handler) -> Iterator[None]:
    """Meanwhile, on this thread, the handler answers for the scope that these sizes have."""
    if sizes:
        with _installing:
            _install()
    token = _borrowed.set(next(((size.scope, handler) for size in sizes), None))
    try:
        yield
    finally:
        _borrowed.reset(token)


def constraints_of(size: Any) -> list[str]:
    """Those of its scope, as text."""
    try:
        return [constraint.debug_str for constraint in size.scope._explicit_constraints]
    except AttributeError as error:
        raise MovedError(moved("the constraints of a symbolic scope", "save")) from error


def is_ours(size: Any) -> bool:
    return jax.export.is_symbolic_dim(size) and size.scope in _handlers
