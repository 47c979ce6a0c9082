"""Padding before a convolution or a pooling, or cropping after one, joins its own padding."""

import math
from collections.abc import Sequence

from jaxops._core import checks
from jaxops._graph.atoms import is_static, scalar
from jaxops._graph.patterns import Op
from jaxops._graph.rewriting import Match, Replacement, require, rule
from jaxops._jax.core import Atom, JaxprEqn, type_of
from jaxops.dropin.rules import convolution

# What each pads with.
_FILLS = {
    "conv_general_dilated": 0,
    "reduce_window_sum": 0,
    "reduce_window_max": -math.inf,
    "reduce_window_min": math.inf,
}
PADDED_WINDOW = Op(" ".join(_FILLS), Op("pad", "x", "fill", name="pad"))


def _with_more_padding(
    window: JaxprEqn, added: Sequence[tuple[int, int]], axes: Sequence[int]
) -> JaxprEqn:
    """`added` is for each axis of an array, of which the window slides along `axes`."""
    others = (pair for axis, pair in enumerate(added) if axis not in axes)
    require(not any(map(any, others)), "it is along the batch or the channels")
    padding = tuple(
        (low + added[axis][0], high + added[axis][1])
        for (low, high), axis in zip(window.params["padding"], axes, strict=True)
    )
    return window.replace(params=window.params | {"padding": padding})


def absorbing_pad(window: JaxprEqn, pad: JaxprEqn, x: Atom, fill: Atom) -> JaxprEqn:
    """For a match of `PADDED_WINDOW`: the window's equation on the unpadded array."""
    params, config = window.params, pad.params["padding_config"]
    require(scalar(fill) == _FILLS[window.primitive.name], "it pads with another value")
    amounts = [amount for axis in config for amount in axis]
    require(
        all(checks.is_integer(n) and n >= 0 for n in amounts), "its padding crops, or is symbolic"
    )
    dilation = params.get("lhs_dilation") or params.get("base_dilation", ())
    is_dilated = any(gap for *_, gap in config) or any(step != 1 for step in dilation)
    require(not is_dilated, "its input is dilated")
    numbers = params.get("dimension_numbers")
    axes = numbers.lhs_spec[2:] if numbers else range(len(config))
    joined = _with_more_padding(window, [(low, high) for low, high, _ in config], axes)
    return joined.replace(invars=[x, *window.invars[1:]])


def _if_on_our_kernels(equation: JaxprEqn) -> Replacement:
    """XLA itself is wrong for some negative paddings."""
    convolution.planned(equation)
    return [equation]


@rule(Op("conv_general_dilated", *PADDED_WINDOW.operands))
def pad_before_conv(match: Match, pad: JaxprEqn, x: Atom, fill: Atom) -> Replacement:
    return _if_on_our_kernels(absorbing_pad(match.equation, pad, x, fill))


def _cropping(equation: JaxprEqn) -> list[tuple[int, int]] | None:
    """What a slice or a pad takes off each end, as negative padding, if it does no more."""
    params, shape = equation.params, type_of(equation.invars[0]).shape
    if equation.primitive.name == "pad":
        config = params["padding_config"]
        crops = all(low <= 0 and high <= 0 and not gap for low, high, gap in config)
        return [(low, high) for low, high, _ in config] if crops else None
    if any(step != 1 for step in params["strides"] or ()):
        return None
    ends = zip(params["start_indices"], params["limit_indices"], shape, strict=True)
    return [(-start, limit - size) for start, limit, size in ends]


@rule(Op("pad slice", Op("conv_general_dilated", name="conv")))
def crop_after_conv(match: Match, conv: JaxprEqn) -> Replacement | None:
    """The gradient of a padded convolution has this form."""
    (whole,) = conv.outvars
    if not is_static(whole, match.result) or not (cropped := _cropping(match.equation)):
        return None
    require(match.function.is_used_once(whole), "the whole result is used elsewhere")
    require(all(step == 1 for step in conv.params["window_strides"]), "the convolution has strides")
    joined = _with_more_padding(conv, cropped, conv.params["dimension_numbers"].out_spec[2:])
    # In the crop's context, since the convolution's own may not be accelerated.
    return _if_on_our_kernels(joined.replace(outvars=[match.result], ctx=match.equation.ctx))
