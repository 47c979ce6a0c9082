"""Evaluates symbolic sizes, and so compares and simplifies them, where JAX goes by their form.

JAX cannot see that two strided layers give equal sizes, and it nests `max(size, 0)` at each
unpadded layer until tracing never ends.
"""

import ast
import functools
import operator
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any

import jax
import numpy as np

from jaxops._jax import symbolic

Size = Any  # an int, or one of JAX's symbolic expressions, whose class is private

# A formula is linear but for a pattern that repeats with the product of its strides.
_LONGEST_PERIOD = 4096
_FAR = (2 ** np.arange(13, 31)[:, None] + 7 * np.arange(16)).ravel()
_OFFSETS = np.concatenate([np.arange(_LONGEST_PERIOD), _FAR])
_FEW_OFFSETS = np.concatenate([np.arange(16), 2 ** np.arange(5, 17) + np.arange(12)])

Least = Mapping[str, int]  # each symbol's lower bound

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.Eq: operator.eq,
    ast.GtE: operator.ge,
    ast.LtE: operator.le,
}
_FUNCTIONS = {"floordiv": "floor_divide", "mod": "mod", "max": "maximum", "min": "minimum"}


@functools.lru_cache(4096)
def _parsed(formula: str) -> tuple[ast.expr, tuple[str, ...]]:
    """JAX exposes a formula only as text, which is Python apart from `^` for powers."""
    tree = ast.parse(formula.strip().replace("^", "**"), mode="eval").body
    names = sorted((n.col_offset, n.id) for n in ast.walk(tree) if isinstance(n, ast.Name))
    return tree, tuple(dict.fromkeys(name for _, name in names if name not in _FUNCTIONS))


def names_in(size: Size) -> list[str]:
    return list(_parsed(str(size))[1])


def evaluate(size: Size, sides: Mapping[str, Any], xp: Any = np) -> Any:
    """`sides` has an array for each symbol. The text may come from a file, so it is never run."""

    def value(node: ast.expr) -> Any:
        match node:
            case ast.Constant(number):
                return number
            case ast.Name(name):
                return sides[name]
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                return _OPERATORS[type(op)](value(left), value(right))
            case ast.UnaryOp(sign, operand):
                return _OPERATORS[type(sign)](value(operand))
            case ast.Call(ast.Name(name), operands):
                return getattr(xp, _FUNCTIONS[name])(*map(value, operands))
        raise ValueError(f"{size!r} is no formula for a size")

    with np.errstate(all="ignore"):  # a guard's divisor may be 0 where an earlier guard fails
        return value(_parsed(str(size))[0])


def values(size: Size, least: Least) -> np.ndarray:
    """Evaluates a size at many allowed sides. With only one symbol, they are in rising order."""
    names = names_in(size)
    offsets = _OFFSETS if len(names) == 1 else _FEW_OFFSETS[:: 1 + len(names) // 4]
    tried = np.meshgrid(*(least[name] + offsets for name in names), sparse=True)
    return np.asarray(evaluate(size, dict(zip(names, tried, strict=True))))


def not_negative_from(size: Size, least: Least) -> dict[str, int]:
    """A raised lower bound for the size's one symbol, above which it is never negative, or `{}`."""
    holds, names = values(size, least) >= 0, names_in(size)
    if holds.all() or len(names) != 1:
        return {}
    last = np.flatnonzero(~holds)[-1]
    if last >= len(holds) - 64 or holds[:last].any():  # it comes and goes
        return {}
    tried = least[names[0]] + np.arange(_OFFSETS[last], _OFFSETS[last + 1])
    return {names[0]: int(tried[evaluate(size, {names[0]: tried}) < 0][-1]) + 1}


def simplified(size: Size, least: Least) -> Size:
    """Rewrites a size as `(a * side + b) // c`, so that equal sizes look equal.

    If it is constant for small sides, the result is the larger of that formula and a number.
    """
    is_polynomial = "(" not in str(size)
    if is_polynomial or len(names := names_in(size)) != 1:
        return size
    sides, found = least[names[0]] + _OFFSETS, values(size, least)
    slope = Fraction(int(found[-1] - found[0]), int(_OFFSETS[-1]))
    if not slope:
        return size
    sign = -1 if slope < 0 else 1
    rising, moved = sign * found, found != found[0]
    start = np.argmax(moved)
    slope = Fraction(int(rising[-1] - rising[start]), int(sides[-1] - sides[start]) or 1)
    a, c = slope.limit_denominator(_LONGEST_PERIOD).as_integer_ratio()
    b = int((c * rising - a * sides)[moved].max())
    line = (a * sides + b) // c
    if a <= 0 or np.any(np.maximum(line, rising[0]) != rising):
        return size
    (side,) = jax.export.symbolic_shape(names[0], scope=size.scope)
    divide, larger = symbolic.ORIGINALS["__floordiv__"], symbolic.ORIGINALS["max"]
    fitted = divide(a * side + b % c, c) + b // c
    return sign * (fitted if line[0] == rising[0] else larger(fitted, int(rising[0])))
