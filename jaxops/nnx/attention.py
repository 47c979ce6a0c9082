"""The `attention_fn` for NNX's attention layers."""

from flax import nnx

from jaxops._flax.attention import attention_fn

dot_product_attention = attention_fn(nnx.dot_product_attention)
dot_product_attention.__module__ = __name__  # where pickle finds it
