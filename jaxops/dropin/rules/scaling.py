"""An `einsum` that sums nothing, such as a mask for each head, is a multiplication."""

import jax
import numpy as np

from jaxops._core.checks import NARROW_TYPES
from jaxops._graph.atoms import arrays_of, is_static
from jaxops._graph.patterns import Op
from jaxops._graph.rewriting import Match, Replacement, rule
from jaxops._jax.core import type_of
from jaxops.dropin.rules import products


def _multiply(
    *operands: jax.Array,
    places: tuple[tuple[int, ...], ...],
    shape: tuple[int, ...],
    dtype: np.dtype,
) -> jax.Array:
    def spread(x: jax.Array, own: tuple[int, ...]) -> jax.Array:
        order = sorted(range(x.ndim), key=own.__getitem__)
        return jax.lax.broadcast_in_dim(x.astype(dtype).transpose(order), shape, sorted(own))

    return jax.lax.mul(*map(spread, operands, places))


@rule(Op("dot_general"))
def product_without_sum(match: Match) -> Replacement | None:
    (summed, _), _ = match.params["dimension_numbers"]
    if summed or not is_static(*arrays_of(match.equation)):
        return None
    *operands, result = map(type_of, arrays_of(match.equation))
    if result.size not in (operand.size for operand in operands):
        return None
    is_narrow = result.dtype in NARROW_TYPES and all(x.dtype == result.dtype for x in operands)
    if not is_narrow and (
        result.dtype != np.float32 or any(x.dtype.itemsize > 4 for x in operands)
    ):
        return None
    products.check_precision(match.equation)
    *own, made = products.labels_of(match.equation)
    places = tuple(tuple(map(made.index, labels)) for labels in own)
    return match.replace(
        _multiply, *match.equation.invars, places=places, shape=result.shape, dtype=result.dtype
    )
