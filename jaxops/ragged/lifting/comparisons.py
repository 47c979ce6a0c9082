"""Answers the comparisons of symbolic sizes that come up while one sample's function is traced.

JAX would raise an error for most of them. We answer as for one example size, whether the user's
code or a library asks, and record each answer as a guard, as PyTorch's compiler does.
"""

import contextlib
import dataclasses
import functools
import math
import numbers
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxops._core import checks, formulas
from jaxops._jax import symbolic
from jaxops.ragged.lifting import symbols
from jaxops.ragged.lifting.guards import RELATIONS, Guard
from jaxops.ragged.lifting.symbols import Size


class _Thread(threading.local):
    open: tuple["Assumptions", ...] = ()  # of the traces that are under way
    is_answering = False


_thread = _Thread()


@dataclasses.dataclass
class Assumptions:
    """How one trace's comparisons are answered, and the guards that record the answers.

    Attributes:
      least: each symbol's lower bound.
      example: a value for each symbol. Comparisons are answered as they come out for these.
      is_equal: answers `==` for two sizes that are equal in the example, but not always. A trace
        can be lifted only if this says no.
      optimistic: whether to raise `least` when that simplifies `max(size, 0)` to `size`.
      most: bounds a size from above, in any sample that the batch can hold.
      origin: gives the stack of the current comparison, for an error message.
      guards: each answer so far, with the origins of the comparisons that got it.
    """

    least: dict[str, int]
    example: dict[str, int]
    is_equal: Callable[[Guard], bool] = lambda _: False
    optimistic: bool = False
    most: Callable[[Size], float] = lambda _: math.inf
    origin: Callable[[], Any] = lambda: None
    guards: dict[Guard, list[Any]] = dataclasses.field(default_factory=dict)

    @property
    def is_open(self) -> bool:
        return any(self is known for known in _thread.open)

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        _thread.open += (self,)
        try:
            yield
        finally:
            _thread.open = _thread.open[:-1]

    def holds_at_example(self, guard: Guard) -> bool:
        return bool(guard.holds({n: max(v, self.least[n]) for n, v in self.example.items()}))

    def note(self, guard: Guard) -> bool:
        """Records the guard, unless the trace has ended, and gives its answer."""
        if self.is_open:
            self.guards.setdefault(guard, []).append(self.origin())
        return guard.answer


def _is_constant(left: Size, right: Any) -> bool:
    """Whether two symbolic sizes differ by a constant, so that comparing them needs no guard."""
    return symbols.is_symbolic(right) and not symbols.is_symbolic(left - right)


def _ordered(relation: str) -> Callable[..., Any]:
    def compare(known: Assumptions, original: Any, left: Size, right: Any) -> bool:
        if _is_constant(left, right):
            return RELATIONS[relation](left - right, 0)
        guard = Guard(str(left), relation, str(right), True)
        guard = guard._replace(answer=known.holds_at_example(guard))
        if known.is_open or guard in known.guards:
            return known.note(guard)
        answers = RELATIONS[relation](formulas.values(guard.difference, known.least), 0)
        ahead = (
            guard.difference if (relation[0] == "<") == guard.answer else f"-({guard.difference})"
        )
        allows_equal = RELATIONS[relation](0, 0) == guard.answer
        is_certain = np.all(answers == guard.answer) or known.most(ahead) < allows_equal
        return guard.answer if is_certain else original(left, right)

    return compare


def _equal(known: Assumptions, _: Any, left: Size, right: Any) -> bool:
    if left is right or _is_constant(left, right):
        return left is right or left - right == 0
    guard = Guard(str(left), "==", str(right), True)
    if guard.negated() in known.guards or not known.holds_at_example(guard):
        return known.note(guard.negated())
    is_always = not formulas.values(guard.difference, known.least).any()
    is_equal = is_always or (known.is_open and known.is_equal(guard))
    return known.note(guard._replace(answer=is_equal))


def _truth(known: Assumptions, _: Any, size: Size) -> bool:
    return not _equal(known, None, size, 0)


def _extreme(sign: int) -> Callable[..., Any]:
    """Makes `max` for a sign of 1, and `min` for -1. They need no guard."""

    def choose(known: Assumptions, original: Any, left: Size, right: Size) -> Size:
        lead = sign * (left - right)
        if not symbols.is_symbolic(lead):
            return left if lead >= 0 else right
        keeps_size = sign > 0 and not symbols.is_symbolic(right) and right == 0
        if keeps_size and known.optimistic and known.is_open:
            known.least |= formulas.not_negative_from(lead, known.least)
        leads = formulas.values(lead, known.least)
        if (leads >= 0).all() or (leads <= 0).all():
            return formulas.simplified(left if (leads >= 0).all() else right, known.least)
        if sign < 0 and not symbols.is_symbolic(right) and known.most(left) <= right:
            return left  # so `table[:n]` has n rows, if the table is long enough for any sample
        return formulas.simplified(original(left, right), known.least)

    return choose


def _quotient(known: Assumptions, original: Any, size: Size, divisor: Size) -> Size:
    return formulas.simplified(original(size, divisor), known.least)


_COMPARISONS: dict[str, Callable[..., Any]] = {
    "__ge__": _ordered(">="),
    "__gt__": _ordered(">"),
    "__le__": _ordered("<="),
    "__lt__": _ordered("<"),
    "__eq__": _equal,
    "__bool__": _truth,
}
_OPERATIONS: dict[str, Callable[..., Any]] = {
    "__floordiv__": _quotient,
    **dict.fromkeys(("max", "rmax"), _extreme(1)),
    **dict.fromkeys(("min", "rmin"), _extreme(-1)),
}
_ANSWERS = _COMPARISONS | _OPERATIONS


def _operand(value: Any, scope: Any, takes_fractions: bool) -> Any:
    """Converts the other operand to a size of this scope or a Python number, or else to None."""
    if symbols.is_symbolic(value):
        return value if value.scope is scope else None
    if isinstance(value, np.ndarray) and not value.shape:
        value = value[()]
    if checks.is_integer(value):
        return int(value)
    is_number = isinstance(value, numbers.Real) and takes_fractions and np.isfinite(float(value))
    return float(value) if is_number else None


def _answer(known: Assumptions, name: str, size: Size, *others: Any) -> Any:
    original = symbolic.ORIGINALS[name]
    if _thread.is_answering:  # JAX's arithmetic on formulas asks questions of its own
        return original(size, *others)
    operands = [_operand(other, size.scope, name in _COMPARISONS) for other in others]
    if any(operand is None for operand in operands):
        return original(size, *others)
    _thread.is_answering = True
    try:
        return _ANSWERS[name](known, original, size, *operands)
    finally:
        _thread.is_answering = False


def new_scope(known: Assumptions) -> jax.export.SymbolicScope:
    """A scope whose symbolic sizes have their comparisons answered by `known`."""
    return symbolic.scope_with(functools.partial(_answer, known))
