"""Lifting rules for control flow, checkpoints and custom derivatives."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._graph.rewriting import require
from jaxops._jax.core import JaxprEqn
from jaxops._jax.equations import CHECKPOINTS, scan_counts
from jaxops.ragged.lifting import custom_derivatives as derivatives
from jaxops.ragged.lifting import symbols
from jaxops.ragged.lifting.batch import Batch, Value, zero_unless
from jaxops.ragged.lifting.canonical import canonical_form
from jaxops.ragged.lifting.custom_derivatives import is_float
from jaxops.ragged.lifting.gather import varying
from jaxops.ragged.lifting.interpreter import RaggedMatch, lifted, rule, run, run_function


def _all_varying(batch: Batch, values: Sequence[Value]) -> list[Value]:
    return [varying(batch, x) for x in values]


@rule(*CHECKPOINTS)
def _checkpoint(match: RaggedMatch) -> list[Value]:
    def body(inputs: list[Value]) -> list[Value]:
        function = canonical_form(match.params["jaxpr"], match.batch.capacities.axis_name)
        return run_function(match.batch.inner(), function, inputs)

    prevent_cse = bool(np.any(match.params["prevent_cse"]))
    return jax.checkpoint(body, prevent_cse=prevent_cse, policy=match.params["policy"])(
        match.inputs
    )


@rule("cond")
def _cond(match: RaggedMatch) -> list[Value]:
    (index, *inputs), batch = match.inputs, match.batch
    require(not index.varies, "its branch differs between samples; compute both, and use jnp.where")

    def branch(closed: Any) -> list[Value]:
        inner = batch.inner()
        return _all_varying(inner, run(inner, closed, inputs))

    return jax.lax.switch(
        index.data, [functools.partial(branch, b) for b in match.params["branches"]]
    )


@rule("scan")
def _scan(match: RaggedMatch) -> list[Value]:
    batch, params = match.batch, match.params
    require(not symbols.is_symbolic(params["length"]), "it loops along space")
    fixed, carried = scan_counts(params)
    start, stacked = match.inputs[fixed : fixed + carried], match.inputs[fixed + carried :]

    def body(carry: list[Value], slices: list[Value]) -> tuple[list[Value], list[Value]]:
        inner = batch.inner()
        results = run(inner, params["jaxpr"], [*match.inputs[:fixed], *carry, *slices])
        pairs = zip(carry, results, strict=False)
        return [varying(inner, new) if old.varies else new for old, new in pairs], results[carried:]

    slices = [Value(jnp.moveaxis(x.data, int(x.varies), 0), x.shape[1:], x.varies) for x in stacked]
    one_slice = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[1:], a.dtype), slices)
    while not all(x.varies for x in start):  # until no more of the carry comes to vary
        ends = list(zip(start, jax.eval_shape(body, start, one_slice)[0], strict=True))
        if all(old.varies == new.varies for old, new in ends):
            break
        start = [varying(batch, old) if new.varies else old for old, new in ends]
    end, outputs = jax.lax.scan(
        body, start, slices, params["length"], params["reverse"], params["unroll"]
    )
    return end + [
        Value(jnp.moveaxis(y.data, 0, int(y.varies)), (params["length"], *y.shape), y.varies)
        for y in outputs
    ]


def _primal(equation: JaxprEqn) -> Callable[[Batch, list[Value]], list[Value]]:
    """It holds no arrays, since JAX may run a custom rule after their trace has ended."""
    body = equation.params["call_jaxpr"]
    return lambda batch, inputs: _all_varying(batch, run(batch, body, inputs))


def _no_tangent(x: Value) -> Value:
    return Value(np.zeros(jnp.shape(x.data), jax.dtypes.float0), x.shape, x.varies)


@rule("custom_jvp_call")
def _custom_jvp(match: RaggedMatch) -> list[Value]:
    f = jax.custom_jvp(_primal(match.equation))
    tangents_of_one = functools.partial(derivatives.tangents, match.equation)

    @f.defjvp
    def _(primals: Any, tangents: Any) -> tuple[list[Value], list[Value]]:
        (batch, inputs), results = primals, f(*primals)
        batch = batch.inner(in_rule=True)
        found = lifted(batch, tangents_of_one, *inputs, *filter(is_float, tangents[1]))
        floats = iter(_all_varying(batch, found))
        return results, [next(floats) if is_float(y) else _no_tangent(y) for y in results]

    return f(match.batch, match.inputs)


@rule("custom_vjp_call")
def _custom_vjp(match: RaggedMatch) -> list[Value]:
    f = jax.custom_vjp(_primal(match.equation))
    cotangents_of_one = functools.partial(derivatives.cotangents, match.equation)

    def backward(given: Any, cotangents: list[Value]) -> tuple[None, list[Value | None]]:
        batch, inputs = given[0].inner(), given[1]
        found = iter(lifted(batch, cotangents_of_one, *inputs, *filter(is_float, cotangents)))

        def for_input(x: Value) -> Value:
            data = varying(batch, next(found)).data
            if not symbols.spatial_axes(x.shape):
                data = zero_unless(batch.present, data)
            return Value(data if x.varies else data.sum(0), x.shape, x.varies)

        return None, [for_input(x) if is_float(x) else None for x in inputs]

    f.defvjp(lambda *given: (f(*given), given), backward)
    return f(match.batch, match.inputs)
