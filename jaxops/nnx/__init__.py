"""Flax NNX modules on the jaxops kernels. They need the `flax` extra."""

from jaxops.nnx.attention import dot_product_attention
from jaxops.nnx.batch_norm import BatchNorm
from jaxops.nnx.conv import Conv, ConvTranspose, MultiConv, VarConv2D
from jaxops.nnx.lrn import LRN
from jaxops.nnx.match_matrix import MatchMatrix
from jaxops.nnx.norms import GroupNorm, InstanceNorm, LayerNorm

__all__ = [
    "LRN",
    "BatchNorm",
    "Conv",
    "ConvTranspose",
    "GroupNorm",
    "InstanceNorm",
    "LayerNorm",
    "MatchMatrix",
    "MultiConv",
    "VarConv2D",
    "dot_product_attention",
]
