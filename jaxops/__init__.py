"""Native convolution, ragged convolution, LRN and activation kernels for JAX."""

from jaxops._jax import versions  # noqa: F401

# isort: split
from jaxops._calling.activation_argument import activation_names
from jaxops._core.config import config
from jaxops._core.native import backends, native_calls
from jaxops._framework.export import export_checks
from jaxops.diagnostics.explain import explain
from jaxops.diagnostics.profile import profile
from jaxops.dropin.accelerate import accelerate, disable, enable
from jaxops.dropin.freeze import freeze
from jaxops.dropin.save import load, save
from jaxops.lod import LoDTensor
from jaxops.ops.activation import elu, gelu, gelu_tanh, hard_swish, relu, sigmoid, silu, tanh
from jaxops.ops.attention import attention
from jaxops.ops.batch_norm import batch_norm
from jaxops.ops.conv import conv
from jaxops.ops.conv_transpose import conv_transpose
from jaxops.ops.group_norm import group_norm
from jaxops.ops.layer_norm import layer_norm
from jaxops.ops.lrn import lrn
from jaxops.ops.pool import avg_pool, max_pool
from jaxops.ops.resize import resize
from jaxops.ops.softmax import softmax
from jaxops.ops.var_conv import var_conv2d
from jaxops.ops.var_im2col import var_im2col

# isort: split
from jaxops import lax, paddle, ragged

__version__ = "0.2.0"

__all__ = [
    "LoDTensor",
    "accelerate",
    "activation_names",
    "attention",
    "avg_pool",
    "backends",
    "batch_norm",
    "config",
    "conv",
    "conv_transpose",
    "disable",
    "elu",
    "enable",
    "explain",
    "export_checks",
    "freeze",
    "gelu",
    "gelu_tanh",
    "group_norm",
    "hard_swish",
    "lax",
    "layer_norm",
    "load",
    "lrn",
    "max_pool",
    "native_calls",
    "paddle",
    "profile",
    "ragged",
    "relu",
    "resize",
    "save",
    "sigmoid",
    "silu",
    "softmax",
    "tanh",
    "var_conv2d",
    "var_im2col",
]
