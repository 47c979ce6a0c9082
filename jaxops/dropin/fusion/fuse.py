"""The fusion pass: replaces elementwise work and sums with loops, where that is faster than XLA."""

from collections.abc import Iterator
from typing import NamedTuple

from jaxops._core.programs import MAX_VALUES, ROUNDINGS
from jaxops._framework.factory import DECLARATIONS
from jaxops._graph import views
from jaxops._graph.atoms import ELEMENTWISE, is_static, variables
from jaxops._graph.function import Function
from jaxops._graph.rewriting import Match
from jaxops._graph.tagging import is_accelerated
from jaxops._jax.core import Atom, JaxprEqn, Var, jaxprs_in_params, type_of
from jaxops.dropin import cost_model
from jaxops.dropin.fusion import recompute, rows, schedule, segments
from jaxops.dropin.fusion.expressions import Buffer, Expressions
from jaxops.dropin.fusion.loop import LoopCall, LoopOutput, RaggedLoopCall
from jaxops.dropin.fusion.nodes import Node, ancestors, in_order, program_of
from jaxops.primitives.conv import conv_input_grad_p, conv_p
from jaxops.primitives.packed_conv import conv_chain_p, packed_conv_p
from jaxops.primitives.var_conv import var_conv_input_grad_p, var_conv_p

_CONVOLUTIONS = (
    *(conv_p, conv_input_grad_p, var_conv_p, var_conv_input_grad_p),
    *(packed_conv_p, conv_chain_p),
)
_WRITERS = "dot_general", "conv_general_dilated", "gather", "concatenate"
FUSION = "fusion"
_GROWTH = 16
_MAX_COPIES = 4


class _Fused(NamedTuple):
    """`results = call(*inputs)`."""

    call: LoopCall
    inputs: list[Atom]
    results: list[Var]


def _footprints(function: Function) -> dict[Var, int]:
    """For each variable, the size of the largest array in memory that XLA would compute it from."""
    footprints: dict[Var, int] = {}

    def of(variable: Var) -> int:
        return footprints.get(variable, type_of(variable).size if is_static(variable) else 0)

    for equation in function.equations:
        writes = equation.primitive in DECLARATIONS or equation.primitive.name in _WRITERS
        if not writes and not any(jaxprs_in_params(equation.params)):
            largest = max(map(of, variables(equation.invars)), default=0)
            footprints.update(dict.fromkeys(equation.outvars, largest))
    return footprints


def _is_layer(equation: JaxprEqn) -> bool:
    """A convolution, but not a filter or a stencil, whose few further steps XLA runs faster."""
    if equation.primitive is conv_p:
        return type_of(equation.invars[1]).shape[-2:] != (1, 1)
    return equation.primitive in _CONVOLUTIONS


def _worth_fusing(
    function: Function, expressions: Expressions, footprints: dict[Var, int]
) -> list[Buffer]:
    """XLA is as fast on plain elementwise work, such as an optimiser's. It is slow where there are
    sums along some axes, and where work that follows a convolution is used more than once.
    """

    def region(buffer: Buffer) -> Var:
        return expressions.regions[buffer.summed or buffer.variable]

    buffers = [b for b in expressions.buffers.values() if b.is_sum or b.node.is_step]
    # XLA sums the likes of an outer product without ever storing it, and a loop might not.
    chosen = {
        region(b)
        for b in (*buffers, *expressions.reductions.values())
        if b.segments
        or (
            b.is_sum
            and type_of(b.variable).size > 1
            and _GROWTH * footprints.get(b.variable, 0) >= b.size
        )
    }
    chosen |= {
        expressions.regions[equation.outvars[0]]
        for equation in function.equations
        if (_is_layer(equation) or segments.broadcast_over(equation))
        and equation.outvars[0] in expressions.regions
    }
    chosen &= {region(b) for b in buffers if is_accelerated(function.producers[b.variable].ctx)}
    return [buffer for buffer in buffers if region(buffer) in chosen]


def _spreads(
    function: Function, loop: schedule.Loop, reads: list[Node]
) -> tuple[segments.Segments | None, dict[Node, tuple[Atom, views.View]]]:
    """The segments that the loop walks, and for each read that it can spread itself, the source."""
    walked, found = next((b.segments for b in loop.buffers if b.segments), None), {}
    for node in reads:
        spread = function.producers[node.source] if node.source and node.is_per_segment else None
        over = segments.broadcast_over(spread)
        view = over.by_segment(node.view) if over and walked in (None, over) else None
        if spread and view is not None:
            walked, found[node] = over, (spread.invars[0], view)
    return walked, found


