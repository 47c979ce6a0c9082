"""Runs a jaxpr of one sample on a ragged batch, by applying a lifting rule to each equation."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxops._framework import placement
from jaxops._graph.atoms import arrays_of, scalar
from jaxops._graph.function import Function
from jaxops._graph.rewriting import Declined, require
from jaxops._jax.core import (
    Atom,
    ClosedJaxpr,
    JaxprEqn,
    Literal,
    Var,
    source_info_util,
    type_of,
)
from jaxops.ragged.lifting import padded, symbols
from jaxops.ragged.lifting.batch import Batch, Value
from jaxops.ragged.lifting.canonical import canonical_form, needs_rule
from jaxops.ragged.lifting.capacities import named_axes
from jaxops.ragged.lifting.matching import RULES, RaggedMatch
from jaxops.ragged.lifting.matching import rule as rule  # rules elsewhere import it from here
from jaxops.ragged.lifting.refusal import LinelessRefusal, refusal_of

_HAVE_KERNELS = "dot_general", "conv_general_dilated", "reduce_window_max", "reduce_window_sum"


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


def _checked(match: RaggedMatch, results: Any) -> Sequence[Value]:
    name, capacities = match.equation.primitive.name, match.batch.capacities
    values = results if isinstance(results, list | tuple) else [results]
    for value, aval in zip(values, map(type_of, match.equation.outvars), strict=True):
        assert isinstance(value, Value), f"the rule for {name} must return a Value for each result"
        require(
            value.dtype == aval.dtype, f"it is in {aval.dtype}; enable x64 around the whole call"
        )
        if value.is_padded:
            wanted = (*[capacities.count] * value.varies, *capacities.extents(aval.shape))
        else:
            rows = capacities.bounds_of(symbols.spatial_sizes(aval.shape)).capacity
            wanted = (*[rows] * value.varies, *symbols.pixel_shape(aval.shape))
        found = jnp.shape(value.data)
        assert found == wanted, f"the rule for {name} gives data of {found}, not {wanted}"
    return values


def _is_spatial(atom: Atom) -> bool:
    return bool(symbols.spatial_axes(getattr(atom.aval, "shape", ())))


class _Interpreter:
    """Holds each variable's value in the forms that it has been needed in."""

    def __init__(self, batch: Batch, function: Function, inputs: Sequence[Value]) -> None:
        self._batch, self._function = batch, function
        given = {v: Value.shared(array) for v, array in function.weights.items()}
        given.update(zip(function.inputs, inputs, strict=True))
        self._forms: dict[Atom, dict[bool, Value]] = {v: {x.is_padded: x} for v, x in given.items()}
        # Made from positions and shared arrays, as a causal mask is. Padded, all samples share it.
        self._positional: set[Atom] = set()

    def read(self, atom: Atom, is_padded: bool | None = None, user: str = "") -> Value:
        if isinstance(atom, Literal):
            return Value.shared(atom.val)
        forms = self._forms[atom]
        first, maker = next(iter(forms.values())), self._function.producer_of(atom)
        if is_padded is None or not _is_spatial(atom):
            return first
        if is_padded and True not in forms and maker and atom in self._positional:
            with contextlib.suppress(Declined):
                self._store(maker, self._by_rule(maker, True))
        if is_padded not in forms:
            cause = maker.primitive.name if maker and not is_padded else user
            forms[is_padded] = padded.in_form(self._batch, first, is_padded, cause)
        return forms[is_padded]

    def _store(self, equation: JaxprEqn, values: Sequence[Value]) -> None:
        for variable, value in zip(equation.outvars, values, strict=True):
            self._forms.setdefault(variable, {})[value.is_padded] = value

    def _match(self, equation: JaxprEqn, is_padded: bool | None) -> RaggedMatch:
        inputs = [self.read(atom, is_padded, equation.primitive.name) for atom in equation.invars]
        return RaggedMatch(self._function, equation, self._batch, inputs)

    def _by_rule(self, equation: JaxprEqn, is_padded: bool | None) -> Sequence[Value]:
        if is_padded:
            self._batch.capacities.require_detours()
        match = self._match(equation, is_padded)
        return _checked(match, RULES[equation.primitive.name, is_padded](match))

    def _prefers_padding(self, equation: JaxprEqn) -> bool:
        """Scores do, and so does light work on what is padded already, such as their rows' sums."""
        shapes = (getattr(atom.aval, "shape", ()) for atom in arrays_of(equation))
        if any(map(self._batch.capacities.is_paired, shapes)):
            return True
        own = [a for a in equation.invars if _is_spatial(a) and a not in self._positional]
        is_light = equation.primitive.name not in _HAVE_KERNELS
        return is_light and bool(own) and not any(False in self._forms[atom] for atom in own)

    def _by_either_rule(self, equation: JaxprEqn) -> Sequence[Value]:
        name, first = equation.primitive.name, self._prefers_padding(equation)
        reasons = {}
        for is_padded in (None, first, not first):
            if (name, is_padded) not in RULES:
                continue
            try:
                values = self._by_rule(equation, is_padded)
            except Declined as reason:
                reasons[is_padded] = reason
                continue
            is_last_resort = is_padded and not first
            return (
                [padded.settled(self._batch, y, name) for y in values] if is_last_resort else values
            )
        raise Declined(
            "; ".join(dict.fromkeys(map(str, reasons.values()))) or "it has no ragged form"
        )

    def apply(self, equation: JaxprEqn) -> None:
        match, name = self._match(equation, None), equation.primitive.name
        if mean := _mean_of_present(match):
            values: Sequence[Value] = [mean]
        elif name == "pvary":
            (x,), axes = match.inputs, set(match.params["axes"])
            values = [dataclasses.replace(x, data=placement.vary(x.data, axes))]
        elif needs_rule(equation, self._batch.capacities.axis_name):
            values = self._by_either_rule(equation)
        else:
            values = _each_sample(match)
        pairs = zip(equation.invars, match.inputs, strict=True)
        is_shared = all(
            not x.varies or (isinstance(a, Var) and a in self._positional) for a, x in pairs
        )
        if is_shared and (name, True) in RULES and name not in _HAVE_KERNELS:
            self._positional.update(filter(_is_spatial, equation.outvars))
        self._store(equation, values)


