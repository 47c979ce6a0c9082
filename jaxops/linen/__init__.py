"""Flax Linen modules on the jaxops kernels. They need the `flax` extra."""

from jaxops.linen.attention import dot_product_attention
from jaxops.linen.batch_norm import BatchNorm
from jaxops.linen.conv import Conv, ConvTranspose, MultiConv, VarConv2D
from jaxops.linen.lrn import LRN
from jaxops.linen.match_matrix import MatchMatrix
from jaxops.linen.norms import GroupNorm, InstanceNorm, LayerNorm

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
