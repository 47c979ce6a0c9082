"""Finds Python code that branches on a symbolic size, of which a file would keep only one side.

JAX refuses to say whether `h > 8`, but it answers `h == 8` and `h % 2 == 1` with False. So each
such question is recorded, and the saved graph is tried against the model at sizes where it is true.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._core import formulas
from jaxops._core.checks import NARROW_TYPES
from jaxops._graph.atoms import equations_in
from jaxops._jax.core import ShapedArray, type_of
from jaxops.dropin.freezing.arguments import inputs_among, is_static
from jaxops.dropin.freezing.program import ModelTrace
from jaxops.dropin.saving import sizes
from jaxops.dropin.saving.sizes import Questions

Point = dict[str, int]
Tracing = Callable[[Sequence[Any]], tuple[ModelTrace, Any]]

_DRAWS, _LARGEST_DRAWN, _LARGEST_ASKED, _TRIES = 50_000, 2048, 1 << 20, 4
# Of the largest value, since the two may round in different places.
_TOLERANCE, _NARROW_TOLERANCE = 1e-4, 2e-2


def _is_key(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


def _example(kind: Any, low: float, rng: np.random.Generator) -> Any:
    if _is_key(kind):
        return jnp.broadcast_to(jax.random.key(0), kind.shape)
    # Integers are 0 or 1, which suits tokens, masks and lengths.
    is_float = jnp.issubdtype(kind.dtype, jnp.inexact)
    return (
        rng.uniform(low, 2, kind.shape) if is_float else rng.integers(2, size=kind.shape)
    ).astype(kind.dtype)


def _results(trace: ModelTrace, kinds: Sequence[Any]) -> Iterator[np.ndarray]:
    """For positive inputs, which have roots and logarithms, and then for both signs."""
    run, rng = jax.jit(trace.as_callable()), np.random.default_rng(0)
    for low in 0.1, -2:
        found = run(*trace.arrays(), *(_example(kind, low, rng) for kind in inputs_among(kinds)))
        yield from (np.asarray(y) for y in found if not _is_key(y))


def _agree(first: ModelTrace, second: ModelTrace, kinds: Sequence[Any]) -> bool:
    made = (type_of(v).dtype for equation in equations_in(first.jaxpr) for v in equation.outvars)
    tolerance = _NARROW_TOLERANCE if any(t in NARROW_TYPES for t in made) else _TOLERANCE

    def are_close(a: np.ndarray, b: np.ndarray) -> bool:
        if (a.shape, a.dtype) != (b.shape, b.dtype):
            return False
        a, b = a.astype(complex), b.astype(complex)
        return np.allclose(a, b, 0, tolerance * np.abs(a[np.isfinite(a)]).max(initial=0), True)

    return all(map(are_close, _results(first, kinds), _results(second, kinds)))


@dataclasses.dataclass
class BranchCheck:
    """Compares a model with its saved graph, for arguments of these symbolic `kinds`."""

    model: Tracing
    saved: Tracing
    kinds: Sequence[Any]
    symbols: Mapping[str, Any]
    constraints: Sequence[str]

    def _kinds_at(self, point: Point) -> list[Any]:
        def at(kind: Any) -> ShapedArray:
            shape = [sizes.size_at(size, {**self.symbols, **point}) for size in kind.shape]
            return ShapedArray(shape, kind.dtype, weak_type=kind.weak_type)

        return [kind if is_static(kind) else at(kind) for kind in self.kinds]

    def _points(self, question: str, fixed: Point) -> list[Point]:
        """A few at which the answer is yes, the smallest first."""
        rng, asked = np.random.default_rng(0), formulas.names_in(question)
        draws = {name: (_LARGEST_DRAWN ** rng.random(_DRAWS)).astype(int) for name in self.symbols}
        if len(asked) == 1:
            sides = np.arange(1, _LARGEST_ASKED)
            if len(hits := sides[formulas.evaluate(question, {asked[0]: sides})]):
                draws[asked[0]] = hits[np.minimum(draws[asked[0]], len(hits)) - 1]
        draws |= {name: np.full(_DRAWS, side) for name, side in fixed.items()}
        holds = np.ones(_DRAWS, bool)
        for condition in question, *self.constraints:
            holds &= formulas.evaluate(condition, draws)
        # On an axis of 1 or 2, the two sides of a branch may agree.
        cost = np.sum([np.log(n) + 8 * (n < 3) * bool(asked) for n in draws.values()], 0)
        found = np.flatnonzero(holds)[np.argsort(cost[holds])]
        tries = np.geomspace(1, len(found) / 2 + 1, _TRIES if len(found) else 0, dtype=int) - 1
        return [{name: int(n[draw]) for name, n in draws.items()} for draw in found[tries]]

    def _try(self, question: str, fixed: Point, cause: str) -> Point | None:
        for point in self._points(question, fixed):
            kinds = self._kinds_at(point)
            try:
                expected, structure = self.model(kinds)
            except Exception:  # it may need larger sizes
                continue
            found, saved_structure = self.saved(kinds)
            if structure != saved_structure or not _agree(expected, found, kinds):
                raise TypeError(
                    f"save: {cause}, and computes something else at {point}. A file has one graph, "
                    "so remove the branch, exclude those sizes with symbolic_shape's constraints, "
                    "or save fixed sizes."
                )
            return point
        return None

    def _follow(self, questions: Questions, fixed: Point) -> None:
        tried: list[Point] = []
        for question, place in questions.items():
            if any(formulas.evaluate(question, point) for point in tried):
                continue
            if (point := self._try(question, fixed, f"{place} asks whether {question}")) is None:
                continue
            tried.append(point)
            # A yes may lead to another question, as in `h == 224 and w == 224`.
            known = fixed | {name: point[name] for name in formulas.names_in(question)}
            if len(fixed) < len(known) < len(self.symbols):
                with sizes.tracing_with(self.symbols) as further, contextlib.suppress(Exception):
                    self.model(self._kinds_at(known))
                self._follow(further, known)

    def run(self, questions: Questions) -> None:
        """The least sizes are always tried, since a lookup in a dict or a set asks nothing."""
        if self.symbols:
            self._follow(questions, {})
            self._try("0 == 0", {}, "the function treats symbolic sizes unlike numbers")
