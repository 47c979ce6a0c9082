"""The ragged column matrix and its transpose.

x (E, capacity, C), a size (E, B) for each axis  <->  (E, output capacity, C * taps)
"""

import math
from typing import Any

from jaxops._core.parameters import RaggedGeometry
from jaxops._framework import derivatives
from jaxops._framework.declaration import WHOLE
from jaxops._framework.factory import declare
from jaxops.reference import var_im2col as reference


def window_attributes(geometry: RaggedGeometry) -> dict[str, Any]:
    """What `ffi/common/ragged.h` reads to lay a window over each image."""
    window = geometry.window
    return {
        "window": [axis.taps for axis in window],
        "strides": [axis.stride for axis in window],
        "dilation": [axis.dilation for axis in window],
        "padding": window[0].padding,
        "low_padding": [axis.low for axis in window],
        "high_padding": [axis.high for axis in window],
        "ceil_mode": window[0].ceil_mode,
        "max_size": geometry.max_size or (-1,) * geometry.rank,
    }


def _taps(geometry: RaggedGeometry) -> int:
    return math.prod(axis.taps for axis in geometry.window)


_COMMON: dict[str, Any] = {
    "roles": lambda geometry: ([WHOLE] * (1 + geometry.rank), [WHOLE]),
    "attributes": window_attributes,
}

var_im2col_p = declare(
    name="var_im2col",
    op="var_im2col",
    results=lambda x, *_, geometry: [
        (x.shape[0], geometry.output_capacity, x.shape[-1] * _taps(geometry))
    ],
    twin=reference.forward,
    **_COMMON,
)
var_im2col_grad_p = declare(
    name="var_im2col_grad",
    op="var_im2col",
    direction="gradient",
    results=lambda columns, *_, geometry: [
        (columns.shape[0], geometry.input_capacity, columns.shape[-1] // _taps(geometry))
    ],
    twin=reference.gradient,
    **_COMMON,
)

derivatives.define_linear(var_im2col_p, derivatives.transposes_to(var_im2col_grad_p))
derivatives.define_linear(var_im2col_grad_p, derivatives.transposes_to(var_im2col_p))
