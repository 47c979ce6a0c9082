"""Makes each product with constant weights a channels-last convolution, which can be prepacked.

`accelerate` leaves more to XLA, where reordering the weights would not pay. Here that is free.
"""

import math
from typing import Any

import jax

from jaxops._core import checks
from jaxops._framework import channels_first
from jaxops._framework.factory import DECLARATIONS
from jaxops._graph.patterns import Op
from jaxops._graph.rewriting import Match, Replacement, require, rule
from jaxops._jax.core import Atom, type_of
from jaxops.dropin import conv_equation, cost_model
from jaxops.dropin.rules import dense, products, resize
from jaxops.primitives.conv import conv_p

_MIN_WORK = 256  # multiply-adds; XLA fuses fewer with their neighbours
_MIN_MATRIX = 1 << 16  # XLA multiplies one vector by fewer weights in less time than a call takes
_FEW_CHANNELS = 8  # up to here, vectors run better along the pixels


def _has_constant(match: Match, kernel: Atom) -> bool:
    """If the result is constant too, it is folded instead."""
    return kernel in match.constants and match.result not in match.constants


def _check_work(positions: int, weights: int) -> None:
    require(
        positions * weights >= (_MIN_MATRIX if positions == 1 else _MIN_WORK), cost_model.TOO_SMALL
    )


@rule(Op("conv_general_dilated", "x", "kernel"))
def constant_convolution(match: Match, x: Atom, kernel: Atom) -> Replacement | None:
    if not _has_constant(match, kernel):
        return None
    products.check_types(match.equation)
    weights, result = type_of(kernel), type_of(match.result)
    call = conv_equation.plan([type_of(x), weights], result, match.params)
    cost_model.check_not_scaling(weights, match.params)
    outputs = weights.shape[match.params["dimension_numbers"].rhs_spec[0]]
    _check_work(result.size // outputs, weights.size)
    return match.replace(call, x, kernel)


def _dense(
    x: jax.Array,
    kernel: jax.Array,
    summed: Any,
    kernel_first: bool,
    shape: tuple[int, ...],
    dtype: Any,
    precision: jax.lax.Precision,
) -> jax.Array:
    """`summed` has x's axes and the kernel's. With `kernel_first`, so is its part of the result."""
    x, kernel = products.in_one_type(dtype, x, kernel)
    depth = math.prod(x.shape[axis] for axis in summed[0])
    x = jax.numpy.moveaxis(x, summed[0], range(-len(summed[0]), 0))
    kernel = jax.numpy.moveaxis(kernel, summed[1], range(len(summed[1])))
    y = dense.convolve("dy", x.reshape(-1, depth), kernel.reshape(depth, -1), 1, precision)
    return (y.T if kernel_first else y).reshape(shape).astype(dtype)


@rule(Op("dot_general"))
def constant_dense(match: Match) -> Replacement | None:
    side = int(match.equation.invars[1] in match.constants)
    x, kernel = match.equation.invars[1 - side], match.equation.invars[side]
    if not _has_constant(match, kernel) or resize.is_resampling(match):
        return None
    products.check_plain_product(match.equation)
    summed = tuple(map(tuple, match.params["dimension_numbers"][0]))
    depth, weights = math.prod(type_of(kernel).shape[a] for a in summed[side]), type_of(kernel).size
    require(
        depth not in (1, weights), "its weights are a vector, which XLA fuses with its neighbours"
    )
    _check_work(type_of(x).size // depth, weights)
    axes, shape = (summed[1 - side], summed[side]), type_of(match.result).shape
    return match.replace(
        _dense,
        x,
        kernel,
        summed=axes,
        kernel_first=not side,
        shape=shape,
        dtype=type_of(match.result).dtype,
        precision=checks.precision("freeze", match.params["precision"]),
    )


def _between_transposes(*operands: jax.Array, **params: Any) -> list[jax.Array]:
    def bind(*operands: jax.Array, **params: Any) -> list[jax.Array]:
        return conv_p.bind(*operands, implementation=None, **params)

    return channels_first.transposed(DECLARATIONS[conv_p], bind, operands, params)


@rule(Op(conv_p, "x", "kernel"))
def channels_last(match: Match, x: Atom, kernel: Atom) -> Replacement | None:
    params = dict(match.params)
    is_ours = params.pop("implementation") != "xla"
    if not is_ours or not params["geometry"].channels_first or kernel not in match.constants:
        return None
    products.check_types(match.equation)
    is_wide = type_of(match.result).shape[2] > _FEW_CHANNELS
    require(is_wide, "it has so few channels that it runs faster channels first")
    return match.replace(_between_transposes, *match.equation.invars, **params)
