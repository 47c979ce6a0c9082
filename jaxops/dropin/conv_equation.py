"""Runs a `conv_general_dilated` equation on the three convolution primitives.

Along one axis, with `L~` the left operand spread out by `lhs_dilation`, the equation is

    out[o] = sum_j L~[o * stride + j * rhs_dilation - low] * R[j]

which is a forward convolution, an input gradient or a kernel gradient, according to which of
its arrays is read as the kernel. Every reading is exact. The choice is for speed alone, and
picks the one that JAX's gradient rules started from.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._core import checks
from jaxops._core.parameters import ConvGeometry
from jaxops._core.window import WindowAxis
from jaxops._framework.bilinear import OPERANDS
from jaxops._graph.rewriting import require
from jaxops.ops.conv_transpose import adjoint_kernel, fitted_axis
from jaxops.primitives.conv import CONVOLUTION, for_channels_first

Ints = tuple[int, ...]

_MAX_COPIES = 4  # of an equation's own arrays, that a reading may need as scratch


@dataclasses.dataclass(frozen=True)
class ConvCall:
    """A function of the equation's operands, which runs the method named `reading`.

    Those methods take `(N, *spatial, C)` and `(*window, I, O)`, and give `(N, *size, O)`.
    """

    reading: str
    numbers: Any
    dtype: np.dtype
    size: Ints
    strides: Ints
    lows: Ints
    lhs_dilation: Ints
    rhs_dilation: Ints
    feature_groups: int
    batch_groups: int
    precision: jax.lax.Precision
    channels_first: bool
    implementation: checks.Implementation

    def __call__(self, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        (batch, features, *spatial), (outputs, inputs, *window), out_spec = self.numbers
        with jax.numpy_dtype_promotion("standard"):
            wide = jnp.promote_types(lhs.dtype, self.dtype)
        out = getattr(self, self.reading)(
            jnp.transpose(lhs, (batch, *spatial, features)).astype(wide),
            jnp.transpose(rhs, (*window, inputs, outputs)).astype(wide),
        )
        order = (out_spec[0], *out_spec[2:], out_spec[1])
        return jnp.transpose(out, np.argsort(order).tolist()).astype(self.dtype)

    def _bind(
        self,
        wrt: str,
        *operands: jax.Array,
        axes: Sequence[WindowAxis],
        lows: Sequence[int],
        input_size: Ints,
        output_size: Ints,
        groups: int,
    ) -> jax.Array:
        window = tuple(map(fitted_axis, axes, lows, input_size, output_size))
        geometry = ConvGeometry(input_size, window, groups, self.precision)
        if self.channels_first:
            first, second = operands
            channels = second.shape[-2] * groups if wrt == "x" else first.shape[-1]
            geometry = for_channels_first(
                geometry, first.shape[0], channels, second.shape[-1], first.dtype
            )

        def image_axis(name: str) -> int:
            """XLA cancels these transposes against those that made the images channels last."""
            return 1 if geometry.channels_first and name != "w" else -1

        moved = (
            jax.lax.expand_dims(jnp.moveaxis(a, -1, image_axis(name)), [0])
            for name, a in zip(OPERANDS[wrt], operands, strict=True)
        )
        result = CONVOLUTION.bind(
            wrt, *moved, geometry=geometry, implementation=self.implementation
        )
        return jnp.moveaxis(jax.lax.squeeze(result, [0]), image_axis(wrt), -1)

    def _spread(self, lhs: jax.Array) -> jax.Array:
        """Inserts the zeros, where no reading can skip them."""
        if _all_one(self.lhs_dilation):
            return lhs
        gaps = [(0, 0, step - 1) for step in (1, *self.lhs_dilation, 1)]
        return jax.lax.pad(lhs, np.zeros((), lhs.dtype), gaps)

    def forward(self, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        lhs = self._spread(lhs)
        return self._bind(
            "dy",
            lhs,
            rhs,
            axes=_axes(rhs.shape[:-2], self.strides, self.rhs_dilation),
            lows=self.lows,
            input_size=lhs.shape[1:-1],
            output_size=self.size,
            groups=self.feature_groups,
        )

    def input_gradient(self, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        """`lhs` is dy. Strides, which no gradient has, are taken from the result."""
        axes = _axes(rhs.shape[:-2], self.lhs_dilation, self.rhs_dilation)
        dx = self._bind(
            "x",
            lhs,
            adjoint_kernel(rhs, self.feature_groups),
            axes=axes,
            lows=_mirrored(axes, self.lows),
            input_size=tuple((n - 1) * s + 1 for n, s in zip(self.size, self.strides, strict=True)),
            output_size=lhs.shape[1:-1],
            groups=self.feature_groups,
        )
        return jax.lax.slice(dx, (0,) * dx.ndim, dx.shape, (1, *self.strides, 1))

    def kernel_gradient(self, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        """`lhs` is x and `rhs` is dy, and the features that they share are the samples.

        Feature groups, which vmap makes of per-example gradients, are separate problems.
        """
        x, dy = lhs.swapaxes(0, -1), jnp.moveaxis(rhs, -2, 0)
        count = self.feature_groups
        if count == 1:
            return jnp.moveaxis(self._one_kernel_gradient(x, dy), -2, 0)
        x = x.reshape(count, dy.shape[0], *x.shape[1:])
        dy = dy.reshape(*dy.shape[:-1], count, dy.shape[-1] // count)
        dw = jax.vmap(self._one_kernel_gradient, (0, -2), -2)(x, dy)
        return jnp.moveaxis(jax.lax.collapse(dw, dw.ndim - 2), -2, 0)

    def _one_kernel_gradient(self, x: jax.Array, dy: jax.Array) -> jax.Array:
        # In a transposed convolution's gradient x is the strided one, so the two change places.
        exchanged = math.prod(self.lhs_dilation) > 1 and _all_one(self.rhs_dilation)
        x, dy = (dy, x) if exchanged else (self._spread(x), dy)
        axes = _axes(self.size, self.lhs_dilation if exchanged else self.rhs_dilation, self.strides)
        dw = self._bind(
            "w",
            x,
            dy,
            axes=axes,
            lows=_mirrored(axes, self.lows) if exchanged else self.lows,
            input_size=x.shape[1:-1],
            output_size=dy.shape[1:-1],
            groups=self.batch_groups,
        )
        return adjoint_kernel(dw, self.batch_groups) if exchanged else dw


def _all_one(steps: Ints) -> bool:
    return all(step == 1 for step in steps)


def _axes(taps: Ints, strides: Ints, dilation: Ints) -> list[WindowAxis]:
    return [WindowAxis(*axis, "EXPLICIT") for axis in zip(taps, strides, dilation, strict=True)]


def _mirrored(axes: Sequence[WindowAxis], lows: Ints) -> list[int]:
    return [axis.extent - 1 - low for axis, low in zip(axes, lows, strict=True)]


def _reading(params: Mapping[str, Any], taps: Ints, size: Ints) -> str:
    """JAX's gradient rules leave their mark in the dimension numbers, by swapping two axes."""
    lhs_spec, rhs_spec, _ = params["dimension_numbers"]
    batch_after_features = lhs_spec[0] > lhs_spec[1]
    rhs_is_an_image = lhs_spec == rhs_spec or math.prod(taps) > math.prod(size)
    if params["batch_group_count"] > 1 or (batch_after_features and rhs_is_an_image):
        return "kernel_gradient"
    spread, strided = math.prod(params["lhs_dilation"]), math.prod(params["window_strides"])
    swapped_kernel = rhs_spec[:2] in ((1, 0), (len(taps), len(taps) + 1))  # IOHW or HWOI
    return "input_gradient" if spread > strided or (swapped_kernel and strided == 1) else "forward"


