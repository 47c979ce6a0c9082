"""Traces a function of one sample, at symbolic sizes or at concrete ones."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from jaxops._core import formulas
from jaxops._framework.factory import DECLARATIONS
from jaxops._graph.atoms import arrays_of, equations_in
from jaxops._jax import branchless
from jaxops._jax.core import ClosedJaxpr, Jaxpr, JaxprEqn, ShapedArray, type_of
from jaxops.dropin.freeze import thawed
from jaxops.ragged.lifting import custom_derivatives, symbols
from jaxops.ragged.lifting.batch import with_shape
from jaxops.ragged.lifting.capacities import named_axes
from jaxops.ragged.lifting.comparisons import Assumptions, new_scope
from jaxops.ragged.lifting.guards import Guard
from jaxops.ragged.lifting.resize_calls import resizing_of
from jaxops.ragged.lifting.symbols import Shape, Size


class SampleType(NamedTuple):
    """The type of one sample's part of an argument. A symbolic size is given as text."""

    shape: tuple[int | str, ...]
    like: ShapedArray


@dataclasses.dataclass(frozen=True)
class SampleFunction:
    """A function of one of `count` samples, and its arguments.

    `most` bounds a size from above.
    """

    f: Callable[..., Any]
    arguments: Sequence[SampleType]
    axis_name: Hashable | None
    count: int
    most: Callable[[Size], float]


@dataclasses.dataclass(eq=False)
class Trace:
    """A function's jaxpr. If tracing raised an `error`, it goes as far as the function got.

    Attributes:
      structure: the results' pytree structure.
      derivatives: its custom derivative rules that can be traced. They may compare sizes too.
      least: for each symbol, the smallest value for which the trace is valid.
      guards: the comparisons of sizes that it made, with their answers.
      windowed: the sizes around convolutions, pools and resizes that must be checked to be over 0.
      takes_detours: see `Capacities`.
    """

    function: SampleFunction
    shapes: list[Shape]
    closed: ClosedJaxpr
    structure: Any
    derivatives: list[ClosedJaxpr]
    error: Exception | None
    least: dict[str, int] = dataclasses.field(default_factory=dict)
    guards: dict[Guard, list[Any]] = dataclasses.field(default_factory=dict)
    windowed: list[Size] = dataclasses.field(default_factory=list)
    takes_detours: bool = True

    @property
    def jaxpr(self) -> Jaxpr:
        return self.closed.jaxpr


def _trace_derivatives(jaxpr: Jaxpr, axes: Sequence[tuple[Hashable, int]]) -> list[ClosedJaxpr]:
    @functools.cache
    def traced(equation: JaxprEqn) -> ClosedJaxpr | None:
        if found := custom_derivatives.rule_of(equation):
            rule, types = found
            with contextlib.suppress(Exception):  # that matters only if it is differentiated
                return jax.make_jaxpr(functools.partial(rule, equation), axis_env=axes)(*types)
        return None

    return [rule for rule in map(traced, equations_in(jaxpr)) if rule is not None]


def _at_shapes(function: SampleFunction, shapes: list[Shape]) -> Trace:
    errors, structures = [], [None]

    def as_far_as_it_goes(*arrays: jax.Array) -> Sequence[Any]:
        try:
            with thawed():
                leaves, structures[0] = jax.tree.flatten(function.f(*arrays))
        except Exception as error:  # another trace may succeed, or find the cause
            errors.append(error)
            return ()
        return leaves

    types = (with_shape(a.like, shape) for shape, a in zip(shapes, function.arguments, strict=True))
    axes = named_axes(function.axis_name, function.count)
    closed = jax.make_jaxpr(as_far_as_it_goes, axis_env=axes)(*types)
    derivatives = [] if errors else _trace_derivatives(closed.jaxpr, axes)
    return Trace(function, shapes, closed, structures[0], derivatives, next(iter(errors), None))


def concretely(function: SampleFunction, sides: Mapping[str, int]) -> Trace:
    """Traces at these sides, as a Python loop over the samples would."""
    shapes = [tuple(int(formulas.evaluate(n, sides)) for n in a.shape) for a in function.arguments]
    return _at_shapes(function, shapes)


