"""Checks that a symbolic trace computes what its function does, at every size that can occur.

If the batch's sizes are concrete, the function is traced at each, and the traces are compared.

Otherwise we find sizes at which a guard fails, trace again with the other answer, and compare. Most
guards come from JAX's own shortcuts, which change no result. Last, we trace at some concrete sizes,
to catch branches that leave no guard, such as a lookup by hash or a test of a size's type.

`Domain` says what a point is. `sides` is the same as a dictionary from symbol to value.
"""

import collections
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxops._core import formulas
from jaxops._graph.atoms import equations_in
from jaxops._jax.core import set_xla_metadata
from jaxops.ragged.lifting import causes, refusal, symbols, tracing
from jaxops.ragged.lifting.comparisons import Assumptions
from jaxops.ragged.lifting.domain import Domain, common_sizes_first, longest
from jaxops.ragged.lifting.equivalence import Comparison, compare
from jaxops.ragged.lifting.flattening import FlatGraph
from jaxops.ragged.lifting.guards import Guard, Region, all_hold
from jaxops.ragged.lifting.tracing import Trace

# Each of the main trace's guards is flipped in some other trace, whatever that costs. Guards that
# only those traces have get up to this many more. After that, tracing goes on while the total
# number of equations is within the budget.
_MAX_FOLLOW_UPS = 8
_BUDGET = 400
_RUN = 30  # what running a comparison costs, in equations

_Sides = Mapping[str, int]


def _paths(trace: Trace) -> list[str]:
    numbered = trace.structure.unflatten(range(trace.structure.num_leaves))
    return [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(numbered)]


def _difference(first: Trace, second: Trace, sides: _Sides, by_shape: bool = False) -> Comparison:
    if second.error or len(first.derivatives) != len(second.derivatives):
        return Comparison(False)
    if first.structure != second.structure and _paths(first) != _paths(second):
        return Comparison(False)
    found = Comparison(True)
    for a, b in zip(
        (first.closed, *first.derivatives), (second.closed, *second.derivatives), strict=True
    ):
        latest = compare(FlatGraph(a, sides), FlatGraph(b, sides), by_shape)
        found = latest._replace(has_run=found.has_run or latest.has_run)
        if not found.is_same:
            break
    return found


