"""Lifting rules for operations that treat each pixel on its own."""

from collections.abc import Callable, Iterable
from typing import Any

import jax

from jaxops._graph.atoms import ELEMENTWISE
from jaxops._graph.rewriting import require
from jaxops._jax.core import Tracer
from jaxops.ragged.lifting import symbols
from jaxops.ragged.lifting.batch import Value
from jaxops.ragged.lifting.gather import broadcast, on_rows_of
from jaxops.ragged.lifting.interpreter import LiftingRule, RaggedMatch, rule

_SOME_PIXELS = "it writes to some pixels only; use jnp.where on their coordinates"


@rule(*ELEMENTWISE)
def _elementwise(match: RaggedMatch) -> list[Value]:
    def operand(x: Value) -> Any:
        if not x.shape and not isinstance(x.data, Tracer) and not x.varies:
            return x.data
        return broadcast(match.batch, x, match.shape, range(len(x.shape))).data

    return match.values(match.bind(*map(operand, match.inputs)))


def each_pixel(match: RaggedMatch, **changes: Any) -> list[Value]:
    """Lifts an equation that does not mix pixels, by applying it to each row with `jax.vmap`.

    The primitive sees every symbolic axis with size 1, so axis numbers stay valid. If a parameter
    holds a symbolic size, pass its value for one pixel in `changes`.
    """
    rows = [
        on_rows_of(match.batch, x, match.shape) if x.varies or _is_traced_float(x) else None
        for x in match.inputs
    ]

    def on_pixel(pixel: list[Any]) -> list[Any]:
        arrays = (
            x.data if row is None else row for row, x in zip(pixel, match.inputs, strict=True)
        )
        return match.bind(*arrays, **changes)

    return match.values(jax.vmap(on_pixel)(rows))


def _is_traced_float(x: Value) -> bool:
    return isinstance(x.data, Tracer) and jax.numpy.issubdtype(x.dtype, jax.numpy.inexact)


def is_spatial(x: Value, axes: Iterable[int]) -> bool:
    """Whether any of these axes of x is ragged: has a symbolic size, which differs by sample."""
    return any(symbols.is_symbolic(x.shape[axis]) for axis in axes)


def _along(axes_of: Callable[[RaggedMatch], Iterable[int]]) -> LiftingRule:
    """A rule for an equation that works along these axes, none of which may be ragged."""

    def lift(match: RaggedMatch) -> list[Value]:
        require(not is_spatial(match.inputs[0], axes_of(match)), "it works along space")
        return each_pixel(match)

    return lift


_AXES: dict[str, Callable[[RaggedMatch], Iterable[int]]] = {
    "argmax argmin": lambda match: match.params["axes"],
    "cumsum cumprod cummax cummin cumlogsumexp": lambda match: [match.params["axis"]],
    "sort": lambda match: [match.params["dimension"]],
    "top_k": lambda match: [match.params.get("axis", -1)],
    "fft": lambda match: range(-len(match.params["fft_lengths"]), 0),
    "unstack": lambda match: [match.params["axis"]],
    "squeeze bitcast_convert_type stack": lambda match: (),
}
for _names, _axes_of in _AXES.items():
    rule(*_names.split())(_along(_axes_of))


@rule("scatter", "scatter-add", "scatter-sub", "scatter-mul", "scatter-min", "scatter-max")
def _scatter(match: RaggedMatch) -> list[Value]:
    (x, indices, updates), numbers = match.inputs, match.params["dimension_numbers"]
    require(not symbols.spatial_axes(indices.shape), _SOME_PIXELS)
    require(symbols.spatial_sizes(updates.shape) == symbols.spatial_sizes(x.shape), _SOME_PIXELS)
    require(not is_spatial(x, numbers.scatter_dims_to_operand_dims), _SOME_PIXELS)
    return each_pixel(match)


@rule("dynamic_update_slice")
def _update_slice(match: RaggedMatch) -> list[Value]:
    update = match.inputs[1]
    require(symbols.spatial_sizes(update.shape) == symbols.spatial_sizes(match.shape), _SOME_PIXELS)
    return each_pixel(match)
