"""Argument checks, and the handling of bias and residual, for all kinds of convolution."""

from typing import Any, overload

import jax
import jax.numpy as jnp

from jaxops._core import checks
from jaxops._core.accumulate import wide_type
from jaxops._core.activations import Activation
from jaxops._core.parameters import Casts
from jaxops._framework import placement
from jaxops._framework.factory import call
from jaxops.primitives.activation import activation_p


def check_ranks(op: str, x: jax.Array, kernel: jax.Array) -> None:
    if not 3 <= x.ndim <= 5 or kernel.ndim != x.ndim:
        raise ValueError(
            f"{op}: x has shape {x.shape} and kernel {kernel.shape}; each must have 1 to 3 "
            "spatial axes and two others. For one image, pass x[None]."
        )


def check_kernel(
    op: str,
    channels: int,
    kernel: jax.Array,
    bias: jax.Array | None,
    groups: int,
    channels_first: bool = False,
) -> tuple[tuple[int, ...], int, int]:
    """Gives the kernel's window, its output channels and the groups."""
    groups = checks.integer(op, "groups", groups)
    if channels_first:
        layout, (outputs, inputs, *taps) = "(O, C/groups, *window)", kernel.shape
    else:
        layout, (*taps, inputs, outputs) = "(*window, C/groups, O)", kernel.shape
    if 0 in taps:
        raise ValueError(f"{op}: kernel has shape {kernel.shape}; its window must not be empty.")
    if inputs * groups != channels:
        raise ValueError(
            f"{op}: x has {channels} channels, but a kernel of shape {kernel.shape} with "
            f"groups={groups} takes {inputs * groups}. The kernel's layout is {layout}."
        )
    if outputs % groups:
        raise ValueError(
            f"{op}: groups={groups} must divide the kernel's {outputs} output channels. "
            f"The kernel's layout is {layout}."
        )
    if bias is not None and bias.shape != (outputs,):
        raise ValueError(
            f"{op}: bias has shape {bias.shape}; it must be ({outputs},), one value per output "
            "channel. Pass anything else that broadcasts as residual."
        )
    return tuple(taps), outputs, groups


@overload
def broadcast_residual(
    op: str, residual: None, shape: tuple[int, ...], x: jax.Array | None = None
) -> None: ...
@overload
def broadcast_residual(
    op: str, residual: jax.Array, shape: tuple[int, ...], x: jax.Array | None = None
) -> jax.Array: ...
def broadcast_residual(
    op: str, residual: jax.Array | None, shape: tuple[int, ...], x: jax.Array | None = None
) -> jax.Array | None:
    """Given `x`, each device makes its own samples' part, and later sums that part's gradient."""
    if residual is None:
        return None
    if residual.shape == shape:
        return residual
    # Widened, or the gradient would be summed in 16 bits.
    dtype, residual, sharding = residual.dtype, residual.astype(wide_type(residual)), None
    if x is not None:
        residual, sharding = placement.for_samples_of(x, residual, len(shape))
    try:
        return jnp.broadcast_to(residual, shape, out_sharding=sharding).astype(dtype)
    except ValueError:
        raise ValueError(
            f"{op}: residual has shape {residual.shape}; it must broadcast to the output's "
            f"shape, {shape}."
        ) from None


def product_options(op: str, groups: int, precision: Any, x: jax.Array) -> dict[str, Any]:
    """The fields of a geometry that say how it multiplies."""
    checked = checks.precision(op, precision)
    rounds = x.dtype == jnp.float32 and checks.names_bfloat16(precision)
    return {"groups": groups, "precision": checked, "casts": Casts("bfloat16" if rounds else "")}


def unfused_epilogue(
    op: str,
    y: jax.Array,
    bias: jax.Array | None,
    residual: jax.Array | None,
    axis: int,
    activation: Activation,
    implementation: checks.Implementation,
) -> jax.Array:
    """`activation(y + bias + residual)` after the kernel, for channels along `axis`."""
    dtype = y.dtype
    if bias is not None:
        # In float32, or the bias's gradient would be summed in 16 bits.
        wide = wide_type(y)
        bias = bias.astype(wide).reshape(len(bias), *[1] * (y.ndim - 1 - axis % y.ndim))
        y = y.astype(wide) + broadcast_residual(op, bias, y.shape, y)
    y = (y if residual is None else y + residual.astype(y.dtype)).astype(dtype)
    if activation.is_identity:
        return y
    return call(activation_p, y, activation=activation, implementation=implementation)
