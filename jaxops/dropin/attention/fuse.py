"""The attention pass: replaces each region of scores with a few loops.

The forward and the backward pass are one region. Its sinks that wait for the same earlier loops
share a loop, and each loop computes the scores afresh.
"""

import collections
from collections.abc import Container, Iterator, Sequence

from jaxops._core.programs import MAX_VALUES, REDUCTIONS, Operation
from jaxops._graph.atoms import variables
from jaxops._graph.function import Function
from jaxops._graph.rewriting import Declined, Match, Pass, Replacement, require
from jaxops._jax.core import Atom, JaxprEqn, Var
from jaxops.dropin.attention import loop, placing, ragged
from jaxops.dropin.attention.choice import ATTENTION, regions_of
from jaxops.dropin.attention.products import Array, Sink
from jaxops.dropin.attention.program import Translation
from jaxops.dropin.attention.region import Region, move_of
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
            if move_of(maker) is not None:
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


def _loop(
    region: Region,
    translation: Translation,
    sinks: Sequence[Sink],
    written: Container[Var],
    lengths: ragged.Lengths | None,
) -> Replacement:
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

    def placed(matrix: Array) -> Array:
        made = placing.as_made(function, matrix, space, written)
        return ragged.before_padding(function, made, space, lengths) if lengths else made

    outputs = list(map(output, sinks))
    nodes = ancestors(outputs)
    require(len(nodes) <= MAX_VALUES, "it does too much with its scores")
    sources = [v for v in region.sources if translation.sums[v] in nodes]
    reads = [node for node in nodes if node in translation.reads]
    inputs = [*(translation.sums[source] for source in sources), *reads]
    call, operands = loop.emit(
        space,
        program_of(inputs, set(nodes).difference(inputs), outputs),
        [placed(matrix) for v in sources for matrix in region.sources[v]],
        [translation.reads[node] for node in reads],
        [sink._replace(factor=sink.factor and placed(sink.factor)) for sink in sinks],
        lengths,
    )
    results = list(variables(sink.result.atom for sink in sinks))
    return Match(function, function.producers[results[0]]).replace(call, *operands, results=results)


def _by_stage(
    region: Region, stages: dict[Var, int], lengths: ragged.Lengths | None
) -> list[list[Sink]]:
    """With each product's result after the transposes that follow it."""
    groups = collections.defaultdict(list)
    for sink in (*region.sinks.values(), *_stored(region)):
        (made,) = variables([sink.result.atom])
        if sink.factor:
            used = placing.as_used(region.function, sink.result, region.space)
            if lengths:
                used = ragged.after_padding(region.function, used, region.space, lengths)
            sink = sink._replace(result=used)
        groups[stages[made]].append(sink)
    return list(groups.values())


def _fuse(function: Function) -> Function:
    regions = {}
    for region in regions_of(function):
        try:
            regions[region] = ragged.lengths_of(region)
        except Declined as reason:
            function.decline(ATTENTION, region.equations[0], str(reason))
    if not regions:
        return function
    stages = _stages(function, list(regions))
    loops = {region: _by_stage(region, stages, lengths) for region, lengths in regions.items()}
    sinks = (sink for groups in loops.values() for group in groups for sink in group)
    written = set(variables(sink.result.atom for sink in sinks))
    replacements, gone = list[Replacement](), set[JaxprEqn]()
    for region, groups in loops.items():
        translation = Translation(region, written)
        try:
            replacements += [
                _loop(region, translation, g, written, regions[region]) for g in groups
            ]
            gone.update(function.producers[source] for source in region.sources)
        except Declined as reason:
            function.decline(ATTENTION, region.equations[0], str(reason))
    function = function.replaced(replacements)
    # Computed a second way, a score might not equal its row's maximum.
    assert gone.isdisjoint(function.equations), "scores are made outside their loop too"
    return function


def fuse_scores(function: Function) -> Function:
    function = _fuse(function)
    masked = Pass(ragged.fill_as_select)(function)
    return function if masked is function else _fuse(masked)
