"""Convolution. A ragged batch goes on to `var_conv.py`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxops._calling import ragged_batch
from jaxops._calling.activation_argument import ActivationLike, resolve_activation
from jaxops._calling.convolution import (
    broadcast_residual,
    check_kernel,
    check_ranks,
    product_options,
    unfused_epilogue,
)
from jaxops._calling.running import Run, operation
from jaxops._core import checks
from jaxops._core.activations import Activation
from jaxops._core.checks import Implementation, PerAxis
from jaxops._core.parameters import ConvGeometry, Epilogue
from jaxops._core.window import Padding, make_window
from jaxops._framework.factory import call
from jaxops.lod import LoDTensor
from jaxops.ops import var_conv
from jaxops.primitives.conv import conv_p, for_channels_first


def _body(
    x: jax.Array,
    kernel: jax.Array,
    bias: Any,
    residual: Any,
    *,
    geometry: ConvGeometry,
    activation: Activation,
    channels_first: bool,
    implementation: Implementation,
) -> jax.Array:
    if channels_first:
        kernel = jnp.moveaxis(kernel, (0, 1), (-1, -2))
        geometry = for_channels_first(geometry, x.shape[0], x.shape[1], kernel.shape[-1], x.dtype)
    moved = 1 if channels_first and not geometry.channels_first else -1  # the axis to put last
    x = jnp.moveaxis(x, moved, -1)
    convolve = functools.partial(
        call, conv_p, x, kernel, geometry=geometry, implementation=implementation
    )
    if jnp.iscomplexobj(x):  # which the bias gradient's kernel does not take
        y = jnp.moveaxis(convolve(epilogue=Epilogue()), -1, moved)
        return unfused_epilogue("conv", y, bias, residual, moved, activation, implementation)
    residual = None if residual is None else jnp.moveaxis(residual, moved, -1)
    epilogue = Epilogue(bias is not None, residual is not None, activation)
    addends = (addend for addend in (bias, residual) if addend is not None)
    return jnp.moveaxis(convolve(*addends, epilogue=epilogue), -1, moved)


@operation
def conv(
    run: Run,
    x: ArrayLike | LoDTensor,
    kernel: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    strides: PerAxis = 1,
    padding: Padding = "SAME",
    dilation: PerAxis = 1,
    groups: int = 1,
    ceil_mode: bool = False,
    residual: ArrayLike | LoDTensor | None = None,
    activation: ActivationLike = None,
    channels_first: bool = False,
    capacity: int | None = None,
    precision: jax.lax.PrecisionLike = None,
    implementation: Implementation = None,
) -> Any:
    """`activation(cross_correlation(x, kernel) + bias + residual)` in 1, 2 or 3 dimensions.

    >>> conv(jnp.ones((8, 32, 32, 3)), jnp.ones((3, 3, 3, 16)), strides=2).shape
    (8, 16, 16, 16)

    Args:
      x: `(N, *spatial, C)`, of a float or complex type. Or a LoDTensor of floats, whose images are
        convolved each on its own; the result is then a LoDTensor.
      kernel: `(*window, C/groups, O)`.
      bias: `(O,)`.
      strides, dilation: an int, or one for each spatial axis.
      padding: "SAME", "SAME_LOWER", "VALID", "CENTERED", "PADDLE_LITE" or, along one axis,
        "CAUSAL"; or an int; or an int or a `(low, high)` pair for each axis. Negative amounts crop.
      groups: the number of independent sets of channels.
      ceil_mode: round the output size up, for explicit and "VALID" padding.
      residual: broadcasts against the output, or is a LoDTensor of its sizes in any capacity.
      activation: one of `activation_names()`, a name with its parameter such as
        `("relu", 0.1)`, or a callable. Elementwise named ones are fused into the kernel.
      channels_first: `x` is `(N, C, *spatial)` and `kernel` is `(O, C/groups, *window)`.
      capacity: a ragged output's rows. By default a safe bound if `x` has a `max_size` or one
        spatial axis, else `x`'s capacity.
      precision: `HIGHEST` rules out Winograd on the CPU and TF32 on the GPU.
      implementation: "native" insists on a native kernel and "xla" on plain JAX.
    """
    if isinstance(x, LoDTensor):
        ragged_batch.check_tensor("conv", "x", x)
        ragged_batch.check_channels_last("conv", channels_first)
        return var_conv.convolve(
            run,
            "conv",
            x,
            kernel,
            bias,
            strides=strides,
            padding=padding,
            dilation=dilation,
            groups=groups,
            ceil_mode=ceil_mode,
            residual=residual,
            activation=activation,
            capacity=capacity,
            precision=precision,
            implementation=implementation,
        )
    ragged_batch.check_no_capacity("conv", capacity)
    implementation = checks.implementation("conv", implementation)
    data, weights, bias, residual = checks.promote(
        "conv", 2, checks.CONVOLUTION_TYPES, x=x, kernel=kernel, bias=bias, residual=residual
    )
    check_ranks("conv", data, weights)
    axis = 1 if channels_first else data.ndim - 1
    taps, outputs, groups = check_kernel(
        "conv", data.shape[axis], weights, bias, groups, channels_first
    )
    window = make_window("conv", taps, strides, dilation, padding, ceil_mode)
    input_size = data.shape[2:] if channels_first else data.shape[1:-1]
    geometry = ConvGeometry(input_size, window, **product_options("conv", groups, precision, data))
    shape = [data.shape[0], *geometry.output_size]
    shape.insert(axis, outputs)
    resolved = resolve_activation(run, "conv", activation, implementation, axis, data.dtype)
    y = run(
        "conv",
        _body,
        data,
        weights,
        bias,
        broadcast_residual("conv", residual, tuple(shape), data),
        geometry=geometry,
        activation=resolved.fused,
        channels_first=bool(channels_first),
        implementation=implementation,
    )
    return resolved.afterwards(y)
