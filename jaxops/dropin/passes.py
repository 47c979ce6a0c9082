"""The passes of `accelerate`, in their order. They are for the CPU alone."""

import functools
from collections.abc import Callable

from jaxops._graph.canonical import canonical
from jaxops._graph.function import Function
from jaxops._graph.rewriting import Pass, Rule
from jaxops._graph.tagging import is_accelerated
from jaxops._jax.core import Jaxpr, JaxprEqn
from jaxops._jax.equations import CALLS, CHECKPOINTS, body_of, has_own_placement
from jaxops.dropin.attention.fuse import fuse_scores
from jaxops.dropin.attention.scans import scores_in_scans
from jaxops.dropin.fusion.fuse import fuse
from jaxops.dropin.fusion.gaussian import is_gaussian
from jaxops.dropin.fusion.in_place import write_in_place
from jaxops.dropin.rules import (
    casts,
    centred_sum,
    clamp_mask,
    convolution,
    dense,
    epilogue,
    layout,
    loop_sums,
    matmul,
    padding,
    pooling,
    resize,
    scaling,
)


def can_inline(call: JaxprEqn) -> bool:
    """A fused loop takes the Gaussian whole, and not the bit masks inside it."""
    return not (call.effects or has_own_placement(call) or is_gaussian(call))


def _inlines(call: JaxprEqn) -> bool:
    """JAX has used the custom derivatives by now, but a checkpoint still has work to do."""
    if call.primitive.name not in CALLS or call.primitive.name in CHECKPOINTS:
        return False
    body, constants = body_of(call)
    # An identity with a custom derivative has no equation to carry the tag.
    is_wanted = has_accelerated_equations(body) if body.eqns else is_accelerated(call.ctx)
    return is_wanted and not constants and can_inline(call)


def has_accelerated_equations(jaxpr: Jaxpr) -> bool:
    return any(is_accelerated(equation.ctx) or _inlines(equation) for equation in jaxpr.eqns)


def inline(function: Function) -> Function:
    return canonical(function, _inlines)


def passes(devices: int) -> dict[str, Callable[[Function], Function]]:
    """They follow `inline`."""

    def on_one_device(rule: Rule) -> Pass:
        """For calls that devices could not share out along the axes that XLA would."""
        return Pass(rule) if devices == 1 else Pass()

    spelling = Pass(padding.pad_before_conv, padding.crop_after_conv, scaling.product_without_sum)
    precision = Pass(casts.bfloat16_products)
    # A scan may be outside `accelerate`, and only its layers inside.
    scans = Pass(
        scores_in_scans(lambda body: precision(spelling(inline(body)))), only_accelerated=False
    )
    return {
        "padding": spelling,
        "precision": precision,
        "attention": (lambda function: fuse_scores(scans(function))) if devices == 1 else Pass(),
        "loops": on_one_device(loop_sums.sum_after_loop),
        "products": Pass(convolution.convolution, dense.dense),
        "algebra": Pass(centred_sum.centred_sum, clamp_mask.clamp_mask),
        "layouts": Pass(
            layout.keep_layout,
            pooling.max_pool,
            pooling.sum_pool,
            resize.resize_by_weights,
            resize.resize_by_gather,
            resize.resize_by_scatter,
        ),
        "other_products": on_one_device(matmul.matmul),
        "epilogues": Pass(epilogue.epilogue),
        "casts": Pass(casts.join_casts),
        "fusion": functools.partial(fuse, devices=devices),
        "in_place": on_one_device(write_in_place),
    }
