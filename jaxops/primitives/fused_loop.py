"""A loop of elementwise steps and sums, computed in float32. `dropin/fusion` makes these while
lowering, after every transformation, so they need no derivatives.

Arrays are `(E, slices, rows, columns)`, with 1 where they are broadcast or summed.
"""

import jax

from jaxops._core.programs import FusedLoop
from jaxops._framework.declaration import BATCH, WHOLE, Results, Roles
from jaxops._framework.factory import declare
from jaxops._jax.core import ShapedArray
from jaxops.reference import fused_loop as reference


def _results(*operands: ShapedArray, loop: FusedLoop) -> Results:
    shapes: list[tuple[int, ...]]
    if loop.ragged:
        slices = operands[-1].shape[1] + 1
        shapes = [(1, slices if rows == 1 else 1, rows, columns) for rows, columns in loop.results]
    else:
        leading = (1, loop.slices) if loop.slices else operands[loop.shared.index(False)].shape[:2]
        shapes = [(*leading, *kept) for kept in loop.results]
    for operand, result in loop.aliases:
        shapes[result] = operands[operand].shape
    return list(map(jax.ShapeDtypeStruct, shapes, loop.result_types))


def _roles(loop: FusedLoop) -> Roles:
    if loop.ragged or loop.slices:
        return [WHOLE] * (len(loop.shared) + loop.ragged), [WHOLE] * len(loop.results)
    return [WHOLE if shared else BATCH for shared in loop.shared], [BATCH] * len(loop.results)


fused_loop_p = declare(
    name="fused_loop",
    op="fused_loop",
    results=_results,
    roles=_roles,
    twin=reference.forward,
    attributes=lambda loop: {
        "size": loop.size,
        **loop.program.attributes(),
        "ragged": loop.ragged,
        "slices": loop.slices,
        "aliases": [index for pair in loop.aliases for index in pair],
    },
    aliases=lambda loop: dict(loop.aliases),
)
