"""The twins of a ragged batch's padded view."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._core import pixels
from jaxops._core.parameters import PaddedView


def to_padded(data: jax.Array, *sizes: jax.Array, view: PaddedView) -> jax.Array:
    return pixels.to_padded(data, sizes, view.extents)


def from_padded(padded: jax.Array, *sizes: jax.Array, view: PaddedView) -> jax.Array:
    return pixels.from_padded(padded, sizes, view.capacity)


def is_real(shape: tuple[int, ...], lengths: Any, axes: tuple[int, ...]) -> jax.Array:
    """False in the padding of a `(B, ...)` array. It has size 1 along the other axes."""

    def along(length: jax.Array, axis: int) -> jax.Array:
        own = [n if i in (0, axis) else 1 for i, n in enumerate(shape)]
        limit = jax.lax.broadcast_in_dim(length, own, [0])
        return jax.lax.broadcasted_iota(np.int32, own, axis) < limit

    return functools.reduce(jnp.logical_and, map(along, lengths, axes))


def fill_padding(x: jax.Array, *lengths: jax.Array, axes: tuple[int, ...], fill: Any) -> jax.Array:
    real = jnp.broadcast_to(is_real(x.shape, lengths, axes), x.shape)
    return jax.lax.select(real, x, jnp.full_like(x, np.array(fill, x.dtype)))