def _holds_rows(buffer: Buffer) -> bool:
    width = buffer.node.width
    return bool(width) and buffer.view == rows.view_of(buffer.size // width, width)


def _view_into(buffer: Buffer) -> views.View:
    """From a node's index to that of the variable that stores it."""
    return buffer.view if buffer.is_sum else views.inverse(buffer.view)


def _call(
    function: Function, loop: schedule.Loop, stored: dict[Node, Buffer], devices: int
) -> _Fused:
    reads = [node for node in in_order(loop.body.inputs) if not node.is_constant]
    results: dict[tuple[Node, views.View, str], int] = {}
    outputs = []
    for buffer in loop.buffers:
        aval = type_of(buffer.variable)
        written = "float32" if buffer.is_sum or aval.dtype == bool else aval.dtype.name
        # The kernel rounds what it stores, so a step that only does that is left out.
        node = buffer.node
        if node in loop.body.steps and node.operation == ROUNDINGS.get(written):
            (node,) = node.inputs
        result = results.setdefault((node, buffer.view * buffer.is_sum, written), len(results))
        by_segment = buffer.segments and buffer.segments.by_segment(buffer.view)
        outputs.append(
            LoopOutput(result, buffer.view, buffer.is_sum, aval.shape, aval.dtype, by_segment)
        )
    roots, types = [node for node, *_ in results], tuple(dtype for *_, dtype in results)
    steps = schedule.body_of(roots, loop.body.inputs).steps
    program = program_of(reads, steps | loop.body.inputs.difference(reads), roots)
    operands = tuple(_view_into(stored[n]) if n.is_step else n.view for n in reads)
    sources: list[Atom] = [node.source or stored[node].variable for node in reads]
    how = (
        loop.buffers[0].size,
        program,
        operands,
        tuple(outputs),
        types,
        devices,
        max(loop.body.widths, default=0),
    )
    made = [buffer.variable for buffer in loop.buffers]
    walked, spreads = _spreads(function, loop, reads)
    if not walked:
        return _Fused(LoopCall(*how), sources, made)
    ways = [spreads.get(node, (source, None)) for node, source in zip(reads, sources, strict=True)]
    compute = RaggedLoopCall(*how, walked.rows, tuple(view for _, view in ways))
    return _Fused(compute, [*(source for source, _ in ways), walked.areas], made)


def _fits_the_kernel(loop: schedule.Loop) -> bool:
    reads = any(node.is_step or node.source for node in loop.body.inputs)
    return (
        reads
        and len(loop.body.widths) < 2
        and len(loop.body.inputs) + len(loop.body.steps) <= MAX_VALUES
    )


def _wastes_memory(fused: _Fused, footprints: dict[Var, int]) -> bool:
    """Whether it needs an array far larger than any that XLA would store, or only makes a copy."""
    call, sources = fused.call, list(variables(fused.inputs))
    if type(call) is not LoopCall:
        return False
    if not call.program.steps and call.largest_partial_array() == call.size:
        return True
    needed = max(call.largest_partial_array(), *(type_of(source).size for source in sources))
    anyway = [footprints.get(source, type_of(source).size) for source in sources]
    return needed > _MAX_COPIES * max(*anyway, *(type_of(v).size for v in fused.results))


def _is_slow_by_rows(call: LoopCall) -> bool:
    return bool(call.width) and (type(call) is not LoopCall or not call.suits_its_rows())


def _calls(function: Function, loops: list[schedule.Loop], devices: int) -> Iterator[_Fused]:
    stored: dict[Node, Buffer] = {}
    for loop in loops:
        yield _call(function, loop, stored, devices)
        # Of the variables that hold a node, the least rearranged is the one to read.
        for buffer in sorted(loop.buffers, key=lambda buffer: len(buffer.view)):
            if not buffer.is_sum or _holds_rows(buffer):
                stored.setdefault(buffer.node, buffer)


def _equations(
    function: Function, expressions: Expressions, loop: schedule.Loop
) -> Iterator[JaxprEqn]:
    """Those that make the loop's steps and sums."""
    steps = loop.body.steps | {buffer.node for buffer in loop.buffers if not buffer.is_sum}
    yield from (
        function.producers[v] for v, value in expressions.values.items() if value.node in steps
    )
    for summed in filter(None, (buffer.summed for buffer in loop.buffers)):
        for user in filter(None, function.users_of(summed)):
            if user.primitive.name == "reduce_sum" or segments.summed_over(user):
                yield user


def _record_declines(
    function: Function, expressions: Expressions, loops: list[schedule.Loop]
) -> None:
    fused = {node for loop in loops for node in (*loop.body.steps, *loop.body.inputs)}
    unfused = (v for v, value in expressions.values.items() if value.node not in fused)
    plain = "it has no sum and follows no convolution, so XLA fuses it as well"
    reasons = {function.producers[v]: plain for v in unfused} | expressions.declined
    for equation, reason in reasons.items():
        if equation.primitive.name in ELEMENTWISE:
            function.decline(FUSION, equation, reason)


def fuse(function: Function, devices: int) -> Function:
    """A loop that cannot run leaves its equations to XLA, and the others are planned again. They
    then read its values: computed a second way, those might round differently, and the gradient
    of a maximum compares them for equality.
    """
    footprints, left, apart = _footprints(function), set[JaxprEqn](), set[Var]()
    while True:
        expressions = Expressions(function, cost_model.MIN_LOOP, left, apart)
        loops = schedule.plan(expressions, _worth_fusing(function, expressions, footprints))
        recompute.move_to_backward_pass(function, expressions, loops)
        refused = [loop for loop in loops if not _fits_the_kernel(loop)]
        if not refused:
            found = list(_calls(function, loops, devices))
            pairs = zip(loops, found, strict=True)
            refused = [
                loop
                for loop, new in pairs
                if _is_slow_by_rows(new.call) or _wastes_memory(new, footprints)
            ]
            if not refused:
                _record_declines(function, expressions, loops)
                return function.replaced(
                    Match(function, function.producers[results[0]]).replace(
                        call, *inputs, results=results
                    )
                    for call, inputs, results in found
                )
        # First the refused loops are tried without their rows' sums.
        nodes = ancestors(buffer.node for loop in refused for buffer in loop.buffers)
        reductions = expressions.reductions.keys() & nodes
        if reductions:
            apart |= {v for v, row in expressions.row_values.items() if row.node in reductions}
            continue
        more = {
            equation for loop in refused for equation in _equations(function, expressions, loop)
        }
        assert not more <= left, "a loop has no equation of its own"
        left |= more
