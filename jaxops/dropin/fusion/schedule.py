"""Fusion scheduling: decides which results share a loop, and which are stored or recomputed."""

import collections
import dataclasses
from collections.abc import Iterable, Sequence

from scipy.cluster.hierarchy import DisjointSet

from jaxops._core.programs import ROUGH
from jaxops._core.programs import Operation as Op
from jaxops.dropin.fusion.expressions import Buffer, Expressions
from jaxops.dropin.fusion.nodes import Node, in_order

# Rough cycles for a vector. Writing costs more than it takes, so that close calls save memory.
_READ, _WRITE = 10, 24
_CYCLES = {Op.DIVIDE: 4, Op.SQRT: 5, Op.EXP: 8, Op.EXPM1: 8, Op.LOG: 14, Op.LOG1P: 20}
_CYCLES |= {Op.TANH: 12, Op.LOGISTIC: 12, Op.ERF: 20, Op.ERFC: 16}
_CYCLES |= {rough: _CYCLES[exact] * 2 // 3 for exact, rough in ROUGH.items()}
_LOOKAHEAD = 4  # the later loops that have a say in whether a value is stored


@dataclasses.dataclass
class Body:
    """What a loop computes, and what it takes from memory or as constants."""

    steps: set[Node]
    inputs: set[Node]

    @property
    def whole_inputs(self) -> set[Node]:
        return {
            node for node in self.inputs if (node.is_step and not node.width) or node.is_full_read
        }

    @property
    def widths(self) -> set[int]:
        """Of the rows that it reduces."""
        return {node.width for node in self.steps if node.width}

    @property
    def cost(self) -> int:
        arithmetic = sum(_CYCLES.get(node.operation, 1) for node in self.steps if node.operation)
        return arithmetic + _READ * len(self.whole_inputs)


@dataclasses.dataclass
class Loop:
    buffers: list[Buffer]
    body: Body


def body_of(roots: Iterable[Node], stored: set[Node]) -> Body:
    body, waiting = Body(set(), set()), list(roots)
    while waiting:
        node = waiting.pop()
        if not node.is_step or node in stored:
            body.inputs.add(node)
        elif node not in body.steps:
            body.steps.add(node)
            waiting += node.inputs
    return body


def _cheapest_body(buffers: Sequence[Buffer], stored: set[Node]) -> Body:
    """Reads what is stored, unless the loop's other inputs give it more cheaply."""
    roots = [buffer.node for buffer in buffers]
    best = body_of(roots, stored)
    for node in reversed(in_order(best.whole_inputs & stored)):
        if (trial := body_of(roots, stored - {node})).cost < best.cost:
            best, stored = trial, stored - {node}
    return best


def _groups(buffers: Sequence[Buffer]) -> list[list[Buffer]]:
    """Demands of one stage are independent, so those that read the same array share a loop."""
    together = DisjointSet(buffers)
    first_reader: dict[tuple[int, int, Node], Buffer] = {}
    for buffer in buffers:
        for node in (buffer.node, *body_of([buffer.node], set()).whole_inputs):
            key = buffer.node.stage, buffer.size, node
            together.merge(buffer, first_reader.setdefault(key, buffer))
    # A loop walks one list of segments.
    segments = {together[buffer]: buffer.segments for buffer in buffers if buffer.segments}
    groups = collections.defaultdict(list)
    for buffer in buffers:
        groups[together[buffer], buffer.segments or segments.get(together[buffer])].append(buffer)
    return sorted(groups.values(), key=lambda group: group[0].node.stage)


class _Scheduler:
    def __init__(self, expressions: Expressions, groups: list[list[Buffer]]) -> None:
        self.expressions, self.groups = expressions, groups
        self.first_writer: dict[Node, int] = {}  # the first loop that stores it
        self.readers: dict[Node, list[int]] = collections.defaultdict(list)
        self.steps: list[set[Node]] = []
        for index, group in enumerate(groups):
            self.steps.append(body_of((buffer.node for buffer in group), set()).steps)
            for node in self.steps[index]:
                self.readers[node].append(index)
            for buffer in group:
                if buffer.node in (expressions.reductions if buffer.is_sum else expressions.names):
                    self.first_writer.setdefault(buffer.node, index)

    def body(self, index: int, *also_stored: Node) -> Body:
        stored = {node for node in self.steps[index] if self.first_writer.get(node, index) < index}
        return _cheapest_body(self.groups[index], stored.union(also_stored))

    def gain(self, index: int, node: Node) -> int:
        later = [other for other in self.readers[node] if other > index][:_LOOKAHEAD]
        return sum(self.body(i).cost - self.body(i, node).cost for i in later) - _WRITE

    def loop(self, index: int) -> Loop:
        body, buffers = self.body(index), list(self.groups[index])
        for node in reversed(in_order(body.steps)):
            # A row's sum is small, so later loops always read it.
            reduction = self.expressions.reductions.get(node)
            if reduction and self.readers[node][-1] > index and node not in self.first_writer:
                self.first_writer[node] = index
                buffers.append(reduction)
            escapes = any(user not in body.steps for user in node.users) or len(node.users) < 2
            if node in self.first_writer or node not in self.expressions.names or not escapes:
                continue
            variable = self.expressions.names[node]
            if self.expressions.values[variable].order and self.gain(index, node) > 0:
                self.first_writer[node] = index
                buffers.append(Buffer(variable, node, self.expressions.order_of(variable)))
        return Loop(buffers, body)


def plan(expressions: Expressions, buffers: Sequence[Buffer]) -> list[Loop]:
    """A loop reads only what earlier ones store."""
    scheduler = _Scheduler(expressions, _groups(buffers))
    return [scheduler.loop(index) for index in range(len(scheduler.groups))]
