"""Finds where a loop's arrays lie before and after their transposes, so that none is made."""

from collections.abc import Container, Iterator

from jaxops._graph import moves, views
from jaxops._graph.atoms import arrays_of, is_static
from jaxops._graph.function import Function
from jaxops._graph.views import View
from jaxops._jax.core import JaxprEqn, Var, type_of
from jaxops.dropin.attention.products import Array, Space


def _strides(array: Array, space: Space) -> list[int] | None:
    """Along the rows, the columns and a line, if each has just one."""
    parts = space.along_rows(array.view), space.along_columns(array.view), array.line
    merged = [views.merged(part) or ((1, 0),) for part in parts if part is not None]
    if len(merged) < 3 or any(len(part) > 1 for part in merged):
        return None
    return [part[0][1] for part in merged] if space.along_batch(array.view) is not None else None


def is_in_reach(array: Array, space: Space, is_matrix: bool) -> bool:
    """Whether the kernel can take it as it lies."""
    if (strides := _strides(array, space)) is None:
        return False
    row, column, line = strides
    is_line = bool(line) or array.width == 1
    return is_line and 1 in (row + column, line or 1) if is_matrix else column <= 1


def _cut(equation: JaxprEqn, result: int) -> tuple[int, View] | None:
    """If the result is a piece of the operand, its offset there and its view."""
    name, params = equation.primitive.name, equation.params
    if name not in ("slice", "split", "unstack") or not is_static(*arrays_of(equation)):
        return None
    strides = views.strides_of(type_of(equation.invars[0]).shape)
    if name == "unstack":
        offset = result * strides.pop(params["axis"])
    elif name == "split":
        offset = int(sum(params["sizes"][:result])) * strides[params["axis"]]
    elif set(params["strides"] or [1]) == {1}:
        offset = sum(int(i) * s for i, s in zip(params["start_indices"], strides, strict=True))
    else:
        return None
    return offset, views.merged(zip(type_of(equation.outvars[result]).shape, strides, strict=True))


def _through(array: Array, onwards: View) -> Array | None:
    """With `onwards` applied to its index, if no digit of that carries into the next."""
    view, line = (views.compose(own, onwards) for own in (array.view, array.line))
    last = sum((size - 1) * stride for size, stride in (*array.view, *array.line))
    offset = 0
    for (size, stride), place in zip(onwards, views.cuts(onwards), strict=True):
        if array.offset // place % size + last // place % size >= size:
            return None
        offset += array.offset // place % size * stride
    return None if view is None or line is None else Array(array.atom, view, line, offset)


def _earlier(function: Function, array: Array, stops: Container[Var]) -> Iterator[Array]:
    while (maker := function.producer_of(array.atom)) and array.atom not in stops:
        move = (
            views.identity(type_of(array.atom).size)
            if moves.widens(maker)
            else moves.view_of(maker)
        )
        step = (0, move) if move is not None else _cut(maker, maker.outvars.index(array.atom))  # type: ignore[arg-type]
        if step is None or (moved := _through(array, step[1])) is None:
            return
        yield (array := moved._replace(atom=maker.invars[0], offset=moved.offset + step[0]))


def _later(function: Function, array: Array) -> Iterator[Array]:
    for user in function.sole_users(array.atom):
        move = moves.permutation_of(user)
        if move is None or (moved := _through(array, views.inverse(move))) is None:
            return
        yield (array := moved._replace(atom=user.outvars[0]))


def _furthest(array: Array, others: Iterator[Array], space: Space) -> Array:
    return [array, *(other for other in others if is_in_reach(other, space, True))][-1]


def as_made(function: Function, matrix: Array, space: Space, written: Container[Var]) -> Array:
    """A matrix to read, before any transposes, repeats, slices and widening, but not before a loop
    has `written` it.
    """
    return _furthest(matrix, _earlier(function, matrix, written), space)


def as_used(function: Function, matrix: Array, space: Space) -> Array:
    """A matrix to write, after the transposes that alone use it."""
    return _furthest(matrix, _later(function, matrix), space)