def _largest_array(call: ConvCall, lhs: Any, result: Any, size: Ints) -> int:
    """The values in the spread operand, or in the result before its strides, if either is made."""

    def spread(aval: Any, size: Ints, steps: Ints) -> int:
        places = math.prod((n - 1) * step + 1 for n, step in zip(size, steps, strict=True))
        return aval.size // math.prod(size) * places

    if call.reading == "input_gradient":
        return spread(result, call.size, call.strides)
    if call.reading == "kernel_gradient" and _all_one(call.rhs_dilation):
        return 0
    return spread(lhs, size, call.lhs_dilation)


def plan(
    avals: Sequence[Any],
    result: Any,
    params: Mapping[str, Any],
    implementation: checks.Implementation = None,
) -> ConvCall:
    """It declines if no kernel serves the equation."""
    (lhs, rhs), numbers = avals, params["dimension_numbers"]
    sizes = [
        tuple(aval.shape[axis] for axis in spec[2:])
        for aval, spec in zip((lhs, rhs, result), numbers, strict=True)
    ]
    steps = [params[name] for name in ("window_strides", "lhs_dilation", "rhs_dilation")]
    lows = tuple(low for low, _ in params["padding"])
    extents = [n for group in (*sizes, *steps, lows) for n in group]
    for aval in (lhs, rhs, result):
        require(aval.dtype in checks.CONVOLUTION_TYPES, f"no convolution kernel takes {aval.dtype}")
        require(0 not in aval.shape, "an operand or the result is empty")
    require(1 <= len(lows) <= 3, f"it has {len(lows)} spatial axes, and the kernels take 1 to 3")
    require(all(map(checks.is_integer, extents)), "its spatial sizes are symbolic")
    in_range = all(abs(n) <= checks.MAX_EXTENT for n in extents) and min(map(min, steps)) >= 1
    require(in_range, "its sizes or steps are out of the kernels' range")
    size, strides, lows, lhs_dilation, rhs_dilation = (
        tuple(map(int, group)) for group in (sizes[2], steps[0], lows, *steps[1:])
    )
    call = ConvCall(
        _reading(params, sizes[1], size),
        numbers,
        result.dtype,
        size,
        strides,
        lows,
        lhs_dilation,
        rhs_dilation,
        params["feature_group_count"],
        params["batch_group_count"],
        # An equation holds the precision that was in force when it was traced.
        checks.precision("conv_general_dilated", params["precision"] or "default"),
        tuple(numbers[0][2:]) == tuple(range(2, lhs.ndim)),
        implementation,
    )
    own = lhs.size + rhs.size + result.size
    if implementation is None and checks.is_integer(own):
        require(
            _largest_array(call, lhs, result, sizes[0]) <= _MAX_COPIES * own,
            "it both spreads and strides, and the kernels would have to store the gaps",
        )
    return call
