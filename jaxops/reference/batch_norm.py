"""Twins of batch normalisation's passes. `primitives/batch_norm.py` lists their operands."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxops._core import pixels
from jaxops._core.accumulate import rounded, segment_total, total, wide_type
from jaxops._core.parameters import Form
from jaxops.reference import activation as activations


def _widen(x: jax.Array) -> jax.Array:
    return x.astype(wide_type(x))


class Rows:
    """Which rows of `x` are real, and which row of a per-channel array each one takes."""

    def __init__(self, form: Form, x: jax.Array, operands: Sequence[jax.Array]) -> None:
        self._shape, self._by_image = x.shape, form.by_image
        self.counts = operands[-1] if form.ragged else None
        if self.counts is None:
            return
        # A negative count stands for sizes that break a bound.
        if form.by_image:
            located = pixels.locate([self.counts], len(x))
            self._image, self._is_real = located.image, located.real[:, None]
            self._valid = jnp.all(self.counts >= 0)
        else:
            self._is_real = jnp.arange(x.shape[1])[None, :, None] < self.counts[:, None, None]
            self._valid = self.counts[:, None, None] >= 0

    def real(self, values: jax.Array) -> jax.Array:
        """Widened, with zero in spare rows."""
        if self.counts is None:
            return _widen(values)
        return pixels.nan_unless(self._valid, jnp.where(self._is_real, _widen(values), 0))

    def spread(self, per_channel: jax.Array) -> jax.Array:
        if self._by_image:
            return pixels.take_rows(per_channel, self._image, self._is_real[:, 0])
        return jnp.broadcast_to(per_channel, self._shape)

    def total(self, values: jax.Array) -> jax.Array:
        if not self._by_image:
            return total(values, tuple(range(values.ndim - 1)))
        assert self.counts is not None
        return segment_total(values, self._image, len(self.counts) + 1)[:-1]


class _BatchNormInputs:
    """The operands at which the op is evaluated, with spare rows kept out of every derivative."""

    def __init__(self, form: Form, x: jax.Array, *operands: jax.Array) -> None:
        rows = Rows(form, x, operands)
        self.real, self.spread, self.total = rows.real, rows.spread, rows.total
        mean, self.factor, bias = map(self.spread, operands[:3])
        self.activation, self.dtype = form.activation, x.dtype
        self.extra = self.real(operands[3]) if form.residual else None
        self.centred = self.real(x) - mean
        self.z = self.centred * self.factor + bias

    def sloped(self, values: jax.Array) -> jax.Array:
        """The extra operand is y, or the residual where y hides the slope."""
        values, activation = self.real(values), self.activation
        if self.extra is None:
            return activations.gradient_at(values, self.z, activation=activation)
        saved = self.extra if activation.slope_from_output else self.z + self.extra
        return activations.gradient(values, saved, activation=activation)


def moments(x: jax.Array, *counts: jax.Array, form: Form) -> tuple[jax.Array, ...]:
    rows, axes = Rows(form, x, counts), tuple(range(1, x.ndim - 1))
    add = rows.total if form.by_image else functools.partial(total, axes=axes)
    spread = rows.spread if form.by_image else functools.partial(jnp.expand_dims, axis=axes)
    values = rows.real(x)
    count = counts[0][:, None] if counts else math.prod(x.shape[1:-1])
    count = jnp.maximum(count, 1).astype(values.dtype)
    mean = rounded(add(values) / count)
    mean += rounded(add(rows.real(values - spread(mean))) / count)  # what the first sum lost
    return mean, add(rows.real(values - spread(mean)) ** 2)


def apply(*operands: jax.Array, form: Form) -> jax.Array:
    at = _BatchNormInputs(form, *operands)
    z = at.z if at.extra is None else at.z + at.extra
    return at.real(activations.forward(z, activation=form.activation)).astype(at.dtype)


def sums(dy: jax.Array, *context: jax.Array, form: Form) -> list[jax.Array]:
    at = _BatchNormInputs(form, *context)
    dz = at.sloped(dy)
    return [at.total(dz), at.total(dz * at.centred)] + [dz.astype(at.dtype)] * form.residual


def spread(
    base: jax.Array, shift: jax.Array, tilt: jax.Array, *context: jax.Array, form: Form
) -> jax.Array:
    at = _BatchNormInputs(form, *context)
    change = at.spread(shift) + at.spread(tilt) * at.centred
    dy = at.sloped(_widen(base) + change) if form.residual else _widen(base) + at.sloped(change)
    return dy.astype(at.dtype)


def gradient(
    dy: jax.Array, shift: jax.Array, tilt: jax.Array, *context: jax.Array, form: Form, coupled: bool
) -> jax.Array:
    at = _BatchNormInputs(form, *context)
    dx = at.sloped(dy) * at.factor
    if coupled:
        dx += at.spread(shift) + at.spread(tilt) * at.centred
    return at.real(dx).astype(at.dtype)


def tangent(dx: jax.Array, *context: jax.Array, form: Form, coupled: bool) -> list[jax.Array]:
    at = _BatchNormInputs(form, *context)
    dx = at.real(dx)
    moved = (
        [at.total(dx), at.total(dx * at.centred)] if coupled else [jnp.zeros_like(context[1])] * 2
    )
    return [at.sloped(dx * at.factor).astype(at.dtype), *moved]
