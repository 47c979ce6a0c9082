"""JAX's semi-public hooks, imported here alone so that a rename is a one-line fix."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, cast

from jax import Array, ShapeDtypeStruct
from jax._src import config as _config
from jax.core import AbstractValue, ShapedArray, Tracer
from jax.extend.core import (
    ClosedJaxpr,
    DebugInfo,
    DropVar,
    Jaxpr,
    JaxprEqn,
    Literal,
    Primitive,
    Var,
    jaxpr_as_fun,
    jaxprs_in_params,
)
from jax.extend.mlir import ir
from jax.interpreters import ad, batching, mlir
from jax.interpreters.partial_eval import dce_jaxpr, dce_rules, partial_eval_jaxpr_custom_rules

# A call that only groups equations. It took the second name in JAX 0.11.
CLOSED_CALLS = "closed_call", "eval_jaxpr"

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


def is_placed_apart(equation: JaxprEqn) -> bool:
    """Whether it is under `compute_on`, for which later versions have a primitive instead."""
    return getattr(equation.ctx, "compute_type", None) is not None


def jit_settings() -> Hashable:
    """The settings, mesh and named axes for which `jit` traces again: its own cache key."""
    return _config.trace_context()


def scan_counts(params: Mapping[str, Any]) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many after them are carried."""
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    constants, carried, _ = params["ft_in"].unpack()
    return len(constants), len(carried)


__all__ = [
    "CLOSED_CALLS",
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
    "ir",
    "is_placed_apart",
    "jaxpr_as_fun",
    "jaxprs_in_params",
    "jit_settings",
    "mlir",
    "of_arrays",
    "partial_eval_jaxpr_custom_rules",
    "scan_counts",
    "type_of",
]
