"""Says why a function fails at symbolic sizes, and what to do instead."""

import re
from collections.abc import Iterable

import jax
import numpy as np

from jaxops._core import formulas
from jaxops._graph.atoms import equations_in
from jaxops._jax.core import type_of
from jaxops.ragged.lifting import refusal, symbols
from jaxops.ragged.lifting.guards import Guard
from jaxops.ragged.lifting.refusal import OP, Refusal
from jaxops.ragged.lifting.tracing import Trace

_NEEDS_NUMBER = (
    "it needs a size as a Python number, as len(x), range(n), math and NumPy do. Use x.shape[0], "
    "jnp.arange(n), jnp.sqrt(n) and the rest of jax.numpy, and jax.lax.scan or fori_loop in place "
    "of a loop."
)
_NEEDS_INTEGER = (
    "a size that has met a float, as in int(1.5 * n) or inside np.arange(n), is a traced value, "
    "and cannot give a shape, a Python number or a branch. Stay in integers, as with 3 * n // 2, "
    "and use jnp.arange and jnp.where."
)
# How JAX's releases fail when a symbolic size is taken for an int. The last is for iteration.
_SIGNS_OF_NUMBER = "_DimExpr", "requires a constant", "no attribute 'process_primitive'"
_MULTIPLES = 1024


def _is_named(size: str, text: str) -> bool:
    return bool(re.search(rf"(?<![\w*]){re.escape(size)}(?![\w*])", text))


def _of_unequal(guard: Guard, trace: Trace) -> str | None:
    """For two sizes that had to be equal."""
    needs = f"it needs {guard.left} to equal {guard.right}."
    if len(guard.names) != 1:
        return None
    (name,) = guard.names
    sides = np.arange(1, 8 * _MULTIPLES)
    is_equal = guard._replace(answer=True).holds({name: sides})
    if step := next((n for n in range(2, _MULTIPLES) if is_equal[n - 1 :: n].all()), None):
        own = (str(n) for n in trace.function.arguments[0].shape if name in formulas.names_in(n))
        unit = formulas.evaluate(next(own, "1"), {name: 1})
        return (
            f"{needs} That holds if the {name} divides by {step * unit}; pass that as multiple_of, "
            "and crop or pad the samples."
        )
    if (last := np.argmin(is_equal)) > 1 and not is_equal[last:].any():
        return f"{needs} That holds up to a {name} of {last}; give x a max_size within that."
    return None


def _of_shapes(guards: Iterable[Guard], text: str, trace: Trace) -> str | None:
    unequal = [
        guard
        for guard in guards
        if (guard.relation, guard.answer) == ("==", False)
        and guard.right not in ("0", "1", "-1")
        and _is_named(guard.left, text)
        and _is_named(guard.right, text)
    ]
    if found := next(filter(None, (_of_unequal(guard, trace) for guard in unequal)), None):
        return found
    if fixed := next((guard for guard in unequal if not formulas.names_in(guard.right)), None):
        return (
            f"it needs {fixed.left} to be {fixed.right}. Resize the sample to a fixed size, or "
            "make the other array follow it, as table[:n] or jax.image.resize does."
        )
    return None


def refusal_for(trace: Trace) -> Refusal:
    """The trace's jaxpr goes as far as the function got."""
    error = trace.error
    assert error
    text = f"{error} {error.__cause__ or error.__context__ or ''}"
    # A flattened sample traces well, and only the dense layer after it fails.
    for equation in equations_in(trace.jaxpr):
        if equation.primitive.name == "reshape":
            old, new = (type_of(atoms[0]).shape for atoms in (equation.invars, equation.outvars))
            if symbols.flattens(old, new) and _is_named(str(symbols.spatial_sizes(new)[0]), text):
                reason = "it flattens a sample, to a length that differs between samples"
                return refusal.refusal_of(equation, reason)
    is_numpys = isinstance(error, jax.errors.TracerArrayConversionError)
    if is_numpys or any(sign in text for sign in _SIGNS_OF_NUMBER):
        cause = _NEEDS_NUMBER
    elif isinstance(error, jax.errors.JAXTypeError) or "Tracer" in text:
        cause = _NEEDS_INTEGER
    else:
        cause = _of_shapes(reversed(trace.guards), text, trace) or (
            "it must work at every size. Give the sample a fixed one first, with jax.image.resize "
            "or a mean over space."
        )
    found = Refusal(
        f"{OP}: f fails at {refusal.line_of(error)} on a sample of shape {trace.shapes[0]}, whose "
        f"sizes are not known while it is traced: {cause}\nThe error was: {refusal.summary(error)}"
    )
    found.__cause__ = error
    return found
