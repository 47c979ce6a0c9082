"""Resizing, channels last.

    resize       x -> y
    resize_grad  dy -> dx

A dense `x` is `(E, N, *size, C)`. A ragged one is `(E, capacity, C)`, followed by x's sizes and
then y's, `(E, B)` for each axis. Resizing from one pixel spreads a value over an image, and the
transpose of that is the image's sum.
"""

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp

from jaxops._core.accumulate import wide_type
from jaxops._core.parameters import Bounds, DenseResizing, Interpolation, RaggedResizing, Resizing
from jaxops._framework import derivatives
from jaxops._framework.declaration import BATCH, WHOLE, Roles
from jaxops._framework.factory import declare
from jaxops._jax.core import Primitive, ShapedArray
from jaxops.reference import resize as reference


def max_size_attribute(bounds: Bounds) -> tuple[int, ...]:
    return bounds.max_size or (-1,) * bounds.rank


def _attributes(resizing: Resizing) -> dict[str, Any]:
    how = {"method": resizing.interpolation.method, "alignment": resizing.interpolation.alignment}
    if isinstance(resizing, DenseResizing):
        return {"ragged": False, "rank": len(resizing.input), **how}
    return {
        "ragged": True,
        "max_size": max_size_attribute(resizing.input),
        "output_max_size": max_size_attribute(resizing.output),
        **how,
    }


def _results(
    transposed: bool, first: ShapedArray, *_: ShapedArray, resizing: Resizing
) -> list[tuple[int, ...]]:
    side = resizing.input if transposed else resizing.output
    middle = (side.capacity,) if isinstance(side, Bounds) else (first.shape[1], *side)
    return [(first.shape[0], *middle, first.shape[-1])]


def _roles(resizing: Resizing) -> Roles:
    if isinstance(resizing, DenseResizing):
        return [BATCH], [BATCH]
    return [WHOLE] * (1 + 2 * resizing.input.rank), [WHOLE]


_declare = functools.partial(
    declare,
    op="resize",
    roles=_roles,
    attributes=_attributes,
    gpu_prefers_xla=lambda resizing: isinstance(resizing, DenseResizing),
)
resize_p = _declare(
    name="resize", results=functools.partial(_results, False), twin=reference.forward
)
resize_grad_p = _declare(
    name="resize_grad",
    direction="gradient",
    results=functools.partial(_results, True),
    twin=reference.gradient,
)


def _with_points(
    primitive: Primitive, values: Any, *sizes: Any, bounds: Bounds, **params: Any
) -> Any:
    rank = len(sizes)
    ones, points = [jnp.ones_like(sizes[0])] * rank, Bounds(sizes[0].shape[-1], (1,) * rank)
    images = dataclasses.replace(bounds, rank=rank)
    resizing = RaggedResizing(points, images, Interpolation(), from_points=True)
    return primitive.bind(values, *ones, *sizes, resizing=resizing, **params)[0]


def spread(values: Any, *sizes: Any, **params: Any) -> Any:
    """Each image's row of `values` at all its pixels. The parameters are `image_max`'s."""
    return _with_points(resize_p, values, *sizes, **params)


def image_sum(x: Any, *sizes: Any, **params: Any) -> Any:
    """In at least float32. The parameters are `image_max`'s."""
    return _with_points(resize_grad_p, x.astype(wide_type(x)), *sizes, **params)


derivatives.define_linear(resize_p, derivatives.transposes_to(resize_grad_p))
derivatives.define_linear(resize_grad_p, derivatives.transposes_to(resize_p))
