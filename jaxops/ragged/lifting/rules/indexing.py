"""Lifting rules for `gather` and `dynamic_slice`, whose indices are computed at run time."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxops.ragged.lifting import symbols
from jaxops.ragged.lifting.batch import Batch, Value, by_row
from jaxops.ragged.lifting.gather import broadcast, take
from jaxops.ragged.lifting.matching import RaggedMatch, rule
from jaxops.ragged.lifting.rules.moves import window_of
from jaxops.ragged.lifting.rules.pixelwise import each_pixel
from jaxops.ragged.lifting.symbols import Shape


def _indices_at_rows(batch: Batch, indices: Value, shape: Shape, axes: list[int]) -> jax.Array:
    """`axes` are those of `shape` that the indices' own become. Their last axis stays last."""
    narrow = (
        *(n if a in axes or symbols.is_symbolic(n) else 1 for a, n in enumerate(shape)),
        indices.shape[-1],
    )
    return broadcast(batch, indices, narrow, [*axes, len(shape)]).data


def as_int32(index: jax.Array) -> jax.Array:
    if index.dtype.itemsize >= 4:
        limits = jnp.iinfo(jnp.int32)
        index = jnp.clip(index, max(limits.min, jnp.iinfo(index.dtype).min), limits.max)
    return index.astype(jnp.int32)


def _keeps_pixels(x: Value, window: Shape, shape: Shape) -> bool:
    sizes = symbols.spatial_sizes(x.shape)
    whole = all(window[axis] == x.shape[axis] for axis in symbols.spatial_axes(x.shape))
    return whole and sizes == symbols.spatial_sizes(shape)


def clamped_starts(
    batch: Batch, starts: Sequence[Value], whole: Shape, window: Shape, shape: Shape
) -> dict[int, jax.Array]:
    """Along each axis that the window cuts, its start at the rows of `shape`."""
    narrow = tuple(size if symbols.is_symbolic(size) else 1 for size in shape)
    return {
        axis: jnp.clip(
            as_int32(broadcast(batch, start, narrow, ()).data),
            0,
            batch.at_rows(whole[axis] - window[axis], shape),
        )
        for axis, start in enumerate(starts)
        if window[axis] != whole[axis]
    }


@rule("dynamic_slice")
def _dynamic_slice(match: RaggedMatch) -> Value | list[Value]:
    (x, *starts), batch, shape = match.inputs, match.batch, match.shape
    if _keeps_pixels(x, shape, shape):
        for axis in symbols.spatial_axes(shape):  # these can only be 0
            match.inputs[axis + 1] = Value.shared(jnp.zeros((), starts[axis].dtype))
        return each_pixel(match, slice_sizes=symbols.pixel_shape(shape))
    return window_of(
        batch, x, shape, clamped_starts(batch, starts, x.shape, shape, shape), (1,) * len(shape)
    )


@rule("gather")
def _gather(match: RaggedMatch) -> Value | list[Value]:
    (x, indices), batch, shape = match.inputs, match.batch, match.shape
    numbers, window = match.params["dimension_numbers"], match.params["slice_sizes"]
    if not symbols.spatial_axes(indices.shape) and _keeps_pixels(x, window, shape):
        return each_pixel(match, slice_sizes=symbols.pixel_shape(window))
    looked_up = [axis for axis in range(len(shape)) if axis not in numbers.offset_dims]
    starts = as_int32(_indices_at_rows(batch, indices, shape, looked_up))
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    sliced = (axis for axis in range(len(x.shape)) if axis not in dropped)
    offset_axis = dict(zip(sliced, numbers.offset_dims, strict=True))
    paired = (looked_up[axis] for axis in numbers.start_indices_batching_dims)
    follows = offset_axis | dict(zip(numbers.operand_batching_dims, paired, strict=True))
    places: list[jax.Array | int] = []
    inside = jnp.ones((), bool)
    for axis, size in enumerate(x.shape):
        place = (
            batch.position(shape, follows[axis]) if axis in follows else jnp.zeros((), jnp.int32)
        )
        if axis in numbers.start_index_map:
            start = starts[..., numbers.start_index_map.index(axis)]
            clamped = jnp.clip(start, 0, batch.at_rows(size - window[axis], shape))
            places.append(place + clamped)
            inside &= clamped == start
        else:
            is_whole = (
                axis in offset_axis and not symbols.is_symbolic(size) and window[axis] == size
            )
            places.append(offset_axis[axis] if is_whole else place)
    result = take(batch, x, shape, places)
    if match.params["mode"] != jax.lax.GatherScatterMode.FILL_OR_DROP:
        return result
    fill = jnp.asarray(match.params["fill_value"], match.dtype)
    # Spare rows stay 0, since `debug_nans` would report their fill.
    spare = by_row(~batch.grid(shape).real, len(shape))
    return Value(jnp.where(inside | spare, result.data, fill), shape)
