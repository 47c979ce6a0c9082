"""Tells `pmean` from `psum(x) / n`, which has the same jaxpr if n is the number of samples.

The two differ here, since `pmean` must not count the empty samples.
"""

import dataclasses

from jaxops._graph.atoms import equations_in, scalar
from jaxops._jax.core import ClosedJaxpr, JaxprEqn
from jaxops.ragged.lifting import tracing
from jaxops.ragged.lifting.canonical import canonical_forms_in
from jaxops.ragged.lifting.comparisons import Assumptions
from jaxops.ragged.lifting.interpreter import divided_sum
from jaxops.ragged.lifting.refusal import refusal_of
from jaxops.ragged.lifting.tracing import Trace


def _divisions(trace: Trace, *parts: ClosedJaxpr) -> list[JaxprEqn]:
    """The equations that divide a sum across samples by a number."""
    axis_name = trace.function.axis_name
    summing = (
        part.jaxpr
        for part in parts or (trace.closed, *trace.derivatives)
        if any(e.primitive.name.startswith("psum") for e in equations_in(part.jaxpr))
    )
    functions = (function for jaxpr in summing for function in canonical_forms_in(jaxpr, axis_name))
    return [e for f in functions for e in f.equations if divided_sum(f, e, axis_name)]


def plain_divisions(trace: Trace, example: dict[str, int]) -> set[JaxprEqn]:
    """The divisions that are not `pmean`'s: their divisor is the same with one more sample."""
    function = trace.function
    if function.axis_name is None or not (divisions := _divisions(trace)):
        return set()
    larger = dataclasses.replace(function, count=function.count + 1)
    other = tracing.symbolically(larger, Assumptions(dict(trace.least), example))
    if other.error or len(others := _divisions(other)) != len(divisions):
        raise refusal_of(divisions[0], "f depends on the number of samples, empty ones included")
    pairs = zip(divisions, others, strict=True)
    plain = {a for a, b in pairs if scalar(a.invars[1]) == scalar(b.invars[1])}
    # A custom derivative is traced again when it is needed, so its equations cannot be marked.
    for derivative in trace.derivatives:
        for division in plain.intersection(_divisions(trace, derivative)):
            if scalar(division.invars[1]) == function.count:
                reason = "in a custom derivative it reads as pmean; multiply instead"
                raise refusal_of(division, reason)
    return plain
