"""Attention in any spelling, or its gradient: a loop that begins and ends with matrix products.

`dropin/attention` makes these while lowering, so they need no derivatives. A result is flat. An
operand keeps its shape: were a decoder's cache reshaped, XLA would update two copies of it.
"""

import math
from collections.abc import Sequence

import jax

from jaxops._core.programs import ScoreLoop, Strided
from jaxops._framework.declaration import WHOLE, Results, Roles
from jaxops._framework.factory import declare
from jaxops.reference import score_loop as reference


def _flat(arrays: Sequence[Strided]) -> list[int]:
    return [n for a in arrays for n in (a.offset, a.width, *a.strides, a.stride)]


def _results(*_: object, loop: ScoreLoop) -> Results:
    return [
        jax.ShapeDtypeStruct(
            (a.capacity * a.pitch or math.prod(size for size, _ in loop.axes_of(a)),), dtype
        )
        for a, dtype in zip(loop.results, loop.result_types, strict=True)
    ]


def _roles(loop: ScoreLoop) -> Roles:
    lengths = 0 if loop.samples is None else 2
    return [WHOLE] * (len(loop.operands) + lengths), [WHOLE] * len(loop.results)


def _ragged(loop: ScoreLoop) -> dict[str, Sequence[int]]:
    packed = [array.packing for array in (*loop.operands, *loop.results)]
    return {} if loop.samples is None else {"samples": loop.samples, "packed": packed}


score_loop_p = declare(
    name="score_loop",
    op="attention",
    results=_results,
    roles=_roles,
    twin=reference.forward,
    has_ensemble=False,
    attributes=lambda loop: {
        "size": loop.size,
        **loop.program.attributes(),
        "products": loop.products,
        "operands": _flat(loop.operands),
        "results": _flat(loop.results),
        "multiplies": loop.multiplies,
        **_ragged(loop),
    },
)