@contextlib.contextmanager
def usual_promotion() -> Iterator[None]:
    """Allows the promotions in our index arithmetic, whatever the user's own settings are."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


def run(batch: Batch, closed: ClosedJaxpr, inputs: Sequence[Value]) -> list[Value]:
    function = canonical_form(closed.jaxpr, batch.capacities.axis_name)
    return run_function(batch, function, [*map(Value.shared, closed.consts), *inputs])


def run_function(batch: Batch, function: Function, inputs: Sequence[Value]) -> list[Value]:
    """The results come in either form."""
    interpreter = _Interpreter(batch, function, inputs)
    for equation in function.equations:
        source = equation.source_info
        names = source_info_util.current_name_stack() + source.name_stack
        try:
            origin = source_info_util.user_context(source.traceback, name_stack=names)
            with origin, equation.ctx.manager, usual_promotion():
                interpreter.apply(equation)
        except Declined as reason:
            raise refusal_of(equation, str(reason)) from None
        except LinelessRefusal as inner:
            raise refusal_of(*inner.cause, caller=equation) from None
    return list(map(interpreter.read, function.results))


def lifted(batch: Batch, f: Callable[..., Any], *inputs: Value) -> list[Value]:
    """Runs `f`, a JAX function of one sample's arrays, on the batch, and gives its results' leaves.

    With it a rule can be written in terms of other operations: `lifted(match.batch, lambda x: x -
    x.mean(), *match.inputs)`.
    """
    axes = named_axes(batch.capacities.axis_name, batch.capacities.count)
    closed = jax.make_jaxpr(functools.partial(f), axis_env=axes)(*(x.type for x in inputs))
    return run(batch, closed, inputs)
