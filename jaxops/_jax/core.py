"""JAX's API for writing primitives and interpreters, which may change between its releases."""

from collections.abc import Sequence
from typing import cast

from jax import Array, ShapeDtypeStruct

from jaxops._jax.private import moved

try:
    from jax.core import AbstractValue, ShapedArray, Tracer, eval_context, max_dim, min_dim
    from jax.experimental.xla_metadata import set_xla_metadata
    from jax.extend import source_info_util
    from jax.extend.backend import get_backend
    from jax.extend.core import (
        ClosedJaxpr,
        DebugInfo,
        DropVar,
        Jaxpr,
        JaxprEqn,
        Literal,
        Primitive,
        Var,
        get_opaque_trace_state,
        jaxpr_as_fun,
        jaxprs_in_params,
    )
    from jax.extend.mlir import ir
    from jax.extend.random import threefry2x32_p
    from jax.interpreters import ad, batching, mlir
    from jax.interpreters.partial_eval import dce_jaxpr, dce_rules, partial_eval_jaxpr_custom_rules
except ImportError as error:
    raise ImportError(moved(f"an import that failed ({error})", "jaxops")) from error

Atom = Var | Literal
# An array's shape and type.
Shaped = ShapedArray | ShapeDtypeStruct
# What derivative rules are given. In a transpose rule, the linear operands have no value.
Tangent = Array | ad.Zero
Operand = Array | ad.UndefinedPrimal


def type_of(atom: Atom) -> ShapedArray:
    """For an atom that is known to be an array."""
    return cast(ShapedArray, atom.aval)


def of_arrays(avals: Sequence[AbstractValue]) -> Sequence[ShapedArray]:
    """For abstract values that are known to be arrays'."""
    return cast(Sequence[ShapedArray], avals)


__all__ = [
    "AbstractValue",
    "Atom",
    "ClosedJaxpr",
    "DebugInfo",
    "DropVar",
    "Jaxpr",
    "JaxprEqn",
    "Literal",
    "Operand",
    "Primitive",
    "Shaped",
    "ShapedArray",
    "Tangent",
    "Tracer",
    "Var",
    "ad",
    "batching",
    "dce_jaxpr",
    "dce_rules",
    "eval_context",
    "get_backend",
    "get_opaque_trace_state",
    "ir",
    "jaxpr_as_fun",
    "jaxprs_in_params",
    "max_dim",
    "min_dim",
    "mlir",
    "of_arrays",
    "partial_eval_jaxpr_custom_rules",
    "set_xla_metadata",
    "source_info_util",
    "threefry2x32_p",
    "type_of",
]
