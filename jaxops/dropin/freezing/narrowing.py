"""For `precision="bfloat16"`: stores in bfloat16 the arrays that pass between packed layers.

Their kernels convert in registers, so that halves the traffic for nothing. An array that anything
else reads, such as a norm or the caller, stays float32.
"""

import dataclasses

import jax.numpy as jnp
import numpy as np

from jaxops._graph.atoms import variables
from jaxops._graph.function import Function, renamed
from jaxops._jax.core import Atom, JaxprEqn, Var, type_of
from jaxops.primitives.packed_conv import packed_conv_p, packed_var_conv_p

# Rounding before these is the same as rounding after them.
_SELECTING = "reshape", "squeeze", "broadcast_in_dim", "concatenate", "reduce_window_max"
_CONVERTING = "pairs", "winograd4", "winograd3", "winograd2"


def _is_layer(equation: JaxprEqn | None) -> bool:
    if equation is None or equation.primitive not in (packed_conv_p, packed_var_conv_p):
        return False
    is_wide = type_of(equation.outvars[0]).dtype == np.float32
    return is_wide and equation.params["packing"].algorithm in _CONVERTING


def _group(function: Function, start: Var) -> set[Var] | None:
    """The arrays that must have the type of `start`, if all of them can be narrow."""
    group, waiting = set[Var](), list[Atom]([start])
    while waiting:
        if not isinstance(array := waiting.pop(), Var):
            return None
        if array in group:
            continue
        group.add(array)
        for equation in function.producer_of(array), *function.users_of(array):
            if equation and equation.primitive.name in _SELECTING:
                waiting += *equation.invars, *equation.outvars
            elif not equation or not _is_layer(equation):
                return None
    return group


def narrow_activations(function: Function) -> Function:
    layers = list(filter(_is_layer, function.equations))
    if not any(layer.params["packing"].algorithm == "pairs" for layer in layers):
        return function  # this CPU has no bfloat16 arithmetic, and rounds slowly
    narrow = {v for layer in layers for v in _group(function, layer.outvars[0]) or ()}
    names: dict[Var, Atom] = {v: v for v in function.producers}
    names |= {v: Var(type_of(v).update(dtype=np.dtype(jnp.bfloat16))) for v in narrow}

    def retyped(equation: JaxprEqn) -> JaxprEqn:
        if narrow.isdisjoint(variables((*equation.invars, *equation.outvars))):
            return equation
        if not _is_layer(equation):
            return renamed(equation, names)
        geometry, result = equation.params["geometry"], type_of(names[equation.outvars[0]])
        casts = geometry.casts._replace(result=result.dtype.name)
        params = equation.params | {"geometry": dataclasses.replace(geometry, casts=casts)}
        return renamed(equation, names, params=params)

    return dataclasses.replace(function, equations=list(map(retyped, function.equations)))
