"""`out[b][i, j, t] = left[b][i, t] @ right[b][j]` for packed sequences, and its two transposes.

    left (E, capacity, T * D)      right (E, capacity, D)      out (E, output capacity, T)

As for a convolution, each is one trilinear form's derivative with respect to an array, its `wrt`.
It takes the other two arrays, then left's sizes, then right's.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax

from jaxops._core.parameters import Matching
from jaxops._framework.declaration import WHOLE, Results
from jaxops._framework.derivatives import define_jvp, is_zero, total
from jaxops._framework.factory import declare
from jaxops._jax.core import Operand, Shaped, Tangent, ad
from jaxops.primitives.resize import max_size_attribute
from jaxops.reference import match_matrix as reference

_OPERANDS = {"out": ("left", "right"), "left": ("out", "right"), "right": ("left", "out")}


def _results(wrt: str, first: Shaped, *_: Shaped, matching: Matching) -> Results:
    rows, channels = {
        "out": (matching.output_capacity, matching.channels),
        "left": (matching.left.capacity, matching.channels * matching.depth),
        "right": (matching.right.capacity, matching.depth),
    }[wrt]
    return [(first.shape[0], rows, channels)]


_PRIMITIVES = {
    wrt: declare(
        name=name,
        op="match_matrix" if wrt == "out" else f"match_matrix_{wrt}",
        direction="forward" if wrt == "out" else "gradient",
        results=functools.partial(_results, wrt),
        roles=lambda matching: ([WHOLE] * (2 + matching.left.rank + matching.right.rank), [WHOLE]),
        twin=twin,
        attributes=lambda matching: {
            "x_max_size": max_size_attribute(matching.left),
            "y_max_size": max_size_attribute(matching.right),
        },
    )
    for wrt, name, twin in (
        ("out", "match_matrix", reference.forward),
        ("left", "match_matrix_left_grad", reference.left_gradient),
        ("right", "match_matrix_right_grad", reference.right_gradient),
    )
}
match_matrix_p = _PRIMITIVES["out"]


def _tangent(
    wrt: str,
    _: jax.Array,
    operands: Sequence[jax.Array],
    tangents: Sequence[Tangent],
    **params: Any,
) -> jax.Array:
    def along(i: int) -> jax.Array:
        return _PRIMITIVES[wrt].bind(*operands[:i], tangents[i], *operands[i + 1 :], **params)[0]

    return total([along(i) for i in range(2) if not is_zero(tangents[i])])


def _transpose(
    wrt: str, cotangents: Sequence[Tangent], *operands: Operand, **params: Any
) -> list[jax.Array | None]:
    known = dict(zip((wrt, *_OPERANDS[wrt]), (*cotangents, *operands[:2]), strict=True))

    def cotangent(name: str) -> jax.Array | None:
        if is_zero(known[wrt]) or not ad.is_undefined_primal(known[name]):
            return None
        return _PRIMITIVES[name].bind(*map(known.get, _OPERANDS[name]), *operands[2:], **params)[0]

    return [*map(cotangent, _OPERANDS[wrt]), *[None] * len(operands[2:])]


for _face, _primitive in _PRIMITIVES.items():
    define_jvp(_primitive, functools.partial(_tangent, _face))
    ad.primitive_transposes[_primitive] = functools.partial(_transpose, _face)
