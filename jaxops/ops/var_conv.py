"""Convolution of a batch of differently sized images."""

from typing import Any

import jax
from jax.typing import ArrayLike

from jaxops._calling import ragged_batch
from jaxops._calling.activation_argument import ActivationLike, resolve_activation
from jaxops._calling.convolution import broadcast_residual, check_kernel, product_options
from jaxops._calling.running import Run, operation
from jaxops._core import checks
from jaxops._core.activations import Activation
from jaxops._core.checks import Implementation, PerAxis
from jaxops._core.parameters import Epilogue
from jaxops._core.window import Padding, make_window
from jaxops._framework.factory import call
from jaxops.lod import LoDTensor
from jaxops.primitives.var_conv import var_conv_p


def _body(*arrays: Any, activation: Activation, **params: Any) -> jax.Array:
    *_, bias, residual = arrays
    epilogue = Epilogue(bias is not None, residual is not None, activation)
    return call(var_conv_p, *(a for a in arrays if a is not None), epilogue=epilogue, **params)


def convolve(
    run: Run,
    op: str,
    x: LoDTensor,
    kernel: ArrayLike,
    bias: ArrayLike | None,
    *,
    strides: PerAxis,
    padding: Padding,
    dilation: PerAxis,
    groups: int,
    ceil_mode: bool,
    residual: LoDTensor | ArrayLike | None,
    activation: ActivationLike,
    capacity: int | None,
    precision: jax.lax.PrecisionLike,
    implementation: Implementation,
) -> LoDTensor:
    """`conv` on a checked LoDTensor of any rank."""
    implementation = checks.implementation(op, implementation)
    data, weights, bias, added = checks.promote(
        op,
        2,
        x=x.data,
        kernel=kernel,
        bias=bias,
        residual=residual.data if isinstance(residual, LoDTensor) else residual,
    )
    ragged_batch.check_kernel_rank(op, x, weights)
    taps, outputs, groups = check_kernel(op, x.channels, weights, bias, groups)
    window = make_window(op, taps, strides, dilation, padding, ceil_mode)
    geometry = ragged_batch.make_geometry(
        op, x, window, capacity, **product_options(op, groups, precision, data)
    )
    sizes, rows = ragged_batch.output_sizes(op, x, geometry), geometry.output_capacity
    if isinstance(residual, LoDTensor):
        added = ragged_batch.aligned_data(op, "residual", residual.with_data(added), sizes, rows)
    resolved = resolve_activation(run, op, activation, implementation)
    y = run(
        op,
        _body,
        data,
        weights,
        *x.sizes,
        bias,
        broadcast_residual(op, added, (rows, outputs)),
        geometry=geometry,
        activation=resolved.fused,
        implementation=implementation,
    )
    return resolved.afterwards(ragged_batch.output(y, sizes, geometry))


@operation
def var_conv2d(
    run: Run,
    x: LoDTensor,
    kernel: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    strides: PerAxis = 1,
    padding: Padding = "SAME",
    dilation: PerAxis = 1,
    groups: int = 1,
    ceil_mode: bool = False,
    residual: LoDTensor | ArrayLike | None = None,
    activation: ActivationLike = None,
    capacity: int | None = None,
    precision: jax.lax.PrecisionLike = None,
    implementation: Implementation = None,
) -> LoDTensor:
    """`conv` on each image of a ragged batch, with zeros outside the image, in one call.

    >>> x = LoDTensor.from_list([jax.numpy.ones((4, 6, 3)), jax.numpy.ones((9, 2, 3))])
    >>> [y.shape for y in var_conv2d(x, jax.numpy.ones((3, 3, 3, 8)), strides=2).to_list()]
    [(2, 3, 8), (5, 1, 8)]

    Args:
      x: images of `C` channels. An empty image stays empty.
      kernel: `(kh, kw, C/groups, O)`.
      residual: a LoDTensor of the output's sizes, in any capacity, or an array that
        broadcasts against the output's data.
      capacity: the output's rows. By default a safe bound if `x` has a `max_size`, else
        `x`'s capacity.

    The other arguments are `conv`'s, with padding worked out for each image.
    """
    op = "var_conv2d"
    ragged_batch.check_tensor(op, "x", x)
    ragged_batch.check_rank(op, "x", x, 2, "use conv, which takes any rank")
    return convolve(
        run,
        op,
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
