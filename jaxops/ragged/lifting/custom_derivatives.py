"""Turns the derivative of a `custom_jvp` or `custom_vjp` equation into a function to be lifted."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxops._calling import running, statistics
from jaxops._jax.core import JaxprEqn


def is_ours(equation: JaxprEqn) -> bool:
    """Whether it is one of our ops, whose custom rule only finds the true derivative faster."""
    source = equation.params["call_jaxpr"].jaxpr.debug_info.func_src_info
    return any(str(module.__file__) in source for module in (running, statistics))


def is_float(array: Any) -> bool:
    return bool(jnp.issubdtype(array.dtype, jnp.inexact))


def _of_floats(
    equation: JaxprEqn, arrays: Sequence[jax.Array]
) -> tuple[Callable[..., Any], list[jax.Array]]:
    """The equation as a function of its float operands alone, and those operands."""
    places, primitive = [i for i, a in enumerate(arrays) if is_float(a)], equation.primitive

    def f(*floats: jax.Array) -> list[jax.Array]:
        operands = dict(enumerate(arrays)) | dict(zip(places, floats, strict=True))
        with equation.ctx.manager:
            params = primitive.get_bind_params(equation.params)
            return list(filter(is_float, primitive.bind(*operands.values(), **params)))

    return f, [arrays[i] for i in places]


def tangents(equation: JaxprEqn, *arrays: jax.Array) -> list[jax.Array]:
    """`arrays` are the operands, and then a tangent for each float among them."""
    count = len(equation.invars)
    return jax.jvp(*_of_floats(equation, arrays[:count]), list(arrays[count:]))[1]


def cotangents(equation: JaxprEqn, *arrays: jax.Array) -> tuple[jax.Array, ...]:
    """`arrays` are the operands, and then a cotangent for each float result."""
    count = len(equation.invars)
    function, floats = _of_floats(equation, arrays[:count])
    return jax.vjp(function, *floats)[1](list(arrays[count:]))


def rule_of(equation: JaxprEqn) -> tuple[Callable[..., Any], list[Any]] | None:
    """For someone else's custom derivative: `tangents` or `cotangents`, and its arrays' types."""
    rule = {"custom_jvp_call": tangents, "custom_vjp_call": cotangents}.get(equation.primitive.name)
    if rule is None or is_ours(equation):
        return None
    inputs, outputs = ([a.aval for a in atoms] for atoms in (equation.invars, equation.outvars))
    return rule, [*inputs, *filter(is_float, inputs if rule is tangents else outputs)]
