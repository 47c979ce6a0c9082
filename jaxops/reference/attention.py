"""The twins of attention. They store every score, and a ragged batch is padded for them."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._core import pixels
from jaxops._core.accumulate import wide_type
from jaxops._core.parameters import Attention

# A hidden key's score, as in `jax.nn.dot_product_attention`.
_HIDDEN = -0.7 * float(np.finfo(np.float32).max)
_SCORES = "btkgd,bskd->bkgts"


@jax.custom_jvp
def _scores(query: jax.Array, key: jax.Array) -> jax.Array:
    return jnp.einsum(_SCORES, query, key, preferred_element_type=wide_type(query))


@_scores.defjvp
def _scores_tangent(operands: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """In the inputs' type, so that a 16-bit gradient's products have 16-bit factors too."""
    (query, key), (dquery, dkey) = operands, tangents
    terms = jnp.einsum(_SCORES, dquery, key), jnp.einsum(_SCORES, query, dkey)
    return _scores(query, key), jnp.add(*(term.astype(wide_type(query)) for term in terms))


def _within(lengths: jax.Array, size: int) -> jax.Array:
    return jnp.arange(size, dtype=jnp.int32)[None] < lengths[:, None]


def _dense(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    attention: Attention,
    bias: jax.Array | None = None,
    mask: jax.Array | None = None,
    query_lengths: jax.Array | None = None,
    key_lengths: jax.Array | None = None,
    real_keys: jax.Array | None = None,
) -> list[jax.Array]:
    (batch, queries, heads, width), (_, keys, key_heads, _) = query.shape, key.shape
    groups = key_heads, heads // key_heads
    scores = _scores(query.reshape(batch, queries, *groups, width), key)
    scores = scores.reshape(batch, heads, queries, keys) * attention.scale
    scores = scores if bias is None else scores + bias.astype(scores.dtype)
    row, column = (jax.lax.broadcasted_iota(jnp.int32, (1, 1, queries, keys), i) for i in (2, 3))
    distances = zip((row - column, column - row), attention.window, strict=True)
    seen = [distance <= most for distance, most in distances if most is not None]
    seen += [] if mask is None else [mask]
    seen += [] if key_lengths is None else [_within(key_lengths, keys)[:, None, None]]
    if seen:
        scores = jnp.where(functools.reduce(jnp.logical_and, seen), scores, _HIDDEN)
    scores = scores if real_keys is None else jnp.where(real_keys, scores, -jnp.inf)
    top = jax.lax.stop_gradient(scores.max(-1, keepdims=True, initial=-jnp.inf))
    weights = jnp.exp(scores - top)
    total = weights.sum(-1, keepdims=True)
    weights = (weights / total).astype(value.dtype).reshape(batch, *groups, queries, keys)
    y = jnp.einsum("bkgts,bskd->btkgd", weights, value)
    y = y.reshape(batch, queries, heads, value.shape[-1])
    if query_lengths is not None:
        y = jnp.where(_within(query_lengths, queries)[..., None, None], y, 0)
    return [y, jnp.concatenate([top, total], -1)]


def _ragged(*inputs: jax.Array, attention: Attention, longest: tuple[int, int]) -> list[jax.Array]:
    (query,), (key,), (value,), queries, keys = inputs

    def padded(data: jax.Array, lengths: jax.Array, size: int) -> jax.Array:
        rows = pixels.offsets([lengths])[:, None] + jnp.arange(size, dtype=jnp.int32)[None]
        return pixels.take_rows(data, rows, _within(lengths, size))

    key, value = (padded(a, keys, longest[1]) for a in (key, value))
    # Padding is no key, even to a query that sees none. An empty sample averages one row of zeros.
    real = _within(jnp.maximum(keys, 1), longest[1])[:, None, None]
    y, statistics = _dense(
        padded(query, queries, longest[0]), key, value, attention, real_keys=real
    )
    at = pixels.locate([queries], len(query))
    y, statistics = (
        pixels.take_rows(
            jax.lax.collapse(a, 0, 2), at.image * longest[0] + at.coordinates[0], at.real
        )
        for a in (y, statistics.swapaxes(1, 2))
    )
    fit = jnp.all((queries >= 0) & (keys >= 0))
    return [pixels.nan_unless(fit, y)[None], statistics.swapaxes(0, 1)[None]]


def forward(*inputs: jax.Array, attention: Attention) -> list[jax.Array]:
    if attention.longest:
        return _ragged(*inputs, attention=attention, longest=attention.longest)
    query, key, value, *others = inputs
    names = (name for name, is_given in attention.given.items() if is_given)
    return _dense(query, key, value, attention, **dict(zip(names, others, strict=True)))


def _of_floats(context: Sequence[jax.Array], attention: Attention, *floats: jax.Array) -> jax.Array:
    return forward(*floats, *context[len(floats) : -2], attention=attention)[0]


def tangent(*operands: jax.Array, attention: Attention, varied: int) -> jax.Array:
    tangents, context = operands[:varied], operands[varied:]
    function = functools.partial(_of_floats, context, attention)
    return jax.jvp(function, context[:varied], tangents)[1]


def gradient(
    dy: jax.Array, *context: jax.Array, attention: Attention, varied: int
) -> list[jax.Array]:
    return jax.vjp(functools.partial(_of_floats, context, attention), *context[:varied])[1](dy)
