"""Weight prepacking: reorders each convolution's weights, once, for the algorithm that suits them.

The choice looks at the layer and not at its input. So all shapes share one packed kernel, and a
result does not depend on which shapes came before.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxops._core import checks, native
from jaxops._core.parameters import Casts, ConvGeometry, Epilogue
from jaxops._core.window import WindowAxis
from jaxops._framework import planning
from jaxops._framework.factory import DECLARATIONS
from jaxops._graph.atoms import arrays_of, is_static
from jaxops._graph.patterns import Op
from jaxops._graph.rewriting import Match, Replacement, Rule, require, rule
from jaxops._jax.core import Atom, eval_context, type_of
from jaxops.dropin.freezing.store import Store, bytes_of
from jaxops.primitives.conv import conv_p
from jaxops.primitives.packed_conv import Packing, pack_kernel_p, packed_conv_p, packed_var_conv_p
from jaxops.primitives.var_conv import var_conv_p

_PACKED = {conv_p: packed_conv_p, var_conv_p: packed_var_conv_p}
_TYPICAL_PIXELS = 4096
_WINOGRADS = "winograd4", "winograd3", "winograd2"  # the first enlarges a kernel the most
# Values. Reading more from memory in each call takes about as long as transforming them again.
_LARGEST_TRANSFORMED = 1_100_000
_CACHE_LINE = 64


class _TypicalLayer(NamedTuple):
    """A convolution of one typical image, which stands for all inputs."""

    packing: Packing
    geometry: ConvGeometry
    dtype: np.dtype

    @staticmethod
    def like(kernel: Any, geometry: Any) -> "_TypicalLayer":
        window = tuple(WindowAxis(a.taps, a.stride, a.dilation, "SAME") for a in geometry.window)
        strides, side = tuple(a.stride for a in window), round(_TYPICAL_PIXELS ** (1 / len(window)))
        size = tuple(side * min(stride, side) for stride in strides)
        typical = ConvGeometry(
            size, window, geometry.groups, geometry.precision, casts=geometry.casts
        )
        return _TypicalLayer(
            Packing(kernel.shape[1:], strides, geometry.groups), typical, kernel.dtype
        )

    def fastest(self) -> str:
        shape, call = self.packing.shape, DECLARATIONS[packed_conv_p]
        x = jax.ShapeDtypeStruct(
            (1, 1, *self.geometry.input_size, shape[-2] * self.packing.groups), self.dtype
        )
        params = {"geometry": self.geometry, "packing": self.packing, "epilogue": Epilogue()}
        results: Any = call.results(x, **params)
        params["fills_spare_rows"] = False
        return planning.plan(call, "cpu", [x, x], results, params)["kernel"]

    def packed_for(self, algorithm: str, keeps_plain: bool = False) -> Packing:
        return dataclasses.replace(self.packing, algorithm=algorithm, keeps_plain=keeps_plain)

    def rounded(self) -> "_TypicalLayer":
        return self._replace(geometry=dataclasses.replace(self.geometry, casts=Casts("bfloat16")))

    def has_pairs(self) -> bool:
        """Whether this CPU would multiply it in pairs, if Winograd were no choice."""
        exact = dataclasses.replace(self.geometry, precision=jax.lax.Precision.HIGHEST)
        return self._replace(geometry=exact).fastest() == "pairs"


def _size(packing: Packing) -> int:
    """In float32 values, or 0 if the algorithm cannot serve such a kernel."""
    kernel = [jax.ShapeDtypeStruct((1, *packing.shape), np.float32)]
    params = {"packing": packing, "size": 0}
    plan = planning.plan(DECLARATIONS[pack_kernel_p], "cpu", kernel, kernel, params)
    return plan["workspace_bytes"] // 4


def _choose(layer: _TypicalLayer) -> Packing:
    fastest = layer.fastest()
    if fastest not in _WINOGRADS:
        return layer.packed_for(fastest)
    has_pairs = layer.has_pairs()
    # Pairs beat the smaller tiles.
    for algorithm in [fastest] if has_pairs else _WINOGRADS[_WINOGRADS.index(fastest) :]:
        size = _size(packing := layer.packed_for(algorithm))
        if 0 < size - math.prod(packing.shape) <= _LARGEST_TRANSFORMED:
            return packing
    if has_pairs:
        # Winograd gains too little on a strided layer to keep the plain kernel for it.
        return layer.packed_for("pairs", keeps_plain=max(layer.packing.strides) == 1)
    return layer.packed_for("direct")  # Winograd can transform its panels in each call


def _choose_with_casts(layer: _TypicalLayer, narrows: bool) -> tuple[Packing, Casts]:
    """`narrows` lets a float32 layer round its factors, but only to multiply them in pairs."""
    is_free = layer.dtype == np.float32 and layer.geometry.precision != jax.lax.Precision.HIGHEST
    if narrows and is_free and (packing := _choose(layer.rounded())).algorithm == "pairs":
        return packing, Casts("bfloat16")
    return _choose(layer), layer.geometry.casts


def _pack(kernel: np.ndarray, packing: Packing, casts: Casts) -> jax.Array:
    kernel, size = kernel.astype(casts.rounded or kernel.dtype, copy=False), _size(packing)
    # JAX takes over an aligned array without copying it.
    memory = np.empty(4 * size + _CACHE_LINE, np.uint8)
    packed = memory[-memory.ctypes.data % _CACHE_LINE :][: 4 * size].view(np.float32)[None]
    call = planning.as_call(
        DECLARATIONS[pack_kernel_p], [kernel], [packed], {"packing": packing, "size": size}
    )
    cpu: Any = native.BACKENDS["cpu"].module
    cpu.pack(*call, bytes_of(kernel), bytes_of(packed))
    with eval_context(), jax.default_device(jax.devices("cpu")[0]):
        return jax.device_put(packed, may_alias=True)


def prepacking_into(store: Store, narrows: bool) -> Rule:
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
        packing, casts = store.once(
            _choose_with_casts, _TypicalLayer.like(weights, params["geometry"]), narrows
        )
        packed = store.made_from(match.function, kernel, _pack, packing, casts)
        store.release(match.function, kernel)
        params |= {
            "geometry": dataclasses.replace(params["geometry"], casts=casts),
            "packing": packing,
            # A bare one's epilogue will come from elementwise code, which knows no spare rows.
            "fills_spare_rows": params["epilogue"] == Epilogue(),
        }
        operands = x, match.function.add_weight(packed), *match.equation.invars[2:]
        primitive, params["implementation"] = _PACKED[match.equation.primitive], None
        return [match.equation.replace(primitive=primitive, invars=[*operands], params=params)]

    return prepack
