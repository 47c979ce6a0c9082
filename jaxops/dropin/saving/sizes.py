"""Symbolic sizes, as a model is traced for saving and as it is loaded."""

import contextlib
import inspect
import itertools
import numbers
import operator
import types
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxops._core import formulas
from jaxops._core.formulas import Size
from jaxops._jax import symbolic
from jaxops._jax.core import max_dim, min_dim

# By each equality that a trace took to be false, where it was asked.
Questions = dict[str, str]

_ON_SIZES = types.SimpleNamespace(
    floor_divide=operator.floordiv, mod=operator.mod, maximum=max_dim, minimum=min_dim
)
_SIDES = np.arange(1, 1 << 16)
_SIMPLIFIED = "__floordiv__", "max", "rmax", "min", "rmin"
# A setting on which JAX's caches depend. A trace that they answered would ask nothing.
_trace_number, _NUMBERS = jax.make_user_context(), itertools.count()
_SYMBOLIC_ADVICE = (
    "save traces the function with symbolic sizes. Write x.shape[0] for len(x), state what the "
    "model needs, as in symbolic_shape('b, 32 * h, n', constraints=['n <= 512']), or fix the sizes."
)


def size_at(formula: Size, sizes: Mapping[str, Size]) -> Size:
    """`sizes` may be symbolic themselves, as under `ragged.vmap`."""
    return formulas.evaluate(formula, sizes, _ON_SIZES)


def _least(name: str, symbol: Size) -> int:
    own = (c for c in symbolic.constraints_of(symbol) if formulas.names_in(c) == [name])
    holds = [_SIDES > 0, *(formulas.evaluate(constraint, {name: _SIDES}) for constraint in own)]
    return int(_SIDES[np.argmax(np.all(holds, 0))])


def _note(questions: Questions, size: Size, other: Any) -> None:
    """Not for JAX's and our own questions, whose code is written to be right at any size."""
    frame: Any = inspect.currentframe()
    while frame.f_code.co_name in ("_note", "answer", "method", "__ne__"):
        frame = frame.f_back
    is_size = isinstance(other, numbers.Integral) or getattr(other, "scope", None) is size.scope
    if is_size and frame.f_globals.get("__name__", "").partition(".")[0] not in ("jax", "jaxops"):
        questions[f"{size} == {other}"] = f"{frame.f_code.co_filename}:{frame.f_lineno}"


@contextlib.contextmanager
def tracing_with(symbols: Mapping[str, Size]) -> Iterator[Questions]:
    """Gives equal sizes one form, or JAX could not add a strided block to its shortcut."""
    questions: Questions = {}
    least = {name: _least(name, symbol) for name, symbol in symbols.items()}

    def answer(name: str, size: Size, *others: Any) -> Any:
        found = symbolic.ORIGINALS[name](size, *others)
        if name == "__bool__":
            _note(questions, size, 0)
        elif name == "__eq__" and not found:
            _note(questions, size, *others)
        elif name in _SIMPLIFIED and jax.export.is_symbolic_dim(found):
            return (
                formulas.simplified(found, least)
                if least.keys() >= {*formulas.names_in(found)}
                else found
            )
        return found

    try:
        with symbolic.answering(symbols.values(), answer), _trace_number(next(_NUMBERS)):
            yield questions
    except Exception as error:
        if symbols:
            error.add_note(_SYMBOLIC_ADVICE)
        raise
