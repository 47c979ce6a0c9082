"""Pooling, channels last.

    max_pool, avg_pool  x -> y
    max_pool_tangent    (dx, x) -> dy
    max_pool_grad       (dy, x) -> dx      both find the maxima again; the first one wins
    avg_pool_grad       dy -> dx

The averages take `count_include_pad`, or else `sums=True`, with which they divide by nothing.

A dense `x` is `(E, N, *input_size, C)`. A ragged one is `(E, capacity, C)`, and its sizes,
`(E, B)` for each axis, follow the other operands.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxops._core.parameters import PoolGeometry
from jaxops._framework import derivatives
from jaxops._framework.declaration import BATCH, WHOLE, Direction, Roles
from jaxops._framework.factory import declare
from jaxops._jax.core import Primitive
from jaxops.primitives.var_im2col import window_attributes
from jaxops.reference import pool as reference
from jaxops.reference.pool import Geometry


def _attributes(geometry: Geometry, **flags: bool) -> dict[str, Any]:
    if not isinstance(geometry, PoolGeometry):
        return {"ragged": True, **window_attributes(geometry), **flags}
    axes = list(zip(geometry.window, geometry.input_size, strict=True))
    return {
        "ragged": False,
        "window": [axis.taps for axis, _ in axes],
        "strides": [axis.stride for axis, _ in axes],
        "low_padding": [axis.low_padding(size) for axis, size in axes],
        **flags,
    }


def _results(transposed: bool, first: Any, *_: Any, geometry: Geometry, **__: Any) -> list[Any]:
    if isinstance(geometry, PoolGeometry):
        size = geometry.input_size if transposed else geometry.output_size
        return [(*first.shape[:2], *size, first.shape[-1])]
    rows = geometry.input_capacity if transposed else geometry.output_capacity
    return [(first.shape[0], rows, first.shape[-1])]


def _roles(tensors: int, geometry: Geometry, **_: Any) -> Roles:
    if isinstance(geometry, PoolGeometry):
        return [BATCH] * tensors, [BATCH]
    return [WHOLE] * (tensors + geometry.rank), [WHOLE]


def _declare(
    name: str, op: str, direction: Direction, twin: Callable[..., jax.Array], tensors: int = 1
) -> Primitive:
    return declare(
        name=name,
        op=op,
        direction=direction,
        results=functools.partial(_results, direction == "gradient"),
        roles=functools.partial(_roles, tensors),
        twin=twin,
        attributes=_attributes,
        gpu_prefers_xla=lambda geometry, **_: isinstance(geometry, PoolGeometry),
    )


max_pool_p = _declare("max_pool", "max_pool", "forward", reference.maximum)
max_pool_tangent_p = _declare(
    "max_pool_tangent", "max_pool", "tangent", reference.maximum_tangent, tensors=2
)
max_pool_grad_p = _declare(
    "max_pool_grad", "max_pool", "gradient", reference.maximum_gradient, tensors=2
)
avg_pool_p = _declare("avg_pool", "avg_pool", "forward", reference.average)
avg_pool_grad_p = _declare("avg_pool_grad", "avg_pool", "gradient", reference.average_gradient)


def _tangent(_: Any, operands: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
    x, *sizes = operands
    # A small change in x leaves the winners where they are.
    return max_pool_tangent_p.bind(tangents[0], jax.lax.stop_gradient(x), *sizes, **params)[0]


derivatives.define_jvp(max_pool_p, _tangent)
for _pair in (max_pool_tangent_p, max_pool_grad_p), (avg_pool_p, avg_pool_grad_p):
    for _primitive, _transpose in _pair, _pair[::-1]:
        derivatives.define_linear(_primitive, derivatives.transposes_to(_transpose))
