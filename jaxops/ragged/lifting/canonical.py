"""Prepares a jaxpr for lifting: inlines calls, and merges padding into the window that reads it."""

import weakref
from collections.abc import Hashable, Iterator

import jax

from jaxops._core import checks
from jaxops._graph.atoms import arrays_of
from jaxops._graph.canonical import canonical
from jaxops._graph.function import Function
from jaxops._graph.rewriting import Match, Pass, Replacement, require, rule
from jaxops._jax.core import Atom, Jaxpr, JaxprEqn, jaxprs_in_params, type_of
from jaxops._jax.equations import CUSTOM_DERIVATIVES, PLAIN_CALLS
from jaxops.dropin.rules import padding
from jaxops.ragged.lifting import custom_derivatives, symbols
from jaxops.ragged.lifting.resize_calls import resizing_of

# `pmean.py` picks out equations before they are lifted, so each jaxpr is converted only once.
_forms: weakref.WeakKeyDictionary[Jaxpr, dict[Hashable, Function]] = weakref.WeakKeyDictionary()


def names_axis(equation: JaxprEqn, axis_name: Hashable | None) -> bool:
    """Whether it, or an equation inside it, involves the other samples."""
    axes = jax.tree.leaves([equation.params.get(name) for name in ("axes", "axis_name")])
    return any(not isinstance(axis, int) and axis == axis_name for axis in axes) or any(
        names_axis(e, axis_name) for j in jaxprs_in_params(equation.params) for e in j.eqns
    )


def _has_symbols(equation: JaxprEqn) -> bool:
    return (
        equation.primitive.name == "dim_as_value"
        or symbols.is_symbolic(equation.params.get("length", 0))
        or any(symbols.spatial_axes(getattr(a.aval, "shape", ())) for a in arrays_of(equation))
        or any(_has_symbols(e) for j in jaxprs_in_params(equation.params) for e in j.eqns)
    )


def needs_rule(equation: JaxprEqn, axis_name: Hashable | None) -> bool:
    """Whether it involves a symbolic size or other samples. If not, `jax.vmap` can lift it."""
    return _has_symbols(equation) or names_axis(equation, axis_name)


@rule(padding.PADDED_WINDOW)
def _pad_before_window(match: Match, pad: JaxprEqn, x: Atom, fill: Atom) -> Replacement:
    """As for a causal convolution. The ragged kernels then pad each sample as they read it."""
    params = match.params
    own = tuple(amount for pair in params["padding"] for amount in pair)
    require(not symbols.spatial_axes(own) and min(own, default=0) >= 0, "it crops, or pads by size")
    if "window_dimensions" in params:
        taps, strides = params["window_dimensions"], params["window_strides"]
        require(not symbols.spatial_axes((*taps, *strides)), "its window grows with the sample")
        amounts = zip(taps, strides, pad.params["padding_config"], strict=True)
        others = (amount for *window, amount in amounts if window == [1, 1])
        is_unpadded = all(checks.is_integer(n) and n == 0 for amount in others for n in amount)
        require(is_unpadded, "it pads an axis that is not pooled")
    axes = (symbols.spatial_axes(type_of(atom).shape) for atom in (x, *pad.outvars))
    require(next(axes) == next(axes), "its padding makes an axis ragged")
    return [padding.absorbing_pad(match.equation, pad, x, fill)]


def canonical_form(jaxpr: Jaxpr, axis_name: Hashable | None) -> Function:
    """The jaxpr as the lifting rules see it. Its constants become its first inputs."""

    def inlines(call: JaxprEqn) -> bool:
        name = call.primitive.name
        is_plain = name in PLAIN_CALLS or (
            name in CUSTOM_DERIVATIVES and custom_derivatives.is_ours(call)
        )
        return is_plain and needs_rule(call, axis_name) and not resizing_of(call)

    forms = _forms.setdefault(jaxpr, {})
    if axis_name not in forms:
        join_padding = Pass(_pad_before_window, only_accelerated=False)
        forms.setdefault(axis_name, join_padding(canonical(Function.of(jaxpr), inlines)))
    return forms[axis_name]


def canonical_forms_in(jaxpr: Jaxpr, axis_name: Hashable | None) -> Iterator[Function]:
    """The jaxpr's canonical form, and those of the loop bodies and other functions in it."""
    yield (function := canonical_form(jaxpr, axis_name))
    for equation in function.equations:
        for inner in jaxprs_in_params(equation.params):
            yield from canonical_forms_in(inner, axis_name)
