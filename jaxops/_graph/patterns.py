"""Patterns, which say what a rule looks for.

    Op("mul", Op("exp", "x", name="exp"), 2)

matches `exp(x) * 2` and `2 * exp(x)`, and captures the variable `x` and the equation `exp`. An
operand's pattern is one of:

    "x"           anything. A name that is used twice must match the same variable.
    2             a literal with this value.
    Op(...)       the result of an equation.
    Reshaped(p)   `p`, perhaps after steps that change no value and keep their order.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from jaxops._graph import moves
from jaxops._graph.atoms import scalar
from jaxops._graph.function import Function
from jaxops._jax.core import Atom, JaxprEqn, Primitive
from jaxops._jax.equations import CALLS, body_of

Captures = dict[str, Any]

_COMMUTATIVE = "add", "add_any", "mul", "max", "min", "eq", "ne", "and", "or"


class Reshaped(NamedTuple):
    pattern: "Operand"


class Op:
    """An equation of `primitives`: ours, or JAX's by name, with spaces between alternatives.

    The `operands` are patterns for its first operands.
    """

    def __init__(
        self,
        primitives: str | Primitive | tuple[Primitive, ...],
        *operands: "Operand",
        name: str = "",
    ) -> None:
        many = primitives if isinstance(primitives, tuple) else (primitives,)
        self.primitives = " ".join(getattr(each, "name", str(each)) for each in many).split()
        self.operands, self.name = operands, name

    def match(self, function: Function, equation: JaxprEqn) -> Captures | None:
        return _match_equation(self, function, equation, {})

    def match_result(self, function: Function, atom: Atom) -> Captures | None:
        """For the equation that makes `atom`."""
        return _match_operand(self, function, atom, {})


Operand = str | float | Op | Reshaped


def captures_of(pattern: Operand) -> set[str]:
    if isinstance(pattern, Op):
        return set(filter(None, [pattern.name])).union(*map(captures_of, pattern.operands))
    if isinstance(pattern, Reshaped):
        return captures_of(pattern.pattern)
    return {pattern} if isinstance(pattern, str) else set()


def _match_operand(
    pattern: Operand, function: Function, atom: Atom, found: Captures
) -> Captures | None:
    if isinstance(pattern, str):
        return found | {pattern: atom} if found.get(pattern, atom) is atom else None
    if isinstance(pattern, Reshaped):
        return _match_operand(
            pattern.pattern, function, moves.before_reshapes(function, atom), found
        )
    if isinstance(pattern, Op):
        producer = function.producer_of(atom)
        return _match_equation(pattern, function, producer, found) if producer else None
    return found if scalar(atom) == pattern else None


def _match_equation(
    pattern: Op, function: Function, equation: JaxprEqn, before: Captures
) -> Captures | None:
    name, atoms = equation.primitive.name, equation.invars
    if name not in pattern.primitives or len(atoms) < len(pattern.operands):
        return None
    for order in (atoms, atoms[::-1]) if name in _COMMUTATIVE else (atoms,):
        found: Captures | None = before | {pattern.name: equation} if pattern.name else before
        for operand, atom in zip(pattern.operands, order, strict=False):
            found = None if found is None else _match_operand(operand, function, atom, found)
        if found is not None:
            return found
    return None


def is_call_in(call: JaxprEqn, model: Callable[..., Any]) -> bool:
    """Whether `model`, on operands of the same types, makes this very call.

    This recognises one of JAX's library functions by its equations, whatever it is named.
    """
    traced = jax.make_jaxpr(model)(*(atom.aval for atom in call.invars))
    calls = (e for e in traced.eqns if e.primitive is call.primitive and e.primitive.name in CALLS)
    # As text, since comparing symbolic sizes themselves would add guards.
    return any(str(body_of(other)[0]) == str(body_of(call)[0]) for other in calls)
