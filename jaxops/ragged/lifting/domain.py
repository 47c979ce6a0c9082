"""The set of sizes that a batch's samples can have, and the choice of sizes to test."""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Self

import numpy as np

from jaxops.ragged.lifting.guards import Guard

_GRID = 1 << 14  # roughly how many points `grid` gives
_LONGEST_LINE = 1 << 22


@dataclasses.dataclass(frozen=True)
class Domain:
    """Bounds on each symbol. A point is one sample's size: an array with a value for each symbol.

    Attributes:
      areas: for each argument, its symbols and the most that their product can be.
      samples: the points of the batch's own samples, by index, if its sizes are concrete.
    """

    least: Mapping[str, int]
    most: Mapping[str, int]
    areas: Sequence[tuple[Sequence[str], int]]
    samples: Mapping[int, Mapping[str, int]] | None

    def narrowed(self, least: Mapping[str, int]) -> Self:
        """The domain of these symbols alone, with these lower bounds."""
        return dataclasses.replace(self, least=least)

    @property
    def example(self) -> dict[str, int]:
        """Large sides, which are the least likely to be a special case."""
        if not self.samples:
            return {name: self.most[name] for name in self.least}
        sample = max(self.samples.values(), key=lambda sides: sorted(sides.values()))
        return {name: sample[name] for name in self.least}

    def sides(self, points: np.ndarray) -> dict[str, np.ndarray]:
        return dict(zip(self.least, points.T, strict=True))

    def point(self, sides: Mapping[str, int]) -> np.ndarray:
        return np.array([sides[name] for name in self.least])

    def holds(self, points: np.ndarray) -> np.ndarray:
        """Whether each point is in the domain."""
        sides = self.sides(points)
        inside = (points >= self.point(self.least)) & (points <= self.point(self.most))
        fits = (
            math.prod(sides[name].astype(float) for name in names if name in sides) <= area
            for names, area in self.areas
        )
        return np.logical_and.reduce(np.broadcast_arrays(inside.all(-1), *fits))

    def _line(self, through: np.ndarray, name: str) -> np.ndarray:
        sides = np.arange(self.least[name], min(self.most[name], _LONGEST_LINE) + 1)
        points = np.tile(through, (len(sides) + 1, 1))
        points[:, list(self.least).index(name)] = np.append(sides, self.most[name])
        return points[self.holds(points)]

    def grid(self) -> np.ndarray:
        """Every point of a small domain. Of a larger one, the small sides and powers of two."""
        count = max(round(_GRID ** (1 / len(self.least))) - 8, 1)
        axes = []
        for name, least in self.least.items():
            most = max(self.most[name], least)
            powers = 2 ** np.arange(most.bit_length())[-min(count, 8) :]
            axes.append(np.unique([*range(least, min(least + count, most)), *powers, most]))
        if math.prod(map(len, axes)) > 4 * _GRID:  # too many symbols for every combination
            points = np.stack(
                [np.random.default_rng(i).choice(a, _GRID) for i, a in enumerate(axes)], 1
            )
        else:
            points = np.stack(np.meshgrid(*axes, indexing="ij"), -1).reshape(-1, len(axes))
        return points[self.holds(points)]

    def violating(self, guards: Iterable[Guard], near: np.ndarray) -> np.ndarray:
        """Points at which one of the guards fails, which differ from `near` in only one side."""
        found = [np.empty((0, len(self.least)), int)]
        lines = {name: self._line(near, name) for name in self.least}
        for guard in guards:
            for line in map(lines.__getitem__, guard.names):
                found.append(line[~guard.holds(self.sides(line))][:2])
        return np.concatenate(found)


def common_sizes_first(points: np.ndarray) -> np.ndarray:
    """Sorts squares first, then sides with small odd factors, as code often names those."""
    odd_part = (points // (points & -points)).max(1)
    is_oblong = (points != points[:, :1]).any(1)
    return points[np.lexsort((points.sum(1), odd_part, is_oblong))]


def longest(points: np.ndarray) -> np.ndarray:
    """The first point with the longest side along each axis."""
    return np.unique(points[points.argmax(0)], axis=0) if len(points) else points
