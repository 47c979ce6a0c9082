"""The padded form of a `Value`: converts to and from it, and keeps its padding out of the results.

Padding may hold anything. So it is filled before whatever would mix it into real values, and its
gradient is cleared after whatever spreads real values into it.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._core import checks, pixels
from jaxops._core.parameters import PaddedView
from jaxops._graph.rewriting import require
from jaxops._jax.core import Primitive
from jaxops.primitives.padded_view import fill_padding_p, from_padded_p, to_padded_p
from jaxops.ragged.lifting import gather, symbols
from jaxops.ragged.lifting.batch import Batch, Value, by_row
from jaxops.ragged.lifting.symbols import Shape
from jaxops.reference import padded_view as reference


def _call(primitive: Primitive, data: jax.Array, sizes: Sequence[jax.Array], **params: Any) -> Any:
    (y,) = primitive.bind(data.reshape(1, *data.shape), *sizes, implementation=None, **params)
    return y.reshape(y.shape[1:])


def _convert(primitive: Primitive, batch: Batch, x: Value, data: jax.Array, op: str) -> jax.Array:
    require(not jnp.issubdtype(x.dtype, jax.dtypes.extended), f"{x.dtype} cannot be padded")
    sizes = symbols.spatial_sizes(x.shape)
    extents, count = batch.capacities.extents(sizes), batch.capacities.count
    require(
        (rows := count * math.prod(extents)) <= checks.MAX_EXTENT,
        f"it pads the samples to {rows} positions, past {checks.MAX_EXTENT}; give x a smaller "
        "max_size",
    )
    reason = f"`{op}` sees each sample padded to {extents}"
    view = PaddedView(batch.grid(x.shape).bounds.capacity, extents, reason)
    return _call(primitive, data, list(map(batch.lengths, sizes)), view=view)


def _spatial_first(shape: Shape) -> list[int]:
    order = sorted(range(len(shape)), key=lambda axis: not symbols.is_symbolic(shape[axis]))
    return [0, *(axis + 1 for axis in order)]


def varying(batch: Batch, x: Value) -> Value:
    """x with an entry for each sample, or rows of its own, in the form that it has."""
    if x.is_padded and not x.varies:
        return broadcast(batch, x, x.shape, range(len(x.shape)), varies=True)
    return gather.varying(batch, x)


def in_form(batch: Batch, x: Value, is_padded: bool, op: str) -> Value:
    """x padded, or in rows. `explain` blames the padding on `op`."""
    if x.is_padded == is_padded or not symbols.spatial_axes(x.shape):
        return x
    order = _spatial_first(x.shape)
    if is_padded:
        rows = x.data.reshape(len(x.data), *(n for n in x.shape if not symbols.is_symbolic(n)))
        data = _convert(to_padded_p, batch, x, rows, op).transpose(np.argsort(order))
        return Value(data, x.shape, is_padded=True, has_zero_padding=True)
    whole = x.data if x.varies else jax.lax.broadcast(x.data, [batch.capacities.count])
    rows = _convert(from_padded_p, batch, x, whole.transpose(order), op)
    return Value(rows.reshape(len(rows), *symbols.pixel_shape(x.shape)), x.shape)


def value(batch: Batch, data: jax.Array, shape: Shape, varies: bool = True) -> Value:
    """Makes a padded `Value`, or the usual kind if the shape is fixed."""
    if symbols.spatial_axes(shape):
        return Value(data, shape, varies, is_padded=True)
    return batch.value(data, shape) if varies else Value.shared(data)


def _lengths(batch: Batch, shape: Shape) -> tuple[list[jax.Array], tuple[int, ...]]:
    axes = symbols.spatial_axes(shape)
    return [batch.lengths(shape[axis]) for axis in axes], tuple(axis + 1 for axis in axes)


def is_real(batch: Batch, shape: Shape) -> jax.Array:
    """False in the padding. It broadcasts against the data of a padded value of this shape."""
    lengths, axes = _lengths(batch, shape)
    whole = batch.capacities.count, *batch.capacities.extents(shape)
    return reference.is_real(whole, [each[0] for each in lengths], axes)


def _fill(
    axes: tuple[int, ...], is_plain: bool, fill: Any, lengths: Sequence[jax.Array], data: jax.Array
) -> jax.Array:
    if is_plain:
        return reference.fill_padding(data, *(n[0] for n in lengths), axes=axes, fill=fill)
    return _call(fill_padding_p, data, lengths, axes=axes, fill=fill)


def _filler(batch: Batch, shape: Shape, fill: Any) -> tuple[Any, list[jax.Array]]:
    """A score loop skips a sample with no keys, so a size that can be 0 gets a plain mask."""
    lengths, axes = _lengths(batch, shape)
    is_plain = any(map(batch.capacities.can_be_zero, symbols.spatial_sizes(shape)))
    return functools.partial(_fill, axes, is_plain, fill), lengths


def filled(batch: Batch, x: Value, fill: Any) -> Value:
    """A padded x, with the number `fill` in all its padding."""
    if not x.is_padded or (fill == 0 and x.has_zero_padding):
        return x
    data = x.data if x.varies else jax.lax.broadcast(x.data, [batch.capacities.count])
    apply, lengths = _filler(batch, x.shape, fill)
    return Value(apply(lengths, data), x.shape, is_padded=True)


def _zero_beyond_all(axes: tuple[int, ...], lengths: Sequence[jax.Array], data: jax.Array) -> Any:
    """For an array that the samples share."""
    whole = lengths[0].size, *data.shape
    return jnp.where(reference.is_real(whole, [n[0] for n in lengths], axes).any(0), data, 0)


def guarded(batch: Batch, x: Value) -> Value:
    """x, with no gradient from its padding, which would be NaN wherever the padding makes one."""
    if not x.is_padded:
        return x
    clear, lengths = _filler(batch, x.shape, 0)
    if not x.varies:
        clear = functools.partial(_zero_beyond_all, _lengths(batch, x.shape)[1])
    return dataclasses.replace(x, data=batch.masking_gradient(lengths, x.data, clear))


def settled(batch: Batch, x: Value, op: str) -> Value:
    """A padded result, back in rows unless it pairs positions."""
    is_paired = batch.capacities.is_paired(x.shape)
    return guarded(batch, x) if is_paired else in_form(batch, x, False, op)


def broadcast(batch: Batch, x: Value, shape: Shape, axes: Sequence[int], varies: bool) -> Value:
    """As `lax.broadcast_in_dim`, for a padded or a fixed x. `varies` is true of the result."""
    whole = (*[batch.capacities.count] * varies, *batch.capacities.extents(shape))
    places = [*[0] * x.varies, *(axis + varies for axis in axes)]
    y = Value(jax.lax.broadcast_in_dim(x.data, whole, places), shape, varies, is_padded=True)
    before, after = (len(symbols.spatial_axes(each)) for each in (x.shape, shape))
    return guarded(batch, y) if varies > x.varies or after > before else y


def where(batch: Batch, chosen: jax.Array, x: Value, other: Value) -> Value:
    """x in the `chosen` samples, else `other`. Both vary, and have the same form."""
    if symbols.spatial_axes(x.shape) and not x.is_padded:
        chosen = pixels.of_image(chosen, batch.grid(x.shape).pixels.image).astype(bool)
    data = jnp.where(by_row(chosen, len(x.shape)), x.data, other.data)
    return Value(data, x.shape, is_padded=x.is_padded)
