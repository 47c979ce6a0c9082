"""Finds the sums and maxima along rows that are spread back along those rows, as in a layer norm
or a softmax. A loop can make and use such a value while the row is in its cache.
"""

import collections

from jaxops._core.programs import MAX_REDUCED_COLUMNS, Operation
from jaxops._graph import moves, views
from jaxops._graph.atoms import arrays_of, is_static, variables
from jaxops._graph.function import Function
from jaxops._graph.views import View
from jaxops._jax.core import JaxprEqn, Var, type_of
from jaxops.dropin.fusion import elementwise

OPERATIONS = {"reduce_sum": Operation.ROW_SUM, "reduce_max": Operation.ROW_MAX}
_NARROWEST = 8  # in shorter rows, the work on each row's value outweighs the pass that is saved


def view_of(rows: int, width: int) -> View:
    """From a value's index to its row's."""
    return views.merged([(rows, 1), (width, 0)])


def spread_sizes(function: Function) -> dict[Var, set[int]]:
    """For each variable, the sizes of the larger arrays to which elementwise work spreads it."""
    sizes: dict[Var, set[int]] = collections.defaultdict(set)
    for equation in reversed(function.equations):
        if len(equation.outvars) != 1 or not is_static(*arrays_of(equation)):
            continue
        if moves.view_of(equation) is not None or elementwise.is_elementwise(equation):
            (result,), size = equation.outvars, type_of(equation.outvars[0]).size
            for operand in variables(equation.invars):
                sizes[operand] |= sizes[result] if type_of(operand).size == size else {size}
    return sizes


def onto_result(reduction: JaxprEqn) -> View:
    """From the operand's index to the result's."""
    source, result = map(type_of, arrays_of(reduction))
    kept = [axis for axis in range(source.ndim) if axis not in reduction.params["axes"]]
    return views.of_axes(source.shape, result.shape, kept)


def reduced_width(equation: JaxprEqn) -> int | None:
    """The length of the rows, if the equation reduces its operand's last axes and a loop can."""
    if equation.primitive.name not in OPERATIONS:
        return None
    source, result = map(type_of, arrays_of(equation))
    width = source.size // max(result.size, 1)
    by_rows = onto_result(equation) == view_of(result.size, width)
    fits = result.size > 1 and _NARROWEST <= width <= MAX_REDUCED_COLUMNS
    return width if by_rows and fits else None
