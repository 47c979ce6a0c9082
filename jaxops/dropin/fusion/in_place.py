"""Lets a loop write over an operand that nothing else reads, while that is in the cache.

XLA would copy the operand first if anything else read it, even earlier, or if it were reshaped. So
the loop takes it in the shape in which it was made, and gives its result in that shape too.
"""

import dataclasses
import itertools
import math
from typing import Any

import jax

from jaxops._framework.factory import DECLARATIONS
from jaxops._graph import moves
from jaxops._graph.function import Function
from jaxops._graph.patterns import Op
from jaxops._graph.rewriting import Match, Replacement, rule
from jaxops._jax.core import Atom, type_of
from jaxops.primitives.fused_loop import fused_loop_p
from jaxops.primitives.packed_conv import conv_chain_p


def _as_made(operand: Atom, function: Function) -> Atom | None:
    """The same values in the same order, if one of our kernels made them for this one use."""
    producer, in_order = moves.sole_source(function, operand)
    if not producer or not in_order or producer.primitive not in DECLARATIONS:
        return None
    # XLA copies one of a chain's two results first, and another loop's may itself be reshaped.
    if producer.primitive in (conv_chain_p, fused_loop_p):
        return None
    made = moves.before_reshapes(function, operand)
    return made if type_of(made).shape[0] == 1 else None


def _run(*operands: jax.Array, shapes: tuple[tuple[int, ...], ...], **params: Any) -> list[Any]:
    results = fused_loop_p.bind(*operands, **params)
    return [result.reshape(shape) for result, shape in zip(results, shapes, strict=True)]


@rule(Op(fused_loop_p))
def write_in_place(match: Match) -> Replacement | None:
    loop, operands = match.params["loop"], list(match.equation.invars)
    shapes = tuple(type_of(result).shape for result in match.equation.outvars)
    stored = [i for i, kept in enumerate(loop.results) if kept == loop.size]
    made = {
        i: source
        for i, operand in enumerate(operands)
        if stored and type_of(operand).shape == shapes[stored[0]]
        if (source := _as_made(operand, match.function))
    }
    pairs = (
        zip(
            (i for i in made if type_of(operands[i]).dtype == dtype),
            (i for i in stored if loop.result_types[i] == dtype),
            strict=False,
        )
        for dtype in dict.fromkeys(loop.result_types)
    )
    if not (aliases := tuple(itertools.chain(*pairs))):
        return None
    for i, _ in aliases:
        operands[i] = made[i]
    loop = dataclasses.replace(loop, aliases=aliases, slices=math.prod(shapes[stored[0]][:2]))
    return match.replace(_run, *operands, shapes=shapes, **match.params | {"loop": loop})
