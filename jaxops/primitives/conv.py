"""Dense convolution.

x   (E, N, *input_size, C)       w     (E, *window, C/groups, O)
y   (E, N, *output_size, O)      bias  (E, O)      residual as y

If the geometry says so, the channels of x and y come right after N.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxops._core import checks
from jaxops._core.parameters import ConvGeometry, Epilogue, RaggedGeometry
from jaxops._framework import planning
from jaxops._framework.bilinear import Convolution
from jaxops._framework.declaration import BATCH, WHOLE
from jaxops._framework.factory import DECLARATIONS, declare
from jaxops._jax.core import Shaped
from jaxops.primitives import activation as activations
from jaxops.primitives import epilogue as epilogues
from jaxops.reference import conv as reference


def product_attributes(
    geometry: ConvGeometry | RaggedGeometry, epilogue: Epilogue | None
) -> dict[str, Any]:
    """The attributes that dense and ragged convolutions share, beyond their window."""
    attributes = {"groups": geometry.groups, "precision": geometry.precision.name.lower()}
    attributes |= geometry.casts.attributes()
    if epilogue is not None:
        attributes |= {"bias": epilogue.bias, "residual": epilogue.residual}
        attributes |= activations.attributes(activation=epilogue.activation)
    return attributes


def _attributes(geometry: ConvGeometry, epilogue: Epilogue | None = None) -> dict[str, Any]:
    return {
        "strides": [axis.stride for axis in geometry.window],
        "dilation": [axis.dilation for axis in geometry.window],
        "low_padding": [low for low, _ in geometry.padding],
        "channels_first": geometry.channels_first,
        **product_attributes(geometry, epilogue),
    }


def _images(
    geometry: ConvGeometry, leading: Sequence[int], size: Sequence[int], channels: int
) -> tuple[int, ...]:
    return (*leading, channels, *size) if geometry.channels_first else (*leading, *size, channels)


def kernel_shape(
    x: Shaped, dy: Shaped, *_: Shaped, geometry: ConvGeometry | RaggedGeometry
) -> list[jax.ShapeDtypeStruct]:
    taps, axis = (axis.taps for axis in geometry.window), 2 if geometry.channels_first else -1
    return geometry.casts.result_of(
        x, (x.shape[0], *taps, x.shape[axis] // geometry.groups, dy.shape[axis])
    )


def _channels_last(geometry: ConvGeometry, **_: object) -> dict[str, ConvGeometry] | None:
    last = dataclasses.replace(geometry, channels_first=False)
    return {"geometry": last} if geometry.channels_first else None


_COMMON: dict[str, Any] = {
    "attributes": _attributes,
    "channels_last": _channels_last,
    "types": {"cuda": tuple(dtype.name for dtype in checks.FLOAT_TYPES)},
}

conv_p = declare(
    name="conv",
    op="conv",
    results=lambda x, w, *_, geometry, epilogue: geometry.casts.result_of(
        x, _images(geometry, x.shape[:2], geometry.output_size, w.shape[-1])
    ),
    roles=lambda geometry, epilogue: (
        [BATCH, WHOLE] + [WHOLE] * epilogue.bias + [BATCH] * epilogue.residual,
        [BATCH],
    ),
    twin=reference.forward,
    **_COMMON,
)
conv_input_grad_p = declare(
    name="conv_input_grad",
    op="conv",
    direction="input gradient",
    results=lambda dy, w, geometry: geometry.casts.result_of(
        dy, _images(geometry, dy.shape[:2], geometry.input_size, w.shape[-2] * geometry.groups)
    ),
    roles=([BATCH, WHOLE], [BATCH]),
    twin=reference.input_gradient,
    **_COMMON,
)
conv_kernel_grad_p = declare(
    name="conv_kernel_grad",
    op="conv",
    direction="kernel gradient",
    results=kernel_shape,
    roles=([BATCH, BATCH], [WHOLE]),
    twin=reference.kernel_gradient,
    **_COMMON,
)

CONVOLUTION = Convolution(
    conv_p, conv_input_grad_p, conv_kernel_grad_p, activations.activation_p, epilogues.tangent
)
CONVOLUTION.define_derivatives()


def for_channels_first(
    geometry: ConvGeometry, batch: int, channels: int, outputs: int, dtype: np.dtype
) -> ConvGeometry:
    """The geometry for a caller whose images are channels first, in the planner's layout."""
    if dtype not in checks.FLOAT_TYPES or not all(map(checks.is_integer, geometry.input_size)):
        return geometry
    first = dataclasses.replace(geometry, channels_first=True)
    x, y = (
        jax.ShapeDtypeStruct((1, batch, count, *size), dtype)
        for count, size in ((channels, geometry.input_size), (outputs, geometry.output_size))
    )
    (w,) = kernel_shape(x, y, geometry=first)
    call = DECLARATIONS[conv_kernel_grad_p], (x, y), (w,), {"geometry": first}
    return first if planning.cpu_takes_as_given(*call) else geometry
