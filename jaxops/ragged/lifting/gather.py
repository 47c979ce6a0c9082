"""Gathers and broadcasts on a ragged batch, on which the rules for pads and slices are built."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxops._core import checks, pixels
from jaxops._core.parameters import Bounds
from jaxops._framework import placement
from jaxops._graph.rewriting import require
from jaxops._jax.core import ShapedArray
from jaxops.primitives.resize import spread
from jaxops.ragged.lifting import symbols
from jaxops.ragged.lifting.batch import Batch, Value, by_row
from jaxops.ragged.lifting.symbols import Shape


def take(
    batch: Batch,
    x: Value,
    shape: Shape,
    indices: Sequence[jax.Array | int],
    inside: jax.Array | bool = True,
) -> Value:
    """Gathers within each sample: the value of `shape` whose elements are x's at `indices`.

    Args:
      indices: one for each of x's axes. An array broadcasts against the result's data, and is
        usually computed from `batch.position(shape, axis)`. An int instead names the result's axis
        that a fixed axis of x becomes, whole, which is much faster.
      inside: a mask that broadcasts likewise. Where it is False the result is 0, and the indices
        may be out of range.
    """
    grid, rank = batch.grid(shape), len(shape)
    data = x.data if x.varies else jnp.expand_dims(x.data, 0)
    whole = {axis: to for axis, to in enumerate(indices) if isinstance(to, int)}
    fixed = [a for a, n in enumerate(x.shape) if a not in whole and not symbols.is_symbolic(n)]
    rows = len(data) * math.prod(x.shape[axis] for axis in fixed)
    limit = checks.MAX_EXTENT
    require(rows <= limit, f"it indexes {rows} values, past {limit}; split the batch")
    index = jnp.zeros((), jnp.int32)
    for axis in symbols.spatial_axes(x.shape):
        index = index * batch.at_rows(x.shape[axis], shape) + indices[axis]
    if x.varies:
        index += by_row(pixels.of_image(batch.grid(x.shape).starts, grid.pixels.image), rank)
    for axis in fixed:
        index = index * x.shape[axis] + indices[axis]
    sources, targets = ([axis + 1 for axis in axes] for axes in (whole, whole.values()))
    outer = [
        1 if i in targets else n
        for i, n in enumerate((len(grid.real), *symbols.pixel_shape(shape)))
    ]
    index, wanted = (
        jnp.squeeze(jnp.broadcast_to(a, outer), targets)
        for a in (index, inside & by_row(grid.real, rank))
    )
    last = range(-len(whole), 0)
    data = jnp.moveaxis(data, sources, last).reshape(rows, *(x.shape[axis] for axis in whole))
    return batch.value(jnp.moveaxis(pixels.take_rows(data, index, wanted), last, targets), shape)


def follow(batch: Batch, x: Value, axis: int, shape: Shape, to: int) -> jax.Array | int:
    """The index, for `take`, of an axis of x that becomes the result's axis `to` unchanged."""
    return batch.position(shape, to) if symbols.is_symbolic(x.shape[axis]) else to


def _spread(batch: Batch, x: Value, shape: Shape) -> jax.Array:
    """Repeats each sample's one row for all of its pixels."""
    grid, flat = batch.grid(shape), x.data.reshape(1, len(x.data), math.prod(x.shape))
    rows = spread(flat, grid.areas, bounds=Bounds(grid.bounds.capacity), implementation=None)
    return rows.reshape(grid.bounds.capacity, *x.shape)


def has_kernels(x: Value, shape: Shape) -> bool:
    """Whether the per-sample kernels serve x's type on the rows of `shape`."""
    return x.dtype in checks.FLOAT_TYPES and 1 <= len(symbols.spatial_axes(shape)) <= 3


def on_rows_of(batch: Batch, x: Value, shape: Shape) -> jax.Array:
    """x's data, repeated to the rows of `shape`. x has the same symbolic sizes, or none."""
    if not x.varies:
        return batch.at_every_row(x.data, shape)
    own = symbols.spatial_sizes(x.shape)
    if own == symbols.spatial_sizes(shape):
        return x.data
    require(not own, "its operands have different sizes in space")
    if has_kernels(x, shape):
        return _spread(batch, x, shape)
    return x.data[jnp.minimum(batch.grid(shape).pixels.image, len(x.data) - 1)]


def broadcast(batch: Batch, x: Value, shape: Shape, axes: Sequence[int]) -> Value:
    """As `lax.broadcast_in_dim`."""
    pixel_shape, places = symbols.pixel_shape(shape), (0, *(axis + 1 for axis in axes))

    def widened(data: jax.Array) -> jax.Array:
        return jax.lax.broadcast_in_dim(data, (len(data), *pixel_shape), places)

    if x.varies and not symbols.spatial_axes(x.shape) and has_kernels(x, shape):
        # In this order the gradient sums over pixels first, which a loop does as it goes.
        return Value(_spread(batch, Value(widened(x.data), pixel_shape), shape), shape)
    if symbols.spatial_sizes(x.shape) in ((), symbols.spatial_sizes(shape)):
        return Value(widened(on_rows_of(batch, x, shape)), shape)
    narrow = [n if symbols.is_symbolic(n) else 1 for n in shape]
    for size, to in zip(x.shape, axes, strict=True):
        narrow[to] = narrow[to] if symbols.is_symbolic(narrow[to]) else size
    indices = [follow(batch, x, axis, tuple(narrow), to) for axis, to in enumerate(axes)]
    return broadcast(batch, take(batch, x, tuple(narrow), indices), shape, range(len(shape)))


def varying(batch: Batch, x: Value) -> Value:
    """x with rows of its own, if it was shared by all samples."""
    return x if x.varies else Value(batch.at_every_row(x.data, x.shape), x.shape)


def zeros(batch: Batch, like: ShapedArray) -> Value:
    """For one sample's type. In a `shard_map` it varies by device as that and the sizes do."""
    shape = batch.grid(like.shape).bounds.capacity, *symbols.pixel_shape(like.shape)
    axes = like.manual_axis_type.varying | jax.typeof(batch.present).manual_axis_type.varying
    return Value(placement.vary(jnp.zeros(shape, like.dtype), axes), like.shape)
