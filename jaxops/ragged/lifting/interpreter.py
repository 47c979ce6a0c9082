"""Runs a jaxpr of one sample on a ragged batch, by applying a lifting rule to each equation."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

import jax

from jaxops._framework import placement
from jaxops._graph.atoms import scalar
from jaxops._graph.function import Function
from jaxops._graph.rewriting import Declined, Match, require
from jaxops._jax.core import (
    Atom,
    ClosedJaxpr,
    JaxprEqn,
    Literal,
    jaxprs_in_params,
    source_info_util,
    type_of,
)
from jaxops.ragged.lifting import symbols
from jaxops.ragged.lifting.batch import Batch, Value
from jaxops.ragged.lifting.canonical import canonical_form, needs_rule
from jaxops.ragged.lifting.capacities import named_axes
from jaxops.ragged.lifting.refusal import LinelessRefusal, refusal_of
from jaxops.ragged.lifting.symbols import Shape


@dataclasses.dataclass(frozen=True)
class RaggedMatch(Match):
    """What a lifting rule is given: an equation of one sample's function, and the batch's operands.

    Attributes:
      equation, params: the equation, at symbolic sizes, and its parameters.
      batch: the samples' run-time sizes.
      inputs: a `Value` for each operand.
      shape, dtype: those of the first result, in one sample. `shapes` has every result's shape.
    """

    batch: Batch
    inputs: list[Value]

    @property
    def shapes(self) -> list[Shape]:
        return [type_of(variable).shape for variable in self.equation.outvars]

    @property
    def shape(self) -> Shape:
        return self.shapes[0]

    @property
    def dtype(self) -> Any:
        return type_of(self.equation.outvars[0]).dtype

    def bind(self, *arrays: Any, **changes: Any) -> list[Any]:
        """Applies the equation's primitive to these arrays, with some parameters changed."""
        primitive = self.equation.primitive
        if not any(jaxprs_in_params(self.params)):
            # In a shard_map the sizes vary by device, and so does all that is laid out by them.
            axes = set().union(*(jax.typeof(a).manual_axis_type.varying for a in arrays))
            arrays = tuple(placement.vary(array, axes) for array in arrays)
        results = primitive.bind(*arrays, **primitive.get_bind_params(self.params | changes))
        return list(results) if primitive.multiple_results else [results]

    def values(self, arrays: Sequence[jax.Array]) -> list[Value]:
        """Makes the equation's results from their data."""
        return list(map(Value, arrays, self.shapes))


LiftingRule = Callable[[RaggedMatch], Any]  # gives a Value, or a list of them
_Rule = TypeVar("_Rule", bound=LiftingRule)
_RULES: dict[str, LiftingRule] = {}


def rule(*primitives: str) -> Callable[[_Rule], _Rule]:
    """Registers a lifting rule for the primitives of these names.

    The rule takes a `RaggedMatch`, and returns a `Value` for each of the equation's results. It
    calls `require(condition, reason)` for what it cannot lift, and the user sees the reason in a
    TypeError. It is used only for equations with a symbolic size or the samples' named axis.
    """

    def register(function: _Rule) -> _Rule:
        for name in primitives:
            assert isinstance(name, str), f"give {name!r} by its name"
            assert name not in _RULES, f"extend the rule for {name} in {_RULES[name].__module__}"
        _RULES.update(dict.fromkeys(primitives, function))
        return function

    return register


def _each_sample(match: RaggedMatch) -> list[Value]:
    """For an equation that has nothing to do with sizes."""
    arrays, axes = [x.data for x in match.inputs], [0 if x.varies else None for x in match.inputs]
    if 0 in axes:
        return match.values(jax.vmap(match.bind, axes)(*arrays))
    return list(map(Value.shared, match.bind(*arrays)))


def divided_sum(function: Function, equation: JaxprEqn, axis_name: Hashable) -> JaxprEqn | None:
    """If the equation divides a sum across samples by a number, as `pmean` does, that sum."""
    if equation.primitive.name != "div" or not scalar(equation.invars[1]):
        return None
    total = equation.invars[0]
    while cast := function.producer_of(total, "convert_element_type"):  # as in a mean of integers
        (total,) = cast.invars
    psum = function.producer_of(total, "psum", "psum_invariant")
    return psum if psum and axis_name in psum.params["axes"] else None


