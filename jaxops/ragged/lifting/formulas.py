"""Compares and simplifies symbolic sizes by evaluating them, where JAX goes by their form.

JAX cannot see that two strided layers give equal sizes, and it nests `max(size, 0)` at each
unpadded layer until tracing never ends.
"""

from collections.abc import Mapping
from fractions import Fraction

import jax
import numpy as np

from jaxops._jax import symbolic
from jaxops.ragged.lifting import symbols
from jaxops.ragged.lifting.symbols import Size

# A formula is linear but for a pattern that repeats with the product of its strides.
_LONGEST_PERIOD = 4096
_FAR = (2 ** np.arange(13, 31)[:, None] + 7 * np.arange(16)).ravel()
_OFFSETS = np.concatenate([np.arange(_LONGEST_PERIOD), _FAR])
_FEW_OFFSETS = np.concatenate([np.arange(16), 2 ** np.arange(5, 17) + np.arange(12)])

Least = Mapping[str, int]  # each symbol's lower bound


def values(size: Size, least: Least) -> np.ndarray:
    """Evaluates a size at many allowed sides. With only one symbol, they are in rising order."""
    names = symbols.names_in(size)
    offsets = _OFFSETS if len(names) == 1 else _FEW_OFFSETS[:: 1 + len(names) // 4]
    tried = np.meshgrid(*(least[name] + offsets for name in names), sparse=True)
    return np.asarray(symbols.evaluate(size, dict(zip(names, tried, strict=True))))


def not_negative_from(size: Size, least: Least) -> dict[str, int]:
    """A raised lower bound for the size's one symbol, above which it is never negative, or `{}`."""
    holds, names = values(size, least) >= 0, symbols.names_in(size)
    if holds.all() or len(names) != 1:
        return {}
    last = np.flatnonzero(~holds)[-1]
    if last >= len(holds) - 64 or holds[:last].any():  # it comes and goes
        return {}
    tried = least[names[0]] + np.arange(_OFFSETS[last], _OFFSETS[last + 1])
    return {names[0]: int(tried[symbols.evaluate(size, {names[0]: tried}) < 0][-1]) + 1}


def simplified(size: Size, least: Least) -> Size:
    """Rewrites a size as `(a * side + b) // c`, so that equal sizes look equal.

    If it is constant for small sides, the result is the larger of that formula and a number.
    """
    is_polynomial = "(" not in str(size)
    if is_polynomial or len(names := symbols.names_in(size)) != 1:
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
