"""Checks the image sizes that users give for a ragged batch, and converts them to int32 arrays."""

import functools
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxops._core import checks
from jaxops._core.pixels import MaxSize, Sizes
from jaxops._jax.core import Tracer

SizesLike = Sizes | Sequence[ArrayLike]

# By rank: each size array's name, and the shape of one image.
NAMES = {1: ("lengths",), 2: ("heights", "widths"), 3: ("depths", "heights", "widths")}
LAYOUTS = {
    1: "(length, channels)",
    2: "(height, width, channels)",
    3: "(depth, height, width, channels)",
}


def concrete(*arrays: object) -> bool:
    return not any(isinstance(array, Tracer) for array in arrays)


def named(values: Sequence[object]) -> str:
    """One value for each axis, as in "heights [2 3] and widths [1 1]"."""
    return " and ".join(f"{n} {v}" for n, v in zip(NAMES[len(values)], values, strict=True))


def check_sizes(
    op: str, sizes: Sequence[SizesLike], capacity: int, max_size: MaxSize, bound: str = "max_size"
) -> None:
    """Raises if concrete sizes break a bound. Traced ones are left to the kernels."""
    if not concrete(*sizes):
        return
    arrays = [np.asarray(size, np.int64) for size in sizes]
    limits = max_size or (checks.MAX_EXTENT,) * len(arrays)
    for name, size, limit in zip(NAMES[len(arrays)], arrays, limits, strict=True):
        for i in np.flatnonzero((size < 0) | (size > limit))[:1]:
            if size[i] < 0:
                raise ValueError(f"{op}: {name}[{i}]={size[i]} is negative; use 0 if empty.")
            raise ValueError(
                f"{op}: {name}[{i}]={size[i]} exceeds {bound}={limits}; "
                f"raise {bound} or shrink the image."
            )
    # In float64, which cannot wrap around, and is exact for any total near a capacity.
    area = int(functools.reduce(operator.mul, arrays, np.float64(1)).sum())
    if area > capacity:
        raise ValueError(
            f"{op}: the images hold {area} pixels, more than capacity={capacity}; "
            "raise the capacity or use fewer images."
        )


def size_array(op: str, name: str, sizes: SizesLike) -> Sizes:
    traced = not concrete(*jax.tree.leaves(sizes))
    sizes = jnp.asarray(sizes) if traced or isinstance(sizes, jax.Array) else np.asarray(sizes)
    if sizes.size and not jnp.issubdtype(sizes.dtype, jnp.integer):
        raise TypeError(f"{op}: {name} is {sizes.dtype}; sizes must be integers.")
    if sizes.ndim != 1:
        raise ValueError(f"{op}: {name} has shape {sizes.shape}; give one size per image, (B,).")
    return sizes


def size_arrays(op: str, sizes: Sequence[SizesLike]) -> list[Sizes]:
    if not isinstance(sizes, Sequence) or len(sizes) not in NAMES:
        raise ValueError(
            f"{op}: sizes={sizes!r} must be a tuple of 1 to 3 arrays, one for each spatial axis, "
            "such as (lengths,) or (heights, widths)."
        )
    arrays = [size_array(op, *pair) for pair in zip(NAMES[len(sizes)], sizes, strict=True)]
    if len({array.shape for array in arrays}) > 1:
        raise ValueError(
            f"{op}: the shapes are {named([array.shape for array in arrays])}; "
            "give one of each per image."
        )
    return arrays


def as_int32(sizes: Sizes) -> jax.Array:
    """A traced size that int32 cannot hold becomes -1, which every op refuses."""
    with jax.ensure_compile_time_eval():  # constants stay concrete under jit
        if not concrete(sizes) and sizes.dtype.itemsize > 4:
            sizes = jnp.where(
                (sizes < 0) | (sizes > checks.MAX_EXTENT), -1, sizes.astype(jnp.int32)
            )
        return jnp.asarray(sizes, jnp.int32)


def size_bound(op: str, max_size: Sequence[int] | None, rank: int) -> MaxSize:
    if max_size is None:
        return None
    if not checks.is_sequence(max_size) or len(max_size) != rank:
        raise ValueError(
            f"{op}: max_size={max_size!r} must be None, or a tuple with a bound for the "
            f"{' and the '.join(NAMES[rank])}."
        )
    return tuple(checks.integer(op, "max_size", n, minimum=0) for n in max_size)
