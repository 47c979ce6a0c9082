"""Derivative rules that several primitives share."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxops._framework import placement
from jaxops._framework.factory import DECLARATIONS
from jaxops._framework.lowering import run_twin
from jaxops._jax.core import Primitive, ad


def is_zero(tangent: Any) -> bool:
    return isinstance(tangent, ad.Zero)


def total(terms: Sequence[Any]) -> Any:
    return sum(terms[1:], terms[0])


def define_jvp(primitive: Primitive, tangent: Callable[..., Any]) -> None:
    """For one result: `tangent(result, operands, tangents, **params)` gives its tangent."""

    def jvp(operands: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
        (result,) = primitive.bind(*operands, **params)
        return [result], [tangent(result, operands, tangents, **params)]

    ad.primitive_jvps[primitive] = jvp


def define_linear(
    primitive: Primitive, transpose: Callable[..., Any], linear: int | Callable[..., int] = 1
) -> None:
    """For a primitive that is linear in its first `linear` operands, taken together.

    If their number depends on the parameters, `linear(**params)` gives it.

    `transpose(cotangents, operands, **params)` gives those operands' cotangents. Tangents of
    the other operands, which only higher derivatives have, go through the twin.
    """

    def jvp(operands: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
        terms, count = [], linear(**params) if callable(linear) else linear
        if not all(map(is_zero, tangents[:count])):
            dense = map(ad.instantiate_zeros, tangents[:count])
            terms.append(primitive.bind(*dense, *operands[count:], **params))
        moving = [i for i in range(count, len(operands)) if not is_zero(tangents[i])]
        if moving:
            terms.append(_twin_tangents(primitive, operands, tangents, moving, **params))
        sums = [total(parts) for parts in zip(*terms, strict=True)]
        return primitive.bind(*operands, **params), sums

    def transpose_rule(cotangents: Sequence[Any], *operands: Any, **params: Any) -> list[Any]:
        if all(map(is_zero, cotangents)):
            return [None] * len(operands)
        dense = [ad.instantiate_zeros(cotangent) for cotangent in cotangents]
        found = transpose(dense, operands, **params)
        return [found[i] if ad.is_undefined_primal(a) else None for i, a in enumerate(operands)]

    ad.primitive_jvps[primitive] = jvp
    ad.primitive_transposes[primitive] = transpose_rule


def _twin_tangents(
    primitive: Primitive,
    operands: Sequence[Any],
    tangents: Sequence[Any],
    moving: Sequence[int],
    *,
    implementation: str | None,
    **params: Any,
) -> list[jax.Array]:
    declaration = DECLARATIONS[primitive]
    results = placement.result_types(declaration, [jax.typeof(a) for a in operands], params)
    placed = placement.automatically(functools.partial(run_twin, declaration, **params), results)

    def twin(*moved: jax.Array) -> list[jax.Array]:
        replaced = dict(zip(moving, moved, strict=True))
        return placed(*(replaced.get(i, operand) for i, operand in enumerate(operands)))

    return jax.jvp(twin, [operands[i] for i in moving], [tangents[i] for i in moving])[1]


def transposes_to(primitive: Primitive) -> Callable[..., Any]:
    """The `transpose` that is `primitive` with the same other operands and parameters."""
    return lambda dy, operands, **params: primitive.bind(*dy, *operands[1:], **params)
