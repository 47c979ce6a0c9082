"""Lifting rules for sizes used as values, random bits, and collectives across the samples."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._graph.rewriting import require
from jaxops._jax.core import threefry2x32_p
from jaxops.ragged.lifting import symbols
from jaxops.ragged.lifting.batch import Value, zero_unless
from jaxops.ragged.lifting.gather import broadcast, varying
from jaxops.ragged.lifting.matching import RaggedMatch, rule


@rule("dim_as_value")
def _size(match: RaggedMatch) -> Value:
    return Value(match.batch.size(match.params["dim"]).astype(match.dtype), ())


@rule("random_bits")
def _random_bits(match: RaggedMatch) -> Value:
    """Threefry hashes each value's flat index, so the bits are those of the sample alone."""
    (key,), batch, shape = match.inputs, match.batch, match.shape
    is_threefry = key.dtype == jax.random.key_dtype("threefry2x32")
    is_by_index = jax.config.values["jax_threefry_partitionable"]
    is_usual = is_threefry and is_by_index and math.prod(key.shape) == 1
    require(is_usual, "it needs one key of JAX's default kind, threefry2x32, in its default mode")
    words = jax.random.key_data(key.data)
    first, second = (
        broadcast(
            batch, Value(words[..., i], key.shape, key.varies), shape, range(len(key.shape))
        ).data
        for i in (0, 1)
    )
    index = jnp.broadcast_to(batch.flat_index(shape, range(len(shape))), first.shape)
    low = index.astype(np.uint32)
    high, low = threefry2x32_p.bind(first, second, jnp.zeros_like(low), low)
    if match.params["bit_width"] == 64:
        return Value(high.astype(match.dtype) << 32 | low.astype(match.dtype), shape)
    return Value((high ^ low).astype(match.dtype), shape)


@rule("axis_index")
def _index(match: RaggedMatch) -> Value:
    return Value(jnp.arange(match.batch.capacities.count, dtype=match.dtype), ())


@rule("psum", "psum_invariant", "pmax", "pmin")
def _across_samples(match: RaggedMatch) -> list[Value]:
    """Empty samples take no part."""
    batch, name = match.batch, match.equation.primitive.name
    others = tuple(axis for axis in match.params["axes"] if axis != batch.capacities.axis_name)
    is_ragged = any(map(symbols.spatial_axes, match.shapes))
    require(not is_ragged, "samples of different sizes cannot be combined pixel by pixel")
    is_partial = match.params.get("axis_index_groups") or any(isinstance(a, int) for a in others)
    require(not is_partial, "it must be over whole named axes")
    rows = [varying(batch, x).data for x in match.inputs]
    if name in ("pmax", "pmin"):  # the empty samples hold copies, which change no extreme
        totals = [getattr(jnp, name[1:])(data, 0) for data in rows]
    else:
        totals = [zero_unless(batch.present, data).sum(0, data.dtype) for data in rows]
    return list(map(Value.shared, match.bind(*totals, axes=others) if others else totals))