@dataclasses.dataclass
class _Verifier:
    """Compares the `main` trace with others. `cost` counts the equations that this has traced."""

    main: Trace
    domain: Domain
    cost: int = 0
    by_shape: bool = False

    def _sides(self, point: np.ndarray) -> dict[str, int]:
        return dict(zip(self.domain.least, point.tolist(), strict=True))

    def _size(self, sides: _Sides) -> tuple[int, ...]:
        sizes = symbols.spatial_sizes(self.main.shapes[0])
        return tuple(int(formulas.evaluate(n, sides)) for n in sizes)

    def _traced(self, sides: _Sides, known: Assumptions | None = None) -> Trace:
        # JAX's caches can take a symbol for the number that it is said to equal. The metadata keeps
        # these traces' entries apart from all others.
        with set_xla_metadata(jaxops_verifying=True):
            function = self.main.function
            trace = (
                tracing.symbolically(function, known)
                if known
                else tracing.concretely(function, sides)
            )
        self.cost += 2 + sum(1 for _ in equations_in(trace.jaxpr))
        return trace

    def _traced_with_answers_for(self, sides: _Sides, **options: Any) -> Trace:
        """Traces symbolically, but answers each comparison as it comes out at these sides."""
        options = {"is_equal": lambda _: True} | options
        return self._traced(sides, Assumptions(dict(self.main.least), dict(sides), **options))

    def _compared(self, trace: Trace, sides: _Sides) -> Comparison:
        found = _difference(self.main, trace, sides, self.by_shape)
        self.cost += _RUN * found.has_run
        return found

    def _compared_concretely(self, sides: _Sides) -> tuple[Trace, Comparison]:
        """Traces at these concrete sides, and compares that with the main trace."""
        trace = self._traced(sides)
        found = self._compared(trace, sides)
        if found.is_same is False and not trace.error and not self.by_shape:
            # A function that draws its constants afresh differs from itself at any size.
            self.by_shape = not _difference(trace, self._traced(sides), sides).is_same
            found = self._compared(trace, sides) if self.by_shape else found
        return trace, found

    def _flipped_guards(self, trace: Trace) -> list[Guard]:
        """The trace's guards whose answers differ from those at the main trace's example."""
        example = {n: max(side, self.main.least[n]) for n, side in self.domain.example.items()}
        main = self.main.guards
        return [
            g for g in trace.guards if g.negated() in main or not (g in main or g.holds(example))
        ]

    def _questions(self, sides: _Sides) -> dict[Guard, list[refusal.Frames]]:
        """The guards that flip at these sides, and their stacks, if flipping changes the function.

        Now and then one of JAX's caches swaps a symbol for its number, which hides the later
        comparisons. That depends on the symbol's hash, so a second trace shows them.
        """
        found: dict[Guard, list[refusal.Frames]] = collections.defaultdict(list)
        for _ in range(2):
            trace = self._traced_with_answers_for(sides, origin=refusal.asking_frames)
            for guard in (
                () if self._compared(trace, sides).is_same else self._flipped_guards(trace)
            ):
                found[guard] += trace.guards[guard]
        return found

    def _refusal(self, sides: _Sides, found: Comparison) -> refusal.Refusal:
        questions = self._questions(sides)
        return refusal.of_branch(
            self._size(sides),
            questions,
            [*filter(None, [found.where]), *self.main.jaxpr.eqns[::-1]],
        )

    def check_samples(self) -> None:
        """For a batch with concrete sizes: checks each size that occurs."""
        seen = set()
        for index, sample in (self.domain.samples or {}).items():
            point = self.domain.point(sample)
            if tuple(point) not in seen and self.domain.holds(point[None])[0]:
                seen.add(tuple(point))
                trace, found = self._compared_concretely(sides := self._sides(point))
                if found.is_same is None:  # two symbolic traces have less to run
                    found = self._compared(self._traced_with_answers_for(sides), sides)
                if trace.error:
                    raise refusal.of_sample(index, self._size(sides), trace.error) from trace.error
                if not found.is_same:
                    raise self._refusal(sides, found)

    def _is_equal_only_when_tiny(self, guard: Guard) -> bool:
        """Whether it equates formulas such as `h` and `ceil(h / 2)`, which differ for large h."""
        left, right = map(formulas.names_in, (guard.left, guard.right))
        if guard.relation != "==" or len(left) != 1 or left != right:
            return False
        return bool(formulas.values(guard.difference, self.main.least)[-256:].all())

    def _excluded(self, sides: _Sides, answered: Trace) -> Region | None:
        """For a trace that differs from the main one: the sizes to reject at run time.

        It gives None if a concrete trace agrees after all, and raises if the function really
        branches.
        """
        trace, found = self._compared_concretely(sides)
        if found.is_same:
            return None
        if trace.error and answered.error:  # a loop has no result here either
            orders = [guard for guard in self._flipped_guards(answered) if guard.relation != "=="]
            return orders or list(answered.guards)
        tiny = [g for g in self._questions(sides) if g.answer and self._is_equal_only_when_tiny(g)]
        apart = self._traced_with_answers_for(sides, is_equal=lambda guard: guard not in tiny)
        if not tiny or not self._compared(apart, sides).is_same:
            raise self._refusal(sides, found)
        ends: dict[str, int] = {}
        for guard in tiny:
            (name,) = guard.names
            gaps = formulas.values(guard.difference, self.main.least)
            end = self.main.least[name] + int(np.flatnonzero(gaps == 0)[-1])
            ends[name] = max(ends.get(name, 0), end)
        return [Guard(name, "<=", str(end), True) for name, end in ends.items()]

    @functools.cached_property
    def _nothing_empty(self) -> Region:
        """The sizes at which no array is empty. An empty one hides any difference before it."""
        sizes = sorted(map(str, symbols.sizes_in(self.main.jaxpr)))
        return [Guard(size, ">", "0", True) for size in sizes]

    def _has_no_empty_array(self, points: np.ndarray) -> np.ndarray:
        return all_hold(self._nothing_empty, self.domain.sides(points))

    def _differing(self, trace: Trace, sides: _Sides, points: np.ndarray) -> _Sides | None:
        """Sides at which the trace differs from the main one, if any are found.

        Two functions may agree on small samples alone, so the trace's longest sides are tried too.
        """
        if not self._compared(trace, sides).is_same:
            return sides
        alike = longest(points[all_hold(trace.guards, self.domain.sides(points))])
        others = (other for other in map(self._sides, alike) if other != sides)
        return next((s for s in others if self._compared(trace, s).is_same is False), None)

    def follow_guards(self) -> Iterator[Region]:
        """Traces the other side of each guard, and yields the sizes to reject at run time."""
        domain, main = self.domain, list(self.main.guards)
        settled: list[Region] = [main]
        untried, follow_ups = dict.fromkeys(main), 0
        known = {*main, *(guard.negated() for guard in main)}
        points = domain.grid()
        starts = domain.point(domain.least), *points[self._has_no_empty_array(points)][:1]
        points = np.concatenate([points, *(domain.violating(main, start) for start in starts)])
        points = points[~all_hold(main, domain.sides(points))]
        while len(points):
            # Take the smallest of the points that flip the most guards.
            points = points[np.argsort(points.prod(1, dtype=float), kind="stable")]
            urgent = [g for g in untried if g in self.main.guards or follow_ups < _MAX_FOLLOW_UPS]
            counts = sum(
                (~g.holds(domain.sides(points)) for g in urgent), np.zeros(len(points), int)
            )
            if not counts.any() and self.cost > _BUDGET:
                return
            counts_if_nonempty = counts * self._has_no_empty_array(points)
            point = points[np.argmax(counts_if_nonempty if counts_if_nonempty.any() else counts)]
            sides, trace = self._sides(point), self._traced_with_answers_for(self._sides(point))
            follow_ups += all(g.holds(sides) for g in untried if g in self.main.guards)
            differing = self._differing(trace, sides, points)
            if differing and (region := self._excluded(differing, trace)):
                yield region
                settled.append(region)
            else:
                fresh = [guard for guard in trace.guards if guard not in known]
                known.update(fresh, (guard.negated() for guard in fresh))
                untried = dict.fromkeys([*(g for g in untried if g.holds(sides)), *fresh])
                settled.append(list(trace.guards))
                nearby = domain.violating(trace.guards, point)
                for region in settled[:-1]:
                    nearby = nearby[~all_hold(region, domain.sides(nearby))]
                points = np.concatenate([points, nearby])
            points = points[~all_hold(settled[-1], domain.sides(points)) & (points != point).any(1)]

    def sweep(self, excluded: Sequence[Region]) -> None:
        """Compares concrete traces at the longest and the commonest sizes, within the budget."""
        points, self.cost = self.domain.grid(), 0
        for region in excluded:
            points = points[~all_hold(region, self.domain.sides(points))]
        points = common_sizes_first(points)
        points = points[np.argsort(~self._has_no_empty_array(points), kind="stable")]
        ordinary = points[all_hold(self.main.guards, self.domain.sides(points))]
        first, has_compared = longest(ordinary), False
        for i, point in enumerate(np.concatenate([first, points])):
            if i >= len(first) and has_compared and self.cost > _BUDGET:
                return
            trace, found = self._compared_concretely(self._sides(point))
            if found.is_same is False and not trace.error:
                raise self._refusal(self._sides(point), found)
            has_compared |= found.is_same is not None


