"""Lifting rules for operations that treat each pixel on its own."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import jax

from jaxops._graph.atoms import ELEMENTWISE
from jaxops._graph.rewriting import require
from jaxops._jax.core import Tracer
from jaxops.ragged.lifting import symbols
from jaxops.ragged.lifting.batch import Value
from jaxops.ragged.lifting.gather import broadcast, on_rows_of
from jaxops.ragged.lifting.matching import LiftingRule, RaggedMatch, control_rule, rule


@rule(*ELEMENTWISE, "random_fold_in", "threefry2x32")
def _elementwise(match: RaggedMatch) -> list[Value]:
    def operand(x: Value) -> Any:
        if not x.shape and not isinstance(x.data, Tracer) and not x.varies:
            return x.data
        return broadcast(match.batch, x, match.shape, range(len(x.shape))).data

    return match.values(match.bind(*map(operand, match.inputs)))


@control_rule("device_put", "optimization_barrier")
def _unchanged(match: RaggedMatch) -> list[Value]:
    pairs = zip(match.inputs, match.bind(*(x.data for x in match.inputs)), strict=True)
    return [dataclasses.replace(x, data=data) for x, data in pairs]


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
        along = any(is_spatial(x, axes_of(match)) for x in match.inputs)
        require(not along, "it works along a ragged axis")
        return each_pixel(match)

    return lift


_AXES: dict[str, Callable[[RaggedMatch], Iterable[int]]] = {
    "argmax argmin": lambda match: match.params["axes"],
    "cumsum cumprod cummax cummin cumlogsumexp": lambda match: [match.params["axis"]],
    "sort": lambda match: [match.params["dimension"]],
    "top_k": lambda match: [match.params.get("axis", -1)],
    "fft": lambda match: range(-len(match.params["fft_lengths"]), 0),
    "cholesky eigh lu qr svd triangular_solve": lambda match: (-2, -1),
    "unstack": lambda match: [match.params["axis"]],
    "squeeze bitcast_convert_type stack": lambda match: (),
    "random_wrap random_unwrap random_seed random_clone": lambda match: (),
}
for _names, _axes_of in _AXES.items():
    rule(*_names.split())(_along(_axes_of))
