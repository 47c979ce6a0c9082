"""A jaxpr as a graph, in which a value's producer and users can be looked up."""

import collections
import dataclasses
import functools
import heapq
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax

from jaxops._graph.atoms import variables
from jaxops._jax.core import (
    Atom,
    ClosedJaxpr,
    DebugInfo,
    Jaxpr,
    JaxprEqn,
    ShapedArray,
    Var,
    jaxpr_as_fun,
)

_Analysis = TypeVar("_Analysis")


class Decline(NamedTuple):
    """Why a rule left alone an equation of the kind that it looks for."""

    rule: str
    equation: JaxprEqn
    reason: str


def looked_up(atoms: Sequence[Atom], names: dict[Var, Atom]) -> list[Atom]:
    return [names.get(atom, atom) if isinstance(atom, Var) else atom for atom in atoms]


def renamed(equation: JaxprEqn, names: dict[Var, Atom], **changes: Any) -> JaxprEqn:
    """With its variables looked up in `names`. An output that is not there yet gets a new one."""
    inputs = looked_up(equation.invars, names)
    outputs: list[Any] = [names.setdefault(v, type(v)(v.aval)) for v in equation.outvars]
    return equation.replace(invars=inputs, outvars=outputs, **changes)


def _needs(equations: Sequence[JaxprEqn], starts: Iterable[int]) -> dict[int, set[int]]:
    """By position, what each equation waits for directly, from `starts` back to the inputs."""
    producer = {v: i for i, equation in enumerate(equations) for v in equation.outvars}
    effects = [i for i, equation in enumerate(equations) if equation.effects]
    effect_before = dict(zip(effects[1:], effects, strict=False))
    needs: dict[int, set[int]] = {}
    waiting = list(starts)
    while waiting:
        if (i := waiting.pop()) not in needs:
            needs[i] = {producer[v] for v in variables(equations[i].invars) if v in producer}
            needs[i] |= {effect_before[i]} if i in effect_before else set()
            waiting += needs[i]
    return needs


def _sorted_live(equations: Sequence[JaxprEqn], results: Sequence[Atom]) -> list[JaxprEqn]:
    """Those that the results or an effect need, in their given order as far as inputs allow."""
    returned = set(variables(results))
    ends = (i for i, e in enumerate(equations) if e.effects or not returned.isdisjoint(e.outvars))
    needs, needed_by = _needs(equations, ends), collections.defaultdict(list)
    for i, own in needs.items():
        for earlier in own:
            needed_by[earlier].append(i)
    ready, ordered = sorted(i for i in needs if not needs[i]), []
    while ready:
        ordered.append(equations[i := heapq.heappop(ready)])
        for later in needed_by[i]:
            needs[later].remove(i)
            if not needs[later]:
                heapq.heappush(ready, later)
    assert len(ordered) == len(needs), "a rule made a cycle"
    return ordered


