"""Transposed convolution, run as the input gradient of the convolution that it transposes."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxops._calling import ragged_batch
from jaxops._calling.activation_argument import ActivationLike, activate, resolve_activation
from jaxops._calling.convolution import (
    broadcast_residual,
    check_kernel,
    check_ranks,
    product_options,
    unfused_epilogue,
)
from jaxops._calling.running import Run, operation
from jaxops._core import checks, pixels
from jaxops._core.activations import Activation
from jaxops._core.checks import Implementation, PerAxis
from jaxops._core.parameters import ConvGeometry, RaggedGeometry
from jaxops._core.sizes import as_int32, check_sizes
from jaxops._core.window import Padding, Window, WindowAxis, make_window
from jaxops._framework.factory import call
from jaxops.lod import LoDTensor, unchecked
from jaxops.primitives.conv import conv_input_grad_p, for_channels_first
from jaxops.primitives.var_conv import var_conv_input_grad_p

_OP = "conv_transpose"


def adjoint_kernel(kernel: jax.Array, groups: int) -> jax.Array:
    """Mirrors the window and swaps inputs with outputs in each group. It is its own inverse.

    `(*window, C/groups, O)` becomes `(*window, O/groups, C)`.
    """
    *taps, inputs, outputs = kernel.shape
    if groups == 1:  # in this order XLA cancels both steps against those of JAX's gradient rule
        return jax.lax.rev(kernel.swapaxes(-1, -2), range(len(taps)))
    grouped = jax.lax.rev(kernel, range(len(taps))).reshape(
        *taps, inputs, groups, outputs // groups
    )
    return grouped.swapaxes(-1, -3).reshape(*taps, outputs // groups, groups * inputs)


def fitted_axis(axis: WindowAxis, low: int, size: int, steps: int) -> WindowAxis:
    """`axis` with explicit padding, so that it takes exactly `steps` steps over `size` pixels."""
    high = (steps - 1) * axis.stride + axis.extent - size - low
    return dataclasses.replace(axis, padding="EXPLICIT", low=low, high=high)


@dataclasses.dataclass(frozen=True)
class _Growth:
    """An axis of `n > 0` pixels grows to `n * stride + extra`, which `window` takes back to `n`."""

    window: WindowAxis
    extra: int = 0

    @classmethod
    def of(cls, axis: WindowAxis, valid: bool) -> "_Growth":
        reach = axis.extent - 1
        low, high = (reach, max(reach, axis.stride - 1)) if valid else (axis.low, axis.high)
        if axis.padding != "EXPLICIT":
            return cls(axis)
        window = dataclasses.replace(axis, low=reach - low, high=reach - high)
        return cls(window, 1 - axis.stride + low + high - reach)

    def size(self, steps: int) -> int:
        """Of a dense axis, where even an empty one is padded."""
        stride, explicit = self.window.stride, self.window.padding == "EXPLICIT"
        size = max(max(steps * stride, (stride - 1) * explicit) + self.extra, 0)
        if checks.is_integer(size) and size > checks.MAX_EXTENT:
            raise ValueError(
                f"{_OP}: an axis of {steps} pixels would grow to {size}, past "
                f"{checks.MAX_EXTENT}; use smaller strides or padding."
            )
        return size

    def ragged_size(self, steps: Any) -> Any:
        """An empty image stays empty. Traced sizes that are or would turn negative are refused."""
        stride = self.window.stride
        if isinstance(steps, np.ndarray):
            return np.maximum(steps * stride + self.extra, 0) * (steps > 0)
        size = jnp.where(steps > 0, jnp.maximum(steps * stride + self.extra, 0), steps)
        return jnp.where(steps > (checks.MAX_EXTENT - max(self.extra, 0)) // stride, -1, size)


def _growths(
    taps: Sequence[int], strides: PerAxis, dilation: PerAxis, padding: Padding
) -> list[_Growth]:
    name = padding.upper() if isinstance(padding, str) else None
    if name == "CAUSAL":
        raise ValueError(f"{_OP}: padding={padding!r} is for conv; give a (low, high) pair.")
    window = make_window(_OP, taps, strides, dilation, padding)
    return [_Growth.of(axis, name == "VALID") for axis in window]


def _check_transposed_kernel(
    channels: int, kernel: jax.Array, bias: Any, groups: Any, channels_first: bool
) -> tuple[tuple[int, ...], int, int]:
    """`check_kernel` for `transpose_kernel=True`."""
    groups = checks.integer(_OP, "groups", groups)
    if channels_first:
        layout, (inputs, outputs, *taps) = "(C, O/groups, *window)", kernel.shape
    else:
        layout, (*taps, outputs, inputs) = "(*window, O/groups, C)", kernel.shape
    if inputs != channels or channels % groups or 0 in taps:
        raise ValueError(
            f"{_OP}: x has {channels} channels, kernel has shape {kernel.shape} and "
            f"groups={groups}. With transpose_kernel=True the kernel must be {layout}, with a "
            "window that is not empty, and groups must divide C."
        )
    adjoint: Any = jax.ShapeDtypeStruct((*taps, inputs // groups, outputs * groups), kernel.dtype)
    return check_kernel(_OP, channels, adjoint, bias, groups)


def _body(
    x: jax.Array,
    kernel: jax.Array,
    bias: Any,
    residual: Any,
    *,
    geometry: ConvGeometry,
    activation: Activation,
    transpose_kernel: bool,
    channels_first: bool,
    implementation: Implementation,
) -> jax.Array:
    if channels_first:
        kernel = jnp.moveaxis(kernel, (0, 1), (-1, -2))
    if not transpose_kernel:
        kernel = adjoint_kernel(kernel, geometry.groups)
    if channels_first:
        outputs = kernel.shape[-2] * geometry.groups
        geometry = for_channels_first(geometry, x.shape[0], outputs, x.shape[1], x.dtype)
    moved = 1 if channels_first and not geometry.channels_first else -1
    x = jnp.moveaxis(x, moved, -1)
    y = call(conv_input_grad_p, x, kernel, geometry=geometry, implementation=implementation)
    y = jnp.moveaxis(y, -1, moved)
    axis = 1 if channels_first else -1
    return unfused_epilogue(_OP, y, bias, residual, axis, activation, implementation)


def _safe_capacity(x: LoDTensor, growths: Sequence[_Growth], bound: pixels.MaxSize) -> int:
    """Rows enough for any batch within x's bounds. `bound` is the output's."""
    strides = [growth.window.stride for growth in growths]
    extras = [max(growth.extra, 0) for growth in growths]

    def most(size: Sequence[int]) -> int:
        return math.prod(n * s + e for n, s, e in zip(size, strides, extras, strict=True))

    # For its pixels the smallest image gains most, and in all the largest one does.
    largest, total_stride = x.max_size or (x.capacity,) * x.rank, math.prod(strides)
    rows = min(
        x.capacity * most((1,) * x.rank),
        x.capacity * total_stride
        + x.batch_size * (most(largest) - math.prod(largest) * total_stride),
    )
    return rows if bound is None else min(rows, x.batch_size * math.prod(bound))


def _ragged_body(
    x: jax.Array,
    kernel: jax.Array,
    bias: Any,
    residual: Any,
    steps: tuple[jax.Array, ...],
    sizes: tuple[jax.Array, ...],
    *,
    geometry: RaggedGeometry,
    vanishes: bool,
    transpose_kernel: bool,
    implementation: Implementation,
) -> jax.Array:
    """x has the sizes `steps`. If an image `vanishes`, the primitive expects no rows for it."""
    if not transpose_kernel:
        kernel = adjoint_kernel(kernel, geometry.groups)
    if vanishes:
        at = pixels.locate([jnp.where(pixels.areas(sizes) > 0, pixels.areas(steps), 0)], len(x))
        starts = pixels.of_image(pixels.offsets(steps), at.image)
        x = pixels.take_rows(x, starts + at.coordinates[0], at.real)
        x = pixels.nan_unless(pixels.sizes_fit(steps, len(x)), x)
    y = call(
        var_conv_input_grad_p, x, kernel, *sizes, geometry=geometry, implementation=implementation
    )
    if bias is None and residual is None:
        return y
    total = unfused_epilogue(_OP, y, bias, residual, -1, Activation(), implementation)
    # The spare rows keep the kernel's zeros, or its NaN for sizes that break a bound.
    return jnp.where(pixels.real_rows(sizes, len(y))[:, None], total, jax.lax.stop_gradient(y))


def _ragged(
    run: Run,
    x: LoDTensor,
    kernel: jax.Array,
    bias: jax.Array | None,
    residual: LoDTensor | jax.Array | None,
    growths: Sequence[_Growth],
    outputs: int,
    capacity: int | None,
    product: dict[str, Any],
    **params: Any,
) -> LoDTensor:
    bound = x.max_size and tuple(n and g.size(n) for g, n in zip(growths, x.max_size, strict=True))
    rows = _safe_capacity(x, growths, bound) if capacity is None else capacity
    rows = checks.integer(_OP, "capacity", rows, minimum=0)
    grown = [g.ragged_size(n) for g, n in zip(growths, ragged_batch.host_sizes(x), strict=True)]
    check_sizes(f"{_OP}'s output", grown, rows, None)
    sizes = tuple(map(as_int32, grown))
    if isinstance(residual, LoDTensor):
        residual = ragged_batch.aligned_data(_OP, "residual", residual, sizes, rows)
    window: Window = tuple(growth.window for growth in growths)
    y = run(
        _OP,
        _ragged_body,
        *(x.data, kernel, bias, broadcast_residual(_OP, residual, (rows, outputs)), x.sizes, sizes),
        geometry=RaggedGeometry(window, rows, x.capacity, bound, **product),
        vanishes=any(growth.size(1) == 0 for growth in growths),
        **params,
    )
    return unchecked(y, sizes, bound)


@operation
def conv_transpose(
    run: Run,
    x: ArrayLike | LoDTensor,
    kernel: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    strides: PerAxis = 1,
    padding: Padding = "SAME",
    dilation: PerAxis = 1,
    groups: int = 1,
    transpose_kernel: bool = False,
    residual: ArrayLike | LoDTensor | None = None,
    activation: ActivationLike = None,
    channels_first: bool = False,
    capacity: int | None = None,
    precision: jax.lax.PrecisionLike = None,
    implementation: Implementation = None,
) -> Any:
    """`jax.lax.conv_transpose`, group by group, without multiplying by inserted zeros.

    >>> conv_transpose(jnp.ones((8, 16, 16, 3)), jnp.ones((4, 4, 3, 5)), strides=2).shape
    (8, 32, 32, 5)

    Args:
      x: `(N, *spatial, C)`, or a LoDTensor.
      kernel: `(*window, C/groups, O)`, or `(O, C/groups, *window)` with `channels_first`.
      strides: the factor by which each axis grows.
      padding: a name other than "VALID" gives `size * stride` pixels. Amounts pad the input
        after it is spread out, as in `jax.lax`; PyTorch's `p` is `(k - 1) * dilation - p`.
      transpose_kernel: `kernel` is that of the `conv` to transpose: `(*window, O/groups, C)`,
        or with `channels_first` PyTorch's `(C, O/groups, *window)`.
      capacity: a ragged output's rows. By default a safe bound.

    The other arguments are `conv`'s.
    """
    implementation = checks.implementation(_OP, implementation)
    if isinstance(x, LoDTensor):
        ragged_batch.check_tensor(_OP, "x", x)
        ragged_batch.check_channels_last(_OP, channels_first)
        values = residual.data if isinstance(residual, LoDTensor) else residual
        data, weights, bias, added = checks.promote(
            _OP, 2, x=x.data, kernel=kernel, bias=bias, residual=values
        )
        ragged_batch.check_kernel_rank(_OP, x, weights)
    else:
        ragged_batch.check_no_capacity(_OP, capacity)
        data, weights, bias, added = checks.promote(
            _OP, 2, checks.CONVOLUTION_TYPES, x=x, kernel=kernel, bias=bias, residual=residual
        )
        check_ranks(_OP, data, weights)
    axis = 1 if channels_first else data.ndim - 1
    operands = data.shape[axis], weights, bias, groups, channels_first
    taps, outputs, groups = (
        _check_transposed_kernel(*operands) if transpose_kernel else check_kernel(_OP, *operands)
    )
    growths = _growths(taps, strides, dilation, padding)
    product: dict[str, Any] = product_options(_OP, groups, precision, data) | {"transposed": True}
    params: dict[str, Any] = {
        "transpose_kernel": bool(transpose_kernel),
        "implementation": implementation,
    }
    if isinstance(x, LoDTensor):
        added = residual.with_data(added) if isinstance(residual, LoDTensor) else added
        arguments = x.with_data(data), weights, bias, added, growths, outputs, capacity, product
        return activate(run, _OP, _ragged(run, *arguments, **params), activation, implementation)
    steps = data.shape[2:] if channels_first else data.shape[1:-1]
    size = tuple(growth.size(n) for growth, n in zip(growths, steps, strict=True))
    window = tuple(
        fitted_axis(growth.window, growth.window.low_padding(m), m, n)
        for growth, m, n in zip(growths, size, steps, strict=True)
    )
    shape = [data.shape[0], *size]
    shape.insert(axis, outputs)
    resolved = resolve_activation(run, _OP, activation, implementation, axis, data.dtype)
    y = run(
        _OP,
        _body,
        data,
        weights,
        bias,
        broadcast_residual(_OP, added, tuple(shape), data),
        geometry=ConvGeometry(size, window, **product),
        activation=resolved.fused,
        channels_first=bool(channels_first),
        **params,
    )
    return resolved.afterwards(y)
