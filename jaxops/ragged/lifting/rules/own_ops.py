"""Lifting rules for jaxops' own dense ops: each is written in plain JAX, and that is lifted."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._core.parameters import ConvGeometry, Epilogue, PoolGeometry
from jaxops._framework.factory import DECLARATIONS
from jaxops.ops.conv_transpose import adjoint_kernel
from jaxops.primitives.activation import activation_p
from jaxops.primitives.attention import attention_p
from jaxops.primitives.batch_norm import apply_p, moments_p
from jaxops.primitives.conv import conv_input_grad_p, conv_p
from jaxops.primitives.layer_norm import layer_norm_p
from jaxops.primitives.lrn import lrn_p
from jaxops.primitives.pool import avg_pool_p, max_pool_p
from jaxops.primitives.softmax import softmax_p
from jaxops.ragged.lifting.batch import Value
from jaxops.ragged.lifting.interpreter import lifted
from jaxops.ragged.lifting.matching import RaggedMatch, control_rule
from jaxops.reference import epilogue as epilogues


def _padded(
    x: jax.Array, fill: float, geometry: ConvGeometry | PoolGeometry
) -> tuple[jax.Array, str]:
    """x, and the name of the padding that is still to come."""
    if (name := geometry.window[0].padding).startswith("SAME"):
        return x, name
    pairs = (
        (a.low, a.high) if name == "EXPLICIT" and not a.ceil_mode else a.padding_pair(size)
        for a, size in zip(geometry.window, geometry.input_size, strict=True)
    )
    amounts = [(low, high, 0) for low, high in ((0, 0), *pairs, (0, 0))]
    return jax.lax.pad(x, np.array(fill, x.dtype), amounts), "VALID"


def _correlate(
    x: jax.Array,
    kernel: jax.Array,
    geometry: ConvGeometry,
    strides: Any,
    padding: Any,
    spacing: Any = None,
) -> jax.Array:
    axes = "DHW"[-len(geometry.window) :]
    images = f"N{axes}C"
    return jax.lax.conv_general_dilated(
        x,
        kernel,
        strides,
        padding,
        lhs_dilation=spacing,
        rhs_dilation=[axis.dilation for axis in geometry.window],
        dimension_numbers=(images, f"{axes}IO", images),
        feature_group_count=geometry.groups,
        precision="BF16_BF16_F32" if geometry.casts.rounded else geometry.precision,
    )


def _conv(
    x: jax.Array, kernel: jax.Array, *addends: jax.Array, geometry: ConvGeometry, epilogue: Epilogue
) -> jax.Array:
    x, padding = _padded(x, 0, geometry)
    sums = _correlate(x, kernel, geometry, [a.stride for a in geometry.window], padding)
    return epilogues.apply(sums, *addends, epilogue=epilogue)


def _transposed_conv(x: jax.Array, kernel: jax.Array, *, geometry: ConvGeometry) -> jax.Array:
    strides, pairs = [axis.stride for axis in geometry.window], []
    for axis, size, steps in zip(
        geometry.window, geometry.input_size, geometry.output_size, strict=True
    ):
        low = axis.low_padding(size)
        pairs.append((axis.extent - 1 - low, size + low - 1 - (steps - 1) * axis.stride))
    kernel = adjoint_kernel(kernel, geometry.groups)
    return _correlate(x, kernel, geometry, [1] * len(strides), pairs, strides)


def _windows(x: jax.Array, start: float, combine: Any, geometry: PoolGeometry) -> jax.Array:
    taps, strides = zip(*((axis.taps, axis.stride) for axis in geometry.window), strict=True)
    x, padding = _padded(x, start, geometry)
    start_value = np.array(start, x.dtype)
    return jax.lax.reduce_window(x, start_value, combine, (1, *taps, 1), (1, *strides, 1), padding)


def _max_pool(x: jax.Array, *, geometry: PoolGeometry) -> jax.Array:
    return _windows(x, -np.inf, jax.lax.max, geometry)


def _avg_pool(x: jax.Array, *, geometry: PoolGeometry, count_include_pad: bool) -> jax.Array:
    sums = _windows(x, 0, jax.lax.add, geometry)
    if count_include_pad:
        return sums / math.prod(axis.taps for axis in geometry.window)
    return sums / _windows(jnp.ones_like(x[..., :1]), 0, jax.lax.add, geometry)


_PLAIN: dict[Any, Callable[..., Any]] = {
    conv_p: _conv,
    conv_input_grad_p: _transposed_conv,
    max_pool_p: _max_pool,
    avg_pool_p: _avg_pool,
    **{
        primitive: DECLARATIONS[primitive].twin
        for primitive in (
            *(activation_p, softmax_p, lrn_p, layer_norm_p, apply_p, moments_p),
            attention_p,
        )
    },
}


@control_rule(*(primitive.name for primitive in _PLAIN))
def _in_plain_jax(match: RaggedMatch) -> list[Value]:
    params = {name: value for name, value in match.params.items() if name != "implementation"}

    def of_members(*arrays: jax.Array) -> Any:
        plain = _PLAIN[match.equation.primitive]
        if len(arrays[0]) > 1:
            return jax.vmap(lambda *member: plain(*member, **params))(*arrays)
        return jax.tree.map(lambda y: y[None], plain(*(a[0] for a in arrays), **params))

    return lifted(match.batch, of_members, *match.inputs)
