"""Lifting rules for sizes used as values, random bits, and collectives across the samples."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._graph.rewriting import require
from jaxops._jax.core import threefry2x32_p
from jaxops.ragged.lifting import symbols
from jaxops.ragged.lifting.batch import Value, zero_unless
from jaxops.ragged.lifting.gather import varying
from jaxops.ragged.lifting.interpreter import lifted
from jaxops.ragged.lifting.matching import RaggedMatch, rule
from jaxops.ragged.lifting.rules.pixelwise import each_pixel
from jaxops.ragged.lifting.symbols import Shape


@rule("dim_as_value")
def _size(match: RaggedMatch) -> Value:
    return Value(match.batch.size(match.params["dim"]).astype(match.dtype), ())


def _hashed_indices(key: jax.Array, shape: Shape) -> list[jax.Array]:
    """Threefry hashes each value's flat index, so a sample gets the bits that it would alone."""
    index = jnp.zeros((), np.uint32)
    for axis in range(key.ndim, len(shape)):
        position = jax.lax.broadcasted_iota(np.uint32, shape, axis)
        index = index * jnp.asarray(shape[axis]).astype(np.uint32) + position
    words = jax.random.key_data(key)
    first, second = (
        jax.lax.broadcast_in_dim(words[..., i], shape, range(key.ndim)) for i in (0, 1)
    )
    return threefry2x32_p.bind(first, second, jnp.zeros_like(index), index)


@rule("random_bits", "random_split")
def _random(match: RaggedMatch) -> list[Value]:
    if not symbols.spatial_axes(match.params["shape"]):
        return each_pixel(match)
    is_threefry = match.inputs[0].dtype == jax.random.key_dtype("threefry2x32")
    require(
        is_threefry and jax.config.values["jax_threefry_partitionable"],
        "it needs JAX's default kind of key, threefry2x32, in its default mode",
    )

    def draw(key: jax.Array) -> jax.Array:
        high, low = _hashed_indices(key, match.shape)
        if "bit_width" not in match.params:
            return jax.random.wrap_key_data(jnp.stack([high, low], -1), impl="threefry2x32")
        if match.params["bit_width"] == 64:
            return high.astype(match.dtype) << 32 | low.astype(match.dtype)
        return (high ^ low).astype(match.dtype)

    return lifted(match.batch, draw, *match.inputs)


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
