"""`sum(f * (x - mean(x)))` becomes `f * sum(x - mean(x))`, if `f` is the same for all the terms.

The gradient of a two-pass variance has this sum, and its `f` waits for a pass over the array.
Without `f`, it joins that pass. No other sum loses its factor, which may be what keeps it finite or
a whole number. This one is zero but for rounding, and its terms are no larger than the mean's were.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._graph.atoms import is_static, scalar
from jaxops._graph.function import Function
from jaxops._graph.patterns import Op, Reshaped
from jaxops._graph.rewriting import Match, Replacement, require, rule
from jaxops._jax.core import Atom, type_of
from jaxops.dropin import cost_model

Shape = tuple[int, ...]

_MEAN = Op("div", Reshaped(Op("reduce_sum", "x", name="total")), Reshaped("count"))
_CENTRED = Op("sub", "x", Reshaped(_MEAN), name="difference")


def _scaled_sum(
    terms: jax.Array, *factors: jax.Array, axes: Shape, negated: bool, shapes: tuple[Shape, ...]
) -> jax.Array:
    """`shapes` has the one in which each factor broadcasts against the terms."""
    total = jax.lax.reduce_sum(terms, axes)
    for factor, shape in zip(factors, shapes, strict=True):
        total *= jnp.squeeze(factor.reshape(shape), axes)
    return jnp.where(total == 0, 0, -total if negated else total)  # a sum is never -0


def _factor(atom: Atom, shape: Shape, axes: Shape, function: Function) -> tuple[Atom, Shape] | None:
    own = type_of(atom).shape or (1,) * len(shape)
    if broadcast := function.producer_of(atom, "broadcast_in_dim"):
        (atom,), places = broadcast.invars, broadcast.params["broadcast_dimensions"]
        sizes = dict(zip(places, type_of(atom).shape, strict=True))
        own = tuple(sizes.get(axis, 1) for axis in range(len(shape)))
    return (atom, own) if all(own[axis] == 1 for axis in axes) else None


def _is_centred(terms: Atom, axes: Shape, function: Function) -> bool:
    if (found := _CENTRED.match_result(function, terms)) is None:
        return False
    shape = type_of(terms).shape
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(shape))
    return (
        [type_of(atom).shape for atom in found["difference"].invars] == [shape, kept]
        and scalar(found["count"]) == math.prod(shape[axis] for axis in axes)
        and sorted(found["total"].params["axes"]) == sorted(axes)
    )


@rule(Op("reduce_sum", "terms"))
def centred_sum(match: Match, terms: Atom) -> Replacement | None:
    function, axes, aval = match.function, tuple(match.params["axes"]), type_of(terms)
    negated, factors = False, list[tuple[Atom, Shape]]()
    while is_static(terms) and (step := function.producer_of(terms, "neg", "mul")):
        if step.primitive.name == "neg":
            (terms,), negated = step.invars, not negated
            continue
        for rest, other in (step.invars, step.invars[::-1]):
            is_whole = (type_of(rest).shape, type_of(rest).dtype) == (aval.shape, aval.dtype)
            if is_whole and (factor := _factor(other, aval.shape, axes, function)):
                terms, factors = rest, [factor, *factors]
                break
        else:
            break
    if not factors or not _is_centred(terms, axes, function):
        return None
    require(
        aval.dtype == np.float32, f"its terms are {aval.dtype}, and their sum may not be near 0"
    )
    cost_model.check_size(aval)
    atoms, shapes = zip(*factors, strict=True)
    return match.replace(_scaled_sum, terms, *atoms, axes=axes, negated=negated, shapes=shapes)
