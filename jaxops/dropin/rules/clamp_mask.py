"""`z > 0` becomes `relu(z) > 0`, so that the backward pass has no need of `z`.

Clamping to a bound keeps a strict comparison's answer, NaN included, unless it moves values across
the threshold: `z > c` is `max(z, k) > c` for `k <= c`, and `min(z, k) > c` for `k > c`. Both
are compared as their type holds them, and neither may be subnormal.
"""

import operator

from jaxops._graph.atoms import scalar
from jaxops._graph.patterns import Op
from jaxops._graph.rewriting import Match, Replacement, rule
from jaxops._jax.core import Atom, JaxprEqn, type_of
from jaxops.dropin import cost_model

# By comparison and clamp, how the bound must stand to the threshold.
_KEEPS_ANSWER = {
    ("gt", "max"): operator.le,
    ("gt", "min"): operator.gt,
    ("lt", "max"): operator.lt,
    ("lt", "min"): operator.ge,
}


@rule(Op("gt lt", "z", "limit"))
def clamp_mask(match: Match, z: Atom, limit: Atom) -> Replacement | None:
    comparison, positions = match.equation, match.function.positions

    def can_stand_in(clamp: JaxprEqn) -> bool:
        holds = _KEEPS_ANSWER.get((comparison.primitive.name, clamp.primitive.name))
        bounds = (bound for bound in map(scalar, clamp.invars) if bound is not None)
        is_earlier = positions[clamp] < positions[comparison]
        return is_earlier and holds is not None and any(holds(k, scalar(limit)) for k in bounds)

    def clamped(atom: Atom) -> Atom:
        clamps = filter(can_stand_in, filter(None, match.function.users_of(atom)))
        return next((clamped(clamp.outvars[0]) for clamp in clamps), atom)

    if scalar(limit) is None or (y := clamped(z)) is z:
        return None
    cost_model.check_size(type_of(z))
    return [comparison.replace(invars=[y, limit])]
