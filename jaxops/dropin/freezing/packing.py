"""Weight prepacking: reorders each convolution's weights, once, for the algorithm that runs it."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxops._core import checks
from jaxops._core.parameters import Epilogue
from jaxops._framework import planning
from jaxops._framework.factory import DECLARATIONS
from jaxops._graph.atoms import arrays_of, is_static
from jaxops._graph.patterns import Op
from jaxops._graph.rewriting import Match, Replacement, Rule, require, rule
from jaxops._jax.core import Atom, Primitive, Var, type_of
from jaxops.dropin.freezing.store import Store
from jaxops.primitives.conv import conv_p
from jaxops.primitives.packed_conv import Packing, pack_kernel_p, packed_conv_p, packed_var_conv_p
from jaxops.primitives.var_conv import var_conv_p

_PACKED = {conv_p: packed_conv_p, var_conv_p: packed_var_conv_p}


def _plan(primitive: Primitive, operands: Any, results: Any, **params: Any) -> dict[str, Any]:
    avals = (list(map(type_of, atoms)) for atoms in (operands, results))
    return planning.plan(DECLARATIONS[primitive], "cpu", next(avals), next(avals), params)


def _packed(
    match: Match, kernel: Atom, params: dict[str, Any], store: Store
) -> tuple[Var, Packing]:
    equation, geometry = match.equation, params["geometry"]
    strides = tuple(axis.stride for axis in geometry.window)
    packing = Packing(type_of(kernel).shape[1:], strides, geometry.groups)
    plan = _plan(
        _PACKED[equation.primitive], equation.invars, equation.outvars, packing=packing, **params
    )
    for algorithm in (plan["kernel"], "direct"):
        packing = dataclasses.replace(packing, algorithm=algorithm)
        plan = _plan(pack_kernel_p, [kernel], [kernel], packing=packing, size=0)
        if size := plan["workspace_bytes"] // 4:
            break

    def pack(value: np.ndarray) -> jax.Array:
        value = value.astype(geometry.casts.rounded or value.dtype, copy=False)
        with jax.default_device(jax.devices("cpu")[0]):
            return pack_kernel_p.bind(value, packing=packing, size=size, implementation="native")[0]

    packed = store.made_from(match.constants.value(kernel), (packing, size, geometry.casts), pack)
    return match.function.add_weight(packed), packing


def prepacking_into(store: Store) -> Rule:
    @rule(Op(tuple(_PACKED), "x", "kernel"))
    def prepack(match: Match, x: Atom, kernel: Atom) -> Replacement | None:
        params, weights, arrays = dict(match.params), type_of(kernel), arrays_of(match.equation)
        is_ours = params.pop("implementation") != "xla" and not params["geometry"].channels_first
        if not is_ours or kernel not in match.constants or match.result in match.constants:
            return None
        require(
            all(is_static(a) and type_of(a).size for a in arrays),
            "it is empty, or has symbolic sizes",
        )
        require(weights.dtype in checks.WIDENING_TYPES, f"{weights.dtype} is not packed")
        require(weights.shape[0] == 1, "it is mapped over several kernels")
        require(weights.size <= checks.MAX_EXTENT, "its kernel is too large to pack")
        # A bare convolution's epilogue will come from elementwise code, which knows no spare rows.
        params["fills_spare_rows"] = params["epilogue"] == Epilogue()
        packed, params["packing"] = _packed(match, kernel, params, store)
        bind, others = _PACKED[match.equation.primitive].bind, match.equation.invars[2:]
        return match.replace(bind, x, packed, *others, implementation=None, **params)

    return prepack
