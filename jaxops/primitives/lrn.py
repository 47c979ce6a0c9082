"""Local response normalisation: `x -> y`, and `(v, x) ->` the Jacobian or its transpose times v.

The derivative recomputes the scale from `x`, so no workspace is kept.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax

from jaxops._core.parameters import LrnParameters
from jaxops._framework import derivatives
from jaxops._framework.declaration import BATCH, like_first
from jaxops._framework.factory import declare
from jaxops._jax.core import Operand, Primitive, Tangent
from jaxops.primitives.real_rows import over_real_rows
from jaxops.reference import lrn as reference


def _attributes(*, lrn: LrnParameters, **direction: bool) -> dict[str, Any]:
    return {**dataclasses.asdict(lrn), **direction}


lrn_p = declare(
    name="lrn",
    op="lrn",
    results=like_first,
    roles=([BATCH], [BATCH]),
    twin=reference.forward,
    attributes=_attributes,
    mixes=lambda lrn, **_: lrn.axis,
)
lrn_grad_p = declare(
    name="lrn_grad",
    op="lrn",
    direction="gradient",
    results=like_first,
    roles=([BATCH, BATCH], [BATCH]),
    twin=reference.derivative,
    attributes=_attributes,
    mixes=lambda lrn, **_: lrn.axis,
)
ragged_lrn_p, ragged_lrn_grad_p = map(over_real_rows, (lrn_p, lrn_grad_p))


def _tangent(
    gradient: Primitive,
    _: jax.Array,
    operands: Sequence[jax.Array],
    tangents: Sequence[Tangent],
    **params: Any,
) -> jax.Array:
    return gradient.bind(tangents[0], *operands, transpose=False, **params)[0]


def _transpose(
    gradient: Primitive,
    dy: Sequence[jax.Array],
    operands: Sequence[Operand],
    *,
    transpose: bool,
    **params: Any,
) -> list[jax.Array]:
    return gradient.bind(*dy, *operands[1:], transpose=not transpose, **params)


for _op, _grad in (lrn_p, lrn_grad_p), (ragged_lrn_p, ragged_lrn_grad_p):
    derivatives.define_jvp(_op, functools.partial(_tangent, _grad))
    derivatives.define_linear(_grad, functools.partial(_transpose, _grad))
