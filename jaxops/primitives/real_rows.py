"""The ragged form of a pixelwise primitive, which skips the unused rows at the end of the batch.

The dense primitive's operands are `(E, capacity, C)`, and the number of real rows, int32 `(E,)`,
follows them. Spare rows give 0. A negative number stands for sizes that break a bound, and gives
NaN.
"""

import functools
from typing import Any

import jax

from jaxops._framework.declaration import WHOLE, like_first
from jaxops._framework.factory import DECLARATIONS, declare
from jaxops._jax.core import Primitive
from jaxops.reference import real_rows as reference


def _masked(dense: Primitive, *operands: jax.Array, **params: Any) -> list[jax.Array]:
    *arrays, rows = operands
    return [reference.kept(dense.bind(*arrays, **params)[0], rows)]


def over_real_rows(dense: Primitive) -> Primitive:
    declaration = DECLARATIONS[dense]
    return declare(
        name=f"ragged_{declaration.name}",
        op=declaration.op,
        direction=declaration.direction,
        results=like_first,
        roles=lambda **params: ([WHOLE] * (len(declaration.roles_for(params)[0]) + 1), [WHOLE]),
        twin=functools.partial(reference.apply, declaration.twin),
        attributes=declaration.attributes,
        off_cpu=functools.partial(_masked, dense),
    )
