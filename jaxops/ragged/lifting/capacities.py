"""Static bounds on how many rows each intermediate array of a lifted function needs."""

import dataclasses
import itertools
import math
from collections.abc import Hashable, Mapping, Sequence, Set
from typing import NamedTuple, Self

import numpy as np

from jaxops._core import checks, formulas
from jaxops._core.parameters import Bounds
from jaxops._graph.rewriting import require
from jaxops._jax.core import JaxprEqn
from jaxops.ragged.lifting import envelope, symbols
from jaxops.ragged.lifting.domain import Domain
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
      domain: the sizes that a sample can have.
      bounds: for each tuple of symbolic sizes so far. Arrays of equal sizes share an entry, and so
        have their pixels in the same rows.
      plain_divisions: the divisions that are known not to come from `pmean`; see `pmean.py`.
      takes_detours: whether a ragged axis may be padded, scanned, flattened or written into.
      may_repeat: whether a sample may be there several times, so that no capacity bounds them.
    """

    count: int
    domain: Domain
    sides: Mapping[str, Side]
    axis_name: Hashable | None
    bounds: dict[Shape, Bounds]
    plain_divisions: Set[JaxprEqn]
    takes_detours: bool = True
    may_repeat: bool = False
    _linear_bounds: dict[Size, _LinearBound] = dataclasses.field(default_factory=dict)
    _most: dict[Size, int] = dataclasses.field(default_factory=dict)

    def require_detours(self) -> None:
        require(self.takes_detours, "it is simpler at a fixed size")

    def of_lanes(self, count: int) -> Self:
        """For a batch of any `count` of the samples."""
        return dataclasses.replace(self, count=count, bounds={}, may_repeat=True)

    def most(self, size: Size) -> int:
        """A bound on a symbolic size in any sample. It is at least 1."""
        if size not in self._most:
            equal = next((n for known, n in self._most.items() if known == size), None)
            self._most[size] = equal or max(envelope.most(size, self.domain), 1)
        return self._most[size]

    def extents(self, shape: Sequence[Size]) -> tuple[int, ...]:
        """The shape of a sample when it is padded."""
        return tuple(self.most(n) if symbols.is_symbolic(n) else n for n in shape)

    def can_be_zero(self, size: Size) -> bool:
        return bool(formulas.values(size, self.domain.least).min() < 1)

    def is_paired(self, shape: Shape) -> bool:
        """Whether it pairs positions with other positions, as attention's scores do."""
        sizes = symbols.spatial_sizes(shape)
        names = [name for size in sizes for name in formulas.names_in(size)]
        arguments = {self.sides[name].argument for name in names}
        return len(sizes) > 1 and (len(set(names)) < len(names) or len(arguments) > 1)

    def at_every_size(self, *sizes: Size) -> list[np.ndarray]:
        """Evaluates formulas in one and the same symbol at each value that it can have."""
        names = {name for size in sizes for name in formulas.names_in(size)}
        require(len(names) == 1, f"a size of {sizes[0]} mixes the sample's axes")
        (name,) = names
        tried = np.arange(self.sides[name].least, self.sides[name].most + 1)
        return [np.broadcast_to(formulas.evaluate(n, {name: tried}), tried.shape) for n in sizes]

    def _linear_bound(self, size: Size) -> _LinearBound:
        if size not in self._linear_bounds:
            (values,) = self.at_every_size(size)
            side = self.sides[formulas.names_in(size)[0]]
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
            if self.may_repeat:
                rows = self.count * math.prod(self.extents(sizes))
            elif self.is_paired(sizes) or any(len(formulas.names_in(n)) > 1 for n in sizes):
                rows = envelope.most_in_total(math.prod(sizes), self.domain, self.count)
            else:
                rows = self._rows(list(map(self._linear_bound, sizes)))
            limit = checks.MAX_EXTENT
            require(rows <= limit, f"it needs {rows} rows, past {limit}; split the batch")
            self.bounds[sizes] = Bounds(max(rows, 1), self.extents(sizes))
        return self.bounds[sizes]


def named_axes(axis_name: Hashable | None, count: int) -> list[tuple[Hashable, int]]:
    return [] if axis_name is None else [(axis_name, count)]
