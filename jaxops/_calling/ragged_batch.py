"""Checks an op's LoDTensor argument, and finds the sizes, bounds and capacity of its output."""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxops._core import checks, pixels, rows
from jaxops._core.parameters import Bounds, RaggedGeometry
from jaxops._core.pixels import MaxSize
from jaxops._core.sizes import LAYOUTS, as_int32, check_sizes, concrete, named
from jaxops._core.window import Window
from jaxops.lod import LoDTensor, check_unstacked, unchecked


def check_tensor(op: str, name: str, x: object) -> None:
    if not isinstance(x, LoDTensor):
        raise TypeError(
            f"{op}: {name} is a {type(x).__name__}; pack the images with LoDTensor.from_list."
        )
    check_unstacked(op, name, x)
    if any(size.dtype != jnp.int32 for size in x.sizes):
        raise TypeError(
            f"{op}: {name} has {named([f'of {size.dtype}' for size in x.sizes])}; they must "
            "stay int32, so cast its data alone, through astype."
        )
    check_sizes(op, x.sizes, x.capacity, x.max_size)


def check_rank(op: str, name: str, x: LoDTensor, rank: int, way_out: str) -> None:
    if x.rank != rank:
        raise ValueError(
            f"{op}: {name}'s images are {LAYOUTS[x.rank]}, not {LAYOUTS[rank]}; {way_out}."
        )


def check_kernel_rank(op: str, x: LoDTensor, kernel: jax.Array) -> None:
    if kernel.ndim != x.rank + 2:
        raise ValueError(
            f"{op}: kernel has shape {kernel.shape}, but x's images are {LAYOUTS[x.rank]}; it "
            f"must have {x.rank} spatial axes and two others."
        )


def check_no_capacity(op: str, capacity: int | None) -> None:
    if capacity is not None:
        raise ValueError(f"{op}: capacity={capacity} is for a LoDTensor, but x is an array.")


def bounds_of(x: LoDTensor) -> Bounds:
    return Bounds(x.capacity, x.max_size, x.rank)


def longest(x: LoDTensor) -> int:
    """A bound on any one sample's rows."""
    return x.capacity if x.max_size is None else min(x.capacity, math.prod(x.max_size))


def check_channels_last(op: str, channels_first: bool) -> None:
    if channels_first:
        raise ValueError(f"{op}: channels_first=True, but a LoDTensor's channels are last.")


def _output_bound(max_size: MaxSize, window: Window) -> MaxSize:
    if max_size is None:
        return None
    return tuple(axis.ragged_output_size(n) for axis, n in zip(window, max_size, strict=True))


def _safe_capacity(x: LoDTensor, window: Window) -> int:
    """Rows enough for any batch within x's bounds.

    An image of h by w gives at most (h + a)(w + b) / (sh * sw) pixels, where a and b are the
    axes' excesses. Summing over B images, with h <= H and w <= W, gives the bound. Other
    ranks are alike.
    """
    # A clip's excess does not depend on its length, so clips need no bound.
    largest = x.max_size or ((x.capacity,) if x.rank == 1 else None)
    bound = _output_bound(largest, window)
    if largest is None or bound is None:
        return x.capacity
    padded = math.prod(n + axis.excess() for n, axis in zip(largest, window, strict=True))
    total_stride = math.prod(axis.stride for axis in window)
    rows = (x.capacity + x.batch_size * (padded - math.prod(largest))) // total_stride
    if total_stride > 1 or rows > x.capacity:
        rows = min(rows, x.batch_size * math.prod(bound))
    grows = any(axis.output_size(1) > 1 or axis.output_size(2) > 2 for axis in window)
    return rows if grows else min(rows, x.capacity)


def _check_padding(op: str, x: LoDTensor, window: Window) -> None:
    """Traced sizes are int32, and must not wrap once they are padded."""
    for axis, largest in zip(window, x.max_size or (x.capacity,) * x.rank, strict=True):
        growth = axis.low + axis.high - axis.extent
        if not -checks.MAX_EXTENT <= growth < checks.MAX_EXTENT - min(largest, x.capacity):
            raise ValueError(
                f"{op}: padding=({axis.low}, {axis.high}) could take an image's side past "
                f"{checks.MAX_EXTENT} pixels; use less padding."
            )


def _warn_if_always_empty(op: str, max_size: MaxSize, window: Window) -> None:
    bound = _output_bound(max_size, window)
    if max_size and all(max_size) and bound and not all(bound):
        warnings.warn(
            f"{op}: a window of {tuple(axis.extent for axis in window)} with this padding does "
            f"not fit max_size={max_size}, so every image comes out empty. Give the window's size "
            "along each axis, or pad it.",
            stacklevel=4,
        )


def make_geometry(
    op: str, x: LoDTensor, window: Window, capacity: int | None, **product: Any
) -> RaggedGeometry:
    _check_padding(op, x, window)
    _warn_if_always_empty(op, x.max_size, window)
    rows = _safe_capacity(x, window) if capacity is None else capacity
    rows = checks.integer(op, "capacity", rows, minimum=0)
    return RaggedGeometry(window, x.capacity, rows, x.max_size, **product)


def host_sizes(x: LoDTensor) -> Sequence[Any]:
    """Concrete sizes in NumPy's int64, so that arithmetic on them stays concrete under jit."""
    return [np.asarray(size, np.int64) for size in x.sizes] if concrete(*x.sizes) else x.sizes


def output_sizes(op: str, x: LoDTensor, geometry: RaggedGeometry) -> tuple[jax.Array, ...]:
    """Concrete sizes stay concrete, and are checked against the output's capacity."""
    sizes = geometry.output_sizes(host_sizes(x))
    check_sizes(f"{op}'s output", sizes, geometry.output_capacity, None)
    return tuple(map(as_int32, sizes))


def output(data: jax.Array, sizes: Sequence[jax.Array], geometry: RaggedGeometry) -> LoDTensor:
    return unchecked(data, sizes, _output_bound(geometry.max_size, geometry.window))


def count_rows(
    sizes: Sequence[jax.Array], capacity: int, max_size: MaxSize, by_image: bool = False
) -> jax.Array:
    """The real rows, `(1,)` or by image `(B,)`, and -1 if the sizes break a bound."""
    areas = pixels.areas(sizes)
    counts = areas if by_image else jnp.sum(areas, dtype=jnp.int32, keepdims=True)
    return jnp.where(pixels.sizes_fit(sizes, capacity, max_size), counts, -1)


def aligned_data(
    op: str, name: str, other: LoDTensor, sizes: Sequence[jax.Array], capacity: int
) -> jax.Array:
    """`other.data` in `capacity` rows. Its sizes must equal `sizes`; traced ones give NaN."""
    check_tensor(op, name, other)
    return rows.aligned(op, name, other.data, other.sizes, sizes, capacity)


def map_rows(
    op: str, name: str, function: Callable[..., ArrayLike], x: LoDTensor, *others: jax.Array
) -> jax.Array:
    """`function` of `x`'s data and of `others`, which are aligned with it. Spare rows give 0."""
    real = x.mask
    y = jnp.asarray(function(*(rows.filled(data, real) for data in (x.data, *others))))
    if y.ndim != 2 or len(y) != x.capacity:
        raise ValueError(
            f"{op}: {name} gave shape {y.shape}; it must keep the rows, ({x.capacity}, channels)."
        )
    return jnp.where(real[:, None], y, jnp.zeros((), y.dtype))
