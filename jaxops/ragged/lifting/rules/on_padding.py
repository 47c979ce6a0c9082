"""Lifting rules on padded samples, for scores and for whatever has no rule on rows.

A sample is the first corner of its padded array. For most primitives, so is its result, provided
that the padding holds a value that changes nothing. Such a primitive runs at the largest size.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._core import pixels
from jaxops._graph.atoms import ELEMENTWISE
from jaxops._graph.rewriting import require
from jaxops._jax.core import Tracer
from jaxops.ragged.lifting import padded, symbols
from jaxops.ragged.lifting.batch import Value, by_row
from jaxops.ragged.lifting.interpreter import lifted
from jaxops.ragged.lifting.matching import RaggedMatch, padded_rule
from jaxops.ragged.lifting.rules.indexing import as_int32
from jaxops.ragged.lifting.rules.moves import transposed
from jaxops.ragged.lifting.rules.pixelwise import is_spatial

_NOT_A_CORNER = "it moves values by an amount that differs between samples"


def _fitted(array: jax.Array, shape: Sequence[int]) -> jax.Array:
    """Cut or padded at its far ends."""
    if array.shape == tuple(shape):
        return array
    amounts = [(0, new - old, 0) for old, new in zip(array.shape, shape, strict=True)]
    return jax.lax.pad(array, np.zeros((), array.dtype), amounts)


def at_largest(match: RaggedMatch, inputs: Sequence[Value], f: Any = None) -> list[Value]:
    """Maps `f` over the samples. By default that is the equation, at the largest sizes."""
    capacities = match.batch.capacities
    params = {
        name: symbols.substituted(value, capacities.most) for name, value in match.params.items()
    }

    def of_one(*arrays: jax.Array) -> list[jax.Array]:
        results = jax.tree.leaves((f or functools.partial(match.bind, **params))(*arrays))
        return list(map(_fitted, results, map(capacities.extents, match.shapes)))

    axes = [0 if x.varies else None for x in inputs]
    results = (jax.vmap(of_one, axes) if 0 in axes else of_one)(*(x.data for x in inputs))
    pairs = zip(results, match.shapes, strict=True)
    return [padded.value(match.batch, data, shape, 0 in axes) for data, shape in pairs]


def _mixing(match: RaggedMatch, inputs: Sequence[Value], f: Any = None) -> list[Value]:
    """For an equation that may put real values in the padding."""
    return [padded.guarded(match.batch, y) for y in at_largest(match, inputs, f)]


def _neutral(kind: str, dtype: Any) -> Any:
    """The value that a reduction of this kind ignores."""
    if kind in ("sum", "or", "xor", "prod"):
        return int(kind == "prod")
    if kind == "and":
        return (~np.zeros((), dtype)).item()
    is_largest = kind == "min"
    if dtype == np.bool_:
        return is_largest
    if jnp.issubdtype(dtype, jnp.integer):
        return jnp.iinfo(dtype).max if is_largest else jnp.iinfo(dtype).min
    largest = np.inf if np.isinf(np.array(np.inf, dtype)) else float(jnp.finfo(dtype).max)
    return largest if is_largest else -largest


@padded_rule(*ELEMENTWISE, "threefry2x32")
def _elementwise(match: RaggedMatch) -> list[Value]:
    batch, varies = match.batch, any(x.varies for x in match.inputs)

    def operand(x: Value) -> Any:
        if not x.shape and not isinstance(x.data, Tracer) and not x.varies:
            return x.data
        return padded.broadcast(batch, x, match.shape, range(len(x.shape)), varies).data

    results = match.bind(*map(operand, match.inputs))
    return [padded.value(batch, data, match.shape, varies) for data in results]


@padded_rule("broadcast_in_dim")
def _broadcast(match: RaggedMatch) -> Value:
    (x,), axes = match.inputs, match.params["broadcast_dimensions"]
    return padded.broadcast(match.batch, x, match.shape, axes, x.varies)


@padded_rule("iota", "transpose", "squeeze", "bitcast_convert_type")
def _unchanged(match: RaggedMatch) -> list[Value]:
    return at_largest(match, match.inputs)


@padded_rule("reshape")
def _reshape(match: RaggedMatch) -> list[Value]:
    old, new = (
        (symbols.spatial_sizes(shape), symbols.fixed_runs(shape))
        for shape in (match.inputs[0].shape, match.shape)
    )
    require(old == new and match.params["dimensions"] is None, _NOT_A_CORNER)
    return at_largest(match, match.inputs)


@padded_rule("split", "unstack")
def _split(match: RaggedMatch) -> list[Value]:
    require(not is_spatial(match.inputs[0], [match.params["axis"]]), _NOT_A_CORNER)
    return at_largest(match, match.inputs)


@padded_rule("concatenate", "stack")
def _concatenate(match: RaggedMatch) -> list[Value]:
    axes = [match.params["dimension"]] if "dimension" in match.params else []
    require(not any(is_spatial(x, axes) for x in match.inputs[:-1]), _NOT_A_CORNER)
    return _mixing(match, match.inputs)


@padded_rule("slice")
def _slice(match: RaggedMatch) -> list[Value]:
    starts, steps = match.params["start_indices"], match.params["strides"]
    require(not symbols.spatial_axes(starts), _NOT_A_CORNER)

    def cut(x: jax.Array) -> jax.Array:
        return jax.lax.slice(x, np.minimum(starts, x.shape).tolist(), x.shape, steps)

    return _mixing(match, match.inputs, cut)


def _is_zero(match: RaggedMatch, operand: int) -> bool:
    atom = match.equation.invars[operand]
    return atom in match.constants and not match.constants.value(atom).any()


def _require_room(match: RaggedMatch, x: Value, window: symbols.Shape) -> None:
    extents = match.batch.capacities.extents
    require(all(np.less_equal(extents(window), extents(x.shape))), "it slices past max_size")


def _last_starts(match: RaggedMatch, axes: Sequence[int], operand: int) -> jax.Array | None:
    """`(B, axes)`: where a window can start at most. None if the padded array clamps it alike."""
    x, window, batch = match.inputs[0], match.params["slice_sizes"], match.batch
    _require_room(match, x, window)
    room = [x.shape[axis] - window[axis] for axis in axes]
    whole, part = map(batch.capacities.extents, (x.shape, window))
    is_alike = not symbols.spatial_axes(tuple(room)) and room == [whole[a] - part[a] for a in axes]
    if is_alike or _is_zero(match, operand):
        return None
    require(not any(symbols.is_symbolic(window[axis]) for axis in axes), _NOT_A_CORNER)
    return jnp.stack(list(map(batch.size, room)), -1)


@padded_rule("dynamic_slice")
def _dynamic_slice(match: RaggedMatch) -> list[Value]:
    x, *starts = match.inputs
    for axis, start in enumerate(starts):
        if (last := _last_starts(match, [axis], axis + 1)) is not None:
            starts[axis] = Value(jnp.minimum(as_int32(start.data), last[:, 0]), ())
    if any(start.dtype != starts[0].dtype for start in starts):
        starts = [Value(as_int32(start.data), (), start.varies) for start in starts]
    return _mixing(match, [x, *starts])


@padded_rule("gather")
def _gather(match: RaggedMatch) -> list[Value]:
    (x, indices), axes = match.inputs, match.params["dimension_numbers"].start_index_map
    if (last := _last_starts(match, axes, 1)) is not None:
        last = jnp.expand_dims(last, range(1, len(indices.shape)))
        fills = match.params["mode"] == jax.lax.GatherScatterMode.FILL_OR_DROP
        starts = as_int32(indices.data)
        indices = Value(jnp.where(starts > last, -1 if fills else last, starts), indices.shape)
    # Padding may have any indices.
    general = {"unique_indices": False, "indices_are_sorted": False}
    window = match.batch.capacities.extents(match.params["slice_sizes"])
    return _mixing(
        match, [x, indices], functools.partial(match.bind, slice_sizes=window, **general)
    )


@padded_rule(*(f"reduce_{kind}" for kind in ("sum", "prod", "max", "min", "and", "or", "xor")))
@padded_rule("argmax", "argmin")
def _reduce(match: RaggedMatch) -> list[Value]:
    (x,), kind = match.inputs, match.equation.primitive.name.removeprefix("reduce_")
    if is_spatial(x, match.params["axes"]):
        x = padded.filled(match.batch, x, _neutral(kind.removeprefix("arg"), x.dtype))
    return at_largest(match, [x])


@padded_rule("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp")
def _cumulative(match: RaggedMatch) -> list[Value]:
    (x,), kind = match.inputs, match.equation.primitive.name.removeprefix("cum")
    # Going forwards, the padding comes too late to matter, and any finite number will do.
    fill = _neutral(kind, x.dtype) if match.params["reverse"] else 0
    return _mixing(match, [padded.filled(match.batch, x, fill)])


@padded_rule("sort")
def _sort(match: RaggedMatch) -> list[Value]:
    """With a first key that puts the padding last."""
    batch, keys = match.batch, match.params["num_keys"]
    inputs = [padded.varying(batch, x) for x in match.inputs]
    is_padding = jnp.broadcast_to(~padded.is_real(batch, match.shape), inputs[0].data.shape)
    return _mixing(
        match,
        [Value(is_padding, match.shape), *inputs],
        lambda *arrays: match.bind(*arrays, num_keys=keys + 1)[1:],
    )


@padded_rule("top_k")
def _top_k(match: RaggedMatch) -> list[Value]:
    (x,), batch = match.inputs, match.batch
    _require_room(match, x, match.shape)
    values, places = _mixing(match, [padded.filled(batch, x, _neutral("max", x.dtype))])
    # Of equal values the first wins, so padding is chosen only in place of a NaN that ranks lower.
    axis = match.params.get("axis", -1) % len(x.shape)
    last = by_row(batch.size(x.shape[axis] - 1), len(x.shape))
    has_nan = jnp.isnan(padded.filled(batch, x, 0).data).any(axis + 1, keepdims=True)
    data = pixels.nan_unless(~has_nan | (places.data <= last), values.data)
    values = padded.value(batch, data, match.shape)
    return [values, padded.value(batch, jnp.minimum(places.data, last), match.shape)]


@padded_rule("dot_general")
def _product(match: RaggedMatch) -> Value:
    (y,) = at_largest(match, [padded.filled(match.batch, x, 0) for x in match.inputs])
    is_paired = match.batch.capacities.is_paired
    if is_paired(y.shape) or not is_paired(match.inputs[1].shape) or not y.varies:
        return padded.settled(match.batch, y, "dot_general")
    # A score loop can write the rows itself only if the left operand's own axes come last in them.
    (summed, _), (paired, _) = match.params["dimension_numbers"]
    own = range(len(paired), len(match.inputs[0].shape) - len(summed))
    order = sorted(range(len(y.shape)), key=own.__contains__)
    data = y.data.transpose(0, *(axis + 1 for axis in order))
    moved = padded.value(match.batch, data, tuple(y.shape[axis] for axis in order))
    rows = padded.settled(match.batch, moved, "dot_general")
    return transposed(match.batch, rows, np.argsort(order).tolist())


def _with_padding(match: RaggedMatch, fill: Any, amounts: Sequence[Any]) -> Value:
    """The first operand, padded as a window's own padding and dilation would."""
    (x,) = lifted(
        match.batch, lambda a: jax.lax.pad(a, np.array(fill, a.dtype), amounts), match.inputs[0]
    )
    name = match.equation.primitive.name
    return padded.filled(match.batch, padded.in_form(match.batch, x, True, name), fill)


