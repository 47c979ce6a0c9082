"""Keeps the scores of layers in a `scan` from being stacked for the backward pass.

`grad` makes two scans, and the first hands the second every layer's scores. Here the second gets
the equations that make them, so that its body holds the whole region.
"""

from collections.abc import Callable, Collection, Iterable, Sequence

from jaxops._graph import moves
from jaxops._graph.atoms import arrays_of, is_static, variables
from jaxops._graph.function import Function, looked_up, renamed
from jaxops._graph.patterns import Op
from jaxops._graph.rewriting import Match, Replacement, Rule, rule
from jaxops._graph.scans import Scan
from jaxops._jax.core import Atom, JaxprEqn, Var, type_of
from jaxops.dropin.attention.choice import regions_of
from jaxops.dropin.attention.region import Region, is_made_by
from jaxops.dropin.fusion import elementwise
from jaxops.primitives.padded_view import to_padded_p


def _recipe(
    function: Function, wanted: Iterable[Var], again: Callable[[Var], bool]
) -> tuple[list[JaxprEqn], list[Var]]:
    """The equations of the variables that are made `again`, and the others that those read."""
    equations: dict[JaxprEqn, None] = {}
    given: dict[Var, None] = {}
    waiting = list(wanted)
    while waiting:
        maker = function.producer_of(variable := waiting.pop())
        if not maker or not again(variable):
            given[variable] = None
        elif maker not in equations:
            equations[maker] = None
            waiting += variables(maker.invars)
    return list(equations), list(given)


def _is_large_and_cheap(function: Function, variable: Var, sizes: Collection[int]) -> bool:
    """As a mask is that was spread to the scores' shape."""
    maker = function.producers[variable]
    if not is_static(*arrays_of(maker)) or type_of(variable).size not in sizes:
        return False
    is_free = maker.primitive.name == "iota" or moves.view_of(maker) is not None
    return is_free or elementwise.is_elementwise(maker)


def _take_in_masks(function: Function, scan: Scan, sizes: Collection[int]) -> bool:
    """JAX moves what all layers share out of the loop, at the size that the layers use."""
    spread = {
        inner: outer
        for inner, outer in scan.fixed.items()
        if isinstance(outer, Var) and is_static(outer) and type_of(outer).size in sizes
    }
    equations, given = _recipe(
        function, spread.values(), lambda v: _is_large_and_cheap(function, v, sizes)
    )
    scan.fixed |= {variable: variable for variable in given}
    _substitute(scan, equations, {**spread})
    return bool(equations)


def _substitute(scan: Scan, equations: list[JaxprEqn], inputs: dict[Var, Atom]) -> None:
    """Computes those of the body's inputs with these equations instead."""
    scan.equations = [*equations, *(renamed(equation, inputs) for equation in scan.body.equations)]
    for results in scan.final, scan.stacked:
        results.update(zip(results, looked_up([*results.values()], inputs), strict=True))


def _hand_over(forward: Scan, backward: Scan, variable: Var) -> None:
    """Makes one of the first body's variables an input of the second."""
    if variable in forward.fixed:
        backward.fixed[variable] = forward.fixed[variable]
    else:
        backward.sliced[variable] = forward.stack_of(variable)


def _recompute(
    function: Function, forward: Scan, backward: Scan, regions: Sequence[Region]
) -> bool:
    """Says whether the first scan handed the second any scores."""
    body, saved = forward.body, set(variables(forward.stacked.values()))
    in_regions = {variable for region in regions for variable in region.views}
    sizes = {region.space.size for region in regions}

    def again(variable: Var) -> bool:
        """Of what else is saved, such as dropout's choices, only repeats are made again."""
        if variable in in_regions or is_made_by(body, variable, to_padded_p.name):
            return True
        is_move = moves.view_of(body.producers[variable]) is not None
        is_spread = is_move or variable not in saved
        return is_spread and _is_large_and_cheap(body, variable, sizes)

    scores = {
        result: inner
        for result, inner in forward.stacked.items()
        if isinstance(inner, Var) and inner in body.producers and again(inner)
    }
    taken = {v: scores[a] for v, a in backward.sliced.items() if isinstance(a, Var) and a in scores}
    equations, given = _recipe(body, taken.values(), again)
    _substitute(backward, equations, {**taken})
    for variable in given:
        _hand_over(forward, backward, variable)
    for result in scores:
        uses = sum(operand is result for operand in backward.sliced.values())
        if uses == len(function.users_of(result)):
            del forward.stacked[result]
    return bool(taken)


def scores_in_scans(prepare: Callable[[Function], Function]) -> Rule:
    """`prepare` puts a body in the form in which regions are found."""

    @rule(Op("scan"))
    def recompute_scores(match: Match) -> Replacement | None:
        function, results = match.function, match.equation.outvars
        users = (user for result in results for user in function.users_of(result))
        later = [user for user in users if user and user.primitive.name == "scan"]
        forward = Scan.of(match.equation, prepare) if later and is_static(*results) else None
        regions = list(regions_of(forward.body)) if forward else []
        if not forward or not regions:
            return None
        # The backward pass takes the most of its results.
        backward = Scan.of(max(later, key=later.count), prepare)
        changed = (
            [backward] if backward and _recompute(function, forward, backward, regions) else []
        )
        sizes = {region.space.size for region in regions}
        took_masks = [_take_in_masks(function, scan, sizes) for scan in (forward, *changed)]
        if not changed and not any(took_masks):
            return None
        return [new for scan in (forward, *changed) for new in scan.replacement(function)]

    return recompute_scores
