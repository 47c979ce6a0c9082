"""Turns a `Declaration` into a JAX primitive with its shape, sharding and other rules."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxops._framework import batching, lowering, placement
from jaxops._framework.declaration import Declaration
from jaxops._jax.core import Primitive, ShapedArray

DECLARATIONS: dict[Primitive, Declaration] = {}
_MAX_BYTES = 2**57


class _Declared(Primitive):
    """Aligns its operands' shardings whenever it is bound, so that no rule has to."""

    multiple_results = True

    def __init__(self, declaration: Declaration) -> None:
        super().__init__(declaration.target)
        self._declaration = declaration

    def bind(self, *operands: Any, **params: Any) -> list[jax.Array]:
        own = {name: value for name, value in params.items() if name != "implementation"}
        return super().bind(*placement.align(self._declaration, operands, own), **params)


def _abstract_eval(
    declaration: Declaration, *operands: ShapedArray, implementation: str | None, **params: Any
) -> list[ShapedArray]:
    results = placement.result_types(declaration, operands, params)
    for result in results:
        # XLA would abort the process when such a size overflowed.
        if isinstance(result.size, int) and result.size * result.dtype.itemsize > _MAX_BYTES:
            raise ValueError(
                f"{declaration.name}: the result would have shape {result.shape[1:]}, more than "
                "any machine can address; use less padding, or smaller strides or sizes."
            )
    return results


def _eager(primitive: Primitive, *operands: jax.Array, **params: Any) -> list[jax.Array]:
    # On finding a NaN, jit would run its function again eagerly, which would lead back here.
    with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
        results = _compiled(primitive, tuple(sorted(params.items())), *operands)
    for kind, is_invalid in (("nan", jnp.isnan), ("inf", jnp.isinf)):
        if getattr(jax.config, f"jax_debug_{kind}s") and any(is_invalid(r).any() for r in results):
            raise FloatingPointError(f"invalid value ({kind}) encountered in {primitive.name}")
    return results


@functools.partial(jax.jit, static_argnums=(0, 1))
def _compiled(
    primitive: Primitive, params: tuple[tuple[str, Any], ...], *operands: jax.Array
) -> list[jax.Array]:
    return primitive.bind(*operands, **dict(params))


def declare(**fields: Any) -> Primitive:
    """Takes `Declaration`'s fields. The primitive's `bind` gives a list of results."""
    declaration = Declaration(**fields)
    primitive = _Declared(declaration)
    primitive.def_impl(functools.partial(_eager, primitive))
    primitive.def_abstract_eval(functools.partial(_abstract_eval, declaration))
    batching.register(primitive, declaration)
    lowering.register(primitive, declaration)
    DECLARATIONS[primitive] = declaration
    return primitive


def call(primitive: Primitive, *operands: jax.Array, **params: Any) -> Any:
    """Binds with an ensemble of one. Gives the result, or a list if there are several."""
    results = [r[0] for r in primitive.bind(*(operand[None] for operand in operands), **params)]
    return results[0] if len(results) == 1 else results
