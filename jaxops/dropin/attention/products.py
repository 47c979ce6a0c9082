"""Reads a `dot_general` as one of the products around a matrix of scores.

Scores are numbered by one flat index, `(batch, rows, columns)`. Every array that takes part has a
view from that index to its own, so transposes and reshapes make no difference.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxops._graph import views
from jaxops._graph.views import View
from jaxops._jax.core import Atom, JaxprEqn, type_of
from jaxops.dropin.rules.products import asks_for_bfloat16, labels_of


class Space(NamedTuple):
    """The scores' index. A row is what a softmax normalises."""

    size: int
    rows: int
    columns: int

    def along_columns(self, view: View) -> View | None:
        return views.between(view, 1, self.columns)

    def along_rows(self, view: View) -> View | None:
        return views.between(view, self.columns, self.rows * self.columns)

    def along_batch(self, view: View) -> View | None:
        return views.between(view, self.rows * self.columns, self.size)

    def is_by_row(self, view: View) -> bool:
        """Whether it is the same all along each row."""
        return is_constant(self.along_columns(view))

    def is_by_column(self, view: View) -> bool:
        return is_constant(self.along_rows(view))


def is_constant(digits: View | None) -> bool:
    return digits is not None and not any(stride for _, stride in digits)


class Array(NamedTuple):
    """For each score, a matrix has a whole `line` of values, and any other array has one.

    With a `capacity`, `atom` holds only the real rows of the padded array that `view` is into.
    """

    atom: Atom
    view: View
    line: View = ()
    offset: int = 0
    capacity: int = 0

    @property
    def width(self) -> int:
        return views.size_of(self.line)


class Source(NamedTuple):
    """A product that makes scores."""

    by_row: Array
    by_column: Array


class Sink(NamedTuple):
    """`result` holds an expression of the scores, summed where its view repeats.

    With a `factor`, it holds sums of that matrix's lines, weighted by the expression.
    """

    operand: Atom
    result: Array
    factor: Array | None = None
    may_round: bool = False  # the expression, to bfloat16


def _matrices(product: JaxprEqn, scores: int, view: View) -> list[Array] | None:
    """The product's two other arrays, if number `scores` of the three has this view."""
    atoms, labels = [*product.invars, *product.outvars], labels_of(product)
    sizes = {
        label: size
        for atom, own in zip(atoms, labels, strict=True)
        for label, size in zip(own, type_of(atom).shape, strict=True)
    }
    others = [i for i in range(3) if i != scores]
    lines = [label for label in labels[others[0]] if label not in labels[scores]]
    found = []
    for i in others:
        strides = dict(zip(labels[i], views.strides_of(type_of(atoms[i]).shape), strict=True))
        onwards, line = (
            views.merged((sizes[label], strides.get(label, 0)) for label in axes)
            for axes in (labels[scores], lines)
        )
        if (composed := views.compose(view, onwards)) is None:
            return None
        found.append(Array(atoms[i], composed, line))
    return found


def _by_row_and_column(space: Space, pair: Sequence[Array] | None) -> Source | None:
    orders = (pair, pair[::-1]) if pair else ()
    return next(
        (Source(a, b) for a, b in orders if space.is_by_row(a.view) and space.is_by_column(b.view)),
        None,
    )


def as_source(product: JaxprEqn, view: View, space: Space) -> Source | None:
    return _by_row_and_column(space, _matrices(product, 2, view))


def as_sink(product: JaxprEqn, operand: int, view: View, space: Space) -> Sink | None:
    pair = _matrices(product, operand, view)
    if pair is None or not _by_row_and_column(space, pair):
        return None
    weights = product.invars[operand]
    may_round = type_of(weights).dtype == "bfloat16" or asks_for_bfloat16(product)
    return Sink(weights, pair[1], pair[0], may_round)


def spaces_of(product: JaxprEqn) -> Iterator[tuple[Space, View]]:
    """Each way to take its result as scores, with the result's view.

    The columns are one or all of an operand's own axes, and the rows are the other's longest.
    """
    (*operands, result), scores = labels_of(product), type_of(product.outvars[0])
    left, right = (
        [i for i, label in enumerate(result) if label not in other and scores.shape[i] > 1]
        for other in operands[::-1]
    )
    for across, down in (right, left), (left, right):
        row = sorted(down, key=scores.shape.__getitem__)[-1:]
        for columns in dict.fromkeys(
            [*((axis,) for axis in reversed(across)), tuple(across)] * bool(across)
        ):
            order = [*(i for i in range(scores.ndim) if i not in (*row, *columns)), *row, *columns]
            shape = [scores.shape[axis] for axis in order]
            sizes = (math.prod(scores.shape[axis] for axis in axes) for axes in (row, columns))
            space = Space(scores.size, *sizes)
            yield space, views.of_axes(shape, scores.shape, np.argsort(order).tolist())
