"""Rewrite rules, and the passes that apply them.

A rule's pattern says what it looks for. Its function calls `require` for what makes the rewrite
safe and worthwhile, and returns what replaces the match. It returns None if a closer look shows
that the equation is not of its kind, and then `explain` says nothing.
"""

import dataclasses
import inspect
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax

from jaxops._framework import placement
from jaxops._graph.atoms import arrays_of, is_static
from jaxops._graph.constants import Constants
from jaxops._graph.function import Function, renamed
from jaxops._graph.patterns import Op, captures_of
from jaxops._graph.tagging import is_accelerated
from jaxops._jax.core import Atom, Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params, type_of

# Equations that compute some of a function's variables in a new way.
Replacement = list[JaxprEqn]


class Declined(Exception):
    """A rule's reason for not applying, in words for the user, such as "it has batch axes"."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Declined(reason)


def _check_types(found: Sequence[Any], wanted: Sequence[Any]) -> None:
    found, wanted = ([(a.shape, a.dtype) for a in avals] for avals in (found, wanted))
    assert found == wanted, f"a replacement makes {found} in place of {wanted}"


def _check_edit(equation: JaxprEqn) -> None:
    """For an equation whose operands or parameters a rule may have changed."""
    holds_function = any(True for _ in jaxprs_in_params(equation.params))
    if is_static(*arrays_of(equation)) and not holds_function:
        with equation.ctx.manager:
            found, _ = equation.primitive.abstract_eval(
                *map(type_of, equation.invars), **equation.params
            )
        _check_types(jax.tree.leaves(found), list(map(type_of, equation.outvars)))


def _trace(compute: Callable[..., Any], inputs: Sequence[Any], results: Sequence[Any]) -> Jaxpr:
    """Each result has an equation of its own, which can then write to the function's variable."""
    placed = placement.automatically(lambda *arrays: jax.tree.leaves(compute(*arrays)), results)
    traced = jax.make_jaxpr(placed)(*inputs)
    made = {id(variable) for equation in traced.eqns for variable in equation.outvars}
    if len(made.intersection(map(id, traced.jaxpr.outvars))) < len(results):
        traced = jax.make_jaxpr(lambda *a: list(map(jax.lax.copy_p.bind, placed(*a))))(*inputs)
    assert not traced.consts, "a replacement must take its arrays as inputs, not close over them"
    _check_types(traced.out_avals, results)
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
        for given in inputs:
            assert isinstance(given, Var | Literal), f"{given!r} is no variable; pass it by keyword"
        for name, value in params.items():
            assert isinstance(value, Hashable), f"{name}={value!r} must be hashable, as a tuple is"
        results = results or self.equation.outvars
        context = self.function.producers.get(results[0], self.equation).ctx
        traces = self.function.traces
        types = tuple(map(type_of, inputs)), tuple(map(type_of, results))
        # With their text, since 0.0 equals -0.0, and 1 equals 1.0.
        numbers = tuple(repr(value) for value in params.values() if isinstance(value, int | float))
        key = compute, tuple(params.items()), numbers, types, context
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
            found = self.rewrite(Match(function, equation), **captures)
            assert isinstance(found, list | None), "a rule returns match.replace(...), or None"
            if found and len(found) == 1:
                _check_edit(found[0])
        except Declined as reason:
            function.decline(self.name, equation, str(reason))
            return None
        except Exception as error:
            error.add_note(f"in the rule {self.name}")
            raise
        return found


def rule(pattern: Op) -> Callable[[Callable[..., Replacement | None]], Rule]:
    """Makes a rule of `rewrite(match, **captures)`, under that function's name."""
    assert isinstance(pattern, Op), f"write @rule(Op({pattern!r}))"

    def make(rewrite: Callable[..., Replacement | None]) -> Rule:
        _, *names = inspect.signature(rewrite).parameters
        captures = sorted(captures_of(pattern))
        assert sorted(names) == captures, f"{rewrite.__name__} must take the match and {captures}"
        return Rule(rewrite.__name__, pattern, rewrite)

    return make


class Pass:
    """Tries its rules on each equation in order, and takes the first that applies.

    The rules all see the function as it was before the pass.
    """

    def __init__(self, *rules: Rule, only_accelerated: bool = True) -> None:
        assert all(isinstance(each, Rule) for each in rules), "a rule needs @rule(pattern)"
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
