"""Lifting rules for data movement: reshapes, transposes, broadcasts, slices, pads and the like."""

import itertools
import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._core.parameters import Bounds
from jaxops._graph.rewriting import require
from jaxops.ragged.lifting import symbols
from jaxops.ragged.lifting.batch import Batch, Value
from jaxops.ragged.lifting.gather import broadcast, follow, take
from jaxops.ragged.lifting.interpreter import RaggedMatch, rule
from jaxops.ragged.lifting.refusal import FLATTENS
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


def _fixed_runs(shape: Shape) -> list[int]:
    """The number of values before, between and after the symbolic axes."""
    cuts = [-1, *symbols.spatial_axes(shape), len(shape)]
    return [math.prod(shape[start + 1 : stop]) for start, stop in itertools.pairwise(cuts)]


def _keeps_rows(batch: Batch, old: Shape, new: Shape) -> bool:
    """Whether a reshape leaves each pixel in its row, as `(h, w, C)` to `(h * w, C)` does."""
    before, after = symbols.spatial_sizes(old), symbols.spatial_sizes(new)
    runs, new_runs = _fixed_runs(old), _fixed_runs(new)
    if before == after:
        return runs == new_runs
    if (runs[0], runs[-1]) != (new_runs[0], new_runs[-1]) or {*runs[1:-1], *new_runs[1:-1]} - {1}:
        return False
    capacity = batch.capacities.bounds_of(before).capacity
    if any(len(symbols.names_in(size)) > 1 for size in after):
        batch.capacities.bounds.setdefault(after, Bounds(capacity))
    return batch.capacities.bounds_of(after).capacity == capacity


def _regrouped(batch: Batch, x: Value, shape: Shape) -> Value:
    """A reshape as a gather by flat index. Trailing axes that do not change are copied whole."""
    kept = 0
    while not symbols.is_symbolic(shape[-1 - kept]) and shape[-1 - kept] == x.shape[-1 - kept]:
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
    if _keeps_rows(batch, x.shape, shape):
        return Value(x.data.reshape(len(x.data), *symbols.pixel_shape(shape)), shape)
    require(not symbols.flattens(x.shape, shape), FLATTENS)
    keeps_rank = len(symbols.spatial_axes(shape)) == len(symbols.spatial_axes(x.shape))
    require(keeps_rank, "it mixes the sample's axes with each other and with its channels")
    return _regrouped(batch, x, shape)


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


def _placed(
    batch: Batch, x: Value, shape: Shape, places: Mapping[int, tuple[Size, int]], other: jax.Array
) -> Value:
    """Writes x over `other`, the data of a `shape` value. `places` maps axes to start and step."""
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
    return _placed(batch, x, shape, places, broadcast(batch, fill, shape, ()).data)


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
        data = _placed(batch, x, shape, {axis: (start, 1)}, data).data
        start += x.shape[axis]
    return Value(data, shape)
