"""The lifting rule for `dot_general`: dense layers over channels, and other products."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._calling.running import bare
from jaxops._core import checks, pixels
from jaxops._graph.rewriting import require
from jaxops.lod import unchecked
from jaxops.ops.conv import conv
from jaxops.ragged.lifting import symbols
from jaxops.ragged.lifting.batch import Value
from jaxops.ragged.lifting.gather import on_rows_of
from jaxops.ragged.lifting.matching import RaggedMatch, rule
from jaxops.ragged.lifting.rules.pixelwise import each_pixel, is_spatial
from jaxops.ragged.lifting.rules.reductions import reduced


def _dense(match: RaggedMatch, side: int) -> Value:
    """A dense layer, whose operand number `side` has the pixels.

    It runs as a 1x1 convolution of one long sequence, whose time and kernel gradient leave the
    spare rows out.
    """
    x, weights = match.inputs[side], match.inputs[1 - side]
    summed, weights_summed = match.params["dimension_numbers"][0][:: 1 - 2 * side]
    data = jnp.moveaxis(x.data, [axis + 1 for axis in summed], range(-len(summed), 0))
    kernel = jnp.moveaxis(weights.data, weights_summed, range(len(summed)))
    leading, outputs = data.shape[: data.ndim - len(summed)], kernel.shape[len(summed) :]
    depth, rows = math.prod(kernel.shape[: len(summed)]), math.prod(leading)
    length = pixels.areas(match.batch.grid(x.shape).sizes).sum(keepdims=True, dtype=np.int32)
    clip = unchecked(
        data.reshape(rows, depth).astype(match.dtype), (length * math.prod(leading[1:]),), None
    )
    kernel = kernel.reshape(1, depth, math.prod(outputs)).astype(match.dtype)
    y = bare(conv)(clip, kernel, capacity=rows, precision=match.params["precision"] or "default")
    data = y.data.reshape(*leading, *outputs)
    if side:
        data = jnp.moveaxis(data, range(-len(outputs), 0), range(1, len(outputs) + 1))
    return Value(data, match.shape)


def _is_dense(match: RaggedMatch) -> bool:
    precision = match.params["precision"]
    return (
        not all(x.varies for x in match.inputs)
        and not match.params["dimension_numbers"][1][0]
        and match.dtype in checks.FLOAT_TYPES
        and all(x.dtype in checks.FLOAT_TYPES and x.data.size for x in match.inputs)
        and all(x.dtype.itemsize <= match.dtype.itemsize for x in match.inputs)
        and (precision is None or isinstance(precision, tuple))
    )


def _require_small(match: RaggedMatch, shape: symbols.Shape, each: int) -> None:
    """For a way that stores so many values for `each` row of `shape`. Padding may take less."""
    capacities, shapes = match.batch.capacities, [match.shape, *(x.shape for x in match.inputs)]
    if_padded = capacities.count * sum(math.prod(capacities.extents(own)) for own in shapes)
    stored = match.batch.grid(shape).bounds.capacity * each
    require(stored <= 2 * if_padded, "it would store a matrix for each position")


@rule("dot_general")
def _product(match: RaggedMatch) -> Value | list[Value]:
    (left, right), (summed, paired) = match.inputs, match.params["dimension_numbers"]
    pairs = dict(zip((*summed[0], *paired[0]), (*summed[1], *paired[1]), strict=True))
    spatial = [symbols.spatial_axes(x.shape) for x in match.inputs]
    is_aligned = not all(spatial) or [pairs.get(axis) for axis in spatial[0]] == spatial[1]
    require(is_aligned, "it pairs positions with other positions")
    if not is_spatial(left, summed[0]):
        if _is_dense(match):
            return _dense(match, int(right.varies))
        matrices = [x.shape for x in match.inputs if x.varies and not symbols.spatial_axes(x.shape)]
        _require_small(match, match.shape, sum(map(math.prod, matrices)))
        return each_pixel(match)
    require(not is_spatial(left, paired[0]), "it sums along only some of the sample's axes")
    _require_small(match, left.shape, math.prod(match.shape))
    (terms,) = jax.vmap(match.bind)(left.data, on_rows_of(match.batch, right, left.shape))
    sizes = symbols.spatial_sizes(left.shape)
    terms = jnp.expand_dims(terms, range(1, len(sizes) + 1))
    return reduced(match.batch, Value(terms, (*sizes, *match.shape)), "sum", range(len(sizes)))