def _check_integers(trace: Trace, domain: Domain) -> None:
    """Refuses a size that is used as an array and may overflow int32, as Python's would not."""
    grid = functools.cache(lambda: domain.sides(domain.grid().astype(float)))
    for equation in equations_in(trace.jaxpr):
        if equation.primitive.name == "dim_as_value":
            largest = np.abs(formulas.evaluate(equation.params["dim"], grid())).max(initial=0)
            if largest > np.iinfo(np.int32).max:
                reason = f"{equation.params['dim']} can pass 32 bits; give x a smaller max_size"
                raise refusal.refusal_of(equation, reason)


def verify(trace: Trace, domain: Domain) -> list[Region]:
    """Raises a refusal, or gives the sizes that are left to be checked at run time."""
    verifier = _Verifier(trace, domain.narrowed(trace.least))
    _check_integers(trace, verifier.domain)
    if domain.samples is not None:
        verifier.check_samples()
        return []
    excluded = list(verifier.follow_guards())
    verifier.sweep(excluded)
    return excluded


def failure(trace: Trace, domain: Domain) -> Exception:
    """The error to raise for a failed trace: its own, if concrete sizes give the same one."""
    assert trace.error
    named = any(str(size) in str(trace.error) for size in symbols.sizes_in(trace.jaxpr))
    if not named and not isinstance(trace.error, jax.errors.InconclusiveDimensionOperation):
        error = tracing.concretely(trace.function, domain.example).error
        if error is not None and str(error) == str(trace.error):
            return trace.error
    return causes.refusal_for(trace)
