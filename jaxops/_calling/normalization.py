"""Checks the arguments of batch, group and layer norm, and reshapes them for the primitives."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxops._calling import ragged_batch
from jaxops._calling.activation_argument import ActivationLike, resolve_activation
from jaxops._calling.convolution import broadcast_residual
from jaxops._calling.pointwise import channel_axis
from jaxops._calling.running import Run
from jaxops._core import checks, pixels
from jaxops._core.checks import Implementation
from jaxops._core.parameters import Form
from jaxops.lod import LoDTensor


@dataclasses.dataclass(frozen=True)
class Layout:
    """Where a call's channels are, and what it fuses."""

    axis: int
    max_size: pixels.MaxSize
    form: Form

    def arrange(
        self,
        x: jax.Array,
        residual: jax.Array | None,
        sizes: tuple[jax.Array, ...],
        added: tuple[int, ...],
    ) -> list[jax.Array]:
        """`x, [residual], [real rows]` for the primitives: channels last, with axes `added`."""
        tensors = (a for a in (x, residual) if a is not None)
        arranged = [jnp.expand_dims(jnp.moveaxis(a, self.axis, -1), added) for a in tensors]
        if not sizes:
            return arranged
        rows = ragged_batch.count_rows(sizes, len(x), self.max_size, self.form.by_image)
        return [*arranged, rows[None]]

    def restore(self, y: jax.Array, added: tuple[int, ...]) -> jax.Array:
        return jnp.moveaxis(jnp.squeeze(y, added), -1, self.axis)


def as_one_batch(x: jax.Array, form: Form) -> tuple[int, ...]:
    """The axes to add: the ensemble's, and for a ragged batch or a lone vector the samples'."""
    return (0, 1) if form.ragged or x.ndim == 1 else (0,)


@dataclasses.dataclass(frozen=True)
class Arguments:
    """Checked arguments.

    Attributes:
      arrays: `x, residual, sizes, scale, bias`. The residual may be None, and the sizes empty.
      finish: turns the body's result into the op's.
    """

    arrays: tuple[Any, ...]
    channels: int
    layout: Layout
    epsilon: float
    implementation: Implementation
    finish: Callable[[jax.Array], Any]


def per_channel(op: str, name: str, value: jax.Array, channels: int) -> jax.Array:
    if value.shape != (channels,):
        keyword = "channels_first=True" if op == "group_norm" else "axis="
        raise ValueError(
            f"{op}: {name} has shape {value.shape}; it must be ({channels},), one value for "
            f"each channel of x. If the channels are not x's last axis, pass {keyword}."
        )
    return value


def _residual_data(op: str, x: Any, residual: Any, values: Any, data: jax.Array) -> Any:
    if not isinstance(residual, LoDTensor):
        return broadcast_residual(op, values, data.shape, data)
    if not isinstance(x, LoDTensor):
        raise TypeError(f"{op}: residual is a LoDTensor, but x is an array; pass two of a kind.")
    values = ragged_batch.aligned_data(
        op, "residual", residual.with_data(values), x.sizes, x.capacity
    )
    return broadcast_residual(op, values, data.shape)


def check_arguments(
    run: Run,
    op: str,
    x: Any,
    scale: Any,
    bias: Any,
    *,
    epsilon: float,
    axis: int,
    residual: Any,
    activation: ActivationLike,
    implementation: Implementation,
    by_image: bool = False,
) -> Arguments:
    """With `by_image`, each image of a ragged batch has its own statistics."""
    ragged = isinstance(x, LoDTensor)
    if ragged:
        ragged_batch.check_tensor(op, "x", x)
    implementation = checks.implementation(op, implementation)
    data, scale, bias, added = checks.promote(
        op,
        x=x.data if ragged else x,
        scale=scale,
        bias=bias,
        residual=residual.data if isinstance(residual, LoDTensor) else residual,
    )
    axis = channel_axis(op, x.with_data(data) if ragged else data, axis)
    if (epsilon := checks.number(op, "epsilon", epsilon)) < 0:
        raise ValueError(f"{op}: epsilon={epsilon} must not be negative.")
    channels = data.shape[axis]
    resolved = resolve_activation(run, op, activation, implementation, axis)
    arrays = (
        data,
        _residual_data(op, x, residual, added, data),
        x.sizes if ragged else (),
        jnp.ones(channels, data.dtype)
        if scale is None
        else per_channel(op, "scale", scale, channels),
        jnp.zeros(channels, data.dtype)
        if bias is None
        else per_channel(op, "bias", bias, channels),
    )
    form = Form(resolved.fused, residual is not None, ragged, ragged and by_image)
    return Arguments(
        arrays,
        channels,
        Layout(axis, x.max_size if ragged else None, form),
        epsilon,
        implementation,
        lambda y: resolved.afterwards(x.with_data(y) if ragged else y),
    )
