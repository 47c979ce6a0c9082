"""Reads a function's large arrays as elementwise expressions, and finds which of them must be
stored.

Reshapes, transposes and broadcasts cost nothing here: an expression runs over the memory of the
first whole array that it reads, and each variable has a view into that order.
"""

import dataclasses
import math
from collections.abc import Container
from typing import NamedTuple

from scipy.cluster.hierarchy import DisjointSet

from jaxops._core import checks
from jaxops._core.programs import Operation
from jaxops._graph import moves, views
from jaxops._graph.atoms import arrays_of, is_static, variables
from jaxops._graph.function import Function
from jaxops._graph.rewriting import Declined, require
from jaxops._graph.views import View
from jaxops._jax.core import Atom, JaxprEqn, Literal, Var, type_of
from jaxops.dropin import cost_model
from jaxops.dropin.fusion import elementwise, rounding, rows, segments, simplify
from jaxops.dropin.fusion.nodes import Node, Nodes
from jaxops.dropin.fusion.segments import Segments

_NO_LOOP = "no fused loop can compute it"
_DEEPEST = 128  # a longer chain is stored part of the way


class Expression(NamedTuple):
    """`order` takes the variable's flat index to the node's. It is None if the expression reads no
    whole array: the two are then the same, but another order would do as well.
    """

    node: Node
    order: View | None


class RowValue(NamedTuple):
    """The node repeats each of the variable's values `width` times."""

    node: Node
    width: int
    reduced: Var  # an array whose rows it comes from


@dataclasses.dataclass(frozen=True)
class Buffer:
    """A variable that must exist in memory: a node's values, or their sums.

    For a sum, `view` takes the node's index to the variable's. Otherwise it is the other way round.
    """

    variable: Var
    node: Node
    view: View
    summed: Var | None = None  # for a sum, the variable that has the node's values
    segments: Segments | None = None  # if it has each segment's sums; `view` then leads to `summed`

    @property
    def is_sum(self) -> bool:
        return self.summed is not None

    @property
    def size(self) -> int:
        return views.size_of(self.view)


def _check_types(equation: JaxprEqn) -> None:
    require(len(equation.outvars) == 1 and is_static(*arrays_of(equation)), _NO_LOOP)
    for dtype in (type_of(atom).dtype for atom in arrays_of(equation)):
        if dtype not in elementwise.TYPES:
            raise Declined(f"fused loops do not take {dtype}")
    # A literal that is a whole array is neither a constant nor a variable to read.
    require(all(isinstance(a, Var) or not type_of(a).shape for a in equation.invars), _NO_LOOP)


def _onwards(equation: JaxprEqn) -> View | None:
    """From the operand's index to the result's, for a sum, a widening, or a move that repeats
    nothing.
    """
    if moves.widens(equation) and is_static(*equation.outvars):
        return views.identity(type_of(equation.outvars[0]).size)
    if equation.primitive.name != "reduce_sum":
        view = moves.permutation_of(equation)
        return None if view is None else views.inverse(view)
    return rows.onto_result(equation)


