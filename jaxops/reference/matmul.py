"""The twin of a batched matrix product."""

import jax
import jax.numpy as jnp

from jaxops._core.parameters import ProductLabels


def forward(left: jax.Array, right: jax.Array, *, labels: ProductLabels) -> jax.Array:
    wide = jnp.promote_types(left.dtype, jnp.float32)
    operands = left, labels.left, right, labels.right, labels.result
    return jnp.einsum(*operands, precision="highest", preferred_element_type=wide).astype(
        left.dtype
    )
