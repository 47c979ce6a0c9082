"""Scaled dot-product attention."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxops._calling import ragged_batch
from jaxops._calling.pointwise import Batch
from jaxops._calling.running import Run, operation
from jaxops._core import checks
from jaxops._core.accumulate import wide_type
from jaxops._core.checks import Implementation
from jaxops._core.parameters import Attention
from jaxops._framework.factory import call
from jaxops._framework.placement import sharded_like
from jaxops.lod import LoDTensor, unchecked
from jaxops.primitives.attention import attention_p

_OP = "attention"


def _window(size: Any, is_causal: bool) -> tuple[int | None, int | None]:
    if not isinstance(is_causal, bool):
        raise TypeError(f"{_OP}: is_causal={is_causal!r} must be a Python bool, static under jit.")
    if size is None:
        return None, 0 if is_causal else None
    sides = size if checks.is_sequence(size) else (size, size)
    if len(sides) != 2:
        raise ValueError(f"{_OP}: local_window_size={size!r} must be an int, or (left, right).")
    left, right = (checks.integer(_OP, "local_window_size", n, -checks.MAX_EXTENT) for n in sides)
    return left, min(right, 0) if is_causal else right


def _with_four_axes(name: str, array: jax.Array) -> jax.Array:
    if array.ndim > 4:
        raise ValueError(
            f"{_OP}: {name} has shape {array.shape}; it may have at most 4 axes, so merge its "
            "batch axes, or use jax.vmap."
        )
    return jax.lax.broadcast_to_rank(array, 4)


def _check_heads(query: jax.Array, key: jax.Array, value: jax.Array) -> None:
    """All are `(batch, length, heads, width)`."""
    (batch, _, heads, width), key_heads = query.shape, key.shape[2]
    if (key.shape[0], key.shape[3]) != (batch, width):
        raise ValueError(
            f"{_OP}: key has shape {key.shape}, but query has {query.shape}; in (batch, length, "
            "heads, width), they must share the batch and the width."
        )
    if value.shape[:3] != key.shape[:3]:
        raise ValueError(
            f"{_OP}: value has shape {value.shape}, but key has {key.shape}; only their last "
            "axes may differ."
        )
    if 0 in (heads, key_heads) or heads % key_heads:
        raise ValueError(
            f"{_OP}: query has {heads} heads, which must be a positive multiple of key's "
            f"{key_heads}; the shapes are (batch, length, heads, width)."
        )
    if 0 in (width, value.shape[3]):
        raise ValueError(
            f"{_OP}: key has shape {key.shape} and value {value.shape}; a head's width must not "
            "be 0."
        )


def _per_score(name: str, given: ArrayLike | None, scores: tuple[int, ...]) -> jax.Array | None:
    if given is None:
        return None
    array = _with_four_axes(name, jnp.asarray(given))
    if any(size not in (1, wanted) for size, wanted in zip(array.shape, scores, strict=True)):
        raise ValueError(
            f"{_OP}: {name} has shape {jnp.shape(given)}; it must broadcast to (batch, heads, "
            f"queries, keys), which is {scores}."
        )
    if (array.dtype == bool) != (name == "mask") or jnp.iscomplexobj(array):
        raise TypeError(
            f"{_OP}: {name} is {array.dtype}; a mask is bool, and true where a query may attend, "
            "and a bias is real."
        )
    return jnp.broadcast_to(array, (*array.shape[:3], scores[3]))


def _is_shared(per_score: jax.Array | None) -> bool | None:
    return None if per_score is None else per_score.shape[0] == 1


def _lengths(name: str, given: ArrayLike | None, batch: int) -> jax.Array | None:
    if given is None:
        return None
    lengths = jnp.asarray(given)
    if lengths.shape != (batch,) or not jnp.issubdtype(lengths.dtype, jnp.integer):
        raise ValueError(
            f"{_OP}: {name} is {lengths.dtype} of shape {lengths.shape}; it must have an integer "
            f"for each of the {batch} samples."
        )
    return lengths.astype(jnp.int32)


def _body(query: jax.Array, *others: jax.Array | None, **params: Any) -> jax.Array:
    y, _ = call(attention_p, query, *(a for a in others if a is not None), **params)
    return sharded_like(y, query)


def _attend(
    run: Run, *inputs: Any, scale: ArrayLike | None, attention: Attention, **params: Any
) -> jax.Array:
    query, key, value, *others = inputs
    _check_heads(query, key, value)
    if isinstance(scale, jax.Array) and not scale.shape:  # it may be learned
        query, scale = query * scale.astype(query.dtype), 1
    scale = query.shape[-1] ** -0.5 if scale is None else checks.number(_OP, "scale", scale)
    attention = dataclasses.replace(attention, scale=scale)
    return run(_OP, _body, query, key, value, *others, attention=attention, **params)


def _ragged(
    run: Run, query: Any, key: Any, value: Any, heads: Any, window: Any, **params: Any
) -> LoDTensor:
    for name, x in (("query", query), ("key", key), ("value", value)):
        ragged_batch.check_tensor(_OP, name, x)
    if heads is None:
        raise TypeError(f"{_OP}: heads=None, but a LoDTensor has no axis for them; pass heads.")
    heads = checks.integer(_OP, "heads", heads)
    if key.batch_size != query.batch_size:
        raise ValueError(
            f"{_OP}: key has {key.batch_size} samples and query has {query.batch_size}; they go "
            "in pairs, so fill the shorter batch with empty ones."
        )
    width = query.channels // heads
    if not width or query.channels % heads or key.channels % width or not key.channels:
        raise ValueError(
            f"{_OP}: heads={heads} must divide query's {query.channels} channels, into a width "
            f"that divides key's {key.channels}."
        )
    key_heads = key.channels // width
    if value.channels % key_heads:
        raise ValueError(
            f"{_OP}: value has {value.channels} channels; they must divide into key's "
            f"{key_heads} heads."
        )
    values = ragged_batch.aligned_data(_OP, "value", value, key.sizes, key.capacity)
    arrays = checks.promote(_OP, 3, query=query.data, key=key.data, value=values)
    split = (
        a.reshape(1, len(a), n, a.shape[1] // n)
        for a, n in zip(arrays, (heads, key_heads, key_heads), strict=True)
    )
    lengths = (ragged_batch.count_rows(x.sizes, x.capacity, x.max_size, True) for x in (query, key))
    longest = ragged_batch.longest(query), ragged_batch.longest(key)
    attention = Attention(1.0, window, lengths=(True, True), longest=longest)
    y = _attend(run, *split, *lengths, attention=attention, **params)
    return unchecked(y.reshape(query.capacity, math.prod(y.shape[2:])), query.sizes, query.max_size)


@operation
def attention(
    run: Run,
    query: Batch,
    key: Batch,
    value: Batch,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    heads: int | None = None,
    implementation: Implementation = None,
) -> Batch:
    """`softmax(scale * query @ key.T + bias) @ value` for each head, as
    `jax.nn.dot_product_attention` computes it. On the CPU its memory is linear in the length.

    >>> x = jnp.arange(3.0).reshape(1, 3, 1, 1)
    >>> attention(0 * x, x, x, is_causal=True).ravel().tolist()
    [0.0, 0.5, 1.0]

    A query that may see no key gets the mean of all the values, as in JAX.

    Args:
      query: `([batch,] queries, heads, width)`, or a LoDTensor with `heads * width` channels.
        Each of its samples then attends to the same sample of `key`. An image counts as its pixels
        in order, and a sample without keys gives zeros.
      key, value: like `query`, with their own length. They may have fewer heads, each of which
        serves a group of the query's. The value's width may differ from the key's.
      bias, mask: they broadcast to `(batch, heads, queries, keys)`. The mask is true where a query
        may attend.
      scale: by default, `1 / sqrt(width)`.
      is_causal: whether query i sees only the keys up to i.
      query_seq_lengths: `(batch,)`. Queries past them give zeros.
      key_value_seq_lengths: `(batch,)`. Keys past them are hidden.
      local_window_size: how many keys a query sees before and after its own position.
      heads: the query's, for LoDTensors.
      implementation: "native" insists on a native kernel and "xla" on plain JAX.
    """
    window = _window(local_window_size, is_causal)
    params: Any = {"scale": scale, "implementation": checks.implementation(_OP, implementation)}
    lengths = {
        "query_seq_lengths": query_seq_lengths,
        "key_value_seq_lengths": key_value_seq_lengths,
    }
    if any(isinstance(x, LoDTensor) for x in (query, key, value)):
        for name, array in {"bias": bias, "mask": mask, **lengths}.items():
            if array is not None:
                raise ValueError(
                    f"{_OP}: {name} is for arrays, but these are LoDTensors, which carry their "
                    "own lengths; leave it out, or pad them with to_padded."
                )
        return _ragged(run, query, key, value, heads, window, **params)  # type: ignore[return-value]
    given = checks.promote(_OP, 3, query=query, key=key, value=value)
    if given[0].ndim < 3:
        raise ValueError(
            f"{_OP}: query has shape {given[0].shape}; it must be ([batch,] length, heads, width)."
        )
    q, k, v = map(_with_four_axes, ("query", "key", "value"), given)
    if heads not in (None, q.shape[2]):
        raise ValueError(f"{_OP}: heads={heads!r}, but query has {q.shape[2]}; leave it out.")
    scores = q.shape[0], q.shape[2], q.shape[1], k.shape[1]
    added, seen = _per_score("bias", bias, scores), _per_score("mask", mask, scores)
    form = Attention(
        1.0,
        window,
        shared=(_is_shared(added), _is_shared(seen)),
        lengths=(query_seq_lengths is not None, key_value_seq_lengths is not None),
    )
    if added is not None and added.dtype != q.dtype:
        added = added.astype(wide_type(q))
    counts = (_lengths(name, each, q.shape[0]) for name, each in lengths.items())
    y = _attend(run, q, k, v, added, seen, *counts, attention=form, **params)
    return y if given[0].ndim == 4 else y[0]  # type: ignore[return-value]
