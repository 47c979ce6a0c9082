"""Elementwise activations: `x -> y`, and `(dy, saved) -> dx`."""

import functools
from collections.abc import Sequence
from typing import Any

from jaxops._core.activations import Activation
from jaxops._framework import derivatives
from jaxops._framework.declaration import BATCH, always, like_first
from jaxops._framework.factory import declare
from jaxops._jax.core import Primitive
from jaxops.primitives.real_rows import over_real_rows
from jaxops.reference import activation as reference


def attributes(*, activation: Activation, **_: Any) -> dict[str, Any]:
    return {"activation": activation.name, "alpha": activation.alpha}


activation_p = declare(
    name="activation",
    op="activation",
    results=like_first,
    roles=([BATCH], [BATCH]),
    twin=reference.forward,
    attributes=attributes,
    mixes=lambda activation: 0,
    gpu_prefers_xla=always,
)
activation_grad_p = declare(
    name="activation_grad",
    op="activation",
    direction="gradient",
    results=like_first,
    roles=([BATCH, BATCH], [BATCH]),
    twin=reference.gradient,
    attributes=attributes,
    mixes=lambda activation: 0,
    gpu_prefers_xla=always,
)
ragged_activation_p, ragged_activation_grad_p = map(
    over_real_rows, (activation_p, activation_grad_p)
)


def _tangent(
    gradient: Primitive, y: Any, operands: Sequence[Any], tangents: Sequence[Any], **params: Any
) -> Any:
    x, *rows = operands
    saved = y if params["activation"].slope_from_output else x
    return gradient.bind(tangents[0], saved, *rows, **params)[0]


for _op, _grad in (
    (activation_p, activation_grad_p),
    (ragged_activation_p, ragged_activation_grad_p),
):
    derivatives.define_jvp(_op, functools.partial(_tangent, _grad))
    # The Jacobian is diagonal, so it is its own transpose.
    derivatives.define_linear(_grad, derivatives.transposes_to(_grad))