def _mean_of_present(match: RaggedMatch) -> Value | None:
    """`pmean`'s divisor counts the empty samples too."""
    batch, equation, axis_name = match.batch, match.equation, match.batch.capacities.axis_name
    psum = divided_sum(match.function, equation, axis_name)
    if psum is None or equation in batch.capacities.plain_divisions:
        return None
    others = tuple(axis for axis in psum.params["axes"] if axis != axis_name)
    count = batch.capacities.count * math.prod(map(jax.lax.axis_size, others))
    if scalar(equation.invars[1]) != count:
        return None
    terms = jax.lax.psum(batch.present.sum(), others)
    return Value.shared(match.inputs[0].data / terms.clip(1).astype(match.dtype))


def _apply(match: RaggedMatch) -> Sequence[Value]:
    name = match.equation.primitive.name
    if mean := _mean_of_present(match):
        return [mean]
    if name == "pvary":
        (x,) = match.inputs
        return [dataclasses.replace(x, data=placement.vary(x.data, set(match.params["axes"])))]
    if not needs_rule(match.equation, match.batch.capacities.axis_name):
        return _each_sample(match)
    require(name in _RULES, "it has no ragged form")
    results = _RULES[name](match)
    values = results if isinstance(results, list | tuple) else [results]
    for value, aval in zip(values, map(type_of, match.equation.outvars), strict=True):
        assert isinstance(value, Value), f"the rule for {name} must return a Value for each result"
        require(
            value.dtype == aval.dtype, f"it is in {aval.dtype}; enable x64 around the whole call"
        )
        if value.varies:
            rows = match.batch.capacities.bounds_of(symbols.spatial_sizes(aval.shape)).capacity
            found, wanted = value.data.shape, (rows, *symbols.pixel_shape(aval.shape))
            assert found == wanted, f"the rule for {name} gives data of {found}, not {wanted}"
    return values


@contextlib.contextmanager
def usual_promotion() -> Iterator[None]:
    """Allows the promotions in our index arithmetic, whatever the user's own settings are."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


def run(batch: Batch, closed: ClosedJaxpr, inputs: Sequence[Value]) -> list[Value]:
    function = canonical_form(closed.jaxpr, batch.capacities.axis_name)
    return run_function(batch, function, [*map(Value.shared, closed.consts), *inputs])


def run_function(batch: Batch, function: Function, inputs: Sequence[Value]) -> list[Value]:
    values: dict[Atom, Value] = {v: Value.shared(array) for v, array in function.weights.items()}
    values.update(zip(function.inputs, inputs, strict=True))

    def read(atom: Atom) -> Value:
        return Value.shared(atom.val) if isinstance(atom, Literal) else values[atom]

    for equation in function.equations:
        source = equation.source_info
        names = source_info_util.current_name_stack() + source.name_stack
        try:
            origin = source_info_util.user_context(source.traceback, name_stack=names)
            with origin, equation.ctx.manager, usual_promotion():
                results = _apply(
                    RaggedMatch(function, equation, batch, list(map(read, equation.invars)))
                )
        except Declined as reason:
            raise refusal_of(equation, str(reason)) from None
        except LinelessRefusal as inner:
            raise refusal_of(*inner.cause, caller=equation) from None
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(read, function.results))


def lifted(batch: Batch, f: Callable[..., Any], *inputs: Value) -> list[Value]:
    """Runs `f`, a JAX function of one sample's arrays, on the batch, and gives its results' leaves.

    With it a rule can be written in terms of other operations: `lifted(match.batch, lambda x: x -
    x.mean(), *match.inputs)`.
    """
    axes = named_axes(batch.capacities.axis_name, batch.capacities.count)
    closed = jax.make_jaxpr(functools.partial(f), axis_env=axes)(*(x.type for x in inputs))
    return run(batch, closed, inputs)
