"""Static bounds on how many rows each intermediate array of a lifted function needs."""

import dataclasses
import itertools
import math
from collections.abc import Hashable, Mapping, Set
from typing import NamedTuple

import numpy as np

from jaxops._core import checks
from jaxops._core.parameters import Bounds
from jaxops._graph.rewriting import require
from jaxops._jax.core import JaxprEqn
from jaxops.ragged.lifting import symbols
from jaxops.ragged.lifting.symbols import Shape, Size


class Side(NamedTuple):
    """A symbol: one axis of a ragged argument, which is `unit` times the symbol long."""

    argument: int
    bounds: Bounds
    axis: int
    unit: int
    least: int

    @property
    def most(self) -> int:
        longest = self.bounds.max_size[self.axis] if self.bounds.max_size else self.bounds.capacity
        return max(min(longest, self.bounds.capacity) // self.unit, self.least)


class _LinearBound(NamedTuple):
    """A size is at most `slope * side + excess`, and never more than `most`."""

    side: Side
    slope: float
    excess: float
    most: int


@dataclasses.dataclass(eq=False)
class Capacities:
    """What is known about a batch before it runs.

    Attributes:
      count: the number of samples.
      bounds: for each tuple of symbolic sizes so far. Arrays of equal sizes share an entry, and so
        have their pixels in the same rows.
      plain_divisions: the divisions that are known not to come from `pmean`; see `pmean.py`.
    """

    count: int
    sides: Mapping[str, Side]
    axis_name: Hashable | None
    bounds: dict[Shape, Bounds]
    plain_divisions: Set[JaxprEqn]
    _linear_bounds: dict[Size, _LinearBound] = dataclasses.field(default_factory=dict)

    def at_every_size(self, *sizes: Size) -> list[np.ndarray]:
        """Evaluates formulas in one and the same symbol at each value that it can have."""
        names = {name for size in sizes for name in symbols.names_in(size)}
        require(len(names) == 1, f"a size of {sizes[0]} mixes the sample's axes")
        (name,) = names
        tried = np.arange(self.sides[name].least, self.sides[name].most + 1)
        return [np.broadcast_to(symbols.evaluate(n, {name: tried}), tried.shape) for n in sizes]

    def _linear_bound(self, size: Size) -> _LinearBound:
        if size not in self._linear_bounds:
            (values,) = self.at_every_size(size)
            side = self.sides[symbols.names_in(size)[0]]
            lengths = side.unit * np.arange(side.least, side.most + 1)
            slope = values[-1] / lengths[-1]
            excess = max((values - slope * lengths).max(), 0)
            self._linear_bounds[size] = _LinearBound(side, slope, excess, int(values.max()))
        return self._linear_bounds[size]

    def _rows(self, lines: list[_LinearBound]) -> int:
        """Bounds the batch's total number of pixels, by expanding the product of the linear bounds.

        Summed over the batch, no product of sides can exceed the argument's capacity.
        """
        capacity, rows = lines[0].side.bounds.capacity, 0.0
        for sloped in itertools.product((False, True), repeat=len(lines)):
            sides = [line.side for line in itertools.compress(lines, sloped)]
            total = self.count * math.prod(side.unit * side.most for side in sides)
            factors = (n.slope if s else n.excess for n, s in zip(lines, sloped, strict=True))
            rows += math.prod(factors) * (min(total, capacity) if sides else total)
        return min(round(rows), self.count * math.prod(line.most for line in lines))

    def representative(self, sizes: Shape) -> Shape:
        """The first tuple seen that equals `sizes`. Equal formulas can have different hashes."""
        return (
            sizes if sizes in self.bounds else next((s for s in self.bounds if s == sizes), sizes)
        )

    def bounds_of(self, sizes: Shape) -> Bounds:
        if not sizes:
            return Bounds(self.count)
        sizes = self.representative(sizes)
        if sizes not in self.bounds:
            lines = list(map(self._linear_bound, sizes))
            sides = {line.side for line in lines}
            is_bounded = len(sides) == len(lines) and len({side.argument for side in sides}) == 1
            require(
                is_bounded, f"sizes of {sizes} pair pixels with pixels, which no capacity bounds"
            )
            rows, limit = self._rows(lines), checks.MAX_EXTENT
            require(rows <= limit, f"it needs {rows} rows, past {limit}; split the batch")
            self.bounds[sizes] = Bounds(max(rows, 1), tuple(max(line.most, 1) for line in lines))
        return self.bounds[sizes]


def named_axes(axis_name: Hashable | None, count: int) -> list[tuple[Hashable, int]]:
    return [] if axis_name is None else [(axis_name, count)]
