"""Softmax along an axis counted from the end: `x -> y`, and `(dy, y) -> dx`."""

import functools
from collections.abc import Sequence
from typing import Any

from jaxops._framework import derivatives
from jaxops._framework.declaration import BATCH, always, like_first
from jaxops._framework.factory import declare
from jaxops._jax.core import Primitive
from jaxops.primitives.real_rows import over_real_rows
from jaxops.reference import softmax as reference

softmax_p = declare(
    name="softmax",
    op="softmax",
    results=like_first,
    roles=([BATCH], [BATCH]),
    twin=reference.forward,
    attributes=dict,
    mixes=lambda axis: axis,
    gpu_prefers_xla=always,
)
softmax_grad_p = declare(
    name="softmax_grad",
    op="softmax",
    direction="gradient",
    results=like_first,
    roles=([BATCH, BATCH], [BATCH]),
    twin=reference.gradient,
    attributes=dict,
    mixes=lambda axis: axis,
    gpu_prefers_xla=always,
)
ragged_softmax_p, ragged_softmax_grad_p = map(over_real_rows, (softmax_p, softmax_grad_p))


def _tangent(
    gradient: Primitive, y: Any, operands: Sequence[Any], tangents: Sequence[Any], **params: Any
) -> Any:
    return gradient.bind(tangents[0], y, *operands[1:], **params)[0]


for _op, _grad in (softmax_p, softmax_grad_p), (ragged_softmax_p, ragged_softmax_grad_p):
    derivatives.define_jvp(_op, functools.partial(_tangent, _grad))
    # The Jacobian, diag(y) - y y^T, is symmetric.
    derivatives.define_linear(_grad, derivatives.transposes_to(_grad))
