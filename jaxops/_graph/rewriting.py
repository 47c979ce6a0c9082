"""Rewrite rules, and the passes that apply them.

A rule's pattern says what it looks for. Its function calls `require` for what makes the rewrite
safe and worthwhile, and returns what replaces the match. It returns None if a closer look shows
that the equation is not of its kind, and then `explain` says nothing.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from jaxops._framework import placement
from jaxops._graph.constants import Constants
from jaxops._graph.function import Function, renamed
from jaxops._graph.patterns import Op
from jaxops._graph.tagging import is_accelerated
from jaxops._jax.core import Atom, Jaxpr, JaxprEqn, Var, type_of

# Equations that compute some of a function's variables in a new way.
Replacement = list[JaxprEqn]


class Declined(Exception):
    """A rule's reason for not applying, in words for the user, such as "it has batch axes"."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Declined(reason)


def _trace(compute: Callable[..., Any], inputs: Sequence[Any], results: Sequence[Any]) -> Jaxpr:
    """Each result has an equation of its own, which can then write to the function's variable."""
    placed = placement.automatically(lambda *arrays: jax.tree.leaves(compute(*arrays)), results)
    traced = jax.make_jaxpr(placed)(*inputs)
    made = {id(variable) for equation in traced.eqns for variable in equation.outvars}
    if len(made.intersection(map(id, traced.jaxpr.outvars))) < len(results):
        traced = jax.make_jaxpr(lambda *a: list(map(jax.lax.copy_p.bind, placed(*a))))(*inputs)
    assert not traced.consts, "a replacement must take its arrays as inputs, not close over them"
    found, wanted = ([(a.shape, a.dtype) for a in avals] for avals in (traced.out_avals, results))
    assert found == wanted, f"a replacement makes {found} in place of {wanted}"
    return traced.jaxpr


@dataclasses.dataclass(frozen=True)
class Match:
    """The equation at the root of a pattern, and the function that it is in."""

    function: Function
    equation: JaxprEqn

    @property
    def params(self) -> dict[str, Any]:
        return self.equation.params

    @property
    def result(self) -> Var:
        return self.equation.outvars[0]

    @property
    def constants(self) -> Constants:
        return self.function.analysis(Constants)

    def replace(
        self,
        compute: Callable[..., Any],
        /,
        *inputs: Atom,
        results: Sequence[Var] | None = None,
        **params: Any,
    ) -> Replacement:
        """Computes the equation's results, or later `results`, as `compute(*inputs, **params)`.

        `compute` is ordinary JAX code. It is traced once for equal `params`, so they must hash.
        """
        results = results or self.equation.outvars
        context, traces = self.function.producers[results[0]].ctx, self.function.traces
        types = tuple(map(type_of, inputs)), tuple(map(type_of, results))
        key = compute, tuple(params.items()), types, context
        if key not in traces:
            with context.manager:
                traces[key] = _trace(lambda *arrays: compute(*arrays, **params), *types)
        jaxpr = traces[key]
        names = dict[Any, Atom](
            zip((*jaxpr.invars, *jaxpr.outvars), (*inputs, *results), strict=True)
        )
        return [renamed(new, names, source_info=self.equation.source_info) for new in jaxpr.eqns]


@dataclasses.dataclass(frozen=True)
class Rule:
    name: str
    pattern: Op
    rewrite: Callable[..., Replacement | None]

    def apply(self, function: Function, equation: JaxprEqn) -> Replacement | None:
        if (captures := self.pattern.match(function, equation)) is None:
            return None
        try:
            return self.rewrite(Match(function, equation), **captures)
        except Declined as reason:
            function.decline(self.name, equation, str(reason))
            return None


def rule(pattern: Op) -> Callable[[Callable[..., Replacement | None]], Rule]:
    """Makes a rule of `rewrite(match, **captures)`, under that function's name."""
    return lambda rewrite: Rule(rewrite.__name__, pattern, rewrite)


class Pass:
    """Tries its rules on each equation in order, and takes the first that applies.

    The rules all see the function as it was before the pass.
    """

    def __init__(self, *rules: Rule, only_accelerated: bool = True) -> None:
        self.rules, self._only_accelerated = rules, only_accelerated

    def _replacements(self, function: Function) -> Iterator[Replacement]:
        primitives = {name for each in self.rules for name in each.pattern.primitives}
        for equation in function.equations:
            if equation.primitive.name not in primitives:
                continue
            if not self._only_accelerated or is_accelerated(equation.ctx):
                found = (each.apply(function, equation) for each in self.rules)
                if replacement := next(filter(None, found), None):
                    yield replacement

    def __call__(self, function: Function) -> Function:
        return function.replaced(self._replacements(function))
