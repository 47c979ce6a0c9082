"""Lets a loop write over an operand that nothing else reads, while that is in the cache.

If anything else reads it, even earlier, XLA makes a copy for the loop.
"""

import dataclasses

from jaxops._framework.factory import DECLARATIONS
from jaxops._graph import moves
from jaxops._graph.function import Function
from jaxops._graph.patterns import Op
from jaxops._graph.rewriting import Match, Replacement, rule
from jaxops._jax.core import Atom, type_of
from jaxops.primitives.fused_loop import fused_loop_p
from jaxops.primitives.packed_conv import conv_chain_p


def _can_be_overwritten(operand: Atom, function: Function) -> bool:
    """Whether one of our kernels made it for this one use."""
    producer, _ = moves.sole_source(function, operand)
    # XLA copies one of a chain's two results before it lets a loop write over it.
    return bool(producer and producer.primitive in DECLARATIONS.keys() - {conv_chain_p})


@rule(Op(fused_loop_p))
def write_in_place(match: Match) -> Replacement | None:
    loop = match.params["loop"]
    whole = (*((1, 1) if loop.ragged else type_of(match.result).shape[:2]), *loop.size)
    free = (
        i
        for i, operand in enumerate(match.equation.invars)
        if type_of(operand).shape == whole and _can_be_overwritten(operand, match.function)
    )
    stored = (i for i, kept in enumerate(loop.results) if kept == loop.size)
    if not (aliases := tuple(zip(free, stored, strict=False))):
        return None
    loop = dataclasses.replace(loop, aliases=aliases)
    return [match.equation.replace(params=match.params | {"loop": loop})]
