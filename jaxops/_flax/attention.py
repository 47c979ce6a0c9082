"""`jaxops.attention` with the arguments of Flax's `dot_product_attention`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax.nnx.nn.dtypes import promote_dtype

from jaxops.dropin.accelerate import accelerate
from jaxops.ops.attention import attention

# What the op cannot do, if they are given: record the weights, or use other products or types.
_FLAX_ONLY = "module", "einsum_dot_general", "qk_attn_weights_einsum", "attn_weights_value_einsum"


def _attend(
    query: jax.Array, key: jax.Array, value: jax.Array, bias: Any, mask: Any, is_causal: bool
) -> jax.Array:
    """With any number of batch axes."""
    batch = query.shape[:-3]

    def one_batch_axis(array: Any) -> Any:
        if array is None or len(batch) < 2 or array.ndim < 4:
            return array
        if all(size == 1 for size in array.shape[:-3]):
            return array.reshape(array.shape[-3:])
        return jax.lax.collapse(jnp.broadcast_to(array, (*batch, *array.shape[-3:])), 0, len(batch))

    mask = None if mask is None else jnp.asarray(mask, bool)
    y = attention(*map(one_batch_axis, (query, key, value, bias, mask)), is_causal=is_causal)
    return y.reshape(*batch, *y.shape[-3:])


def attention_fn(own: Callable[..., jax.Array]) -> Callable[..., Any]:
    """A stand-in for Flax's `own` function. Flax reads its signature to choose what to pass."""
    signature = inspect.signature(own)

    @functools.wraps(own, assigned=("__name__", "__qualname__"))
    def dot_product_attention(*args: Any, **kwargs: Any) -> jax.Array:
        """Flax's function, on `jaxops.attention`. Pass it as a layer's `attention_fn`.

        With dropout, or if the weights are sown, it is Flax's own under `jaxops.accelerate`.
        """
        given = signature.bind(*args, **kwargs).arguments
        drops = given.get("dropout_rate", 0) > 0 and not given.get("deterministic")
        if drops or any(given.get(name) is not None for name in _FLAX_ONLY):
            return accelerate(lambda: own(*args, **kwargs))()
        arrays = given["query"], given["key"], given["value"]
        q, k, v = given.get("promote_dtype", promote_dtype)(arrays, dtype=given.get("dtype"))
        return _attend(q, k, v, given.get("bias"), given.get("mask"), given.get("is_causal", False))

    return dot_product_attention
