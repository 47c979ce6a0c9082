"""Writes a region's variables as a loop's nodes, and chooses how masks and biases are read.

A large mask or bias is computed in the loop if that reads less memory. A causal mask, which only
compares positions, then never exists.
"""

import functools
import math
from collections.abc import Callable, Container

import jax.numpy as jnp

from jaxops._core.checks import NARROW_TYPES, WIDENING_TYPES
from jaxops._core.programs import Operation as Op
from jaxops._graph import moves, views
from jaxops._graph.atoms import arrays_of, is_static, scalar
from jaxops._graph.views import View
from jaxops._jax.core import Atom, JaxprEqn, Literal, Var, type_of
from jaxops.dropin.attention.products import Array
from jaxops.dropin.attention.region import Region, move_of, operand_views
from jaxops.dropin.fusion import elementwise, rounding, rows, simplify
from jaxops.dropin.fusion.nodes import Node, Nodes

_LEAST_BYTES = 1 << 18  # XLA makes a smaller mask once, and all heads share it
_EXACT = 1 << 24  # float32 holds every integer up to here
_DEEPEST = 24
# A bound on an integer's magnitude, from its operands' bounds.
_BOUNDS: dict[str, Callable[[list[float]], float]] = {"add": sum, "sub": sum, "mul": math.prod}
_BOUNDS |= dict.fromkeys(("neg", "abs", "min", "max", "select_n", "convert_element_type"), max)


class Positions(Array):
    """Reads `arange(size)` in place of the iota `atom`."""


