"""Makes `jax.checkpoint` policies such as `dots_saveable` treat our convolutions as JAX's own."""

from collections.abc import Callable, Sequence

import jax
from jax.ad_checkpoint import Recompute

from jaxops._jax.core import JaxprEqn, Primitive, Var, partial_eval_jaxpr_custom_rules


def _split(
    policy: Callable[..., object],
    unknown: Sequence[bool],
    at_hand: Sequence[bool],
    equation: JaxprEqn,
) -> tuple[JaxprEqn | None, JaxprEqn | None, list[bool], list[bool], list[Var]]:
    """Gives the equation for the forward pass and for the backward one, whether its result is
    unknown in the first and at hand in the second, and the inputs that must be saved for that.
    """
    pairs = zip(equation.invars, at_hand, strict=True)
    needed = [variable for variable, held in pairs if isinstance(variable, Var) and not held]
    if any(unknown):
        return None, equation, [True], [True], needed
    avals = [variable.aval for variable in equation.invars]
    verdicts = (
        policy(primitive, *avals, **equation.params)
        for primitive in (equation.primitive, jax.lax.conv_general_dilated_p)
    )
    if any(verdict is not False and verdict is not Recompute for verdict in verdicts):
        return equation, None, [False], [False], []
    return equation, equation, [False], [True], needed


def count_as_convolution(primitive: Primitive) -> None:
    partial_eval_jaxpr_custom_rules[primitive] = _split