def symbolically(function: SampleFunction, known: Assumptions) -> Trace:
    branchless.install()
    known.most = function.most
    scope = new_scope(known)
    shapes = [
        tuple(jax.export.symbolic_shape(", ".join(map(str, a.shape)), scope=scope))
        for a in function.arguments
    ]
    with known.opened():
        trace = _at_shapes(function, shapes)
    return dataclasses.replace(trace, least=known.least, guards=known.guards)


def _has_window(equation: JaxprEqn) -> bool:
    name = equation.primitive.name
    return (
        name == "conv_general_dilated"
        or name.startswith("reduce_window")
        or equation.primitive in DECLARATIONS
        or resizing_of(equation) is not None
    )


def _windowed(trace: Trace) -> list[Size]:
    """The symbolic sizes of the operands and results of convolutions, pools and resizes.

    They must not be 0: our kernels keep an empty image empty, but JAX pads it and runs the window.
    """
    windows = filter(_has_window, equations_in(trace.jaxpr))
    atoms = (atom for equation in windows for atom in arrays_of(equation))
    return list(dict.fromkeys(n for a in atoms for n in symbols.spatial_sizes(type_of(a).shape)))


def _least_for(sizes: Sequence[Size], least: dict[str, int]) -> dict[str, int]:
    """Raises the lower bounds until no size is 0, where being large enough ensures that."""
    for size in sizes:
        least = least | formulas.not_negative_from(size - 1, least)
    return least


def _sizes_to_unify(trace: Trace, free: set[str]) -> tuple[str, str] | None:
    """One of the `free` symbols, and a size of x's that the failed trace compared it with."""
    for guard in reversed(trace.guards):
        for own, other in ((guard.left, guard.right), (guard.right, guard.left)):
            names = formulas.names_in(other)
            if guard.relation == "==" and own in free and names and free.isdisjoint(names):
                return own, other
    return None


def _with_unified_sizes(
    function: SampleFunction, least: dict[str, int], example: dict[str, int], free: set[str]
) -> Trace:
    """Traces, and on failure tries again with a `free` symbol replaced by a formula in x's sides.

    That serves a function whose arguments must have matching sizes, such as an image and its mask.
    """
    trace = symbolically(function, Assumptions(dict(least), example, optimistic=True))
    if not trace.error or not (pair := _sizes_to_unify(trace, free)):
        return trace
    arguments = [
        a._replace(shape=tuple(pair[1] if size == pair[0] else size for size in a.shape))
        for a in function.arguments
    ]
    least, example = ({k: v for k, v in d.items() if k != pair[0]} for d in (least, example))
    unified = dataclasses.replace(function, arguments=arguments)
    return _with_unified_sizes(unified, least, example, free - {pair[0]})


def _ragged_results(trace: Trace) -> list[bool]:
    return [bool(symbols.spatial_axes(type_of(atom).shape)) for atom in trace.jaxpr.outvars]


def liftable(
    function: SampleFunction, promised: dict[str, int], example: dict[str, int], others: set[str]
) -> list[Trace]:
    """The traces to try lifting, in order. `others` are the symbols of the arguments after x.

    The last assumes that each sample is at least as long as its slices, so that `x[-5:]` has a
    fixed size. If samples may be shorter, a trace that is valid for them too comes first.
    """
    simple = _with_unified_sizes(function, promised, example, others)
    if simple.error:
        return [simple]
    needed = _least_for(_windowed(simple), {name: promised[name] for name in simple.least})
    traces = [simple]
    if any(needed[name] < side for name, side in simple.least.items()):
        known = Assumptions(needed, {name: example[name] for name in needed})
        exact = symbolically(simple.function, known)
        if not exact.error:
            # What f makes of `x[-5:]` by sorting or flattening it is stacked, if it is returned.
            exact.takes_detours = _ragged_results(exact) == _ragged_results(simple)
            traces = [exact, simple]
    for trace in traces:
        sizes = _windowed(trace)
        trace.least |= _least_for(sizes, trace.least)
        trace.windowed = [n for n in sizes if formulas.values(n, trace.least).min() < 1]
    return traces
