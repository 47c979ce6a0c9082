"""What a lifting rule is given, and how it is registered."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax

from jaxops._framework import placement
from jaxops._graph.rewriting import Match
from jaxops._jax.core import jaxprs_in_params, type_of
from jaxops.ragged.lifting.batch import Batch, Value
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
# By the primitive's name, and whether the rule takes padded values. None is for either form.
RULES: dict[tuple[str, bool | None], LiftingRule] = {}


def _registering(primitives: Sequence[str], is_padded: bool | None) -> Callable[[_Rule], _Rule]:
    def register(function: _Rule) -> _Rule:
        for name in primitives:
            assert isinstance(name, str), f"give {name!r} by its name"
            earlier = RULES.setdefault((name, is_padded), function)
            assert earlier is function, f"extend the rule for {name} in {earlier.__module__}"
        return function

    return register


def rule(*primitives: str) -> Callable[[_Rule], _Rule]:
    """Registers a lifting rule for the primitives of these names, whose operands are in rows.

    The rule takes a `RaggedMatch`, and returns a `Value` for each of the equation's results. It
    calls `require(condition, reason)` for what it cannot lift. If the primitive's `padded_rule`
    cannot either, the user sees the reason in a TypeError. Rules are used only for equations with
    a symbolic size or the samples' named axis.
    """
    return _registering(primitives, False)


def padded_rule(*primitives: str) -> Callable[[_Rule], _Rule]:
    """As `rule`, with the operands padded."""
    return _registering(primitives, True)


def control_rule(*primitives: str) -> Callable[[_Rule], _Rule]:
    """As `rule`, with each operand in the form that it has."""
    return _registering(primitives, None)
