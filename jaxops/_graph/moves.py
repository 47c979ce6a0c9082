"""Follows values through reshapes, transposes and broadcasts, which compute nothing."""

import math
from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np

from jaxops._core.checks import NARROW_TYPES
from jaxops._graph import views
from jaxops._graph.atoms import arrays_of, is_static
from jaxops._graph.function import Function
from jaxops._graph.views import View
from jaxops._jax.core import Atom, JaxprEqn, Literal, Var, type_of

# If the result has as many values as the operand, these keep them in their order.
_KEEPING_ORDER = "reshape", "squeeze", "slice", "copy", "convert_element_type", "reduce_sum"


def view_for(
    name: str, params: Mapping[str, Any], source: Sequence[int], shape: Sequence[int]
) -> View | None:
    """As `view_of`, for a primitive that keeps its operand's type, from `source` to `shape`."""
    if name == "broadcast_in_dim":
        return views.of_axes(shape, source, params["broadcast_dimensions"])
    if name in ("transpose", "reshape") and (
        order := params.get("permutation") or params.get("dimensions")
    ):
        return views.of_axes([source[axis] for axis in order], source, np.argsort(order).tolist())
    size = math.prod(shape)
    return views.identity(size) if name in _KEEPING_ORDER and size == math.prod(source) else None


def view_of(equation: JaxprEqn) -> View | None:
    """From the result's index to the operand's, if the equation only moves or repeats values."""
    if (len(equation.invars), len(equation.outvars)) != (1, 1) or not is_static(
        *arrays_of(equation)
    ):
        return None
    source, result = map(type_of, arrays_of(equation))
    if source.dtype != result.dtype:
        return None
    return view_for(equation.primitive.name, equation.params, source.shape, result.shape)


def permutation_of(equation: JaxprEqn | None) -> View | None:
    """As `view_of`, if the equation repeats nothing."""
    view = view_of(equation) if equation else None
    return None if view is None or views.broadcasts(view) else view


def keeps_order(equation: JaxprEqn | None) -> bool:
    view = permutation_of(equation)
    return view is not None and view == views.identity(views.size_of(view))


def widens(equation: JaxprEqn) -> bool:
    """Whether it casts a 16-bit float to float32, which changes no value."""
    if equation.primitive.name != "convert_element_type":
        return False
    source, result = map(type_of, arrays_of(equation))
    return source.dtype in NARROW_TYPES and result.dtype == np.float32


def before_reshapes(function: Function, atom: Atom, stops: Container[Var] = ()) -> Atom:
    """The earliest array with the same values in the same order, or one of the `stops`."""
    while (producer := function.producer_of(atom)) and keeps_order(producer) and atom not in stops:
        if isinstance(producer.invars[0], Literal) and type_of(producer.invars[0]).shape:
            break  # callers expect a variable or a number
        atom = producer.invars[0]
    return atom


def sole_source(function: Function, atom: Atom) -> tuple[JaxprEqn | None, bool]:
    """The equation that computes `atom`'s values for this use alone, if there is one, and whether
    they arrive in its order.
    """
    whole = views.identity(type_of(atom).size)
    view: View | None = whole
    while function.is_used_once(atom) and (producer := function.producer_of(atom)):
        if (move := permutation_of(producer)) is None:
            return producer, view == whole
        atom, view = producer.invars[0], None if view is None else views.compose(view, move)
    return None, False


def moved_axis(equation: JaxprEqn, axis: int) -> int | None:
    """Where a move puts its operand's axis, if it keeps that in one piece."""
    source, shape = (type_of(atom).shape for atom in arrays_of(equation))

    def along(shape: Sequence[int], axis: int) -> View:
        return views.of_axes(shape, [shape[axis]], [axis])

    wanted = views.compose(view_of(equation) or (), along(source, axis))
    same = (i for i, size in enumerate(shape) if size == source[axis] and along(shape, i) == wanted)
    return next(same, None)
