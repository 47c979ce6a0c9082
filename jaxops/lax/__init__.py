"""The ops without their `custom_vjp` wrapper, so that forward mode works too."""

from jaxops._calling.running import bare
from jaxops.dropin.conv_general_dilated import conv_general_dilated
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

attention = bare(attention)
avg_pool = bare(avg_pool)
batch_norm = bare(batch_norm)
conv = bare(conv)
conv_transpose = bare(conv_transpose)
elu = bare(elu)
gelu = bare(gelu)
gelu_tanh = bare(gelu_tanh)
group_norm = bare(group_norm)
hard_swish = bare(hard_swish)
layer_norm = bare(layer_norm)
lrn = bare(lrn)
max_pool = bare(max_pool)
relu = bare(relu)
resize = bare(resize)
sigmoid = bare(sigmoid)
silu = bare(silu)
softmax = bare(softmax)
tanh = bare(tanh)
var_conv2d = bare(var_conv2d)
var_im2col = bare(var_im2col)

__all__ = [
    "attention",
    "avg_pool",
    "batch_norm",
    "conv",
    "conv_general_dilated",
    "conv_transpose",
    "elu",
    "gelu",
    "gelu_tanh",
    "group_norm",
    "hard_swish",
    "layer_norm",
    "lrn",
    "max_pool",
    "relu",
    "resize",
    "sigmoid",
    "silu",
    "softmax",
    "tanh",
    "var_conv2d",
    "var_im2col",
]

conv_general_dilated.__module__ = __name__  # where pickle finds it
