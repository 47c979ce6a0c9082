"""Follows a product's scores through elementwise work and sums along rows, to the products that use
them. It knows no formula: whatever the model does to its scores, forward and backward, is taken.
"""

import heapq
from collections.abc import Container, Iterator

from jaxops._graph import moves, views
from jaxops._graph.atoms import arrays_of, is_static, variables
from jaxops._graph.function import Function
from jaxops._graph.rewriting import Declined
from jaxops._graph.tagging import is_accelerated
from jaxops._graph.views import View
from jaxops._jax.core import Atom, JaxprEqn, Var, type_of
from jaxops.dropin.attention.products import Array, Sink, Source, Space, as_sink, as_source
from jaxops.dropin.fusion import elementwise, rows
from jaxops.dropin.rules import products
from jaxops.primitives.padded_view import fill_padding_p

# Each loop computes its sources again, so scores that pass from layer to layer are stored.
_MOST_SOURCES = 4
_DEEPEST_SOURCE = 512


def is_product(equation: JaxprEqn) -> bool:
    """One that the kernel can run."""
    if equation.primitive.name != "dot_general" or not is_accelerated(equation.ctx):
        return False
    try:
        products.check_types(equation)
        products.check_precision(equation)
    except Declined:
        return False
    return True


def _has_loop_types(equation: JaxprEqn) -> bool:
    arrays = equation.outvars if equation.primitive is fill_padding_p else arrays_of(equation)
    is_plain = len(equation.outvars) == 1 and not equation.effects and is_static(*arrays)
    return is_plain and all(type_of(atom).dtype in elementwise.TYPES for atom in arrays)


def move_of(equation: JaxprEqn) -> View | None:
    """To a loop that leaves the padding out, filling it is a move too; see `ragged.py`."""
    if equation.primitive is fill_padding_p:
        return views.identity(type_of(equation.outvars[0]).size)
    return moves.view_of(equation)


def is_made_by(function: Function, atom: Atom, primitive: str) -> bool:
    """But for moves."""
    while (maker := function.producer_of(atom)) and move_of(maker) is not None:
        atom = maker.invars[0]
    return bool(function.producer_of(atom, primitive))


def operand_views(equation: JaxprEqn) -> list[View] | None:
    """From the result's index to each operand's, for a move or an elementwise equation."""
    if (move := move_of(equation)) is not None:
        return [move]
    if not elementwise.is_elementwise(equation):
        return None
    shape, operands = type_of(equation.outvars[0]).shape, map(type_of, equation.invars)
    return [views.of_axes(shape, each.shape, range(each.ndim)) for each in operands]