@dataclasses.dataclass(eq=False)
class Function:
    """Its equations are sorted, and those that nothing needs are dropped.

    A pass gives a new function, which shares the last three attributes with the old one.

    Attributes:
      weights: the values of the variables that are neither inputs nor computed.
      declined: by its equation's first result, each rule's reason for leaving it alone.
      traces: the replacements so far, so that equal layers are traced once.
    """

    inputs: Sequence[Var]
    equations: list[JaxprEqn]
    results: Sequence[Atom]
    weights: dict[Var, Any] = dataclasses.field(default_factory=dict)
    declined: dict[Var, list[Decline]] = dataclasses.field(default_factory=dict)
    traces: dict[Hashable, Jaxpr] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        self.equations = _sorted_live(self.equations, self.results)
        self._analyses: dict[Hashable, Any] = {}

    @staticmethod
    def of(jaxpr: Jaxpr, constants: Sequence[Any] | None = None) -> "Function":
        """Given their values, the jaxpr's constants are weights. Otherwise they are inputs."""
        if constants is None:
            return Function([*jaxpr.constvars, *jaxpr.invars], list(jaxpr.eqns), jaxpr.outvars)
        weights = dict(zip(jaxpr.constvars, constants, strict=True))
        return Function(jaxpr.invars, list(jaxpr.eqns), jaxpr.outvars, weights)

    def analysis(self, compute: Callable[..., _Analysis], *options: Hashable) -> _Analysis:
        """`compute(self, *options)`, which is found once for all of a pass's rules."""
        if (compute, options) not in self._analyses:
            self._analyses[compute, options] = compute(self, *options)
        return self._analyses[compute, options]

    @functools.cached_property
    def producers(self) -> dict[Var, JaxprEqn]:
        return {v: equation for equation in self.equations for v in equation.outvars}

    @functools.cached_property
    def positions(self) -> dict[JaxprEqn, int]:
        return {equation: i for i, equation in enumerate(self.equations)}

    @functools.cached_property
    def _users(self) -> dict[Var, list[JaxprEqn | None]]:
        users: dict[Var, list[JaxprEqn | None]] = collections.defaultdict(list)
        for equation in self.equations:
            for variable in variables(equation.invars):
                users[variable].append(equation)
        for variable in variables(self.results):
            users[variable].append(None)
        return users

    def producer_of(self, atom: Atom, *names: str) -> JaxprEqn | None:
        """The equation that makes `atom`. Given `names`, only if its primitive has one of them."""
        equation = self.producers.get(atom) if isinstance(atom, Var) else None
        return equation if equation and (not names or equation.primitive.name in names) else None

    def users_of(self, atom: Atom) -> Sequence[JaxprEqn | None]:
        """One for each use. None stands for the function's results."""
        return self._users.get(atom, ()) if isinstance(atom, Var) else ()

    def is_used_once(self, atom: Atom) -> bool:
        return len(self.users_of(atom)) == 1

    def sole_users(self, atom: Atom) -> Iterator[JaxprEqn]:
        """`atom`'s only user, then that one's only user, and so on while each has one result."""
        while self.is_used_once(atom):
            (user,) = self.users_of(atom)
            if user is None or len(user.outvars) != 1:
                return
            yield user
            (atom,) = user.outvars

    def needed_for(self, atom: Atom, known: Container[Var] = ()) -> list[JaxprEqn]:
        """The equations that compute it from the inputs and what is `known`, in order."""
        needed, waiting = set(), list(variables([atom]))
        while waiting:
            variable = waiting.pop()
            equation = None if variable in known else self.producers.get(variable)
            if equation and equation not in needed:
                needed.add(equation)
                waiting += variables(equation.invars)
        return sorted(needed, key=self.positions.__getitem__)

    def waited_for(self, wanted: Iterable[Var]) -> set[JaxprEqn]:
        """The equations that must run before these variables exist, by data or by effects."""
        starts = [self.positions[self.producers[v]] for v in wanted if v in self.producers]
        return {self.equations[i] for i in _needs(self.equations, starts)}

    def add_weight(self, value: Any) -> Var:
        variable = Var(ShapedArray(value.shape, value.dtype))
        self.weights[variable] = value
        return variable

    def decline(self, rule: str, equation: JaxprEqn, reason: str) -> None:
        for result in equation.outvars[:1]:
            self.declined.setdefault(result, []).append(Decline(rule, equation, reason))

    def as_jaxpr(self, weights: Sequence[Var] = ()) -> Jaxpr:
        """It takes these weights, and then the inputs."""
        effects = frozenset(effect for equation in self.equations for effect in equation.effects)
        names = DebugInfo("jaxops", "rewritten", None, None)
        return Jaxpr((), [*weights, *self.inputs], self.results, self.equations, effects, names)

    def as_callable(self, weights: Sequence[Var] = ()) -> Callable[..., list[jax.Array]]:
        return jaxpr_as_fun(ClosedJaxpr(self.as_jaxpr(weights), ()))

    def replaced(self, replacements: Iterable[Sequence[JaxprEqn]]) -> "Function":
        """Each replacement computes some of the variables anew, in place of their producers.

        Of two that compute the same variable, the first is taken.
        """
        instead: dict[JaxprEqn, Sequence[JaxprEqn]] = {}
        for new in replacements:
            old = [self.producers[v] for e in new for v in e.outvars if v in self.producers]
            if not any(equation in instead for equation in old):
                instead |= dict.fromkeys(old, ()) | {min(old, key=self.positions.__getitem__): new}
        if not instead:
            return self
        equations = [new for old in self.equations for new in instead.get(old, [old])]
        return dataclasses.replace(self, equations=equations)
