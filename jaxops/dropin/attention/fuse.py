"""The attention pass: replaces each region of scores with a few loops.

The forward and the backward pass are one region. Its sinks that wait for the same earlier loops
share a loop, and each loop computes the scores afresh.
"""

import collections
from collections.abc import Iterator, Sequence

from jaxops._core.programs import MAX_VALUES, REDUCTIONS, Operation
from jaxops._graph import moves
from jaxops._graph.atoms import variables
from jaxops._graph.function import Function
from jaxops._graph.rewriting import Declined, Match, Replacement, require
from jaxops._jax.core import Atom, JaxprEqn, Var
from jaxops.dropin.attention import loop, placing
from jaxops.dropin.attention.choice import ATTENTION, regions_of
from jaxops.dropin.attention.products import Array, Sink
from jaxops.dropin.attention.program import Translation
from jaxops.dropin.attention.region import Region
from jaxops.dropin.fusion.nodes import Node, ancestors, program_of


def _stored(region: Region) -> Iterator[Sink]:
    """The variables that something outside the region reads, each before any moves."""
    function, wanted = region.function, set[Atom]()
    steps = {function.producers[v] for v in region.views if v not in region.sources}

    def is_outside(variable: Var, user: JaxprEqn | None) -> bool:
        if sink := region.sinks.get(user) if user else None:
            return bool(sink.factor and sink.factor.atom is variable)
        return user not in steps

    for variable in reversed(region.views):
        if variable in wanted or any(is_outside(variable, u) for u in function.users_of(variable)):
            maker = function.producers[variable]
            if moves.view_of(maker) is not None:
                wanted.add(maker.invars[0])
            else:
                yield Sink(variable, Array(variable, region.views[variable]))


def _stages(function: Function, regions: Sequence[Region]) -> dict[Var, int]:
    """For each variable, how many loops must run, one after another, before it can be computed."""
    region_of = {equation: region for region in regions for equation in region.equations}
    stages: dict[Var, int] = {}
    last_effect = 0
    for equation in function.equations:
        region, stage = region_of.get(equation), last_effect if equation.effects else 0
        sink = region and region.sinks.get(equation)
        for variable in variables(equation.invars):
            maker = function.producers.get(variable)
            is_factor = sink and sink.factor and sink.factor.atom is variable
            is_at_hand = region and region.has(variable) and not is_factor
            is_at_hand = is_at_hand and not (region and equation.outvars[0] in region.sources)
            stage = max(stage, stages.get(variable, 0) + (maker in region_of and not is_at_hand))
        last_effect = stage if equation.effects else last_effect
        stages.update(dict.fromkeys(equation.outvars, stage))
    return stages


def _loop(region: Region, translation: Translation, sinks: Sequence[Sink]) -> Replacement:
    function, space = region.function, region.space

    def output(sink: Sink) -> Node:
        """The kernel sums along a row unless the value is a reduction, which a maximum makes it."""
        (operand,) = variables([sink.operand])
        node = translation.of[operand]
        if region.is_full(operand) and node.operation in REDUCTIONS:
            return translation.nodes.step(Operation.MAXIMUM, node, node)
        if region.is_full(operand) or node.operation in REDUCTIONS:
            return node
        return translation.nodes.reduction(Operation.ROW_MAX, node, space.columns)

    def placed(sink: Sink) -> Sink:
        if not sink.factor:
            return sink
        result = placing.as_used(function, sink.result, space)
        return Sink(sink.operand, result, placing.as_made(function, sink.factor, space))

    outputs, sinks = list(map(output, sinks)), list(map(placed, sinks))
    nodes = ancestors(outputs)
    require(len(nodes) <= MAX_VALUES, "it does too much with its scores")
    sources = [v for v in region.sources if translation.of[v] in nodes]
    reads = [node for node in nodes if node in translation.reads]
    inputs = [*(translation.of[source] for source in sources), *reads]
    call, operands = loop.emit(
        space,
        program_of(inputs, set(nodes).difference(inputs), outputs),
        [placing.as_made(function, matrix, space) for v in sources for matrix in region.sources[v]],
        [translation.reads[node] for node in reads],
        sinks,
    )
    results = list(variables(sink.result.atom for sink in sinks))
    return Match(function, function.producers[results[0]]).replace(call, *operands, results=results)


def fuse_scores(function: Function) -> Function:
    regions = list(regions_of(function))
    if not regions:
        return function
    stages, in_loops = _stages(function, regions), {v for region in regions for v in region.views}
    replacements: list[Replacement] = []
    for region in regions:
        by_stage = collections.defaultdict(list)
        for sink in (*region.sinks.values(), *_stored(region)):
            by_stage[stages[next(variables([sink.result.atom]))]].append(sink)
        translation = Translation(region, in_loops)
        try:
            replacements += [_loop(region, translation, sinks) for sinks in by_stage.values()]
        except Declined as reason:
            function.decline(ATTENTION, region.equations[0], str(reason))
    return function.replaced(replacements)
