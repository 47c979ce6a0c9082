"""Emits one score loop as a call of the kernel, which takes each array by its strides.

XLA first copies an operand that has no such strides, and afterwards rearranges such a result.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._core import checks
from jaxops._core.programs import Program, ScoreLoop, Strided
from jaxops._graph import views
from jaxops._graph.rewriting import Declined, require
from jaxops._graph.views import View
from jaxops._jax.core import Atom, type_of
from jaxops.dropin.attention import placing
from jaxops.dropin.attention.products import Array, Sink, Space, is_constant
from jaxops.dropin.attention.program import Positions
from jaxops.dropin.attention.ragged import Lengths
from jaxops.dropin.fusion import elementwise
from jaxops.primitives.score_loop import score_loop_p

_TANGLED = "its arrays split the scores' axes in ways that do not fit together"


class _Operand(NamedTuple):
    positions: int  # if not 0, it is `arange` of this, and no input
    copied: View | None


class _Result(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype
    finished: View | None  # from the kernel's result to the variable, which sums if it repeats


@dataclasses.dataclass(frozen=True)
class ScoreCall:
    """A function from the arrays that the loop reads to the variables that it makes.

    `is_ragged` says whether the rows and the columns are. Their lengths are then the last inputs.
    """

    loop: ScoreLoop
    operands: tuple[_Operand, ...]
    results: tuple[_Result, ...]
    is_ragged: tuple[bool, ...]

    def __call__(self, *inputs: jax.Array) -> list[jax.Array]:
        given = iter(inputs)

        def operand(how: _Operand) -> jax.Array:
            array = jnp.arange(how.positions, dtype=jnp.int32) if how.positions else next(given)
            array = array if array.dtype in elementwise.TYPES else array.astype(jnp.float32)
            return array if how.copied is None else views.gather(array, how.copied, [-1])

        def result(flat: jax.Array, how: _Result) -> jax.Array:
            finished = views.identity(flat.size) if how.finished is None else how.finished
            return views.scatter_sum(flat, finished, how.shape).astype(how.dtype)

        operands = [array.reshape(array.shape or 1) for array in map(operand, self.operands)]
        for is_ragged, size in zip(self.is_ragged, self.loop.size[-2:], strict=False):
            operands.append(next(given) if is_ragged else jnp.full_like(inputs[-1], size))
        made = score_loop_p.bind(*operands, loop=self.loop, implementation=None)
        return list(map(result, made, self.results))


class _Axes:
    """The loop's axes, each as the place values at which it starts and ends."""

    def __init__(self, space: Space, arrays: Sequence[Array], results: Sequence[Array]) -> None:
        each = space.rows * space.columns
        cuts = {cut for array in arrays for cut in views.cuts(array.view) if cut > each}
        pairs = list(itertools.pairwise(sorted({each, space.size, *cuts})))[::-1]
        require(not any(high % low for low, high in pairs), _TANGLED)
        # Those along which a result is summed come last, where one worker can keep them together.
        batch = sorted(
            pairs,
            key=lambda pair: any(is_constant(views.between(r.view, *pair)) for r in results),
        )
        self._space, self.bounds = space, [*batch, (space.columns, each), (1, space.columns)]
        self.size = tuple(high // low for low, high in self.bounds)

    def batch_strides(self, view: View) -> tuple[int, ...]:
        parts = (views.between(view, *bounds) for bounds in self.bounds[:-2])
        return tuple(part[-1][1] if part else 0 for part in parts)

    def layout(self, array: Array, is_matrix: bool, keeps: int = 0) -> tuple[Strided, View | None]:
        """With the view of a dense copy, if the kernel needs one. That has the first `keeps` axes
        even if the array does not.
        """
        found = [views.between(array.view, *bounds) for bounds in self.bounds]
        if None in found:
            raise Declined(_TANGLED)
        parts = [part or () for part in found]
        if not keeps and placing.is_in_reach(array, self._space, is_matrix):
            strides = tuple(part[-1][1] if part else 0 for part in parts)
            along_line = (array.line or [(1, 1)])[0][1]
            return Strided(array.offset, array.width, strides, along_line, array.capacity), None
        kept = [() if i >= keeps and is_constant(part) else part for i, part in enumerate(parts)]
        dense = views.strides_of([*map(views.size_of, kept), array.width])
        strides = tuple(stride if part else 0 for stride, part in zip(dense, kept, strict=False))
        copied = views.merged(itertools.chain(*kept, array.line))
        return Strided(0, array.width, strides, 1), copied


def emit(
    space: Space,
    program: Program,
    sources: Sequence[Array],
    reads: Sequence[Array],
    sinks: Sequence[Sink],
    lengths: Lengths | None,
) -> tuple[ScoreCall, list[Atom]]:
    """The call and its inputs. `sources` has two matrices for each product."""
    factors = [sink.factor for sink in sinks if sink.factor]
    arrays, results = [*sources, *reads, *factors], [sink.result for sink in sinks]
    samples = [Array(results[0].atom, lengths.samples)] if lengths else []
    axes = _Axes(space, [*arrays, *results, *samples], results)
    are_matrices = [True] * len(sources) + [False] * len(reads) + [True] * len(factors)
    operands = list(map(axes.layout, arrays, are_matrices))

    def result_layout(sink: Sink) -> tuple[Strided, View | None]:
        """The kernel adds in turn, so XLA finishes a sum of very many terms."""
        result, by_row = sink.result, space.is_by_row(sink.result.view)
        is_sum = not sink.factor and type_of(result.atom).size < type_of(sink.operand).size
        is_long = is_sum and (by_row or space.is_by_column(result.view))
        return axes.layout(result, bool(sink.factor), is_long * (len(axes.size) - 2 + by_row))

    def result_type(sink: Sink, finished: View | None) -> str:
        """A sum that XLA finishes stays float32."""
        is_whole = sink.factor and not views.broadcasts(finished or ())
        return type_of(sink.result.atom).dtype.name if is_whole else "float32"

    written = list(map(result_layout, sinks))
    loop = ScoreLoop(
        axes.size,
        program,
        len(sources) // 2,
        tuple(layout for layout, _ in operands),
        tuple(layout for layout, _ in written),
        tuple(bool(sink.factor) + sink.may_round for sink in sinks),
        axes.batch_strides(lengths.samples) if lengths else None,
        tuple(map(result_type, sinks, (finished for _, finished in written))),
    )
    numbers = (n for a in (*loop.operands, *loop.results) for n in (a.offset, a.stride, *a.strides))
    require(max(*numbers, *loop.size) <= checks.MAX_EXTENT, "one of its arrays is too large")

    def positions(array: Array) -> int:
        is_iota = isinstance(array, Positions)
        return is_iota * math.prod(size for size, stride in array.view if stride)

    real = (lengths.rows, lengths.columns) if lengths else ()
    how = ScoreCall(
        loop,
        tuple(
            _Operand(positions(a), copied) for a, (_, copied) in zip(arrays, operands, strict=True)
        ),
        tuple(
            _Result(type_of(result.atom).shape, type_of(result.atom).dtype, finished)
            for result, (_, finished) in zip(results, written, strict=True)
        ),
        tuple(each is not None for each in real),
    )
    inputs = [array.atom for array in arrays if not isinstance(array, Positions)]
    return how, inputs + [each for each in real if each is not None]
