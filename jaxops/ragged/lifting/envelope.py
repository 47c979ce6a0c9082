"""Upper bounds on a formula in several of a sample's sides, such as `1 + height * width`.

The sides' ranges are cut into cells, and the formula is evaluated on intervals. That is exact where
a cell is a single size, and a little too high elsewhere.
"""

import dataclasses
import functools
import math
from typing import Any

import numpy as np

from jaxops._core import formulas
from jaxops.ragged.lifting.domain import Domain
from jaxops.ragged.lifting.symbols import Size

_CELLS = 1 << 18


@dataclasses.dataclass(frozen=True)
class _Interval:
    """One for each cell. The class also stands in for NumPy while a formula is evaluated."""

    low: Any
    high: Any

    @staticmethod
    def of(value: Any) -> "_Interval":
        return value if isinstance(value, _Interval) else _Interval(value, value)

    @staticmethod
    def _corners(function: Any, left: Any, right: Any) -> "_Interval":
        """For a function that only rises or only falls along each argument."""
        a, b = _Interval.of(left), _Interval.of(right)
        found = [function(x, y) for x in (a.low, a.high) for y in (b.low, b.high)]
        return _Interval(functools.reduce(np.fmin, found), functools.reduce(np.fmax, found))

    def __add__(self, other: Any) -> "_Interval":
        return self._corners(np.add, self, other)

    def __mul__(self, other: Any) -> "_Interval":
        return self._corners(np.multiply, self, other)

    def __neg__(self) -> "_Interval":
        return self * -1

    def __sub__(self, other: Any) -> "_Interval":
        return self + -other

    def __rsub__(self, other: Any) -> "_Interval":
        return -self + other

    def __pow__(self, exponent: int) -> Any:
        return math.prod([self] * exponent)  # type: ignore[list-item]

    __radd__, __rmul__ = __add__, __mul__

    @classmethod
    def floor_divide(cls, left: Any, right: Any) -> "_Interval":
        a, b, found = cls.of(left), cls.of(right), cls._corners(np.floor_divide, left, right)
        spans_zero, largest = (b.low <= 0) & (b.high >= 0), np.maximum(abs(a.low), abs(a.high))
        return cls(
            np.where(spans_zero, -largest, found.low), np.where(spans_zero, largest, found.high)
        )

    @classmethod
    def mod(cls, left: Any, right: Any) -> "_Interval":
        rest, b = left - cls.floor_divide(left, right) * right, cls.of(right)
        limits = np.minimum(b.low + 1, 0), np.maximum(b.high - 1, 0)
        return cls(np.clip(rest.low, *limits), np.clip(rest.high, *limits))

    @classmethod
    def maximum(cls, left: Any, right: Any) -> "_Interval":
        return cls._corners(np.maximum, left, right)

    @classmethod
    def minimum(cls, left: Any, right: Any) -> "_Interval":
        return cls._corners(np.minimum, left, right)


def _cut(least: int, most: int, count: int) -> np.ndarray:
    """Each cell's first side, and then the end."""
    if most - least < count:
        return np.arange(least, most + 2, dtype=float)
    return np.unique(np.geomspace(least, most + 1, count + 1).round())


def _over_cells(size: Size, domain: Domain) -> tuple[np.ndarray, list[tuple[np.ndarray, int]]]:
    """In each cell, the most that the size is; and for each argument that it depends on, the least
    product of those sides and the most that it adds up to over a batch.
    """
    names = formulas.names_in(size)
    count = round(_CELLS ** (1 / len(names)))
    cuts = [_cut(domain.least[n], max(domain.most[n], domain.least[n]), count) for n in names]
    lows, highs = (
        dict(zip(names, np.meshgrid(*ends), strict=True))
        for ends in ([cut[:-1] for cut in cuts], [cut[1:] - 1 for cut in cuts])
    )
    areas = [
        (math.prod(lows[name] for name in own if name in lows), limit)
        for own, limit in domain.areas
        if not set(own).isdisjoint(names)
    ]
    fits = np.logical_and.reduce([area <= max(limit, np.min(area)) for area, limit in areas])
    cells = {name: _Interval(lows[name][fits], highs[name][fits]) for name in names}
    highest = formulas.evaluate(size, cells, _Interval).high
    return highest, [(np.asarray(area)[fits], limit) for area, limit in areas]


def most(size: Size, domain: Domain) -> int:
    """In any one sample."""
    return int(_over_cells(size, domain)[0].max())


def most_in_total(size: Size, domain: Domain, count: int) -> int:
    """Over `count` samples. In each it is at most some multiples of the areas, plus a number."""
    highest, areas = _over_cells(size, domain)
    totals = [count * highest.max()]
    for chosen in (*([each] for each in areas), areas):
        rest, total = highest, 0.0
        for area, limit in chosen:
            is_largest, is_least = area == area.max(), area == area.min()
            rise = rest[is_largest].max() - rest[is_least].max()
            slope = max(rise, 0) / max(area.max() - area.min(), 1)
            rest, total = rest - slope * area, total + slope * limit
        totals.append(total + count * max(rest.max(), 0))
    return math.ceil(min(totals))
