"""Decides which 16-bit values a loop rounds. It computes in float32, so the others are more exact
than XLA's, which rounds after each step.
"""

import jax.numpy as jnp

from jaxops._core.checks import NARROW_TYPES
from jaxops._framework.factory import DECLARATIONS
from jaxops._graph import moves
from jaxops._graph.atoms import ELEMENTWISE, is_static, variables
from jaxops._graph.function import Function
from jaxops._jax.core import JaxprEqn, Var, type_of

_STEPWISE = "floor", "ceil", "round", "sign"
# No two ways to compute these round alike.
_SUMS = "dot_general", "conv_general_dilated", "reduce_sum"


def is_narrow(variable: Var) -> bool:
    return is_static(variable) and type_of(variable).dtype in NARROW_TYPES


def _decides(equation: JaxprEqn) -> bool:
    """Whether the last bit of an operand can change the result by far more than a rounding."""
    results = (type_of(v).dtype for v in equation.outvars if is_static(v))
    is_discrete = any(not jnp.issubdtype(dtype, jnp.inexact) for dtype in results)
    return is_discrete or equation.primitive.name in _STEPWISE


def compared(function: Function) -> set[Var]:
    """The 16-bit values that a comparison or the like depends on, back to the last sum.

    They are rounded as in XLA, so that counts and masks are the same, and a maximum equals one of
    its row's values wherever each is computed.
    """
    found = set[Var]()
    for equation in reversed(function.equations):
        if equation.primitive.name in _SUMS or equation.primitive in DECLARATIONS:
            continue
        if _decides(equation) or not found.isdisjoint(equation.outvars):
            found.update(variables(equation.invars))
    return set(filter(is_narrow, found))


def is_shared(function: Function, variable: Var) -> bool:
    """Whether it may be stored, or be seen by two steps. Each must then see the same value."""
    steps = (user for user in function.sole_users(variable) if moves.permutation_of(user) is None)
    user = next(steps, None)
    return user is None or user.primitive.name not in (*ELEMENTWISE, "reduce_sum")
