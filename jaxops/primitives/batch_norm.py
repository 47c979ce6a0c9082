"""Batch normalisation, `y = activation((x - mean) * factor + bias + residual)`, channels last.

With `dz = slope * dy`, `xc = x - mean` and the context `(x, mean, factor, bias)`:

    moments  x -> each sample's mean, and its sum of squared deviations
    apply    (*context, [residual]) -> y
    sums     (dy, *context, [kept]) -> (sum(dz), sum(dz * xc), [dz])
    grad     (dy, shift, tilt, *context) -> factor * dz + shift + tilt * xc

The tangent is written with the transposes of the last two, so that reverse mode is exactly two
passes over memory. Only forward mode runs these, and XLA fuses them:

    tangent  (dx, *context) -> (base = slope * factor * dx, sum(dx), sum(dx * xc))
    spread   (base, shift, tilt, *context, [kept]) -> base + slope * (shift + tilt * xc)

The slope is recomputed from the context. With a residual it needs `kept`, which is `y`, or the
residual where `y` hides the slope; then `spread` applies it to `base` too, and `tangent` and `grad`
have none. Unless `coupled`, the statistics do not depend on `x`: then `tangent`'s sums are zero,
and `grad` ignores `shift` and `tilt`.

`x` is `(E, N, ..., C)` and per-channel arrays are `(E, C)`. A ragged batch is one sample, and
its number of real rows, int32 `(E, N)`, follows the other operands. If it is `by_image`, as for
group norm, `x` is `(E, capacity, C)`, per-channel arrays `(E, B, C)` and the real rows `(E, B)`.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxops._core.accumulate import wide_type
from jaxops._core.parameters import Form
from jaxops._framework import derivatives
from jaxops._framework.declaration import BATCH, WHOLE, Role, Roles, like_first
from jaxops._framework.derivatives import is_zero
from jaxops._framework.factory import declare
from jaxops._jax.core import Primitive, ad
from jaxops.primitives import activation as activations
from jaxops.reference import batch_norm as reference

_THREE = [BATCH, WHOLE, WHOLE]


def _batch_attributes(form: Form) -> dict[str, bool]:
    return {"ragged": form.ragged} | ({"by_image": True} if form.by_image else {})


def attributes(form: Form, **others: float) -> dict[str, Any]:
    named = activations.attributes(activation=form.activation)
    return {**named, "residual": form.residual, **_batch_attributes(form), **others}


def _placed(form: Form, operands: list[Role], results: list[Role]) -> Roles:
    """By image there is no axis of samples."""
    if form.by_image:
        return [WHOLE] * len(operands), [WHOLE] * len(results)
    return operands, results


def _roles(before: list[Role], results: list[Role]) -> Callable[..., Roles]:
    return lambda form, **_: _placed(
        form,
        [*before, BATCH, WHOLE, WHOLE, WHOLE] + [BATCH] * (form.residual + form.ragged),
        results,
    )


def _two_like(mean: Any) -> list[Any]:
    return [jax.ShapeDtypeStruct(mean.shape, mean.dtype)] * 2


def _moments_results(x: Any, *rows: Any, form: Form) -> list[Any]:
    owners = rows[0].shape if form.by_image else x.shape[:2]
    return [jax.ShapeDtypeStruct((*owners, x.shape[-1]), wide_type(x))] * 2


# One set of statistics for the batch is a plain sum, which XLA fuses.
_declare = functools.partial(declare, gpu_prefers_xla=lambda form, **_: not form.by_image)
moments_p = _declare(
    name="batch_norm_moments",
    op="batch_norm_moments",
    results=_moments_results,
    roles=lambda form: _placed(form, [BATCH] * (1 + form.ragged), [BATCH, BATCH]),
    twin=reference.moments,
    attributes=_batch_attributes,
)
apply_p = _declare(
    name="batch_norm",
    op="batch_norm",
    results=like_first,
    roles=_roles([], [BATCH]),
    twin=reference.apply,
    attributes=attributes,
)
sums_p = _declare(
    name="batch_norm_sums",
    op="batch_norm_sums",
    direction="gradient",
    results=lambda dy, x, mean, *_, form: _two_like(mean) + [dy.shape] * form.residual,
    roles=lambda form: _roles([BATCH], [WHOLE, WHOLE] + [BATCH] * form.residual)(form),
    twin=reference.sums,
    attributes=attributes,
    aliases=lambda form: {0: 2} if form.residual else {},
)
grad_p = _declare(
    name="batch_norm_grad",
    op="batch_norm",
    direction="gradient",
    results=like_first,
    roles=_roles(_THREE, [BATCH]),
    twin=reference.gradient,
    attributes=attributes,
    # In the other cases something else may still need dy, and XLA would copy it.
    aliases=lambda form, coupled: {0: 0} if coupled and not form.activation.is_identity else {},
)
tangent_p = declare(
    name="batch_norm_tangent",
    op="batch_norm",
    direction="tangent",
    results=lambda dx, x, mean, *_, **__: [dx.shape, *_two_like(mean)],
    roles=_roles([BATCH], _THREE),
    twin=reference.tangent,
    attributes=None,
)
spread_p = declare(
    name="batch_norm_spread",
    op="batch_norm_spread",
    direction="tangent",
    results=like_first,
    roles=_roles(_THREE, [BATCH]),
    twin=reference.spread,
    attributes=None,
)


def _transpose_spread(dy: Sequence[Any], operands: Sequence[Any], **params: Any) -> list[Any]:
    shift, tilt, *dz = sums_p.bind(*dy, *operands[3:], **params)
    return [(dz or dy)[0], shift, tilt]


def _transpose_sums(cotangents: Sequence[Any], operands: Sequence[Any], **params: Any) -> Any:
    shift, tilt, *dz = cotangents
    base = dz[0] if dz else ad.zeros_like_aval(operands[0].aval)
    return spread_p.bind(base, shift, tilt, *operands[1:], **params)


def _transpose_grad(dx: Sequence[Any], operands: Sequence[Any], **params: Any) -> Any:
    return tangent_p.bind(*dx, *operands[3:], **params)


derivatives.define_linear(spread_p, _transpose_spread, linear=3)
derivatives.define_linear(sums_p, _transpose_sums)
derivatives.define_linear(tangent_p, derivatives.transposes_to(grad_p))
derivatives.define_linear(grad_p, _transpose_grad, linear=3)


@dataclasses.dataclass(frozen=True)
class Linearization:
    """The two steps from the tangents of `apply`'s operands to that of `y`. None is zero."""

    operands: Sequence[Any]
    y: Any
    form: Form
    implementation: str | None

    def _bind(self, primitive: Primitive, *linear: Any, form: Form, **params: Any) -> Any:
        kept = [self.y] if form.activation.slope_from_output else self.operands[4:5]
        extra = [*kept] * form.residual + [self.operands[-1]] * form.ragged
        operands = *linear, *self.operands[:4], *extra
        return primitive.bind(*operands, form=form, implementation=self.implementation, **params)

    def through_x(self, dx: Any, coupled: bool) -> list[Any]:
        form = self.form.plain if self.form.residual else self.form
        return self._bind(tangent_p, dx, form=form, coupled=coupled)

    def finish(self, base: Any, dmean: Any, dfactor: Any, dbias: Any, dresidual: Any) -> Any:
        factor = self.operands[2]
        shift = add(dbias, None if dmean is None else -factor * dmean)
        base = add(base, dresidual)
        if shift is None and dfactor is None and not self.form.keeps_dz:
            return base
        base = jnp.zeros_like(self.y) if base is None else base
        changes = (jnp.zeros_like(factor) if a is None else a for a in (shift, dfactor))
        form = dataclasses.replace(self.form, residual=self.form.keeps_dz)
        return self._bind(spread_p, base, *changes, form=form)[0]


def add(*terms: Any) -> Any:
    """The sum of the terms that are not None, or None."""
    given = [term for term in terms if term is not None]
    return derivatives.total(given) if given else None


def _tangent(y: Any, operands: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
    dx, dmean, dfactor, dbias, *extra = (None if is_zero(t) else t for t in tangents)
    steps = Linearization(operands, y, **params)
    base = None if dx is None else steps.through_x(dx, coupled=False)[0]
    return steps.finish(base, dmean, dfactor, dbias, extra[0] if steps.form.residual else None)


derivatives.define_jvp(apply_p, _tangent)
