"""Lifting rules for control flow, checkpoints and custom derivatives."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._core import pixels
from jaxops._graph.rewriting import Declined, require
from jaxops._jax.core import JaxprEqn, type_of
from jaxops._jax.equations import CHECKPOINTS, expanded, scan_counts
from jaxops.ragged.lifting import custom_derivatives as derivatives
from jaxops.ragged.lifting import gather, padded, symbols
from jaxops.ragged.lifting.batch import Batch, Value, zero_unless
from jaxops.ragged.lifting.canonical import canonical_form, names_axis
from jaxops.ragged.lifting.custom_derivatives import is_float
from jaxops.ragged.lifting.interpreter import lifted, run, run_function
from jaxops.ragged.lifting.matching import RaggedMatch, control_rule
from jaxops.ragged.lifting.rules.recurrence import scan_along_space


def _uniform(batch: Batch, x: Value, is_padded: bool = False) -> Value:
    """x in a form that depends only on its shape, as loops, branches and derivatives need."""
    is_padded = is_padded or batch.capacities.is_paired(x.shape)
    x = padded.in_form(batch, padded.varying(batch, x), is_padded, "control flow")
    return dataclasses.replace(x, has_zero_padding=False)


def _all_uniform(
    batch: Batch, values: Sequence[Value], inputs: Sequence[Value] = ()
) -> list[Value]:
    """They stay padded if all the ragged `inputs` are."""
    forms = {x.is_padded for x in inputs if symbols.spatial_axes(x.shape)}
    return [_uniform(batch, x, forms == {True}) for x in values]


@control_rule(*CHECKPOINTS)
def _checkpoint(match: RaggedMatch) -> list[Value]:
    def body(inputs: list[Value]) -> list[Value]:
        function = canonical_form(match.params["jaxpr"], match.batch.capacities.axis_name)
        return run_function(match.batch.inner(), function, inputs)

    prevent_cse = bool(np.any(match.params["prevent_cse"]))
    return jax.checkpoint(body, prevent_cse=prevent_cse, policy=match.params["policy"])(
        match.inputs
    )


def _require_apart(match: RaggedMatch) -> None:
    """For control flow in which the samples take different paths."""
    match.batch.capacities.require_detours()
    is_joint = names_axis(match.equation, match.batch.capacities.axis_name)
    require(
        not (is_joint or match.equation.effects),
        "it runs differently for each sample, so it cannot have effects, or combine samples or "
        "devices",
    )


def _repacked(source: Batch, target: Batch, x: Value) -> Value:
    """x for a batch of the same samples, of which others are empty."""
    if not x.varies:
        return x
    if not symbols.spatial_axes(x.shape):
        return target.value(x.data, x.shape)
    x = padded.in_form(source, x, False, "cond")
    old, new = source.grid(x.shape), target.grid(x.shape)
    shift, is_kept = (
        pixels.of_image(each, new.pixels.image) for each in (old.starts - new.starts, old.present)
    )
    rows = jnp.arange(len(x.data), dtype=jnp.int32) + shift
    return Value(pixels.take_rows(x.data, rows, is_kept.astype(bool)), x.shape)


def _cond_by_sample(match: RaggedMatch) -> list[Value]:
    """Each branch runs on a batch in which the samples that do not take it are empty."""
    _require_apart(match)
    (index, *inputs), batch = match.inputs, match.batch

    def branch(closed: Any, chosen: jax.Array, others: list[Value]) -> list[Value]:
        whole, part = batch.inner(), Batch(batch.capacities, batch.sides, chosen, batch.in_rule)
        found = run(part, closed, [_repacked(whole, part, x) for x in inputs])
        own = (_repacked(part, whole, padded.varying(part, y)) for y in found)
        return list(map(functools.partial(padded.where, whole, chosen), own, others))

    results = [gather.zeros(batch, type_of(variable)) for variable in match.equation.outvars]
    for number, closed in enumerate(match.params["branches"]):
        chosen = batch.present & (index.data == number)
        take = functools.partial(branch, closed, chosen)
        results = jax.lax.cond(chosen.any(), take, lambda others: others, results)
    return [batch.value(y.data, y.shape) for y in results]


@control_rule("cond")
def _cond(match: RaggedMatch) -> list[Value]:
    (index, *inputs), batch = match.inputs, match.batch
    if index.varies:
        return _cond_by_sample(match)

    def branch(closed: Any) -> list[Value]:
        inner = batch.inner()
        return _all_uniform(inner, run(inner, closed, inputs))

    return jax.lax.switch(
        index.data, [functools.partial(branch, b) for b in match.params["branches"]]
    )


@control_rule("while")
def _while(match: RaggedMatch) -> list[Value]:
    """Until every sample has finished."""
    _require_apart(match)
    batch, params, inputs = match.batch, match.params, match.inputs
    tested, fixed = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

    def with_test(inner: Batch, carry: list[Value]) -> tuple[jax.Array, list[Value]]:
        (goes_on,) = run(inner, params["cond_jaxpr"], [*inputs[:tested], *carry])
        return _uniform(inner, goes_on).data, carry

    def step(state: tuple[jax.Array, list[Value]]) -> tuple[jax.Array, list[Value]]:
        (goes_on, carry), inner = state, batch.inner()
        new = _all_uniform(inner, run(inner, params["body_jaxpr"], [*inputs[tested:fixed], *carry]))
        where = functools.partial(padded.where, inner, goes_on)
        return with_test(inner, list(map(where, new, carry)))

    start = with_test(batch, _all_uniform(batch, inputs[fixed:]))
    return jax.lax.while_loop(lambda state: (state[0] & batch.present).any(), step, start)[1]


@control_rule("scan")
def _scan(match: RaggedMatch) -> list[Value]:
    batch, params = match.batch, match.params
    if symbols.is_symbolic(params["length"]):
        _require_apart(match)
        return scan_along_space(match)
    fixed, carried = scan_counts(params)
    start, stacked = match.inputs[fixed : fixed + carried], match.inputs[fixed + carried :]
    start = [_uniform(batch, x) if symbols.spatial_axes(x.shape) else x for x in start]

    def body(carry: list[Value], slices: list[Value]) -> tuple[list[Value], list[Value]]:
        inner = batch.inner()
        results = run(inner, params["jaxpr"], [*match.inputs[:fixed], *carry, *slices])
        pairs = zip(carry, results, strict=False)
        carry = [_uniform(inner, new) if old.varies else new for old, new in pairs]
        return carry, results[carried:]

    slices = [
        dataclasses.replace(x, data=jnp.moveaxis(x.data, int(x.varies), 0), shape=x.shape[1:])
        for x in stacked
    ]
    one_slice = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[1:], a.dtype), slices)
    while not all(x.varies for x in start):  # until no more of the carry comes to vary
        ends = list(zip(start, jax.eval_shape(body, start, one_slice)[0], strict=True))
        if all(old.varies == new.varies for old, new in ends):
            break
        start = [_uniform(batch, old) if new.varies else old for old, new in ends]
    end, outputs = jax.lax.scan(
        body, start, slices, params["length"], params["reverse"], params["unroll"]
    )
    return end + [
        dataclasses.replace(
            y, data=jnp.moveaxis(y.data, 0, int(y.varies)), shape=(params["length"], *y.shape)
        )
        for y in outputs
    ]


@control_rule("call_hi_primitive")
def _high_level(match: RaggedMatch) -> list[Value]:
    has_gradient = any(is_float(type_of(variable)) for variable in match.equation.outvars)
    require(not has_gradient, "it has a derivative of its own, which cannot be lifted")
    try:
        return lifted(match.batch, functools.partial(expanded, match.equation), *match.inputs)
    except jax.errors.InconclusiveDimensionOperation:
        raise Declined("it needs a size as a number") from None


def _primal(equation: JaxprEqn) -> Callable[[Batch, list[Value]], list[Value]]:
    """It holds no arrays, since JAX may run a custom rule after their trace has ended."""
    body = equation.params["call_jaxpr"]
    return lambda batch, inputs: _all_uniform(batch, run(batch, body, inputs), inputs)


def _no_tangent(x: Value) -> Value:
    return dataclasses.replace(x, data=np.zeros(jnp.shape(x.data), jax.dtypes.float0))


@control_rule("custom_jvp_call")
def _custom_jvp(match: RaggedMatch) -> list[Value]:
    f = jax.custom_jvp(_primal(match.equation))
    tangents_of_one = functools.partial(derivatives.tangents, match.equation)

    @f.defjvp
    def _(primals: Any, tangents: Any) -> tuple[list[Value], list[Value]]:
        (batch, inputs), results = primals, f(*primals)
        batch = batch.inner(in_rule=True)
        found = lifted(batch, tangents_of_one, *inputs, *filter(is_float, tangents[1]))
        floats = iter(_all_uniform(batch, found, inputs))
        return results, [next(floats) if is_float(y) else _no_tangent(y) for y in results]

    return f(match.batch, match.inputs)


@control_rule("custom_vjp_call")
def _custom_vjp(match: RaggedMatch) -> list[Value]:
    f = jax.custom_vjp(_primal(match.equation))
    cotangents_of_one = functools.partial(derivatives.cotangents, match.equation)

    def backward(given: Any, cotangents: list[Value]) -> tuple[None, list[Value | None]]:
        batch, inputs = given[0].inner(), given[1]
        found = iter(lifted(batch, cotangents_of_one, *inputs, *filter(is_float, cotangents)))

        def for_input(x: Value) -> Value:
            own = padded.in_form(
                batch, padded.varying(batch, next(found)), x.is_padded, "custom_vjp"
            )
            data = padded.filled(batch, own, 0).data
            if not symbols.spatial_axes(x.shape):
                data = zero_unless(batch.present, data)
            return dataclasses.replace(x, data=data if x.varies else data.sum(0))

        return None, [for_input(x) if is_float(x) else None for x in inputs]

    f.defvjp(lambda *given: (f(*given), given), backward)
    return f(match.batch, match.inputs)
