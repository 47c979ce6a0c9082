"""Puts dense layers on our kernels: a product over many rows is a 1x1 convolution."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxops._core.parameters import ConvGeometry
from jaxops._core.window import WindowAxis
from jaxops._graph.function import Function
from jaxops._graph.patterns import Op
from jaxops._graph.rewriting import Declined, Match, Replacement, require, rule
from jaxops._jax.core import Atom, type_of
from jaxops.dropin import cost_model
from jaxops.dropin.rules import products, resize
from jaxops.primitives.conv import CONVOLUTION


def convolve(
    wrt: str,
    first: jax.Array,
    second: jax.Array,
    samples: int,
    precision: jax.lax.Precision = jax.lax.Precision.HIGHEST,
) -> jax.Array:
    """For matrices. `samples` divides the rows, and devices may share those out."""
    pixels = len(first) // samples
    window = (WindowAxis(1, 1, 1, "EXPLICIT"),)
    geometry = ConvGeometry((pixels,), window, 1, precision)
    first = first.reshape(1, samples, pixels, -1)
    second = second.reshape(1, samples, pixels, -1) if wrt == "w" else second[None, None]
    result = CONVOLUTION.bind(wrt, first, second, geometry=geometry, implementation=None)
    return result.reshape(-1, result.shape[-1])


def _product(
    *operands: jax.Array,
    matrices: tuple[tuple[int, int], ...],
    wrt: str,
    samples: int,
    swapped: bool,
    shape: tuple[int, ...],
    dtype: np.dtype,
) -> jax.Array:
    """`swapped` computes the result's transpose, which XLA cancels against a later one."""
    first, second = map(jax.lax.reshape, products.in_one_type(dtype, *operands), matrices)
    if swapped:
        return convolve(wrt, second, first, samples).T.reshape(shape).astype(dtype)
    return convolve(wrt, first, second, samples).reshape(shape).astype(dtype)


class _Matrix(NamedTuple):
    """An operand as it lies in memory. Its summed axes are together, first or last."""

    source: Atom
    shape: tuple[int, int]
    sums_first: bool


def _matrix(operand: Atom, summed: Sequence[int], function: Function) -> _Matrix:
    """Looks through a transpose, which the product's direction can make up for."""
    axes = list(range(type_of(operand).ndim))
    free, sources = [axis for axis in axes if axis not in summed], [(operand, axes)]
    if transpose := function.producer_of(operand, "transpose"):
        sources.insert(0, (transpose.invars[0], transpose.params["permutation"]))
    for source, order in sources:
        for first, last in ((free, summed), (summed, free)):
            if [order[axis] for axis in (*first, *last)] == axes:
                shape = type_of(source).shape
                sizes = math.prod(shape[: len(first)]), math.prod(shape[len(first) :])
                return _Matrix(source, sizes, first is summed)
    raise Declined("its summed axes are not together, first or last")


@rule(Op("dot_general"))
def dense(match: Match) -> Replacement | None:
    products.check_plain_product(match.equation)
    if resize.is_resampling(match):
        return None
    function, summed = match.function, match.params["dimension_numbers"][0]
    left, right = map(_matrix, match.equation.invars, summed, [function] * 2)
    if left.sums_first != right.sums_first:
        wrt, swapped = "dy", left.sums_first
    else:
        users = function.users_of(match.result)
        swapped = all(user and user.primitive.name == "transpose" for user in users)
        wrt = "w" if left.sums_first else "x"
    data, other = (right, left) if swapped else (left, right)
    is_large = cost_model.is_large_product(*data.shape, other.shape[other.sums_first])
    require(is_large, cost_model.TOO_SMALL)
    return match.replace(
        _product,
        left.source,
        right.source,
        matrices=(left.shape, right.shape),
        wrt=wrt,
        samples=math.gcd(data.shape[0], *type_of(data.source).shape[:1]),
        swapped=swapped,
        shape=type_of(match.result).shape,
        dtype=type_of(match.result).dtype,
    )
