"""Lets a score loop leave out the padding that `ragged.vmap` puts around each sample's scores.

The region's `fill_padding` equations give each sample's real rows and columns. A loop over those
alone needs no fill, and can take its matrices as rows, before `to_padded` or after `from_padded`.
"""

from typing import NamedTuple

from jaxops._framework.factory import DECLARATIONS
from jaxops._framework.lowering import run_twin
from jaxops._graph import views
from jaxops._graph.function import Function
from jaxops._graph.patterns import Op
from jaxops._graph.rewriting import Match, Replacement, require, rule
from jaxops._graph.views import View
from jaxops._jax.core import Atom, JaxprEqn, type_of
from jaxops.dropin.attention import placing
from jaxops.dropin.attention.products import Array, Space, is_constant
from jaxops.dropin.attention.region import Region
from jaxops.primitives.padded_view import fill_padding_p, from_padded_p, to_padded_p


class Lengths(NamedTuple):
    """`samples` is the view to a sample's number. `rows` or `columns` is None if all are real."""

    samples: View
    rows: Atom | None
    columns: Atom | None


def _along(view: View, atom: Atom, *axes: int) -> View | None:
    """`view` leads to the array's index, and the result to its index along these axes."""
    shape = type_of(atom).shape
    return views.compose(view, views.of_axes(shape, [shape[axis] for axis in axes], axes))


def _row_and_column(space: Space) -> tuple[View, View]:
    shape = space.size // space.rows // space.columns, space.rows, space.columns
    return views.of_axes(shape, [space.rows], [1]), views.of_axes(shape, [space.columns], [2])


def lengths_of(region: Region) -> Lengths | None:
    """None for a region without padding."""
    space, samples, found = region.space, set(), dict[View | None, Atom]()
    for variable, view in region.views.items():
        if fill := region.function.producer_of(variable, fill_padding_p.name):
            samples.add(_along(view, variable, 0, 1))
            for axis, lengths in zip(fill.params["axes"], fill.invars[1:], strict=True):
                found[_along(view, variable, axis + 1)] = lengths
    if not samples:
        return None
    (sample, *others), sides = samples, _row_and_column(space)
    is_each_whole = sample is not None and space.is_by_row(sample) and space.is_by_column(sample)
    require(
        is_each_whole and not others and set(found) <= set(sides) and min(space[1:]) > 1,
        "its ragged axes are not just the queries and the keys, so it runs on the padding too",
    )
    return Lengths(sample or (), *map(found.get, sides))


def _unpadded(matrix: Array, change: JaxprEqn, rows: Atom, space: Space, lengths: Lengths) -> Array:
    """`change` turns the matrix into its real `rows`, or the reverse."""
    if len(change.invars) > 2 or type_of(rows).shape[0] > 1 or matrix.offset:
        return matrix
    sides = zip(_row_and_column(space), lengths[1:], strict=True)
    is_packed_as_walked = (
        _along(matrix.view, matrix.atom, 2) in [side for side, real in sides if real is not None]
        and _along(matrix.view, matrix.atom, 0, 1) == lengths.samples
        and is_constant(_along(matrix.line, matrix.atom, 0, 1, 2))
    )
    if not is_packed_as_walked or not placing.is_in_reach(matrix, space, True):
        return matrix
    return matrix._replace(atom=rows, capacity=type_of(rows).shape[1])


def before_padding(function: Function, matrix: Array, space: Space, lengths: Lengths) -> Array:
    change = function.producer_of(matrix.atom, to_padded_p.name)
    return _unpadded(matrix, change, change.invars[0], space, lengths) if change else matrix


def after_padding(function: Function, matrix: Array, space: Space, lengths: Lengths) -> Array:
    change = next(function.sole_users(matrix.atom), None)
    if not change or change.primitive is not from_padded_p:
        return matrix
    return _unpadded(matrix, change, change.outvars[0], space, lengths)


def _filled(*operands: object, **params: object) -> object:
    return run_twin(DECLARATIONS[fill_padding_p], *operands, **params)  # type: ignore[arg-type]


@rule(Op(fill_padding_p))
def fill_as_select(match: Match) -> Replacement:
    """For the fills that are left. Any loop can then take them as a mask."""
    params = {name: match.params[name] for name in ("axes", "fill")}
    return match.replace(_filled, *match.equation.invars, **params)
