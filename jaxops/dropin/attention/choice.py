"""Chooses the regions of a function that are attention, and worth a loop."""

import math
from collections.abc import Iterator

from jaxops._graph.function import Function
from jaxops._graph.rewriting import Declined
from jaxops._jax.core import JaxprEqn, type_of
from jaxops.dropin import cost_model
from jaxops.dropin.attention.products import spaces_of
from jaxops.dropin.attention.region import Region, is_made_by, is_product

ATTENTION = "attention"
# Without batch axes it may be a classifier, whose deeper product is too dear to compute twice.
_DEEPEST_UNBATCHED = 128


def _is_batched(product: JaxprEqn) -> bool:
    return bool(product.params["dimension_numbers"][1][0])


def _has_softmax(region: Region) -> bool:
    """Whether it takes its rows' maxima, or sums exponentials along them."""
    producers = region.function.producers
    by_row = (producers[variable] for variable in region.views if not region.is_full(variable))
    return any(
        each.primitive.name == "reduce_max"
        or (
            each.primitive.name == "reduce_sum"
            and is_made_by(region.function, each.invars[0], "exp")
        )
        for each in by_row
    )


def _is_attention(region: Region, seed: JaxprEqn) -> bool:
    """Two dense layers begin and end with a product too, but are faster apart."""
    factors = [sink.factor for sink in region.sinks.values() if sink.factor]
    if not factors or seed.outvars[0] not in region.sources:
        return False
    widest = max(matrix.width for matrix in (*factors, *(a for a, _ in region.sources.values())))
    is_thin = 2 * widest <= min(region.space.rows, region.space.columns)
    if _is_batched(seed):
        return is_thin or _has_softmax(region)
    return _has_softmax(region) and widest <= min(_DEEPEST_UNBATCHED, region.space.columns)


def regions_of(function: Function) -> Iterator[Region]:
    taken: set[JaxprEqn] = set()
    seeds = list(filter(is_product, function.equations))
    # A projection may lead to the scores as they lead to the result, so they get the first turn.
    for seed in sorted(seeds, key=lambda e: (not _is_batched(e), -type_of(e.outvars[0]).size)):
        (summed, _), _ = seed.params["dimension_numbers"]
        depth = math.prod(type_of(seed.invars[0]).shape[axis] for axis in summed)
        if seed in taken or not (_is_batched(seed) or depth <= _DEEPEST_UNBATCHED):
            continue
        grown = (Region(function, seed, view, space, taken) for space, view in spaces_of(seed))
        found = [region for region in grown if _is_attention(region, seed)]
        if not found:
            continue
        region = max(found, key=lambda region: len(region.equations))
        size, rows, columns = region.space
        try:
            cost_model.check_scores(size // rows // columns, rows, columns)
        except Declined as reason:
            function.decline(ATTENTION, seed, str(reason))
        else:
            yield region
        taken.update(region.equations)
