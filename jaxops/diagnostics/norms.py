"""Finds the norms that XLA runs, so that `explain` can name them. No rewrite needs to."""

from jaxops._framework.factory import DECLARATIONS
from jaxops._graph.atoms import is_static, scalar
from jaxops._graph.function import Function
from jaxops._graph.patterns import Op
from jaxops._jax.core import JaxprEqn, type_of

_ROOT = Op("rsqrt sqrt", Op("add", name="total"))
_SCALINGS = "mul", "div"
_CARRIERS = *_SCALINGS, "broadcast_in_dim", "reshape", "convert_element_type", "copy", "pvary"
_MAX_STEPS = 8


def scaling_by(equation: JaxprEqn, function: Function) -> JaxprEqn | None:
    """If the equation is the root of a variance plus epsilon, the one that scales a larger array by
    it. None if one of our kernels does that.
    """
    found, reached = _ROOT.match(function, equation), [equation]
    if not found or all(scalar(term) is None for term in found["total"].invars):
        return None
    scalings = [equation]
    for _ in range(_MAX_STEPS if is_static(*equation.outvars) else 0):
        users = [user for e in reached for user in function.users_of(e.outvars[0]) if user]
        if any(user.primitive in DECLARATIONS for user in users):
            return None
        reached = [u for u in users if u.primitive.name in _CARRIERS and is_static(*u.outvars)]
        scalings += (user for user in reached if user.primitive.name in _SCALINGS)
    if len(scalings) == 1:
        return None
    largest = max(scalings, key=lambda scaling: type_of(scaling.outvars[0]).size)
    return None if largest is equation else largest
