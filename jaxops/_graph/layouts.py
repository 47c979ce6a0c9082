"""Layout analysis: in which order each array's axes lie in memory, once transposes are free."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

import numpy as np

from jaxops._graph import moves, views
from jaxops._graph.atoms import ELEMENTWISE, arrays_of, is_static, variables
from jaxops._graph.function import Function
from jaxops._graph.views import View
from jaxops._jax.core import Atom, JaxprEqn, Var, type_of

Layout = tuple[int, ...]  # for each of an array's axes, its position in memory, major first
_Entry = TypeVar("_Entry")
_KEEPING_LAYOUT = ELEMENTWISE | {"custom_jvp_call"}  # such calls are mostly activations


def row_major(atom: Atom) -> Layout:
    return tuple(range(type_of(atom).ndim))


def in_memory_order(entries: Sequence[_Entry], layout: Layout) -> tuple[_Entry, ...]:
    """Given an entry for each axis."""
    return tuple(entries[axis] for axis in np.argsort(layout))


class Layouts:
    """Arrays of fewer than `min_size` values count as row-major."""

    def __init__(self, function: Function, min_size: int) -> None:
        self._function, self._min_size = function, min_size
        self._orders: dict[Var, View] = {}  # from a variable's flat index to its place in memory
        # Equations are followed only as far as is asked for, so that rules can note their results.
        self._followed = 0

    def of(self, atom: Atom) -> Layout:
        producer, shape = self._function.producer_of(atom), type_of(atom).shape
        while producer and self._followed <= self._function.positions[producer]:
            self._follow(self._function.equations[self._followed])
            self._followed += 1
        order = self._orders.get(atom) if isinstance(atom, Var) else None
        if not order or type_of(atom).sharding.mesh.explicit_axes:
            return row_major(atom)
        strides: list[float] = []
        for size, stride in zip(shape, views.strides_of(shape), strict=True):
            digits = views.between(order, stride, stride * size)
            if digits is None or len(digits) > 1:  # the axis is not in one piece
                return row_major(atom)
            strides.append(digits[0][1] if digits else strides[-1] if strides else np.inf)
        return tuple(np.argsort(np.argsort(np.negative(strides), kind="stable")).tolist())

    def note(self, results: Iterable[Var], layout: Layout) -> None:
        """A rule computes them in this layout."""
        axes = np.argsort(layout).tolist()
        for result in filter(is_static, results):
            shape = type_of(result).shape
            self._orders[result] = views.of_axes(shape, in_memory_order(shape, layout), axes)

    def _follow(self, equation: JaxprEqn) -> None:
        if len(equation.outvars) != 1 or not is_static(*arrays_of(equation)):
            return
        (result,) = equation.outvars
        if (size := type_of(result).size) < self._min_size or result in self._orders:
            return
        known = (v for v in variables(equation.invars) if v in self._orders)
        orders = [self._orders[v] for v in known if type_of(v).size == size]
        if view := moves.permutation_of(equation):
            order = views.compose(view, orders[0]) if orders else view
        elif equation.primitive.name in _KEEPING_LAYOUT:
            order = next((order for order in orders if order != views.identity(size)), None)
        else:
            return
        if order:
            self._orders[result] = order
