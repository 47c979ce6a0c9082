"""The twin of a batched matrix product."""

import jax
import jax.numpy as jnp

from jaxops._core.accumulate import wide_type
from jaxops._core.parameters import Casts, ProductLabels


def forward(left: jax.Array, right: jax.Array, *, labels: ProductLabels, casts: Casts) -> jax.Array:
    def factor(x: jax.Array) -> jax.Array:
        rounds = casts.rounded and x.dtype == jnp.float32
        return (x.astype(casts.rounded) if rounds else x).astype(wide_type(x))

    operands = factor(left), labels.left, factor(right), labels.right, labels.result
    return jnp.einsum(*operands, precision="highest").astype(casts.result or left.dtype)
