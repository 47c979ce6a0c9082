"""Accurate summation in plain JAX: float32 accumulation for 16-bit data, and long sums."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

# So many float32 terms can be added one by one, and the error stay under 1e-5 of their sum.
RUN = 256


def wide_type(x: jax.Array) -> jnp.dtype:
    """The type in which `x` is summed."""
    return jnp.dtype(jnp.float32) if x.dtype.itemsize == 2 else x.dtype


def in_float32(twin: Callable[..., Any]) -> Callable[..., Any]:
    """Runs `twin` on widened arrays and rounds once, at the end. The first array sets the type."""

    @functools.wraps(twin)
    def widened(*arrays: jax.Array, **params: Any) -> Any:
        dtype = arrays[0].dtype
        if dtype.itemsize > 2:
            return twin(*arrays, **params)
        wide = [a.astype(jnp.float32) if a.dtype == dtype else a for a in arrays]
        return jax.tree.map(
            lambda a: a.astype(dtype) if a.dtype == jnp.float32 else a, twin(*wide, **params)
        )

    return widened


def in_float32_on_cpu(twin: Callable[..., Any]) -> Callable[..., Any]:
    """For matrix products. GPUs and TPUs multiply 16-bit types faster, and still sum in float32."""

    @functools.wraps(twin)
    def by_platform(*arrays: jax.Array, **params: Any) -> Any:
        if arrays[0].dtype.itemsize > 2:
            return twin(*arrays, **params)
        as_given = functools.partial(twin, **params)
        return jax.lax.platform_dependent(*arrays, cpu=in_float32(as_given), default=as_given)

    return by_platform


def rounded(values: jax.Array) -> jax.Array:
    """The same values, with their origin hidden from XLA.

    It would fuse a product into some of the sums that use it, which then skip its rounding.
    """
    return jnp.where(jnp.isnan(values), -values, values)


def total(terms: jax.Array, axes: int | Sequence[int], keepdims: bool = False) -> jax.Array:
    """`jnp.sum`. XLA:CPU sums as a tree, unless it sees products, which it adds one by one."""
    count = math.prod(terms.shape[axis] for axis in ([axes] if isinstance(axes, int) else axes))
    if not isinstance(count, int) or count > 2 * RUN:
        terms = rounded(terms)
    return jnp.sum(terms, axes, keepdims=keepdims)


def segment_total(terms: jax.Array, segments: jax.Array, count: int) -> jax.Array:
    """`jax.ops.segment_sum`, in several partial sums where the segments may be long."""
    rows = len(terms)
    parts = min(rows // RUN, math.isqrt(rows), rows // max(count, 1))
    if parts < 2:
        return jax.ops.segment_sum(terms, segments, count)
    part = jnp.arange(rows, dtype=jnp.int32) % parts
    wanted = (segments >= 0) & (segments < count)
    sums = jax.ops.segment_sum(terms, jnp.where(wanted, segments * parts + part, -1), count * parts)
    return sums.reshape(count, parts, *terms.shape[1:]).sum(1)


def sliding_total(values: jax.Array, axis: int, taps: int, stride: int = 1) -> jax.Array:
    """The sum under each whole window along an axis, from spans that double in length."""
    starts = values.shape[axis] - taps + 1
    pieces, spans, span = [], values, 1
    while span <= taps:
        if taps & span:
            done = taps & (span - 1)
            pieces.append(jax.lax.slice_in_dim(spans, done, done + starts, stride, axis))
        if 2 * span <= taps:
            low = jax.lax.slice_in_dim(spans, 0, -span, axis=axis)
            spans = low + jax.lax.slice_in_dim(spans, span, None, axis=axis)
        span *= 2
    return functools.reduce(jnp.add, pieces)
