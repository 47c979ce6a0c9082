"""The nodes of an elementwise expression, which all run over the same flat index."""

import dataclasses
import functools
from collections.abc import Container, Hashable, Iterable, Sequence

import numpy as np

from jaxops._core.programs import ROUNDINGS, Operation, Program
from jaxops._graph import views
from jaxops._graph.views import View
from jaxops._jax.core import Var, type_of

# These give one of their inputs from this one on, or its negative.
_PICKING = {Operation.WHERE: 1, Operation.WHERE_LESS: 2, Operation.NEGATIVE: 0, Operation.ABS: 0}
_PICKING |= dict.fromkeys((Operation.MAXIMUM, Operation.MINIMUM, Operation.ROW_MAX), 0)
_COMPARISONS = Operation.LESS, Operation.LESS_EQUAL, Operation.EQUAL, Operation.NOT_EQUAL


@dataclasses.dataclass(eq=False, repr=False)
class Node:
    """A step, a read of `source` through `view`, or the constant with these `bits`.

    Attributes:
      number: rises from inputs to users.
      stage: how many loops must run, one after another, before this can be computed.
      depth: the longest chain of steps in it.
      is_per_segment: whether the source only repeats each segment's row, and need not be stored.
      width: the length of the rows, if the step reduces each.
    """

    number: int
    operation: Operation | None = None
    inputs: tuple["Node", ...] = ()
    source: Var | None = None
    view: View = ()
    bits: int = 0
    stage: int = 0
    depth: int = 0
    is_per_segment: bool = False
    width: int = 0
    users: list["Node"] = dataclasses.field(default_factory=list)

    @property
    def is_step(self) -> bool:
        return self.operation is not None

    @property
    def is_constant(self) -> bool:
        return self.operation is None and self.source is None

    @property
    def value(self) -> float:
        """Of a constant."""
        return float(np.int32(self.bits).view(np.float32))

    @functools.cached_property
    def narrow_types(self) -> set[str]:
        """The 16-bit types that hold each of its values exactly."""
        if self.source is not None:
            dtype = type_of(self.source).dtype.name
            return {name for name in ROUNDINGS if dtype in (name, "bool")}
        if self.operation is None:
            with np.errstate(all="ignore"):
                return {
                    n for n in ROUNDINGS if float(np.float32(self.value).astype(n)) == self.value
                }
        if self.operation in _PICKING:
            return set.intersection(
                *(n.narrow_types for n in self.inputs[_PICKING[self.operation] :])
            )
        return {n for n, op in ROUNDINGS.items() if self.operation in (op, *_COMPARISONS)}

    @functools.cached_property
    def some_full_reads(self) -> frozenset["Node"]:
        """Up to two of the whole arrays that it comes from."""
        found = {self} if self.is_full_read else {r for n in self.inputs for r in n.some_full_reads}
        return frozenset(in_order(found)[:2])

    def fits(self, dtype: np.dtype) -> bool:
        return dtype.name not in ROUNDINGS or dtype.name in self.narrow_types

    @property
    def is_full_read(self) -> bool:
        return self.source is not None and not (self.is_per_segment or views.broadcasts(self.view))


def in_order(nodes: Iterable[Node]) -> list[Node]:
    """Inputs come before their users."""
    return sorted(nodes, key=lambda node: node.number)


def ancestors(ends: Iterable[Node]) -> list[Node]:
    """With the ends themselves, in order."""
    found, waiting = set(), list(ends)
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += node.inputs
    return in_order(found)


def program_of(inputs: Sequence[Node], others: Iterable[Node], outputs: Iterable[Node]) -> Program:
    """`others` are its constants and its steps."""
    others = in_order(others)
    constants = [node for node in others if node.is_constant]
    steps = [(node, node.operation) for node in others if node.operation is not None]
    number = {node: i for i, node in enumerate((*inputs, *constants, *dict(steps)))}
    return Program(
        tuple(node.bits for node in constants),
        tuple((operation, tuple(number[n] for n in node.inputs)) for node, operation in steps),
        tuple(number[node] for node in outputs),
    )


def _ordered(operation: Operation, inputs: tuple[Node, ...]) -> tuple[Node, ...]:
    commutes = operation in (Operation.ADD, Operation.MULTIPLY)
    return tuple(in_order(inputs)) if commutes else inputs


class Nodes:
    """Makes each distinct node once."""

    def __init__(self, spreads: Container[Var]) -> None:
        self._spreads = spreads
        self._made: dict[Hashable, Node] = {}
        self.reads: dict[Var, list[Node]] = {}

    def constant(self, value: float) -> Node:
        bits = int(np.float32(value).view(np.int32))
        return self._made.setdefault(bits, Node(len(self._made), bits=bits))

    def read(self, source: Var, view: View, stage: int) -> Node:
        if (source, view) not in self._made:
            node = Node(len(self._made), source=source, view=view, stage=stage)
            node.is_per_segment = source in self._spreads
            self._made[source, view] = node
            self.reads.setdefault(source, []).append(node)
        return self._made[source, view]

    def find(self, operation: Operation, *inputs: Node) -> Node | None:
        """The step, if it has been made."""
        found = self._made.get((operation, _ordered(operation, inputs)))
        if found is None and operation in (Operation.MAXIMUM, Operation.MINIMUM):
            return self._made.get((operation, inputs[::-1]))
        return found

    def step(self, operation: Operation, *inputs: Node) -> Node:
        inputs = _ordered(operation, inputs)
        if (operation, inputs) not in self._made:
            stage, depth = max(n.stage for n in inputs), 1 + max(n.depth for n in inputs)
            node = Node(len(self._made), operation, inputs, stage=stage, depth=depth)
            self._made[operation, inputs] = node
            for used in set(inputs):
                used.users.append(node)
        return self._made[operation, inputs]

    def rounded(self, node: Node, dtype: np.dtype) -> Node:
        """The node's values as an array of `dtype` would hold them."""
        if node.fits(dtype):
            return node
        if node.is_constant:
            with np.errstate(all="ignore"):
                return self.constant(float(np.float32(node.value).astype(dtype)))
        return self.step(ROUNDINGS[dtype.name], node)

    def reduction(self, operation: Operation, node: Node, width: int) -> Node:
        if (operation, node, width) not in self._made:
            made = Node(len(self._made), operation, (node,), stage=node.stage, width=width)
            made.depth = node.depth + 1
            self._made[operation, node, width] = made
            node.users.append(made)
        return self._made[operation, node, width]

    def through(self, view: View, root: Node) -> Node | None:
        """The expression whose value i is `root`'s value `view(i)`, if views can say that."""
        moved: dict[Node, Node | None] = {}

        def move(node: Node) -> Node | None:
            if node.source is not None:
                composed = views.compose(view, node.view)
                return None if composed is None else self.read(node.source, composed, node.stage)
            if node.operation is None:
                return node
            if node.width:
                return node if view == views.identity(views.size_of(view)) else None
            if node not in moved:
                inputs = list(filter(None, map(move, node.inputs)))
                whole = len(inputs) == len(node.inputs)
                moved[node] = self.step(node.operation, *inputs) if whole else None
            return moved[node]

        return move(root)