class Region:
    """
    Attributes:
      views: the variables that a loop can compute: scores, and values for each row of them.
      sources: those of them that products make.
      sinks: the products and sums that use them.
    """

    def __init__(
        self,
        function: Function,
        seed: JaxprEqn,
        view: View,
        space: Space,
        taken: Container[JaxprEqn],
    ) -> None:
        self.function, self.space, self._taken = function, space, taken
        self.sources: dict[Var, Source] = {}
        self.sinks: dict[JaxprEqn, Sink] = {}
        self.views: dict[Var, View] = {}
        self._seeds: dict[Var, View] = {}
        self._add_source(seed, view)
        while self._grow():
            pass
        self._drop_unneeded()

    @property
    def equations(self) -> list[JaxprEqn]:
        return [*(self.function.producers[v] for v in self.views), *self.sinks]

    def has(self, atom: Atom) -> bool:
        return isinstance(atom, Var) and atom in self.views

    def is_full(self, atom: Atom) -> bool:
        return type_of(atom).size == self.space.size

    def _add_source(self, product: JaxprEqn, view: View) -> bool:
        source = as_source(product, view, self.space) if is_product(product) else None
        if not source or source.by_row.width > _DEEPEST_SOURCE or len(self._seeds) >= _MOST_SOURCES:
            return False
        self.sources[product.outvars[0]], self._seeds[product.outvars[0]] = source, view
        return True

    def _behind(self, atom: Atom, view: View) -> Iterator[tuple[JaxprEqn, View]]:
        """The products from which elementwise work makes this array of the scores' size."""
        waiting, seen = [(atom, view)], set()
        while waiting:
            atom, view = waiting.pop()
            maker = self.function.producer_of(atom)
            if not maker or maker in seen or maker in self._taken or self.has(atom):
                continue
            seen.add(maker)
            if maker.primitive.name == "dot_general":
                yield maker, view
            elif _has_loop_types(maker) and (onwards := operand_views(maker)):
                for operand, own in zip(maker.invars, onwards, strict=False):
                    if self.is_full(operand) and (composed := views.compose(view, own)):
                        waiting.append((operand, composed))

    def _result_view(self, operand: Var, to_operand: View) -> View | None:
        """A value for each row may be spread along the columns."""
        view = self.views[operand]
        placed = list(zip(to_operand, views.cuts(to_operand), strict=True))
        if not views.broadcasts(to_operand):
            return views.compose(view, views.inverse(to_operand))
        spread = tuple((size, place) for (size, stride), place in placed if not stride)
        if self.is_full(operand) or views.size_of(spread) != self.space.columns:
            return None
        kept = sorted(((stride, size, place) for (size, stride), place in placed if stride))
        starts = views.compose(view, views.merged(digit[1:] for digit in reversed(kept)))
        outer = starts and views.between(starts, self.space.columns, self.space.size)
        return views.merged([*outer, *spread]) if outer else None

    def _take_elementwise(self, equation: JaxprEqn, onwards: list[View]) -> bool:
        """Says whether it found another source, such as the gradient of the weights."""
        pairs = list(zip(equation.invars, onwards, strict=False))
        own = [(atom, to) for atom, to in pairs if isinstance(atom, Var) and atom in self.views]
        view = self._result_view(*max(own, key=lambda pair: type_of(pair[0]).size))
        if view is None or any(views.compose(view, to) is None for to in onwards):
            return False
        if any(views.compose(view, to) != self.views[atom] for atom, to in own):
            return False
        self.views[equation.outvars[0]] = view
        others = (atom for atom, _ in pairs if isinstance(atom, Var) and self.is_full(atom))
        return any(
            self._add_source(*found) for atom in others for found in self._behind(atom, view)
        )

    def _take_reduction(self, equation: JaxprEqn, operand: Var) -> None:
        (result,), source = equation.outvars, type_of(operand)
        view = views.compose(self.views[operand], rows.onto_result(equation))
        if view is None or not self.is_full(operand) or source.dtype == bool:
            return
        if self.space.is_by_row(view) and type_of(result).size * self.space.columns == source.size:
            self.views[result] = view
        elif equation.primitive.name == "reduce_sum":
            self.sinks[equation] = Sink(operand, Array(result, view))

    def _take_product(self, equation: JaxprEqn) -> None:
        for i, atom in enumerate(equation.invars):
            view = self.views.get(atom) if isinstance(atom, Var) and self.is_full(atom) else None
            if view and (sink := as_sink(equation, i, view, self.space)):
                self.sinks.setdefault(equation, sink)

    def _grow(self) -> bool:
        """From the sources onwards, in the function's order. It stops if it finds another."""
        self.views, self.sinks = dict(self._seeds), {}
        waiting: list[int] = []
        queued = {self.function.producers[source] for source in self._seeds}

        def queue_users(variable: Var) -> None:
            for user in filter(None, self.function.users_of(variable)):
                if user not in queued and user not in self._taken:
                    queued.add(user)
                    heapq.heappush(waiting, self.function.positions[user])

        for source in self._seeds:
            queue_users(source)
        while waiting:
            equation = self.function.equations[heapq.heappop(waiting)]
            if not _has_loop_types(equation):
                continue
            if onwards := operand_views(equation):
                if self._take_elementwise(equation, onwards):
                    return True
            elif equation.primitive.name in rows.OPERATIONS:
                self._take_reduction(equation, *variables(equation.invars))
            elif is_product(equation):
                self._take_product(equation)
            if equation.outvars[0] in self.views:
                queue_users(equation.outvars[0])
        return False

    def _drop_unneeded(self) -> None:
        """What leads to no product and no sum would be stored anyway."""
        producers = self.function.producers
        waiting = [v for v in self.views if producers[v].primitive.name in rows.OPERATIONS]
        waiting += variables(sink.operand for sink in self.sinks.values())
        needed = set()
        while waiting:
            if (variable := waiting.pop()) in self.views and variable not in needed:
                needed.add(variable)
                waiting += [] if variable in self.sources else variables(producers[variable].invars)
        in_order = sorted(needed, key=lambda v: self.function.positions[producers[v]])
        self.views = {variable: self.views[variable] for variable in in_order}
        self.sources = {v: source for v, source in self.sources.items() if v in needed}
