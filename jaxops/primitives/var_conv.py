"""Ragged convolution. The sizes, int32 (E, B) for each axis, are the input's in all three.

x   (E, input capacity, C)       w     (E, *window, C/groups, O)
y   (E, output capacity, O)      bias  (E, O)      residual as y
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxops._core import pixels
from jaxops._core.parameters import Epilogue, RaggedGeometry
from jaxops._framework.bilinear import Convolution
from jaxops._framework.declaration import WHOLE, Roles
from jaxops._framework.factory import declare
from jaxops.primitives import epilogue as epilogues
from jaxops.primitives.activation import activation_p
from jaxops.primitives.conv import kernel_shape, product_attributes
from jaxops.primitives.var_im2col import window_attributes
from jaxops.reference import var_conv as reference


def _attributes(geometry: RaggedGeometry, epilogue: Epilogue | None = None) -> dict[str, Any]:
    return window_attributes(geometry) | product_attributes(geometry, epilogue)


def _roles(geometry: RaggedGeometry, epilogue: Epilogue | None = None) -> Roles:
    return [WHOLE] * (2 + geometry.rank + (epilogue.bias + epilogue.residual if epilogue else 0)), [
        WHOLE
    ]


def _output_rows(sizes: Sequence[jax.Array], geometry: RaggedGeometry) -> jax.Array:
    return jnp.sum(pixels.areas(geometry.output_sizes(sizes)), axis=-1, dtype=jnp.int32)


_COMMON: dict[str, Any] = {"roles": _roles, "attributes": _attributes}

var_conv_p = declare(
    name="var_conv",
    op="var_conv",
    results=lambda x, w, *_, geometry, epilogue: geometry.casts.result_of(
        x, (x.shape[0], geometry.output_capacity, w.shape[-1])
    ),
    twin=reference.forward,
    **_COMMON,
)
var_conv_input_grad_p = declare(
    name="var_conv_input_grad",
    op="var_conv",
    direction="input gradient",
    results=lambda dy, w, *_, geometry: geometry.casts.result_of(
        dy, (dy.shape[0], geometry.input_capacity, w.shape[-2] * geometry.groups)
    ),
    twin=reference.input_gradient,
    **_COMMON,
)
var_conv_kernel_grad_p = declare(
    name="var_conv_kernel_grad",
    op="var_conv",
    direction="kernel gradient",
    results=kernel_shape,
    twin=reference.kernel_gradient,
    **_COMMON,
)

Convolution(
    var_conv_p,
    var_conv_input_grad_p,
    var_conv_kernel_grad_p,
    activation_p,
    epilogues.tangent,
    _output_rows,
).define_derivatives()
