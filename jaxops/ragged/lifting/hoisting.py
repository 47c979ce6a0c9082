"""Takes out of a scan's body the work that needs no carry, so that it runs once, on the rows."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from jaxops._graph.atoms import ELEMENTWISE, variables
from jaxops._graph.canonical import canonical
from jaxops._graph.function import Function
from jaxops._jax.core import JaxprEqn, Var, type_of
from jaxops._jax.equations import PLAIN_CALLS, body_of, scan_counts
from jaxops.ragged.lifting import symbols
from jaxops.ragged.lifting.batch import Value
from jaxops.ragged.lifting.canonical import canonical_form, needs_rule
from jaxops.ragged.lifting.interpreter import lifted, run_function
from jaxops.ragged.lifting.matching import RaggedMatch

_BEFORE_PRODUCTS = ELEMENTWISE | {
    *("dot_general", "broadcast_in_dim", "reshape", "squeeze", "transpose"),
    *("slice", "split", "concatenate", "gather"),
}


def _following_from(body: Function, known: Sequence[Var], only_simple: bool) -> set[Var]:
    """The variables that can be computed from those alone."""
    found = {*known, *body.weights}
    for equation in body.equations:
        is_simple = equation.primitive.name in _BEFORE_PRODUCTS and not any(
            symbols.spatial_axes(type_of(v).shape) for v in equation.outvars
        )
        if found.issuperset(variables(equation.invars)) and (is_simple or not only_simple):
            found.update(equation.outvars)
    return found


def _without(body: Function, inputs: Sequence[Var], results: Sequence[Any]) -> Function:
    """The part of the body that makes these results from these inputs."""
    given = set(inputs)
    equations = [e for e in body.equations if given.isdisjoint(e.outvars)]
    return dataclasses.replace(body, inputs=inputs, equations=equations, results=results)


class Recurrence(NamedTuple):
    """`body` takes the fixed values, the carry, and a slice of each of the `sequences`."""

    body: Function
    fixed: list[Value]
    start: list[Value]
    sequences: list[Value]


def hoisted(match: RaggedMatch) -> Recurrence:
    """Of the work on the slices alone, only that up to a product moves, as a projection does."""
    batch, (fixed, carried) = match.batch, scan_counts(match.params)
    axis_name, (jaxpr, constants) = batch.capacities.axis_name, body_of(match.equation)

    def inlines(call: JaxprEqn) -> bool:
        return call.primitive.name in PLAIN_CALLS and not needs_rule(call, axis_name)

    body = canonical(canonical_form(jaxpr, axis_name), inlines)
    values = dict(zip(body.inputs, [*map(Value.shared, constants), *match.inputs], strict=True))
    fixed += len(constants)
    carry, slices = body.inputs[fixed : fixed + carried], body.inputs[fixed + carried :]

    steady = _following_from(body, body.inputs[:fixed], False)
    readers = [e for e in body.equations if steady.isdisjoint(e.outvars)]
    read = variables([*(atom for e in readers for atom in e.invars), *body.results])
    same = [v for v in dict.fromkeys(read) if v in steady]
    before = _without(body, body.inputs[:fixed], same)
    values.update(
        zip(same, run_function(batch, before, [values[v] for v in before.inputs]), strict=True)
    )

    early = _following_from(body, [*steady, *slices], True) - steady
    products = [e.outvars[0] for e in readers if e.primitive.name == "dot_general"]
    if products := [v for v in products if v in early]:
        project = _without(body, [*same, *slices], products)
        mapped = jax.vmap(project.as_callable(), [None] * len(same) + [0] * len(slices))
        values.update(
            zip(products, lifted(batch, mapped, *(values[v] for v in project.inputs)), strict=True)
        )
    step = _without(body, [*same, *carry, *slices, *products], body.results)
    same, slices = ([v for v in own if step.users_of(v)] for own in (same, [*slices, *products]))
    step = dataclasses.replace(step, inputs=[*same, *carry, *slices])
    return Recurrence(step, *([values[v] for v in own] for own in (same, carry, slices)))
