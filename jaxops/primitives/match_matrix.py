"""`out[b][i, j, t] = left[b][i, t] @ right[b][j]` for packed sequences, and its two transposes.

    left (E, capacity, T * D)      right (E, capacity, D)      out (E, output capacity, T)

They are the faces of one trilinear form, as a convolution's are. Each takes the other two faces'
arrays, then left's sizes, then right's.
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


def _results(face: str, first: Shaped, *_: Shaped, matching: Matching) -> Results:
    rows, channels = {
        "out": (matching.output_capacity, matching.channels),
        "left": (matching.left.capacity, matching.channels * matching.depth),
        "right": (matching.right.capacity, matching.depth),
    }[face]
    return [(first.shape[0], rows, channels)]


_FACES = {
    face: declare(
        name=name,
        op="match_matrix" if face == "out" else f"match_matrix_{face}",
        direction="forward" if face == "out" else "gradient",
        results=functools.partial(_results, face),
        roles=lambda matching: ([WHOLE] * (2 + matching.left.rank + matching.right.rank), [WHOLE]),
        twin=twin,
        attributes=lambda matching: {
            "x_max_size": max_size_attribute(matching.left),
            "y_max_size": max_size_attribute(matching.right),
        },
        types={"cpu": ("float32", "float64")},
    )
    for face, name, twin in (
        ("out", "match_matrix", reference.forward),
        ("left", "match_matrix_left_grad", reference.left_gradient),
        ("right", "match_matrix_right_grad", reference.right_gradient),
    )
}
match_matrix_p = _FACES["out"]


def _tangent(
    face: str,
    _: jax.Array,
    operands: Sequence[jax.Array],
    tangents: Sequence[Tangent],
    **params: Any,
) -> jax.Array:
    def along(i: int) -> jax.Array:
        return _FACES[face].bind(*operands[:i], tangents[i], *operands[i + 1 :], **params)[0]

    return total([along(i) for i in range(2) if not is_zero(tangents[i])])


def _transpose(
    face: str, cotangents: Sequence[Tangent], *operands: Operand, **params: Any
) -> list[jax.Array | None]:
    known = dict(zip((face, *_OPERANDS[face]), (*cotangents, *operands[:2]), strict=True))

    def cotangent(name: str) -> jax.Array | None:
        if is_zero(known[face]) or not ad.is_undefined_primal(known[name]):
            return None
        return _FACES[name].bind(*map(known.get, _OPERANDS[name]), *operands[2:], **params)[0]

    return [*map(cotangent, _OPERANDS[face]), *[None] * len(operands[2:])]


for _face, _primitive in _FACES.items():
    define_jvp(_primitive, functools.partial(_tangent, _face))
    ad.primitive_transposes[_primitive] = functools.partial(_transpose, _face)
