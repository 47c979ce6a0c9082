"""Reshapes, transposes and broadcasts, all as one kind of map between flat indices.

A view writes an index in mixed radix. Each of its axes, major first, is `(size, stride)`: a digit
below `size`, whose every unit adds `stride` to the result. A stride of 0 is a broadcast.
"""

import itertools
import math
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp

View = tuple[tuple[int, int], ...]
_SLOW_TO_SUM = 1 << 16  # values


def merged(axes: Iterable[tuple[int, int]]) -> View:
    """The one shortest form, so that equal maps compare equal."""
    view: list[tuple[int, int]] = []
    for size, stride in axes:
        if view and view[-1][1] == size * stride:
            size *= view.pop()[0]
        if size > 1:
            view.append((size, stride))
    return tuple(view)


def identity(size: int) -> View:
    return merged([(size, 1)])


def size_of(view: View) -> int:
    return math.prod(size for size, _ in view)


def strides_of(shape: Sequence[int]) -> list[int]:
    """The row-major strides."""
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def of_axes(shape: Sequence[int], source: Sequence[int], axes: Sequence[int]) -> View:
    """From an array of `shape` to one of shape `source`, whose axis i is the first's `axes[i]`."""
    strides = {
        axis: place
        for axis, size, place in zip(axes, source, strides_of(source), strict=True)
        if size > 1
    }
    return merged((size, strides.get(axis, 0)) for axis, size in enumerate(shape))


def broadcasts(view: View) -> bool:
    return any(stride == 0 for _, stride in view)


def cuts(view: View) -> list[int]:
    """Each axis's place value."""
    return strides_of([size for size, _ in view])


def inverse(view: View) -> View:
    """Of a view with no broadcast."""
    by_stride = sorted(zip(view, cuts(view), strict=True), key=lambda pair: -pair[0][1])
    return merged((size, place) for (size, _), place in by_stride)


def between(view: View, low: int, high: int) -> View | None:
    """The digits whose place values are from `low` up to `high`, if cutting there leaves digits."""
    axes = []
    for (size, stride), place in zip(view, cuts(view), strict=True):
        start, stop = max(place, low), min(place * size, high)
        if start < stop:
            if start % place or start % low or stop % start or place * size % stop or high % stop:
                return None
            axes.append((stop // start, stride * start // place))
    return tuple(axes)


def compose(first: View, then: View) -> View | None:
    """None if the two cut an index in ways that no view combines, as 2 by 3 and 3 by 2 do."""
    parts = [
        between(then, stride, stride * size) if stride else ((size, 0),) for size, stride in first
    ]
    return None if None in parts else merged(itertools.chain(*parts))  # type: ignore[arg-type]


def _source_order(view: View) -> list[int]:
    return sorted((i for i, (_, stride) in enumerate(view) if stride), key=lambda i: -view[i][1])


def gather(source: jax.Array, view: View, shape: Sequence[int]) -> jax.Array:
    """The array of `shape` whose value i is `source`'s value `view(i)`."""
    order = _source_order(view)
    if order != sorted(order):
        source = source.reshape([view[i][0] for i in order])
        source = source.transpose([order.index(i) for i in sorted(order)])
    if broadcasts(view):
        source = source.reshape([size if stride else 1 for size, stride in view])
        source = jnp.broadcast_to(source, [size for size, _ in view])
    return source.reshape(shape)


def _sum_by_halves(values: jax.Array) -> jax.Array:
    """Along the first axis, which stays. XLA:CPU's own sum takes up to 60 times as long there."""
    while (half := len(values) // 2) > 0:
        pairs = values[:half] + values[half : 2 * half]
        values = jnp.concatenate([pairs, values[-1:]]) if len(values) % 2 else pairs
    return values


def scatter_sum(values: jax.Array, view: View, shape: Sequence[int]) -> jax.Array:
    """The transpose of `gather`."""
    order, kept = _source_order(view), sorted(_source_order(view))
    if order != list(range(len(view))):
        values = values.reshape([size for size, _ in view])
        if kept and kept[0] == 1 and values.size >= _SLOW_TO_SUM:
            values = _sum_by_halves(values)
        values = values.sum([i for i in range(len(view)) if i not in kept])
        values = values.transpose([kept.index(i) for i in order])
    return values.reshape(shape)
