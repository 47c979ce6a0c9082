"""The `attention_fn` for Linen's attention layers."""

from flax import linen

from jaxops._flax.attention import attention_fn

dot_product_attention = attention_fn(linen.dot_product_attention)
dot_product_attention.__module__ = __name__  # where pickle finds it
