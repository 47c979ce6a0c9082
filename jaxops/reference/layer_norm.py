"""Twins of layer normalisation. `primitives/layer_norm.py` lists their operands."""

import jax
import jax.numpy as jnp

from jaxops._core.accumulate import total
from jaxops._core.parameters import Form
from jaxops.reference import activation as activations
from jaxops.reference.batch_norm import Rows


def _mean(values: jax.Array) -> jax.Array:
    return total(values, -1, keepdims=True) / max(values.shape[-1], 1)


def _centred(values: jax.Array) -> jax.Array:
    """Taken from a level near the mean, which two steps make exact for a constant row."""
    fixed, level = jax.lax.stop_gradient(values), jnp.zeros((), values.dtype)
    for _ in range(2):
        level += _mean(fixed - level)
        # Otherwise XLA fuses the mean's product into some subtractions and not into others.
        level = jnp.where(jnp.isfinite(level), level, 0)
    return (values - level) - _mean(values - level)


class _LayerNormInputs:
    """The operands at which the op is evaluated, with spare rows kept out of every derivative."""

    def __init__(self, form: Form, epsilon: float, x: jax.Array, *operands: jax.Array) -> None:
        self.rows = rows = Rows(form, x, operands)
        self.scale, bias = map(rows.spread, operands[:2])
        self.activation, self.dtype = form.activation, x.dtype
        centred = _centred(rows.real(x))
        spare = 1 - rows.real(jnp.ones_like(x[..., :1]))  # which must not divide by 0
        self.inverse = jax.lax.rsqrt(_mean(centred * centred) + (epsilon + spare))
        self.normal = centred * self.inverse
        self.z = self.normal * self.scale + bias
        if form.residual:
            self.z += rows.real(operands[2])

    def sloped(self, values: jax.Array) -> jax.Array:
        return self.rows.real(activations.gradient_at(values, self.z, activation=self.activation))

    def projected(self, values: jax.Array) -> jax.Array:
        """Through the Jacobian of the normalised row, which is symmetric."""
        return (values - _mean(values) - self.normal * _mean(values * self.normal)) * self.inverse


def forward(*context: jax.Array, form: Form, epsilon: float) -> jax.Array:
    at = _LayerNormInputs(form, epsilon, *context)
    return at.rows.real(activations.forward(at.z, activation=form.activation)).astype(at.dtype)


def tangent(dx: jax.Array, *rest: jax.Array, form: Form, epsilon: float) -> jax.Array:
    at = _LayerNormInputs(form, epsilon, *rest[2 + form.residual :])
    dscale, dbias = map(at.rows.spread, rest[:2])
    dz = at.projected(at.rows.real(dx)) * at.scale + at.normal * dscale + dbias
    return at.sloped(dz + at.rows.real(rest[2]) if form.residual else dz).astype(at.dtype)


def gradient(dy: jax.Array, *context: jax.Array, form: Form, epsilon: float) -> list[jax.Array]:
    at = _LayerNormInputs(form, epsilon, *context)
    dz = at.sloped(at.rows.real(dy))
    dx = at.projected(dz * at.scale).astype(at.dtype)
    sums = map(at.rows.total, (dz * at.normal, dz))
    return [dx, *sums] + [dz.astype(at.dtype)] * form.residual
