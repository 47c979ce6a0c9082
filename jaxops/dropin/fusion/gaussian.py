"""Recognises `exp(-x * x)` as JAX 0.12 writes it in the derivative of `erfc`.

That is a call full of bit masks, which a fused loop takes whole.
"""

import functools
import math
import weakref

import jax
import numpy as np

from jaxops._graph.atoms import is_static
from jaxops._graph.function import Function
from jaxops._graph.patterns import Op, is_call_in
from jaxops._jax.core import Jaxpr, JaxprEqn, type_of
from jaxops._jax.equations import body_of

_FACTOR = float(np.float32(-2 / math.sqrt(math.pi)))
_DERIVATIVE = Op("mul", _FACTOR, Op("mul", "dx", Op("custom_jvp_call", "x", name="call")))
# Several passes ask about each call, and the answer takes a trace.
_answers: weakref.WeakKeyDictionary[Jaxpr, bool] = weakref.WeakKeyDictionary()


def _derivative(x: jax.Array, dx: jax.Array) -> jax.Array:
    return jax.jvp(jax.lax.erfc, [x], [dx])[1]


def _along_itself(x: jax.Array) -> jax.Array:
    return _derivative(x, x)


@functools.cache
def _length() -> int | None:
    """Of the call's body, if this JAX writes the derivative with one."""
    jaxpr = jax.make_jaxpr(_derivative)(np.float32(0), np.float32(0)).jaxpr
    found = _DERIVATIVE.match_result(Function.of(jaxpr), jaxpr.outvars[0])
    if not found or [found["x"], found["dx"]] != list(jaxpr.invars):
        return None
    return len(body_of(found["call"])[0].eqns)


def is_gaussian(equation: JaxprEqn) -> bool:
    if equation.primitive.name != "custom_jvp_call" or len(equation.invars) != 1:
        return False
    (x,), (body, _) = equation.invars, body_of(equation)
    if len(body.eqns) != _length() or not is_static(x) or type_of(x).dtype != np.float32:
        return False
    if body not in _answers:
        _answers[body] = is_call_in(equation, _along_itself)
    return _answers[body]
