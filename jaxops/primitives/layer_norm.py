"""Layer normalisation, `y = activation(normalised x * scale + bias + residual)`, channels last.

With the context `(x, scale, bias, [residual])`:

    forward  (*context) -> y
    tangent  (dx, dscale, dbias, [dresidual], *context) -> dy
    grad     (dy, *context) -> (dx, dscale, dbias, [dresidual])

The last two are each other's transposes, and recompute the statistics and the slope. Only forward
mode runs `tangent`, which XLA fuses. Shapes and a ragged batch's rows are as in batch norm.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax

from jaxops._core.parameters import Form
from jaxops._framework import derivatives
from jaxops._framework.declaration import BATCH, WHOLE, Role, like_first
from jaxops._framework.factory import declare
from jaxops._jax.core import ad
from jaxops.primitives.batch_norm import attributes
from jaxops.reference import layer_norm as reference


def _floats(form: Form) -> list[Role]:
    return [BATCH, WHOLE, WHOLE] + [BATCH] * form.residual


def _context(form: Form) -> list[Role]:
    return _floats(form) + [BATCH] * form.ragged


layer_norm_p = declare(
    name="layer_norm",
    op="layer_norm",
    results=like_first,
    roles=lambda form, **_: (_context(form), [BATCH]),
    twin=reference.forward,
    attributes=attributes,
)
layer_norm_tangent_p = declare(
    name="layer_norm_tangent",
    op="layer_norm",
    direction="tangent",
    results=like_first,
    roles=lambda form, **_: (_floats(form) + _context(form), [BATCH]),
    twin=reference.tangent,
    attributes=None,
)
layer_norm_grad_p = declare(
    name="layer_norm_grad",
    op="layer_norm",
    direction="gradient",
    results=lambda dy, *context, form, **_: [
        jax.ShapeDtypeStruct(a.shape, a.dtype) for a in context[: len(_floats(form))]
    ],
    roles=lambda form, **_: ([BATCH, *_context(form)], _floats(form)),
    twin=reference.gradient,
    attributes=attributes,
)


def _tangent(
    y: Any, operands: Sequence[Any], tangents: Sequence[Any], *, form: Form, **params: Any
) -> Any:
    if form.residual and not form.keeps_dz:
        plain = dataclasses.replace(form, residual=False)
        dy = _tangent(y, operands[:3], tangents[:3], form=plain, **params)
        return dy if derivatives.is_zero(tangents[3]) else dy + tangents[3]
    dense = map(ad.instantiate_zeros, tangents[: len(_floats(form))])
    return layer_norm_tangent_p.bind(*dense, *operands, form=form, **params)[0]


def _transpose_tangent(dy: Sequence[Any], operands: Sequence[Any], **params: Any) -> Any:
    return layer_norm_grad_p.bind(*dy, *operands[len(_floats(params["form"])) :], **params)


derivatives.define_jvp(layer_norm_p, _tangent)
derivatives.define_linear(
    layer_norm_tangent_p, _transpose_tangent, linear=lambda form, **_: len(_floats(form))
)
derivatives.define_linear(layer_norm_grad_p, derivatives.transposes_to(layer_norm_tangent_p))