class Expressions:
    """
    Attributes:
      values: the variables that are expressions.
      row_values: the variables that have a value for each of a node's rows, with their length.
      reductions: for a node that reduces rows, the buffer that would store it.
      names: for a node, the first variable that has its values, and could store them exactly.
      buffers: in the order of the equations that make them.
      regions: joins the variables that one loop could compute together.
      declined: why each of the other equations is not an expression.
    """

    def __init__(
        self,
        function: Function,
        min_size: int,
        left: Container[JaxprEqn] = (),
        apart: Container[Var] = (),
        rounds: bool = True,
    ) -> None:
        """Smaller arrays than `min_size`, and the `left` equations, stay XLA's. The rows' sums and
        maxima that are `apart` do not share a loop with their uses. Unless it `rounds`, only
        casts do, which leaves formulas as they were written.
        """
        self._rounds = rounds
        self._left, self._apart, self._min_size = left, apart, min_size
        self._spread_sizes = function.analysis(rows.spread_sizes)
        self.row_values: dict[Var, RowValue] = {}
        self.reductions: dict[Node, Buffer] = {}
        self.declined: dict[JaxprEqn, str] = {}
        self.nodes = Nodes(
            {e.outvars[0] for e in function.equations if segments.broadcast_over(e) is not None}
        )
        self.values: dict[Var, Expression] = {}
        self.names: dict[Node, Var] = {}
        self.buffers: dict[Var, Buffer] = {}
        self.regions = DisjointSet()
        self._function = function
        self._ready: dict[Var, int] = {}  # the first stage that can read it from memory
        self._covered: set[JaxprEqn] = set()  # by an earlier sum
        last_effect = 0
        for equation in function.equations:
            try:
                self._absorb(equation)
            except Declined as reason:
                self.declined[equation] = str(reason)
                stage = max(map(self._in_memory, equation.invars), default=0)
                if equation.effects:
                    stage = last_effect = max(stage, last_effect)
                self._ready.update(dict.fromkeys(equation.outvars, stage))
        for result in function.results:
            self._in_memory(result)

    def order_of(self, variable: Var) -> View:
        return self.values[variable].order or views.identity(type_of(variable).size)

    def stage_of(self, variable: Var) -> int:
        """The first stage that can read a variable which no loop makes."""
        return self._ready[variable]

    def _is_large(self, atom: Atom) -> bool:
        return self._min_size <= type_of(atom).size <= checks.MAX_EXTENT

    def _in_memory(self, atom: Atom) -> int:
        if isinstance(atom, Literal):
            return 0
        if atom in self.values:
            node = self.values[atom].node
            node = self.nodes.rounded(node, type_of(atom).dtype) if self._rounds else node
            self.buffers.setdefault(atom, Buffer(atom, node, self.order_of(atom)))
            return node.stage + node.is_step
        if atom in self.row_values:
            return self.buffers.setdefault(atom, self._row_buffer(atom)).node.stage + 1
        return self._ready.get(atom, 0)

    def _row_buffer(self, variable: Var) -> Buffer:
        """A loop writes one value for each row if it is a reduction, which a maximum makes it."""
        node, width, reduced = self.row_values[variable]
        kept = node if node.width else self.nodes.reduction(Operation.ROW_MAX, node, width)
        return Buffer(variable, kept, rows.view_of(type_of(variable).size, width), reduced)

    def _read(self, atom: Atom, view: View) -> Node:
        """`atom`'s values from memory, where `view` gives its index."""
        if isinstance(atom, Var) and (row := self.row_values.get(atom)):
            if view == rows.view_of(type_of(atom).size, row.width):
                return row.node
        elif not self._is_large(atom):  # so that equal reads are one node
            atom = moves.before_reshapes(self._function, atom, self.buffers)
        if isinstance(atom, Literal):
            return self.nodes.constant(atom.val)
        value = self.values.get(atom)
        if value and not value.node.is_step:
            composed = views.compose(view, self.order_of(atom))
            if composed is not None and (node := self.nodes.through(composed, value.node)):
                return node
        return self.nodes.read(atom, view, self._in_memory(atom))

    def _value(self, atom: Atom, shape: tuple[int, ...]) -> Expression:
        """`atom`, broadcast as an elementwise equation does."""
        whole = views.identity(math.prod(shape))
        if type_of(atom).shape != shape:
            view = views.of_axes(shape, type_of(atom).shape, range(type_of(atom).ndim))
            return Expression(self._read(atom, view), None)
        if atom in self.values and self.values[atom].node.depth < _DEEPEST:
            return self.values[atom]
        order = self.order_of(atom) if atom in self.values else whole
        return Expression(self._read(atom, views.inverse(order)), order)

    def _in_order(self, atom: Atom, value: Expression, order: View | None) -> Node | None:
        if order is None or value.order == order:
            return value.node
        if value.order is None:
            same = order == views.identity(views.size_of(order))
            return value.node if same else self.nodes.through(views.inverse(order), value.node)
        return self._read(atom, views.inverse(order))

    def _elementwise(self, equation: JaxprEqn) -> Expression | None:
        values = [self._value(atom, type_of(equation.outvars[0]).shape) for atom in equation.invars]
        order = next(filter(None, (value.order for value in values)), None)
        moved = map(self._in_order, equation.invars, values, [order] * len(values))
        inputs = list(filter(None, moved))
        if len(inputs) < len(values):
            return None
        is_skipped = self._rounds and rounding.casts_a_cotangent(self._function, equation)
        node = inputs[0] if is_skipped else self._step(equation, inputs)
        (result,) = equation.outvars
        if self._rounds and rounding.is_narrow(result):
            is_compared = result in self._function.analysis(rounding.compared)
            if is_compared or rounding.may_be_stored(self._function, result, node):
                node = self.nodes.rounded(node, type_of(result).dtype)
        return Expression(node, order)

    def _step(self, equation: JaxprEqn, inputs: list[Node]) -> Node:
        return simplify.step_of(self.nodes, equation, inputs, self._function, not self._rounds)

    def _rearranged(self, atom: Atom, view: View) -> Expression | None:
        if views.broadcasts(view):
            return Expression(self._read(atom, view), None)
        node, order = self._value(atom, type_of(atom).shape)
        if order is not None:
            composed = views.compose(view, order)
            return None if composed is None else Expression(node, composed)
        moved = self.nodes.through(view, node)
        return Expression(moved, None) if moved else None

    def _further_sums(self, variable: Var, view: View) -> tuple[Var, View]:
        """Joins a sum with the later ones that alone use it, as `vmap` leaves them."""
        furthest = variable, view
        for user in self._function.sole_users(variable):
            onwards = _onwards(user)
            if onwards is None or (composed := views.compose(view, onwards)) is None:
                break
            variable, view = user.outvars[0], composed
            if user.primitive.name == "reduce_sum" or moves.widens(user):
                furthest = variable, view
        return furthest

    def _sum(self, equation: JaxprEqn) -> None:
        (atom,), (result,) = equation.invars, equation.outvars
        node, order = self._value(atom, type_of(atom).shape)
        view = order and views.compose(views.inverse(order), _onwards(equation) or ())
        if not view or isinstance(atom, Literal):
            raise Declined(_NO_LOOP)
        total, view = self._further_sums(result, view)
        self.buffers[total] = Buffer(total, node, view, summed=atom)
        self._ready[total] = node.stage + 1
        self.regions.add(atom)
        while total is not result:
            self._covered.add(self._function.producers[total])
            (total,) = variables(self._function.producers[total].invars)

    def _sum_segments(self, equation: JaxprEqn, over: Segments) -> None:
        atom, (result,) = equation.invars[0], equation.outvars
        # Areas that waited for a loop might have to wait for this one.
        if isinstance(atom, Literal) or not self._is_large(atom) or self._in_memory(over.areas):
            raise Declined(_NO_LOOP)
        node, order = self._value(atom, type_of(atom).shape)
        if not order or over.by_segment(views.inverse(order)) is None:
            raise Declined(_NO_LOOP)
        self.buffers[result] = Buffer(result, node, views.inverse(order), atom, over)
        self._ready[result] = node.stage + 1
        self.regions.add(atom)

    def _reduce_rows(self, equation: JaxprEqn, width: int) -> RowValue | None:
        (atom,), (result,) = equation.invars, equation.outvars
        size = type_of(atom).size
        is_used_again = size in self._spread_sizes[result] and result not in self._apart
        if not is_used_again or not self._is_large(atom) or isinstance(atom, Literal):
            return None
        node, order = self._value(atom, type_of(atom).shape)
        if order != views.identity(size) or type_of(atom).dtype == bool:
            return None
        self.regions.add(atom)
        operation = rows.OPERATIONS[equation.primitive.name]
        node = self.nodes.reduction(operation, node, width)
        # Later loops may read it from its variable, so it is rounded, and made a reduction again.
        if not node.fits(dtype := type_of(result).dtype):
            node = self.nodes.reduction(Operation.ROW_MAX, self.nodes.rounded(node, dtype), width)
        return RowValue(node, width, atom)

    def _from_row_values(self, equation: JaxprEqn) -> RowValue | None:
        """For work on each row's value, on its way back to the row."""
        (result,), count = equation.outvars, type_of(equation.outvars[0]).size
        known = [self.row_values[v] for v in variables(equation.invars) if v in self.row_values]
        if not known or count * known[0].width not in self._spread_sizes[result]:
            return None
        first, shape = known[0], type_of(result).shape
        if type_of(first.reduced).size != count * first.width:
            return None
        if moves.keeps_order(equation):
            return first
        if not elementwise.is_elementwise(equation) or max(r.node.depth for r in known) >= _DEEPEST:
            return None
        for row in known:
            self.regions.merge(first.reduced, row.reduced)

        def along_rows(atom: Atom) -> Node:
            own = type_of(atom).shape
            view = views.of_axes(shape, own, range(len(own)))
            return self._read(atom, views.merged([*view, (first.width, 0)]))

        node = self._step(equation, list(map(along_rows, equation.invars)))
        return first._replace(node=self.nodes.rounded(node, type_of(result).dtype))

    def _absorb_rows(self, equation: JaxprEqn) -> bool:
        (result,), width = equation.outvars, rows.reduced_width(equation)
        row = self._reduce_rows(equation, width) if width else self._from_row_values(equation)
        if row:
            self.row_values[result] = row
            if width:
                self.reductions.setdefault(row.node, self._row_buffer(result))
        return bool(row)

    def _absorb(self, equation: JaxprEqn) -> None:
        """Takes the equation into the expressions, or declines."""
        if equation in self._covered:
            return None
        require(equation not in self._left, "its loop would be too long, or waste memory")
        if over := segments.summed_over(equation):
            return self._sum_segments(equation, over)
        _check_types(equation)
        if self._absorb_rows(equation):
            return None
        result, view = equation.outvars[0], moves.view_of(equation)
        if view is None and equation.primitive.name == "reduce_sum":
            require(self._is_large(equation.invars[0]), cost_model.TOO_SMALL)
            return self._sum(equation)
        require(self._is_large(result), cost_model.TOO_SMALL)
        if view is not None:
            value = self._rearranged(equation.invars[0], view)
        else:
            value = self._elementwise(equation) if elementwise.is_elementwise(equation) else None
        if value is None:
            raise Declined(_NO_LOOP)
        self.values[result] = value
        if value.node.fits(type_of(result).dtype) or not self._rounds:
            self.names.setdefault(value.node, result)
        self.regions.add(result)
        for atom in variables(equation.invars):
            if type_of(atom).size == type_of(result).size:
                self.regions.add(atom)
                self.regions.merge(result, atom)
            if atom in self.row_values:
                self.regions.merge(result, self.row_values[atom].reduced)
