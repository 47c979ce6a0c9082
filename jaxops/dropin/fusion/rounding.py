"""Decides which 16-bit values a loop rounds. It computes in float32, so the others are more exact
than XLA's, which rounds after each step.
"""

from collections.abc import Iterator

import jax.numpy as jnp

from jaxops._core.checks import NARROW_TYPES
from jaxops._framework.factory import DECLARATIONS
from jaxops._graph import moves
from jaxops._graph.atoms import is_static, variables
from jaxops._graph.function import Function
from jaxops._jax.core import JaxprEqn, Var, type_of
from jaxops.dropin.fusion import elementwise
from jaxops.dropin.fusion.nodes import Node

# These jump, or turn to NaN at the edge of their domain.
_ABRUPT = "floor ceil round sign sqrt rsqrt log log1p pow acos asin acosh atanh erf_inv".split()  # noqa: SIM905
# No two ways to compute these round alike.
_SUMS = "dot_general", "conv_general_dilated", "reduce_sum"


def is_narrow(variable: Var) -> bool:
    return is_static(variable) and type_of(variable).dtype in NARROW_TYPES


def _decides(equation: JaxprEqn) -> bool:
    """Whether the last bit of an operand can change the result by far more than a rounding."""
    results = (type_of(v).dtype for v in equation.outvars if is_static(v))
    is_discrete = any(not jnp.issubdtype(dtype, jnp.inexact) for dtype in results)
    return is_discrete or equation.primitive.name in _ABRUPT


def compared(function: Function) -> set[Var]:
    """The 16-bit values that a comparison or the like depends on, back to the last sum.

    They are rounded as in XLA, so that counts and masks are the same, a maximum equals one of its
    row's values wherever each is computed, and `sqrt(1 - x)` stays finite.
    """
    found = set[Var]()
    for equation in reversed(function.equations):
        if equation.primitive.name in _SUMS or equation.primitive in DECLARATIONS:
            continue
        if _decides(equation) or not found.isdisjoint(equation.outvars):
            found.update(variables(equation.invars))
    return set(filter(is_narrow, found))


def _steps_after(function: Function, variable: Var) -> Iterator[JaxprEqn | None]:
    for user in function.users_of(variable):
        if user and moves.permutation_of(user) is not None:
            yield from _steps_after(function, user.outvars[0])
        else:
            yield user


def _needs_stored_value(step: JaxprEqn | None) -> bool:
    """A difference does, since its other term may be the same value, rounded."""
    if step is None or (step.primitive.name == "sub" and len([*variables(step.invars)]) == 2):
        return True
    return not elementwise.is_elementwise(step) and step.primitive.name != "reduce_sum"


def may_be_stored(function: Function, variable: Var, node: Node) -> bool:
    """If so it is rounded at once, so that the steps that read it and those that compute it again
    see the same value. One that comes from a single array is always computed again.
    """
    steps = list(_steps_after(function, variable))
    is_worth_storing = len(steps) > 1 and len(node.some_full_reads) > 1
    return is_worth_storing or any(map(_needs_stored_value, steps))


def casts_a_cotangent(function: Function, equation: JaxprEqn) -> bool:
    """Whether it only narrows a term of a sum that `grad` wrote. That sum is rounded instead."""
    if equation.primitive.name != "convert_element_type" or not is_narrow(equation.outvars[0]):
        return False
    steps = _steps_after(function, equation.outvars[0])
    return all(step and step.primitive.name == "add_any" for step in steps)
