"""Patches JAX's lowering of functions and of primitives, which is where rewrites run."""

import contextvars
import functools
import operator
import warnings
from collections.abc import Callable
from typing import Any

import jax

from jaxops._jax.core import Jaxpr, Primitive, mlir
from jaxops._jax.private import Private

_MLIR, _USERS = "jax._src.interpreters.mlir", "accelerate, enable or freeze"
LOWER_JAXPR = Private(_MLIR, "jaxpr_subcomp", _USERS)
RULES = Private(_MLIR, "_lowerings", _USERS)
PLATFORM_RULES = Private(_MLIR, "_platform_specific_lowerings", _USERS)

_BYPASSED = (
    "jaxops is running plain JAX: JAX {} no longer calls the hook through which accelerate, "
    "enable and freeze rewrite a function. Upgrade jaxops, or go back to an older JAX."
)
# Every layer has one of these, so their rules notice if the hook is bypassed.
_COMMON_PRIMITIVES = jax.lax.add_p, jax.lax.mul_p, jax.lax.reduce_sum_p

_inside_hook = contextvars.ContextVar("inside_hook", default=False)


def _checking_hook(rule: Callable[..., Any], /, *args: Any, **params: Any) -> Any:
    """JAX calls a primitive's rule only as it lowers a function, so from inside our hook."""
    if not _inside_hook.get():
        warnings.warn(_BYPASSED.format(jax.__version__), stacklevel=1)
    return rule(*args, **params)


def wrap_lowering(primitive: Primitive, platform: str | None, wrapper: Callable[..., Any]) -> None:
    """Lowers `primitive` by `wrapper(rule, ctx, *operands, **params)`, given its present rule.

    A platform of None stands for those with no rule of their own.
    """
    try:
        own = PLATFORM_RULES.get()[platform].get(primitive) if platform else None
        entry = own or RULES.get()[primitive]
        rule, inline = entry.rule, entry.inline
    except (AttributeError, KeyError) as error:
        raise RULES.error() from error
    wrapped = functools.partial(_checking_hook, functools.partial(wrapper, rule))
    mlir.register_lowering(primitive, wrapped, platform, inline)


def wrap_functions(wrapper: Callable[[Callable[[Jaxpr], Any], Any, Jaxpr], Any]) -> None:
    """Lowers each jaxpr, a loop's body included, by `wrapper(lower, module_context, jaxpr)`."""
    lower = LOWER_JAXPR.get()

    @functools.wraps(lower)
    def hook(ctx: Any, jaxpr: Jaxpr, *args: Any, **kwargs: Any) -> Any:
        token = _inside_hook.set(True)
        try:
            return wrapper(lambda jaxpr: lower(ctx, jaxpr, *args, **kwargs), ctx, jaxpr)
        finally:
            _inside_hook.reset(token)

    for primitive in _COMMON_PRIMITIVES:
        wrap_lowering(primitive, None, operator.call)
    LOWER_JAXPR.set(hook)
