"""Plain JAX helpers for a ragged batch's packed `(capacity, C)` data."""

from collections.abc import Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._core import pixels
from jaxops._core.sizes import concrete, named

_Rows = TypeVar("_Rows", jax.Array, np.ndarray)


def resize_rows(data: _Rows, capacity: int) -> _Rows:
    """Cuts the rows, or extends them with zeros."""
    if len(data) >= capacity:
        return data[:capacity]
    pad = np.pad if isinstance(data, np.ndarray) else jnp.pad
    return pad(data, ((0, capacity - len(data)), (0, 0)))


def aligned(
    op: str,
    name: str,
    data: jax.Array,
    own: Sequence[jax.Array],
    sizes: Sequence[jax.Array],
    capacity: int,
) -> jax.Array:
    """`data` in `capacity` rows. Its `own` sizes must equal `sizes`; traced ones give NaN."""
    differ = len(own) != len(sizes) or own[0].shape != sizes[0].shape
    known = differ or concrete(*own, *sizes)
    if differ or (known and not np.array_equal(own, sizes)):
        raise ValueError(f"{op}: {name} has {named(own)}; it must have {named(sizes)}.")
    resized = resize_rows(data, capacity)
    if known or all(a is b for a, b in zip(own, sizes, strict=True)):
        return resized
    same = jnp.all(jnp.stack(own) == jnp.stack(sizes))
    return pixels.nan_unless(same & pixels.sizes_fit(sizes, len(data)), resized)


def filled(data: jax.Array, real: jax.Array) -> jax.Array:
    """With a real pixel repeated in the spare rows.

    With zeros there, a function such as `w * log(x)` would put NaN in the gradient of `w`.
    """
    first = jnp.where(real[:1, None], data[:1], jnp.ones((), data.dtype))
    return jnp.where(real[:, None], data, jax.lax.stop_gradient(first))


def as_result(data: jax.Array, sizes: Sequence[jax.Array], max_size: pixels.MaxSize) -> jax.Array:
    """With zeros in the spare rows, or all NaN if traced sizes break a bound."""
    real = pixels.real_rows(sizes, len(data))
    data = jnp.where(real[:, None], data, jnp.zeros((), data.dtype))
    if concrete(*sizes):
        return data
    return pixels.nan_unless(pixels.sizes_fit(sizes, len(data), max_size), data)
