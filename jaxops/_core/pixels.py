"""Index arithmetic between the rows of a ragged batch and its images, in plain JAX."""

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

# Each image's size along one axis. Concrete ones may be NumPy's.
Sizes = jax.Array | np.ndarray
MaxSize = tuple[int, ...] | None


class Pixels(NamedTuple):
    """Where each row of a ragged batch lies. Spare rows have `image == B`."""

    image: jax.Array
    coordinates: tuple[jax.Array, ...]  # in the image, outermost first
    real: jax.Array


def of_image(values: Sizes, image: jax.Array) -> jax.Array:
    """`values[image]`, and 0 for the spare rows' image."""
    return jnp.append(values, 0)[image]


def areas(sizes: Sequence[Sizes]) -> Any:
    """Each image's number of pixels, as the same kind of array as the sizes."""
    return functools.reduce(operator.mul, sizes)


def offsets(sizes: Sequence[Sizes]) -> jax.Array:
    """The first row of each image."""
    counts = jnp.asarray(areas(sizes))
    return jnp.cumsum(counts, counts.ndim - 1, counts.dtype) - counts


def locate(sizes: Sequence[Sizes], capacity: int) -> Pixels:
    starts = offsets(sizes)
    # Counting the images that end at or before a row is one pass; a search would be log B.
    ends = jnp.zeros(capacity + 1, jnp.int32).at[starts + areas(sizes)].add(1, mode="drop")
    image = jnp.cumsum(ends[:capacity], dtype=jnp.int32)
    within = jnp.arange(capacity, dtype=jnp.int32) - of_image(starts, image)
    inner: list[jax.Array] = []
    for size in sizes[:0:-1]:
        within, coordinate = jnp.divmod(within, jnp.maximum(of_image(size, image), 1))
        inner.insert(0, coordinate)
    return Pixels(image, (within, *inner), image < len(starts))


def row_within(coordinates: Sequence[Any], size: Sequence[Any]) -> Any:
    """The row at these coordinates, counted from the first of an image of this size."""
    row = coordinates[0]
    for coordinate, extent in zip(coordinates[1:], size[1:], strict=True):
        row = row * extent + coordinate
    return row


def real_rows(sizes: Sequence[Sizes], capacity: int) -> jax.Array:
    """True at the rows that hold a pixel. The sizes may have leading axes."""
    pixels = jnp.sum(areas(sizes), -1, keepdims=True)
    return jax.lax.broadcast_to_rank(jnp.arange(capacity, dtype=jnp.int32), pixels.ndim) < pixels


def sizes_fit(sizes: Sequence[Sizes], capacity: int, max_size: MaxSize = None) -> jax.Array:
    """Whether the sizes keep their bounds, with no product or sum wrapping around."""
    first, *inner = arrays = [jnp.asarray(size) for size in sizes]
    room, empty = capacity, first == 0
    for size in inner:
        room, empty = room // jnp.maximum(size, 1), empty | (size == 0)  # type: ignore[assignment]
    fit = empty | (first <= room)
    # Each area is now at most the capacity, so a sum cannot wrap 32 bits without first
    # stopping above the capacity.
    fit &= jnp.cumsum(areas(arrays).astype(jnp.uint32)) <= jnp.uint32(capacity)
    for axis, size in enumerate(arrays):
        fit &= size >= 0 if max_size is None else (size >= 0) & (size <= max_size[axis])
    return jnp.all(fit)


def nan_unless(valid: jax.Array | bool, values: jax.Array) -> jax.Array:
    """Traced sizes cannot raise in plain JAX, so bad ones turn results and gradients to NaN."""
    if not jnp.issubdtype(values.dtype, jnp.inexact):
        return values
    # With no NaN written out, `jax.debug_nans` sees one only if the sizes are bad.
    return values * jnp.sqrt(jnp.where(valid, 1, -1).astype(jnp.float32)).astype(values.dtype)


def take_rows(data: jax.Array, index: jax.Array, wanted: jax.Array) -> jax.Array:
    """`data[index]` where wanted, and exact zeros elsewhere, whatever the other rows hold."""
    if not len(data):
        return jnp.zeros((*index.shape, *data.shape[1:]), data.dtype)
    # Every index stays in range, or `checkify` would report it.
    rows = data.at[jnp.where(wanted, index, 0)].get(mode="clip")
    wanted = jnp.expand_dims(wanted, range(wanted.ndim, rows.ndim))
    return jnp.where(wanted, rows, jnp.zeros((), data.dtype))


def to_padded(data: jax.Array, sizes: Sequence[Sizes], extents: Sequence[int]) -> jax.Array:
    """`(B, *extents, ...)`, with each image in the first corner and zeros elsewhere."""
    shape = (len(sizes[0]), *extents)
    starts, *own = (jax.lax.broadcast_in_dim(a, shape, (0,)) for a in (offsets(sizes), *sizes))
    at = [jax.lax.broadcasted_iota(jnp.int32, shape, axis + 1) for axis in range(len(sizes))]
    inside = functools.reduce(operator.and_, map(operator.lt, at, own))
    return take_rows(data, starts + row_within(at, own), inside)


def from_padded(batch: jax.Array, sizes: Sequence[Sizes], capacity: int) -> jax.Array:
    """The reverse of `to_padded`, with zeros in the spare rows."""
    at, axes = locate(sizes, capacity), 1 + len(sizes)
    source = row_within((at.image, *at.coordinates), batch.shape[:axes])
    return take_rows(jax.lax.collapse(batch, 0, axes), source, at.real)
