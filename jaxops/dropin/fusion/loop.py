"""Emits one loop as a call of the kernel, which sees its flat index as slices, rows and columns.

The kernel broadcasts and sums along whole rows or whole columns. XLA spreads an operand out as far
as that needs, and finishes the sums, so the cut that leaves it least to do is chosen.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._core.programs import FusedLoop, Program
from jaxops._framework.factory import call
from jaxops._graph import views
from jaxops._graph.views import View
from jaxops.primitives.fused_loop import fused_loop_p

Shape = tuple[int, int, int]

# Rough cycles: for a value that XLA moves, and for starting one array's slice or row.
_MOVE, _SLICE, _ROW = 3, 300, 12


class LoopOutput(NamedTuple):
    """A variable, from the program's output number `result`. `view` is its `Buffer`'s."""

    result: int
    view: View
    is_sum: bool
    shape: tuple[int, ...]
    dtype: np.dtype
    by_segment: View | None = None  # for each segment's sums, their own view


def _fold(view: View, shape: Shape, all_slices: bool) -> tuple[View, Shape]:
    """The view and the shape of the smallest array that the kernel can take for `view`."""
    bounds = itertools.pairwise((math.prod(shape), shape[1] * shape[2], shape[2], 1))
    parts = [views.between(view, low, high) for high, low in bounds]
    if None in parts:
        return view, shape
    kept = [part if part and any(stride for _, stride in part) else () for part in parts]
    if all_slices:
        kept[0] = parts[0] or ()
    slices, rows, columns = map(views.size_of, kept)
    return views.merged(itertools.chain(*kept)), (slices, rows, columns)


def _cost(view: View, shape: Shape, is_sum: bool) -> float:
    _, (slices, rows, columns) = _fold(view, shape, is_sum)
    by_row = shape[0] * rows * (_ROW + shape[2] / 8) if columns == 1 and rows > 1 else 0
    return _MOVE * slices * rows * columns + _SLICE * shape[0] + by_row


def _as_float(source: jax.Array) -> jax.Array:
    return source.astype(jnp.float32) if source.dtype == bool else source


@dataclasses.dataclass(frozen=True)
class LoopCall:
    """A function from the arrays that the loop reads to the variables that it makes.

    Attributes:
      operands: for each, the view from the loop's index to its own.
      types: of the kernel's results.
      devices: XLA can share only the slices out between them.
      width: the length of the rows that the program reduces, or 0.
    """

    size: int
    program: Program
    operands: tuple[View, ...]
    outputs: tuple[LoopOutput, ...]
    types: tuple[str, ...]
    devices: int
    width: int

    def _partial_views(self) -> Iterator[tuple[View, bool]]:
        yield from ((view, False) for view in self.operands if views.broadcasts(view))
        yield from ((output.view, True) for output in self.outputs if output.is_sum)

    def _cycles(self, shape: Shape) -> float:
        moves = sum(_cost(view, shape, is_sum) for view, is_sum in self._partial_views())
        return moves + _SLICE * shape[0]

    def _shape(self) -> Shape:
        parts = math.gcd(self.devices, self.size)
        own = (views.cuts(view) for view, _ in self._partial_views())
        cuts = {self.width or 1, self.size // parts, self.size}.union(*own)
        shapes = (
            (self.size // high, high // low, low)
            for low, high in itertools.combinations_with_replacement(sorted(cuts), 2)
            if high % low == 0 and self.width in (0, low)
        )
        return min(
            shapes, key=lambda shape: (shape[0] % parts != 0, self._cycles(shape), -shape[2])
        )

    def suits_its_rows(self) -> bool:
        """Whether its other arrays fit the rows that it reduces, without much help from XLA."""
        free = dataclasses.replace(self, width=0)
        return self._cycles(self._shape()) <= self._cycles(free._shape()) + self.size / 2

    def largest_partial_array(self) -> int:
        """The most values to which XLA spreads an operand, or from which it finishes a sum."""
        shape = self._shape()
        folded = (_fold(view, shape, is_sum) for view, is_sum in self._partial_views())
        return max((math.prod(own) for _, own in folded), default=0)

    def _operands(self, sources: Sequence[jax.Array], shape: Shape) -> list[jax.Array]:
        folded = [_fold(view, shape, all_slices=False) for view in self.operands]
        if all(slices < shape[0] for _, (slices, _, _) in folded):
            folded[0] = _fold(self.operands[0], shape, all_slices=True)
        return [
            views.gather(_as_float(source), *how)
            for source, how in zip(sources, folded, strict=True)
        ]

    def _sum_views(self, shape: Shape) -> dict[int, tuple[View, Shape]]:
        return {
            output.result: _fold(output.view, shape, all_slices=True)
            for output in self.outputs
            if output.is_sum
        }

    def _run(
        self, operands: list[jax.Array], loop: FusedLoop, sums: dict[int, tuple[View, Shape]]
    ) -> list[jax.Array]:
        results = jax.tree.leaves(call(fused_loop_p, *operands, loop=loop, implementation=None))
        return [self._variable(output, results[output.result], sums) for output in self.outputs]

    def _variable(
        self, output: LoopOutput, result: jax.Array, sums: dict[int, tuple[View, Shape]]
    ) -> jax.Array:
        if output.is_sum:
            return views.scatter_sum(result, sums[output.result][0], output.shape).astype(
                output.dtype
            )
        return views.gather(result, output.view, output.shape).astype(output.dtype)

    def _kept(self, shape: Shape, sums: dict[int, tuple[View, Shape]]) -> tuple[Any, ...]:
        count = len(self.program.outputs)
        return tuple((sums[i][1] if i in sums else shape)[1:] for i in range(count))

    def __call__(self, *sources: jax.Array) -> list[jax.Array]:
        shape = self._shape()
        operands, sums = self._operands(sources, shape), self._sum_views(shape)
        shared = tuple(len(operand) < shape[0] for operand in operands)
        loop = FusedLoop(self.program, shape[1:], shared, self._kept(shape, sums), types=self.types)
        return self._run(operands, loop, sums)


@dataclasses.dataclass(frozen=True)
class RaggedLoopCall(LoopCall):
    """A loop over the `rows` of a ragged batch, whose last source is the segments' areas.

    Attributes:
      spreads: for each operand that has a row for each segment, its view.
    """

    rows: int
    spreads: tuple[View | None, ...]

    def _variable(
        self, output: LoopOutput, result: jax.Array, sums: dict[int, tuple[View, Shape]]
    ) -> jax.Array:
        if output.by_segment is not None:
            return views.scatter_sum(result[:-1], output.by_segment, output.shape).astype(
                output.dtype
            )
        return super()._variable(output, result.sum(0) if len(result) > 1 else result, sums)

    def __call__(self, *sources: jax.Array) -> list[jax.Array]:
        *arrays, (areas,) = sources
        shape = 1, self.rows, self.size // self.rows

        def operand(source: jax.Array, view: View, spread: View | None) -> jax.Array:
            if spread is None:
                return views.gather(_as_float(source), *_fold(view, shape, False))
            # A spread leaves zeros in the spare rows.
            rows = views.gather(source, spread, (len(areas), 1, shape[2]))
            return jnp.pad(rows, ((0, 1), (0, 0), (0, 0)))

        operands = list(map(operand, arrays, self.operands, self.spreads))
        sums = self._sum_views(shape)
        sums |= {o.result: ((), (1, 1, shape[2])) for o in self.outputs if o.by_segment is not None}
        shared = tuple(spread is None for spread in self.spreads)
        loop = FusedLoop(
            self.program, shape[1:], shared, self._kept(shape, sums), ragged=True, types=self.types
        )
        return self._run([*operands, areas], loop, sums)
