"""Runs `accelerate`'s passes on each function that JAX lowers, after `grad` and `vmap`."""

import functools
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from jaxops._core import native
from jaxops._framework.custom_call import count_devices
from jaxops._framework.factory import DECLARATIONS
from jaxops._framework.lowering import warn_if_unloaded
from jaxops._graph.function import Decline, Function
from jaxops._graph.tagging import is_accelerated, lowering_for, tagged
from jaxops._jax.core import Jaxpr, Primitive, Var, mlir
from jaxops._jax.lowering import wrap_functions, wrap_lowering
from jaxops.dropin import passes

_WINDOWS = (
    *(jax.lax.conv_general_dilated_p, jax.lax.reduce_window_max_p),
    jax.lax.select_and_scatter_add_p,
)

_installing = threading.Lock()


class Rewritten(NamedTuple):
    jaxpr: Jaxpr
    declined: dict[Var, list[Decline]]


def _apply_passes(jaxpr: Jaxpr, devices: int) -> Rewritten:
    function = given = passes.inline(Function.of(jaxpr))
    for apply in passes.passes(devices).values():
        function = apply(function)
    if function is not given:
        jaxpr = jaxpr.replace(eqns=function.equations, outvars=function.results)
        return Rewritten(jaxpr, function.declined)
    # JAX lowers each call on its own after all, so the rules will see it again.
    own = (result for equation in jaxpr.eqns for result in equation.outvars)
    return Rewritten(jaxpr, {v: function.declined[v] for v in own if v in function.declined})


def rewritten(jaxpr: Jaxpr, platforms: Sequence[str], devices: int) -> Rewritten:
    """The same function, with its accelerated equations on our kernels where that is faster."""
    has_kernels = tuple(platforms) == ("cpu",) and native.BACKENDS["cpu"].module is not None
    try:
        if has_kernels and passes.has_accelerated_equations(jaxpr):
            return _apply_passes(jaxpr, devices)
    except Exception as error:  # a fault in a rewrite must not stop a program that JAX can run
        cause = " ".join([repr(error), *getattr(error, "__notes__", ())])
        warnings.warn(
            f"jaxops is running plain JAX for {jaxpr.debug_info.func_name}, since rewriting it "
            f"raised {cause}. This is a fault in jaxops; please report it.",
            stacklevel=1,
        )
    return Rewritten(jaxpr, {})


def _lower_function(lower: Callable[[Jaxpr], Any], module: Any, jaxpr: Jaxpr) -> Any:
    with lowering_for(module):
        return lower(rewritten(jaxpr, module.platforms, count_devices(module)).jaxpr)


def _lower_window(
    primitive: Primitive, rule: Callable[..., Any], ctx: Any, *operands: Any, **params: Any
) -> Any:
    """No function is rewritten for several platforms at once. So in an export for several, the
    CPU's convolution or pooling becomes a function of its own, which is.
    """
    if is_accelerated(ctx.jaxpr_eqn_ctx):
        warn_if_unloaded("cpu")
        if len(ctx.module_context.platforms) > 1:
            rule = mlir.lower_fun(primitive.bind, multiple_results=False)
    return rule(ctx, *operands, **params)


def _lower_untagged(rule: Callable[..., Any], ctx: Any, *operands: Any, **params: Any) -> Any:
    """A twin's convolutions are XLA's by choice, so they must not inherit the tag."""
    if not is_accelerated(ctx.jaxpr_eqn_ctx):
        return rule(ctx, *operands, **params)
    with tagged(False):
        return rule(ctx, *operands, **params)


def install() -> None:
    with _installing:
        _install()


@functools.cache
def _install() -> None:
    wrap_functions(_lower_function)
    for primitive in _WINDOWS:
        wrap_lowering(primitive, "cpu", functools.partial(_lower_window, primitive))
    for primitive in DECLARATIONS:
        for name in (*native.BACKENDS, None):
            wrap_lowering(primitive, name, _lower_untagged)
