"""Argument and layout handling for pooling and resizing of dense arrays."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxops._calling.running import Run
from jaxops._core import checks
from jaxops._core.checks import PerAxis
from jaxops._framework.factory import call
from jaxops._jax.core import Primitive


def spatial_size(
    op: str, x: jax.Array, name: str, value: PerAxis, channels_first: bool
) -> tuple[int, ...]:
    """The size of x's images. A `value` for each axis says how many axes they have."""
    rank = len(value) if checks.is_sequence(value) else x.ndim - 2  # type: ignore[arg-type]
    if not 1 <= rank <= min(3, x.ndim - 1):
        raise ValueError(
            f"{op}: x has shape {x.shape} and {name}={value!r}; x must have a batch axis, "
            f"1 to 3 spatial axes and channels. With more or fewer batch axes, give the {name} "
            "along each spatial axis, and along no other."
        )
    return x.shape[-rank:] if channels_first else x.shape[-rank - 1 : -1]


def body(
    *arrays: jax.Array, primitive: Primitive, channels_first: bool = False, **params: Any
) -> jax.Array:
    """Runs a primitive that takes its images channels last."""
    if not channels_first:
        return call(primitive, *arrays, **params)
    return jnp.moveaxis(call(primitive, jnp.moveaxis(arrays[0], 1, -1), **params), -1, 1)


def apply(run: Run, op: str, x: jax.Array, rank: int, **params: Any) -> jax.Array:
    """`body` on an array with `rank` spatial axes and any number of batch axes."""
    batch, sample = x.shape[: -rank - 1], x.shape[-rank - 1 :]
    if len(batch) == 1:
        return run(op, body, x, **params)
    y = run(op, body, x.reshape(math.prod(batch), *sample), **params)
    return y.reshape(*batch, *y.shape[1:])
