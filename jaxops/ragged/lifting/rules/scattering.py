"""Lifting rules for writes at run-time indices: `scatter` and `dynamic_update_slice`."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._core import checks
from jaxops._graph.rewriting import require
from jaxops.ragged.lifting import padded, symbols
from jaxops.ragged.lifting.batch import Value, by_row
from jaxops.ragged.lifting.gather import varying
from jaxops.ragged.lifting.interpreter import lifted
from jaxops.ragged.lifting.matching import RaggedMatch, rule
from jaxops.ragged.lifting.rules.indexing import clamped_starts
from jaxops.ragged.lifting.rules.moves import placed
from jaxops.ragged.lifting.rules.pixelwise import each_pixel, is_spatial

# The method of `array.at[...]` for each primitive.
_SCATTERS = {"scatter": "set", "scatter-sub": "subtract", "scatter-mul": "multiply"}
_SCATTERS |= {f"scatter-{name}": name for name in ("add", "min", "max")}


def _targets(match: RaggedMatch, x: Value) -> jax.Array:
    """For each update, the flat index in x's data that the matching gather would read."""
    (_, indices, updates), numbers = match.inputs, match.params["dimension_numbers"]
    dropped = *numbers.inserted_window_dims, *numbers.operand_batching_dims
    sizes = (updates.shape[axis] for axis in numbers.update_window_dims)
    window = [1 if axis in dropped else next(sizes) for axis in range(len(x.shape))]
    mode = "clip" if match.params["mode"] == jax.lax.GatherScatterMode.CLIP else "fill"

    def read(places: jax.Array, at: jax.Array) -> jax.Array:
        same = jax.lax.GatherDimensionNumbers(*numbers)
        return jax.lax.gather(places, at, same, window, mode=mode, fill_value=x.data.size)

    places = jnp.arange(x.data.size, dtype=np.int32).reshape(x.data.shape)
    (found,) = lifted(match.batch, read, Value(places, x.shape), indices)
    real = by_row(match.batch.grid(found.shape).real, len(found.shape))
    return jnp.where(real, padded.in_form(match.batch, found, False, "scatter").data, x.data.size)


@rule(*_SCATTERS)
def _scatter(match: RaggedMatch) -> Value | list[Value]:
    (x, indices, updates), batch, params = match.inputs, match.batch, match.params
    if (
        not symbols.spatial_axes(indices.shape)
        and symbols.spatial_sizes(updates.shape) == symbols.spatial_sizes(x.shape)
        and not is_spatial(x, params["dimension_numbers"].scatter_dims_to_operand_dims)
    ):
        return each_pixel(match)
    batch.capacities.require_detours()
    name, x, limit = match.equation.primitive.name, varying(batch, x), checks.MAX_EXTENT
    require(name != "scatter" or params["update_jaxpr"] is None, "it applies a function in place")
    require(x.data.size <= limit, f"it indexes {x.data.size} values, past {limit}; split the batch")
    write = getattr(x.data.ravel().at[_targets(match, x)], _SCATTERS[name])
    data = write(varying(batch, updates).data, mode="drop", unique_indices=params["unique_indices"])
    return batch.value(data.reshape(x.data.shape), x.shape)


@rule("dynamic_update_slice")
def _update_slice(match: RaggedMatch) -> Value | list[Value]:
    (x, update, *starts), batch, shape = match.inputs, match.batch, match.shape
    if symbols.spatial_sizes(update.shape) == symbols.spatial_sizes(shape) and all(
        update.shape[axis] == shape[axis] for axis in symbols.spatial_axes(shape)
    ):
        return each_pixel(match)
    batch.capacities.require_detours()
    clamped = clamped_starts(batch, starts, shape, update.shape, shape)
    places = {axis: (start, 1) for axis, start in clamped.items()}
    y = placed(batch, update, shape, places, varying(batch, x).data)
    return batch.value(y.data, shape)
