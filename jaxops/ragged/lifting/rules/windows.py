"""Lifting rules for convolution and pooling, which call the ragged kernels."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._calling.running import bare
from jaxops._core.window import Padding
from jaxops._graph.rewriting import require
from jaxops.ops.conv import conv
from jaxops.ops.conv_transpose import conv_transpose
from jaxops.ops.pool import max_pool, sum_pool
from jaxops.ragged.lifting import symbols
from jaxops.ragged.lifting.batch import Batch, Value
from jaxops.ragged.lifting.matching import RaggedMatch, rule
from jaxops.ragged.lifting.rules import moves
from jaxops.ragged.lifting.rules.as_lod import LoDView
from jaxops.ragged.lifting.rules.pixelwise import each_pixel, is_spatial
from jaxops.ragged.lifting.rules.reductions import reduced
from jaxops.ragged.lifting.symbols import Shape, Size

Pairs = Sequence[tuple[Size, Size]]


def _is_fixed(pairs: Pairs) -> bool:
    return not any(map(symbols.spatial_axes, pairs))


def _kernel_padding(
    x: Value, axes: Sequence[int], extents: Sequence[int], strides: Sequence[int], pairs: Pairs
) -> Padding | None:
    """The `padding` argument for a ragged op, if there is one. The lists cover all of x's axes."""
    sizes, extents, strides = ([a[i] for i in axes] for a in (x.shape, extents, strides))
    pairs = [pairs[i] for i in axes]
    if _is_fixed(pairs):
        return [(int(low), int(high)) for low, high in pairs]
    for name in ("SAME", "SAME_LOWER"):
        if jax.lax.padtype_to_pads(sizes, extents, strides, name) == list(map(tuple, pairs)):
            return name
    return None


def _padded(batch: Batch, x: Value, fill: float, pairs: Pairs, spacing: Sequence[int]) -> Value:
    amounts = [(*pair, step - 1) for pair, step in zip(pairs, spacing, strict=True)]
    return moves.padded(batch, x, Value.shared(np.array(fill, x.dtype)), amounts)


def _views(batch: Batch, old: Shape, new: Shape, fixed: Sequence[int]) -> tuple[LoDView, LoDView]:
    """The views of a window's operand and of its result."""
    source, target = LoDView(batch, old, fixed), LoDView(batch, new, fixed)
    has_same_axes = source.axes == target.axes
    require(has_same_axes, "its window or its padding is as large as a side of the sample")
    return source, target


@rule("conv_general_dilated")
def _convolution(match: RaggedMatch) -> Value:
    (x, kernel), batch, params = match.inputs, match.batch, match.params
    (batch_axis, channels, *spatial), (outputs, inputs, *window), out = params["dimension_numbers"]
    require(not kernel.varies, "its kernel differs between samples")
    has_fixed_channels = params["batch_group_count"] == 1 and not is_spatial(x, [channels])
    require(has_fixed_channels, "it takes one of the sample's axes for channels or for groups")
    rank, place = len(x.shape), dict(zip((batch_axis, channels, *spatial), out, strict=True))

    def by_axis(values: Sequence[Size], default: Size) -> list[Size]:
        given = dict(zip(spatial, values, strict=True))
        return [given.get(axis, default) for axis in range(rank)]

    strides, spacing, dilation = (
        by_axis(params[name], 1) for name in ("window_strides", "lhs_dilation", "rhs_dilation")
    )
    taps = by_axis([kernel.shape[axis] for axis in window], 1)
    pairs: Pairs = by_axis(params["padding"], (0, 0))
    shape = tuple(match.shape[place[axis]] for axis in range(rank))
    fixed = [
        axis
        for axis in (batch_axis, *spatial)
        if not is_spatial(x, [axis])
        and (x.shape[axis], shape[axis], taps[axis], pairs[axis][0]) != (1, 1, 1, 0)
    ]
    source, target = _views(batch, x.shape, shape, fixed)
    axes = source.axes
    extents = [(n - 1) * d + 1 for n, d in zip(taps, dilation, strict=True)]
    padding = _kernel_padding(x, axes, extents, strides, pairs)
    is_transposed = math.prod(spacing) > 1
    if padding is None or (is_transposed and (math.prod(strides) > 1 or not _is_fixed(pairs))):
        x, padding, is_transposed = _padded(batch, x, 0, pairs, spacing), "VALID", False
        source = LoDView(batch, x.shape, fixed)
    window_axis = dict(zip(spatial, window, strict=True))
    order = [
        window_axis[a] for a in (*axes, *(a for a in spatial if a not in axes)) if a in spatial
    ]
    weights = jnp.transpose(kernel.data, (*order, inputs, outputs))
    images = source.of(x)
    y = bare(conv_transpose if is_transposed else conv)(
        images.with_data(images.data.astype(match.dtype)),
        weights.reshape(*(taps[axis] for axis in axes), *weights.shape[-2:]).astype(match.dtype),
        strides=[(spacing if is_transposed else strides)[axis] for axis in axes],
        padding=padding,
        dilation=[dilation[axis] for axis in axes],
        groups=params["feature_group_count"],
        capacity=target.capacity,
        precision=params["precision"] or "default",
    )
    return moves.transposed(batch, target.value(y.data), sorted(place, key=place.__getitem__))


@rule("reduce_window_max", "reduce_window_min", "reduce_window_sum")
def _pool(match: RaggedMatch) -> Value | list[Value]:
    (x,), batch, kind = match.inputs, match.batch, match.equation.primitive.name[-3:]
    taps, strides, pairs = (
        match.params[n] for n in ("window_dimensions", "window_strides", "padding")
    )
    pooled = [a for a in range(len(taps)) if (taps[a], strides[a], *pairs[a]) != (1, 1, 0, 0)]
    is_dilated = math.prod((*match.params["base_dilation"], *match.params["window_dilation"])) > 1
    require(not is_dilated, "no pooling kernel takes dilation")
    if not is_spatial(x, pooled):
        return each_pixel(match)
    if all((taps[axis], *pairs[axis]) == (x.shape[axis], 0, 0) for axis in pooled):
        whole = reduced(batch, x, kind, pooled)
        return Value(jnp.expand_dims(whole.data, [axis + 1 for axis in pooled]), match.shape)
    require(
        not symbols.spatial_axes((*taps, *strides)),
        "its window grows with the sample; resize it instead",
    )
    fill = {"max": -np.inf, "min": np.inf, "sum": 0}[kind]
    fixed = [axis for axis in pooled if not is_spatial(x, [axis])]
    source, target = _views(batch, x.shape, match.shape, fixed)
    images, padding = source.of(x), _kernel_padding(x, source.axes, taps, strides, pairs)
    if padding is None:
        x, padding = _padded(batch, x, fill, pairs, (1,) * len(taps)), "VALID"
        images = LoDView(batch, x.shape, fixed).of(x)
    y = (sum_pool if kind == "sum" else bare(max_pool))(
        images.with_data(-images.data) if kind == "min" else images,
        [taps[axis] for axis in source.axes],
        [strides[axis] for axis in source.axes],
        padding,
        capacity=target.capacity,
    ).data
    return target.value(-y if kind == "min" else y)
