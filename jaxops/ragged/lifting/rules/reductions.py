"""Lifting rules for sums, maxima and minima, over channels or over space."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxops._core import pixels
from jaxops._core.accumulate import wide_type
from jaxops._core.parameters import Bounds
from jaxops._graph.rewriting import require
from jaxops.primitives.image_max import image_max_p
from jaxops.primitives.resize import image_sum
from jaxops.ragged.lifting import symbols
from jaxops.ragged.lifting.batch import Batch, Value, zero_unless
from jaxops.ragged.lifting.gather import has_kernels
from jaxops.ragged.lifting.matching import RaggedMatch, rule
from jaxops.ragged.lifting.rules.pixelwise import each_pixel, is_spatial
from jaxops.ragged.lifting.symbols import Shape

_KINDS = {
    "reduce_sum": "sum",
    "reduce_max": "max",
    "reduce_min": "min",
    "reduce_or": "max",
    "reduce_and": "min",
}


def _of_each_sample(batch: Batch, x: Value, kind: str, terms: jax.Array) -> jax.Array:
    """`terms` is `(rows, values, channels)`, and the result `(B, channels)`."""
    grid, (rows, count, channels) = batch.grid(x.shape), terms.shape
    areas = grid.areas
    if kind == "sum":
        flat = terms.reshape(1, rows, count * channels)
        sums = image_sum(flat, areas, bounds=Bounds(rows), implementation=None)
        return sums.reshape(batch.capacities.count, count, channels).sum(1)
    # In one step, so that all equal extremes share the gradient equally.
    flat, sign = terms.reshape(1, rows * count, channels), 1 if kind == "max" else -1
    (largest,) = image_max_p.bind(
        flat if sign > 0 else -flat, areas * count, bounds=Bounds(rows * count), implementation=None
    )
    return sign * largest[0]


def _by_segments(
    batch: Batch, x: Value, kind: str, terms: jax.Array, kept: Sequence[int], shape: Shape
) -> jax.Array:
    """As `_of_each_sample`, with a row for each pixel along the `kept` axes."""
    source, target = batch.grid(x.shape), batch.grid(shape)
    row = batch.flat_index(x.shape, [a for a in symbols.spatial_axes(x.shape) if a in kept])
    row = row.reshape(-1) + pixels.of_image(target.starts, source.pixels.image)
    rows = target.bounds.capacity
    segments = jnp.repeat(jnp.where(source.real, row, rows), terms.shape[1])
    terms = zero_unless(source.real, terms).reshape(len(segments), terms.shape[2])
    if kind == "sum" and jnp.issubdtype(terms.dtype, jnp.floating):
        terms = terms.astype(wide_type(terms))
    reduced = getattr(jax.ops, f"segment_{kind}")(terms, segments, rows + 1)
    return zero_unless(target.real, reduced[:rows])


def reduced(batch: Batch, x: Value, kind: str, axes: Sequence[int]) -> Value:
    """Reduces each sample of x over `axes`, which are dropped and may be spatial.

    `kind` is "sum", "max" or "min". x must vary by sample; see `gather.varying`.
    """
    kept = [axis for axis in range(len(x.shape)) if axis not in axes]
    shape, sizes = tuple(x.shape[axis] for axis in kept), symbols.pixel_shape(x.shape)
    terms = x.data.transpose(0, *(axis + 1 for axis in (*axes, *kept)))
    terms = terms.reshape(len(terms), *(math.prod(sizes[a] for a in part) for part in (axes, kept)))
    if has_kernels(x, x.shape) and not symbols.spatial_axes(shape):
        data = _of_each_sample(batch, x, kind, terms)
    else:
        data = _by_segments(batch, x, kind, terms, kept, shape)
    return batch.value(data.astype(x.dtype).reshape(len(data), *symbols.pixel_shape(shape)), shape)


@rule(*_KINDS, "reduce_prod", "reduce_xor")
def _reduce(match: RaggedMatch) -> Value | list[Value]:
    (x,), axes, name = match.inputs, match.params["axes"], match.equation.primitive.name
    if not is_spatial(x, axes):
        return each_pixel(match)
    is_bitwise = name in ("reduce_or", "reduce_and") and x.dtype != bool
    require(
        name in _KINDS and not is_bitwise,
        "only sums, extremes, `any` and `all` can be taken over space",
    )
    return reduced(match.batch, x, _KINDS[name], axes)
