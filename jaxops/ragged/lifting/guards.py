"""Guards: the answers that a trace was given about sizes, to be checked against real ones."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from jaxops._core import formulas

RELATIONS = {
    "==": operator.eq,
    ">=": operator.ge,
    ">": operator.gt,
    "<=": operator.le,
    "<": operator.lt,
}

Sides = Mapping[str, Any]  # for each symbol, an int or an array of them


class Guard(NamedTuple):
    """`left relation right` was given this `answer`. As text, the formulas outlive their trace."""

    left: str
    relation: str
    right: str
    answer: bool

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys([*formulas.names_in(self.left), *formulas.names_in(self.right)]))

    @property
    def difference(self) -> str:
        return f"{self.left} - ({self.right})"

    def holds(self, sides: Sides, xp: ModuleType = np) -> Any:
        left, right = (formulas.evaluate(size, sides, xp) for size in (self.left, self.right))
        return RELATIONS[self.relation](left, right) == self.answer

    def negated(self) -> "Guard":
        return self._replace(answer=not self.answer)


Region = Sequence[Guard]  # the sizes at which all of these hold


def all_hold(guards: Iterable[Guard], sides: Sides, xp: ModuleType = np) -> Any:
    holds = xp.ones_like(next(iter(sides.values())), bool)
    for guard in guards:
        holds &= guard.holds(sides, xp)
    return holds
