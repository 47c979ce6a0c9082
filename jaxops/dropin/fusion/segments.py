"""Lets a fused loop broadcast to, and sum over, each sample of a ragged batch.

A sample's rows are a segment, as in `jax.ops.segment_sum`. Such a loop walks them one by one.
"""

from typing import NamedTuple

from jaxops._core.checks import WIDENING_TYPES
from jaxops._core.programs import MAX_RAGGED_COLUMNS
from jaxops._graph import views
from jaxops._graph.atoms import is_static
from jaxops._graph.views import View
from jaxops._jax.core import JaxprEqn, Var, type_of
from jaxops.primitives.resize import resize_grad_p, resize_p

# The values in an average segment below which starting each one costs more than the loop saves.
_MIN_SEGMENT = 512


class Segments(NamedTuple):
    """`areas` is `(1, B)`, and `rows` the capacity."""

    areas: Var
    rows: int

    @property
    def batch_size(self) -> int:
        return type_of(self.areas).shape[1]

    def by_segment(self, view: View) -> View | None:
        """For a view into an array of rows, the like into an array with a row for each segment.

        None unless a loop over it would take the rows one after another.
        """
        size = views.size_of(view)
        columns = size // self.rows
        if (
            size % self.rows
            or columns > MAX_RAGGED_COLUMNS
            or size < _MIN_SEGMENT * self.batch_size
        ):
            return None
        outer, inner = views.between(view, columns, size), views.between(view, 1, columns)
        if inner is None or outer is None or len(outer) != 1:
            return None
        ((_, stride),) = outer
        is_outermost = stride and all(n * step <= stride for n, step in inner)
        return views.merged([(self.batch_size, stride), *inner]) if is_outermost else None


def _segments_of(equation: JaxprEqn) -> Segments | None:
    resizing, (values, *sizes) = equation.params["resizing"], equation.invars
    if not getattr(resizing, "from_points", False) or equation.params["implementation"]:
        return None
    # A loop checks only what these bounds promise.
    bounds, areas = resizing.output, sizes[-1]
    if bounds.rank > 1 or bounds.max_size or not isinstance(areas, Var) or not is_static(values):
        return None
    is_usable = type_of(values).dtype in WIDENING_TYPES and type_of(values).shape[0] == 1
    return Segments(areas, bounds.capacity) if is_usable and bounds.capacity > 1 else None


def broadcast_over(equation: JaxprEqn | None) -> Segments | None:
    return _segments_of(equation) if equation and equation.primitive is resize_p else None


def summed_over(equation: JaxprEqn) -> Segments | None:
    return _segments_of(equation) if equation.primitive is resize_grad_p else None