@padded_rule("reduce_window_max", "reduce_window_min", "reduce_window_sum")
def _pool(match: RaggedMatch) -> list[Value]:
    params, kind = match.params, match.equation.primitive.name[-3:]
    window = *params["window_dimensions"], *params["window_strides"]
    require(not symbols.spatial_axes(window), "its window grows with the sample; resize it instead")
    spacing, rank = params["base_dilation"], len(match.shape)
    amounts = [(*pair, n - 1) for pair, n in zip(params["padding"], spacing, strict=True)]
    x = _with_padding(match, _neutral(kind, match.dtype), amounts)
    pool = functools.partial(match.bind, padding=((0, 0),) * rank, base_dilation=(1,) * rank)
    return _mixing(match, [x], pool)


@padded_rule("conv_general_dilated")
def _convolution(match: RaggedMatch) -> list[Value]:
    (x, kernel), params = match.inputs, match.params
    batch_axis, channels, *spatial = params["dimension_numbers"].lhs_spec
    is_grouped = params["batch_group_count"] > 1 and is_spatial(x, [batch_axis])
    require(
        not (symbols.spatial_axes(kernel.shape) or is_spatial(x, [channels]) or is_grouped),
        "its kernel, its channels or its groups grow with the sample",
    )
    amounts = [(0, 0, 0)] * len(x.shape)
    for axis, pair, step in zip(spatial, params["padding"], params["lhs_dilation"], strict=True):
        amounts[axis] = *pair, step - 1
    valid = {"padding": ((0, 0),) * len(spatial), "lhs_dilation": (1,) * len(spatial)}
    convolve = functools.partial(match.bind, **valid)
    return _mixing(match, [_with_padding(match, 0, amounts), kernel], convolve)
