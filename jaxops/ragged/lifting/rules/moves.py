"""Lifting rules for data movement: reshapes, transposes, broadcasts, slices, pads and the like."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._core import formulas
from jaxops._core.parameters import Bounds
from jaxops._core.rows import resize_rows
from jaxops.ragged.lifting import symbols
from jaxops.ragged.lifting.batch import Batch, Value
from jaxops.ragged.lifting.gather import broadcast, follow, take
from jaxops.ragged.lifting.matching import RaggedMatch, rule
from jaxops.ragged.lifting.rules.pixelwise import each_pixel, is_spatial
from jaxops.ragged.lifting.symbols import Shape, Size


def moved(
    batch: Batch,
    x: Value,
    shape: Shape,
    indices: Mapping[int, jax.Array],
    inside: jax.Array | bool = True,
) -> Value:
    """The value of `shape` that reads x at `indices` along some axes, and keeps the others.

    `indices` maps an axis to the position to read, and the result is 0 where it is not `inside`, as
    for `take`. To drop the first line: `moved(batch, x, shape, {0: batch.position(shape, 0) + 1})`.
    """
    every = [
        indices[a] if a in indices else follow(batch, x, a, shape, a) for a in range(len(shape))
    ]
    return take(batch, x, shape, every, inside)


@rule("broadcast_in_dim")
def _broadcast(match: RaggedMatch) -> Value:
    return broadcast(
        match.batch, match.inputs[0], match.shape, match.params["broadcast_dimensions"]
    )


@rule("iota")
def _iota(match: RaggedMatch) -> Value:
    position = match.batch.position(match.shape, match.params["dimension"]).astype(match.dtype)
    rows = match.batch.grid(match.shape).bounds.capacity
    return Value(jnp.broadcast_to(position, (rows, *symbols.pixel_shape(match.shape))), match.shape)


def transposed(batch: Batch, x: Value, order: Sequence[int]) -> Value:
    shape = tuple(x.shape[axis] for axis in order)
    spatial = [axis for axis in order if symbols.is_symbolic(x.shape[axis])]
    if spatial == sorted(spatial):
        return Value(x.data.transpose(0, *(axis + 1 for axis in order)), shape)
    places = enumerate(np.argsort(order).tolist())
    return take(batch, x, shape, [follow(batch, x, axis, shape, to) for axis, to in places])


@rule("transpose")
def _transpose(match: RaggedMatch) -> Value:
    return transposed(match.batch, match.inputs[0], match.params["permutation"])


def _keeps_rows(old: Shape, new: Shape) -> bool:
    """Whether a reshape leaves each pixel in its row, as `(h, w, C)` to `(h * w, C)` does."""
    runs, new_runs = symbols.fixed_runs(old), symbols.fixed_runs(new)
    if symbols.spatial_sizes(old) == symbols.spatial_sizes(new):
        return runs == new_runs
    has_same_ends = (runs[0], runs[-1]) == (new_runs[0], new_runs[-1])
    return has_same_ends and not {*runs[1:-1], *new_runs[1:-1]} - {1}


def _regrouped(batch: Batch, x: Value, shape: Shape) -> Value:
    """A reshape as a gather by flat index. Trailing axes that do not change are copied whole."""
    kept = 0
    for old, new in zip(x.shape[::-1], shape[::-1], strict=False):
        if symbols.is_symbolic(new) or old != new:
            break
        kept += 1
    flat = batch.flat_index(shape, range(len(shape) - kept))
    indices: list[jax.Array | int] = list(range(len(shape) - kept, len(shape)))
    for size in reversed(x.shape[: len(x.shape) - kept]):
        flat, index = jnp.divmod(flat, jnp.maximum(batch.at_rows(size, shape), 1))
        indices.insert(0, index)
    return take(batch, x, shape, indices)


@rule("reshape")
def _reshape(match: RaggedMatch) -> Value:
    (x,), batch, shape = match.inputs, match.batch, match.shape
    if match.params["dimensions"] is not None:
        x = transposed(batch, x, match.params["dimensions"])
    if not _keeps_rows(x.shape, shape):
        keeps_rank = len(symbols.spatial_axes(shape)) == len(symbols.spatial_axes(x.shape))
        if symbols.flattens(x.shape, shape) or not keeps_rank:
            batch.capacities.require_detours()
        return _regrouped(batch, x, shape)
    sizes, capacities = symbols.spatial_sizes(shape), batch.capacities
    if any(len(formulas.names_in(size)) > 1 for size in sizes):
        bounds = Bounds(len(x.data), capacities.extents(sizes))
        capacities.bounds.setdefault(capacities.representative(sizes), bounds)
    flat = x.data.reshape(len(x.data), math.prod(symbols.pixel_shape(shape)))
    rows = resize_rows(flat, capacities.bounds_of(sizes).capacity)
    return Value(rows.reshape(len(rows), *symbols.pixel_shape(shape)), shape)


def window_of(
    batch: Batch,
    x: Value,
    shape: Shape,
    starts: Mapping[int, jax.Array | int],
    steps: Sequence[int],
) -> Value:
    indices = {a: start + steps[a] * batch.position(shape, a) for a, start in starts.items()}
    return moved(batch, x, shape, indices)


@rule("slice")
def _slice(match: RaggedMatch) -> Value | list[Value]:
    (x,), batch, shape = match.inputs, match.batch, match.shape
    starts, steps = match.params["start_indices"], match.params["strides"] or (1,) * len(shape)
    cut = [axis for axis, size in enumerate(shape) if size != x.shape[axis]]
    if not is_spatial(x, cut) and symbols.spatial_sizes(shape) == symbols.spatial_sizes(x.shape):
        return each_pixel(match, limit_indices=symbols.pixel_shape(match.params["limit_indices"]))
    return window_of(batch, x, shape, {a: batch.at_rows(starts[a], shape) for a in cut}, steps)


@rule("split")
def _split(match: RaggedMatch) -> list[Value]:
    (x,), batch, axis = match.inputs, match.batch, match.params["axis"]
    if not is_spatial(x, [axis]):
        return each_pixel(match)
    starts = itertools.accumulate(match.params["sizes"], initial=0)
    return [
        window_of(batch, x, shape, {axis: batch.at_rows(start, shape)}, (1,) * len(shape))
        for shape, start in zip(match.shapes, starts, strict=False)
    ]


@rule("rev")
def _reverse(match: RaggedMatch) -> Value | list[Value]:
    (x,), batch, shape, axes = match.inputs, match.batch, match.shape, match.params["dimensions"]
    if not is_spatial(x, axes):
        return each_pixel(match)
    ends = {axis: batch.at_rows(shape[axis] - 1, shape) for axis in axes}
    return window_of(batch, x, shape, ends, (-1,) * len(shape))


@rule("tile")
def _tile(match: RaggedMatch) -> Value | list[Value]:
    (x,), batch, shape = match.inputs, match.batch, match.shape
    axes = [axis for axis, count in enumerate(match.params["reps"]) if count != 1]
    if not symbols.spatial_axes(tuple(shape[axis] for axis in axes)):
        return each_pixel(match)
    periods = {axis: jnp.maximum(batch.at_rows(x.shape[axis], shape), 1) for axis in axes}
    return moved(batch, x, shape, {a: batch.position(shape, a) % n for a, n in periods.items()})


def placed(
    batch: Batch, x: Value, shape: Shape, places: Mapping[int, tuple[Any, int]], other: jax.Array
) -> Value:
    """Writes x over `other`, the data of a `shape` value.

    `places` maps axes to a start, which is a size or an array as from `at_rows`, and a step.
    """
    indices, inside = {}, jnp.ones((), bool)
    for axis, (start, step) in places.items():
        indices[axis], between = jnp.divmod(
            batch.position(shape, axis) - batch.at_rows(start, shape), step
        )
        inside &= (
            (between == 0)
            & (indices[axis] >= 0)
            & (indices[axis] < batch.at_rows(x.shape[axis], shape))
        )
    return Value(jnp.where(inside, moved(batch, x, shape, indices, inside).data, other), shape)


def padded(batch: Batch, x: Value, fill: Value, amounts: Sequence[tuple[Size, Size, int]]) -> Value:
    """As `lax.pad`."""
    shape = tuple(
        low + high + size + (size - 1) * gap
        for size, (low, high, gap) in zip(x.shape, amounts, strict=True)
    )
    places = {
        a: (low, gap + 1)
        for a, (low, high, gap) in enumerate(amounts)
        if (low, high, gap) != (0, 0, 0)
    }
    return placed(batch, x, shape, places, broadcast(batch, fill, shape, ()).data)


@rule("pad")
def _pad(match: RaggedMatch) -> Value | list[Value]:
    (x, fill), amounts = match.inputs, match.params["padding_config"]
    changed = [axis for axis, amount in enumerate(amounts) if tuple(amount) != (0, 0, 0)]
    if not is_spatial(x, changed) and not any(map(symbols.spatial_axes, amounts)):
        return each_pixel(match)
    return padded(match.batch, x, fill, amounts)


@rule("concatenate")
def _concatenate(match: RaggedMatch) -> Value | list[Value]:
    batch, shape, axis = match.batch, match.shape, match.params["dimension"]
    if not any(is_spatial(x, [axis]) for x in match.inputs):
        return each_pixel(match)
    data, start = jnp.zeros((), match.dtype), 0
    for x in match.inputs:
        data = placed(batch, x, shape, {axis: (start, 1)}, data).data
        start += x.shape[axis]
    return Value(data, shape)
