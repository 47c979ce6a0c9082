"""Puts JAX's convolutions, and their gradients, on our kernels."""

from jaxops._graph.patterns import Op
from jaxops._graph.rewriting import Match, Replacement, rule
from jaxops._jax.core import JaxprEqn, type_of
from jaxops.dropin import conv_equation, cost_model


def planned(equation: JaxprEqn) -> conv_equation.ConvCall:
    """It declines unless a kernel serves the equation, and is faster than XLA."""
    avals = list(map(type_of, equation.invars))
    result = type_of(equation.outvars[0])
    call = conv_equation.plan(avals, result, equation.params)
    cost_model.check_convolution(avals, result, equation.params)
    return call


@rule(Op("conv_general_dilated"))
def convolution(match: Match) -> Replacement:
    return match.replace(planned(match.equation), *match.equation.invars)
