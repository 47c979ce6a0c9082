"""A `scan` taken apart, so that a rule can change its body and its operands."""

import dataclasses
from collections.abc import Callable, Container, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxops._framework import placement
from jaxops._graph.atoms import arrays_of
from jaxops._graph.function import Function, looked_up, renamed
from jaxops._graph.rewriting import Match, Replacement
from jaxops._jax.core import Atom, JaxprEqn, ShapedArray, Var, type_of
from jaxops._jax.equations import body_of, scan_counts


def can_replay(loop: JaxprEqn) -> bool:
    """Whether a replacement can run its body, whose equations keep their own explicit mesh."""
    types = [atom.aval for atom in arrays_of(loop) if isinstance(atom.aval, ShapedArray)]
    with loop.ctx.manager:
        return bool(loop.outvars) and not (loop.effects or placement.mesh_of(types).explicit_axes)


def replay_scan(
    body: Callable[..., list[jax.Array]],
    operands: Sequence[Any],
    counts: tuple[int, int],
    params: dict[str, Any],
    unrolled: bool = False,
) -> list[jax.Array]:
    """A scan's results. `counts` has how many operands are fixed, and how many are carried."""
    fixed, carried = counts
    carry, xs = [*operands[fixed : fixed + carried]], operands[fixed + carried :]

    def step(carry: list[Any], x: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        results = body(*operands[:fixed], *carry, *x)
        return results[:carried], results[carried:]

    if not unrolled:
        how = {name: params[name] for name in ("length", "reverse", "unroll")}
        return jax.tree.leaves(jax.lax.scan(step, carry, xs, **how))
    rows: dict[int, list[Any]] = {}
    for i in range(params["length"])[:: -1 if params["reverse"] else 1]:
        carry, rows[i] = step(carry, [jax.lax.index_in_dim(x, i, 0, False) for x in xs])
    return [*carry, *map(jnp.stack, zip(*map(rows.get, sorted(rows)), strict=True))]


@dataclasses.dataclass(eq=False)
class Scan:
    """
    Attributes:
      fixed, carried, sliced: for each of the body's inputs of that kind, the scan's operand.
      final, stacked: for each of the scan's results of that kind, the body's result.
    """

    equation: JaxprEqn
    equations: list[JaxprEqn]
    fixed: dict[Var, Atom]
    carried: dict[Var, Atom]
    sliced: dict[Var, Atom]
    final: dict[Var, Atom]
    stacked: dict[Var, Atom]

    @staticmethod
    def of(equation: JaxprEqn, prepare: Callable[[Function], Function]) -> "Scan | None":
        """`prepare` may rewrite the body first. None if that cannot be replayed as it is."""
        jaxpr, constants = body_of(equation)
        if constants or not can_replay(equation):
            return None
        # Scans of one function share their body, and a rule may put two of them together.
        given = [Var(variable.aval) for variable in jaxpr.invars]
        names = dict[Var, Atom](zip(jaxpr.invars, given, strict=True))
        equations = [renamed(each, names) for each in jaxpr.eqns]
        body = prepare(Function(given, equations, looked_up(jaxpr.outvars, names)))
        if body.weights:
            return None
        fixed, carried = scan_counts(equation.params)
        inputs = list(zip(body.inputs, equation.invars, strict=True))
        results = list(zip(equation.outvars, body.results, strict=True))
        parts = inputs[:fixed], inputs[fixed : fixed + carried], inputs[fixed + carried :]
        return Scan(
            equation, body.equations, *map(dict, (*parts, results[:carried], results[carried:]))
        )

    @property
    def body(self) -> Function:
        inputs = [*self.fixed, *self.carried, *self.sliced]
        return Function(inputs, self.equations, [*self.final.values(), *self.stacked.values()])

    def stack_of(self, variable: Var) -> Atom:
        """An array with the body's variable from each step. If need be, it is a new result."""
        if variable in self.sliced:
            return self.sliced[variable]
        aval, length = type_of(variable), self.equation.params["length"]
        found = (result for result, inner in self.stacked.items() if inner is variable)
        whole = placement.sharding_over(aval.sharding.mesh, [()] * (1 + aval.ndim))
        stack = next(found, None) or Var(aval.update(shape=(length, *aval.shape), sharding=whole))
        self.stacked[stack] = variable
        return stack

    def replacement(
        self, function: Function, unrolled: bool = False, also: Container[Var] = ()
    ) -> Replacement:
        """It leaves out unread operands, and unused results unless they are `also` wanted."""
        is_read = self.body.users_of
        fixed = {v: atom for v, atom in self.fixed.items() if is_read(v)}
        sliced = {v: atom for v, atom in self.sliced.items() if is_read(v)}
        body = dataclasses.replace(self, fixed=fixed, sliced=sliced).body.as_callable()
        counts, results = (len(fixed), len(self.carried)), [*self.final, *self.stacked]
        is_new = [v not in function.producers or v in also for v in results]
        kept = [i for i, v in enumerate(results) if is_new[i] or function.users_of(v)]

        def run(*operands: jax.Array) -> list[jax.Array]:
            made = replay_scan(body, operands, counts, self.equation.params, unrolled)
            return [made[i] for i in kept]

        operands = *fixed.values(), *self.carried.values(), *sliced.values()
        match = Match(function, self.equation)
        return match.replace(run, *operands, results=[results[i] for i in kept])
