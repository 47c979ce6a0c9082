"""Lifts a `scan` along a ragged axis: one scan over all samples at once, to the longest's length.

A sample that has finished keeps its carry. Work that needs no carry is done first, on the rows.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxops._framework import placement
from jaxops._graph.atoms import ELEMENTWISE, variables
from jaxops._graph.canonical import canonical
from jaxops._graph.function import Function
from jaxops._graph.rewriting import require
from jaxops._jax.core import JaxprEqn, Var, type_of
from jaxops._jax.equations import PLAIN_CALLS, body_of, scan_counts
from jaxops.ragged.lifting import padded, symbols
from jaxops.ragged.lifting.batch import Batch, Value
from jaxops.ragged.lifting.canonical import canonical_form, needs_rule
from jaxops.ragged.lifting.interpreter import lifted, run_function
from jaxops.ragged.lifting.matching import RaggedMatch

# The steps run in groups, and those past the longest sample are skipped.
_MOST_GROUPS, _LEAST_STEPS = 16, 16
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


def _hoisted(match: RaggedMatch) -> tuple[Function, list[Value], list[Value], list[Value]]:
    """A body of `(*fixed, *carry, *slices)` with less to do, and the values for those."""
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
        zip(same, run_function(batch, before, [*map(values.get, before.inputs)]), strict=True)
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
    fixed_values, start, xs = ([values[v] for v in own] for own in (same, carry, slices))
    return step, fixed_values, start, xs


def _padded(batch: Batch, x: Value) -> Value:
    """As the loop holds it, so that no step has to convert it."""
    x = padded.in_form(batch, padded.varying(batch, x), True, "scan")
    axes = jax.typeof(batch.present).manual_axis_type.varying
    return dataclasses.replace(x, data=placement.vary(x.data, axes), has_zero_padding=False)


def _in_groups(step: Any, start: Any, xs: Any, longest: jax.Array, params: Any) -> Any:
    """As `lax.scan`. The results are zeros for some of the steps from `longest` on."""
    length = len(xs[0])
    scan = functools.partial(jax.lax.scan, step, reverse=params["reverse"], unroll=params["unroll"])
    groups = min(length // _LEAST_STEPS, _MOST_GROUPS)
    if groups < 2:
        return scan(start, xs)
    steps = -(-length // groups)

    def grouped(x: jax.Array) -> jax.Array:
        more = [(0, groups * steps - length), *[(0, 0)] * (x.ndim - 1)]
        return jnp.pad(x, more, constant_values=length if x is xs[0] else 0).reshape(
            groups, steps, *x.shape[1:]
        )

    def skip(carry: Any, own: Any) -> Any:
        types = jax.make_jaxpr(scan, return_shape=True)(carry, own)
        zeros = [
            placement.vary(jnp.zeros(a.shape, a.dtype), a.manual_axis_type.varying)
            for a in types[0].out_avals
        ]
        return carry, jax.tree.unflatten(jax.tree.structure(types[1]), zeros)[1]

    def group(carry: Any, own: Any) -> Any:
        return jax.lax.cond(own[0][0] < longest, scan, skip, carry, own)

    end, ys = jax.lax.scan(group, start, jax.tree.map(grouped, xs), reverse=params["reverse"])
    return end, jax.tree.map(lambda y: jax.lax.collapse(y, 0, 2)[:length], ys)


def scan_along_space(match: RaggedMatch) -> list[Value]:
    require(not match.equation.effects, "its steps have effects, or combine samples or devices")
    batch, size = match.batch, match.params["length"]
    body, fixed, start, xs = _hoisted(match)
    fixed = [padded.in_form(batch, x, True, "scan") for x in fixed]
    start, xs = ([_padded(batch, x) for x in own] for own in (start, xs))
    (lengths,), count = batch.lengths(size), batch.capacities.count

    # A finished sample repeats its first step. Other inputs might put a NaN in the gradients.
    first = jnp.maximum(lengths - 1, 0) * match.params["reverse"]
    firsts = [padded.value(batch, x.data[jnp.arange(count), first], x.shape[1:]) for x in xs]
    repeated = jax.lax.stop_gradient([*start, *firsts])

    def step(carry: list[Value], given: Any) -> tuple[list[Value], list[Value]]:
        (time, slices), inner = given, batch.inner()
        where = functools.partial(padded.where, inner, time < lengths)
        own = [dataclasses.replace(like, data=a) for like, a in zip(firsts, slices, strict=True)]
        results = run_function(inner, body, [*fixed, *map(where, [*carry, *own], repeated)])
        results = [_padded(inner, y) for y in results]
        return list(map(where, results, carry)), results[len(carry) :]

    times = jnp.arange(batch.capacities.extents([size])[0], dtype=jnp.int32)
    slices = [x.data.swapaxes(0, 1) for x in xs]
    end, ys = _in_groups(step, start, (times, slices), lengths.max(initial=0), match.params)
    results = [(y.data, y.shape) for y in end]
    results += [(y.data.swapaxes(0, 1), (size, *y.shape)) for y in ys]
    return [padded.settled(batch, padded.value(batch, *each), "scan") for each in results]