class Translation:
    """
    Attributes:
      sums: each source as the loop's input.
      of: each of the region's variables as a node.
      reads: the arrays that the nodes read, other than the sources.
    """

    def __init__(self, region: Region, written: Container[Var]) -> None:
        """Loops make the `written` variables, so what went before those is gone."""
        self._function, self._written = region.function, written
        self._least_size = region.space.rows * region.space.columns
        self._bound, self._bytes = functools.cache(self._bound_of), functools.cache(self._bytes_of)
        self.nodes = Nodes(())
        self.reads: dict[Node, Array] = {}
        self._compared = self._function.analysis(rounding.compared)
        # A product's sums are float32, whatever its variable's type.
        wide = {v: Var(type_of(v).update(dtype=jnp.dtype("float32"))) for v in region.sources}
        self.sums = {v: self.nodes.read(wide[v], (), 0) for v in region.sources}
        self.of = {v: self._as_compared(v, node) for v, node in self.sums.items()}
        for variable, view in region.views.items():
            if variable in region.sources:
                continue
            equation = self._function.producers[variable]
            if (onwards := operand_views(equation)) is None:
                (operand,) = (self.of[a] for a in equation.invars if isinstance(a, Var))
                operation = rows.OPERATIONS[equation.primitive.name]
                reduced = self.nodes.reduction(operation, operand, region.space.columns)
                self.of[variable] = self._as_compared(variable, reduced)
                continue
            inputs = [
                self.of[atom]
                if isinstance(atom, Var) and atom in region.views
                else self._other(atom, views.compose(view, to) or ())
                for atom, to in zip(equation.invars, onwards, strict=False)
            ]
            by_row = (self.of[v] for v in self.of if not region.is_full(v))
            if (
                equation.primitive.name == "div"
                and region.is_full(variable)
                and inputs[1] in by_row
                and variable not in self._compared
            ):
                # As XLA does, it divides once for each row.
                share = self.nodes.step(Op.DIVIDE, self.nodes.constant(1), inputs[1])
                self.of[variable] = self.nodes.step(Op.MULTIPLY, inputs[0], share)
            else:
                self.of[variable] = self._step(equation, inputs)

    def _as_compared(self, variable: Var, node: Node) -> Node:
        """Every loop computes all of its scores' steps afresh, so no others need rounding."""
        if variable not in self._compared:
            return node
        return self.nodes.rounded(node, type_of(variable).dtype)

    def _step(self, equation: JaxprEqn, inputs: list[Node]) -> Node:
        if move_of(equation) is not None:
            return inputs[0]
        node = simplify.step_of(self.nodes, equation, inputs, self._function)
        is_from_integers = jnp.issubdtype(type_of(equation.invars[0]).dtype, jnp.integer)
        if is_from_integers and type_of(equation.outvars[0]).dtype in WIDENING_TYPES:
            node = self.nodes.step(Op.ADD, node, self.nodes.constant(0))  # no integer is -0
        return self._as_compared(equation.outvars[0], node)

    def _bound_of(self, variable: Var, depth: int) -> float:
        """On an integer array's magnitudes, if it follows from positions alone."""
        maker = self._function.producer_of(variable)
        if not maker or not is_static(*arrays_of(maker)) or depth > _DEEPEST:
            return math.inf
        if maker.primitive.name == "iota":
            bound = maker.params["shape"][maker.params["dimension"]]
        elif maker.primitive.name in _BOUNDS or moves.view_of(maker) is not None:
            operands = maker.invars[maker.primitive.name == "select_n" :]
            combine = _BOUNDS.get(maker.primitive.name, max)
            bound = combine([max(self._integer_bound(atom, depth + 1), 1) for atom in operands])
        else:
            return math.inf
        return bound if bound <= _EXACT else math.inf

    def _integer_bound(self, atom: Atom, depth: int = 0) -> float:
        if type_of(atom).dtype not in (jnp.int32, jnp.int64):
            return math.inf
        if isinstance(atom, Var):
            return self._bound(atom, depth)
        return math.inf if scalar(atom) is None else abs(scalar(atom))

    def _is_exact_as_float(self, atom: Atom) -> bool:
        return type_of(atom).dtype in elementwise.TYPES or self._integer_bound(atom) <= _EXACT

    def _bytes_of(self, variable: Var, depth: int) -> tuple[int, bool]:
        """The least memory from which a loop can have it, and whether that is its operands'."""
        own, maker = type_of(variable), self._function.producer_of(variable)
        stored = own.size * own.dtype.itemsize
        if not maker or variable in self._written:
            return stored, False
        if len(maker.outvars) != 1 or not is_static(*arrays_of(maker)):
            return stored, False
        if maker.primitive.name == "iota":
            return 0, False
        is_move = moves.view_of(maker) is not None
        is_large = stored >= _LEAST_BYTES and own.size >= self._least_size
        is_computed = (
            is_large
            and elementwise.is_elementwise(maker)
            and all(map(self._is_exact_as_float, arrays_of(maker)))
        )
        if depth > _DEEPEST or not (is_move or is_computed):
            return stored, False
        operands = sum(
            self._bytes(atom, depth + 1)[0] if isinstance(atom, Var) else type_of(atom).size
            for atom in maker.invars
        )
        return (operands, True) if is_move or operands < stored else (stored, False)

    def _other(self, atom: Atom, view: View, depth: int = 0) -> Node:
        """An operand that does not come from the scores."""
        if isinstance(atom, Literal) and not type_of(atom).shape:
            return self.nodes.constant(atom.val)
        maker, array = self._function.producer_of(atom), Array(atom, view)
        if maker and isinstance(atom, Var) and self._bytes(atom, depth)[1]:
            onwards = [views.compose(view, to) for to in operand_views(maker) or ()]
            if None not in onwards:
                pairs = zip(maker.invars, onwards, strict=True)
                return self._step(maker, [self._other(a, to or (), depth + 1) for a, to in pairs])
        if maker and maker.primitive.name == "iota" and type_of(atom).dtype not in NARROW_TYPES:
            shape, axis = maker.params["shape"], maker.params["dimension"]
            along = views.compose(view, views.of_axes(shape, [shape[axis]], [axis]))
            array = array if along is None else Positions(atom, along)
        # An array that is a literal has no name to share.
        node = self.nodes.read(atom if isinstance(atom, Var) else Var(atom.aval), view, 0)
        self.reads[node] = array
        return node
