"""Puts JAX's pooling, and its gradients, on our kernels.

A sum over windows runs on the average-pooling kernel, which divides only if the function does. Just
the order of the terms changes, so counts stay exact.
"""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxops._core import checks
from jaxops._core.parameters import PoolGeometry
from jaxops._core.window import WindowAxis
from jaxops._framework.factory import call
from jaxops._graph.atoms import scalar
from jaxops._graph.patterns import Op
from jaxops._graph.rewriting import Match, Replacement, require, rule
from jaxops._jax.core import Atom, JaxprEqn, Primitive, type_of
from jaxops.dropin import cost_model
from jaxops.dropin.rules.layout import layouts_of, params_in, replace_in, type_in
from jaxops.primitives.pool import avg_pool_grad_p, avg_pool_p, max_pool_grad_p, max_pool_p

_UNPOOLED = WindowAxis(1, 1, 1, "EXPLICIT")


def _axis(taps: Any, stride: Any, padding: tuple[Any, Any], count: Any) -> WindowAxis:
    """A lone window overlaps no other, so the kernel need not prepare for it to slide."""
    is_lone = all(map(checks.is_integer, (taps, stride, count))) and count == 1
    return WindowAxis(taps, max(taps, stride) if is_lone else stride, 1, "EXPLICIT", *padding)


def _transposes(geometry: PoolGeometry, channels: Any) -> bool:
    """Whether channels-first images are better pooled channels last than a plane at a time.

    Short lines need vectors of channels. So do wide layers, whose convolutions are channels last,
    so that the transposes cancel.
    """
    if not checks.is_integer(channels):
        return True
    short = geometry.input_size[-1] < 32
    return channels >= 8 if short else channels >= 32 and len(geometry.window) > 1


def _pool(
    *operands: jax.Array, primitive: Primitive, geometry: PoolGeometry, start: int, **flags: bool
) -> jax.Array:
    """The axes before the pooled ones are the batch, and those after them the channels."""
    stop, shape = start + len(geometry.window), operands[0].shape
    channels_first = start > 0 and stop == len(shape) and _transposes(geometry, shape[start - 1])
    if channels_first:
        start, stop = start - 1, stop - 1
        operands = tuple(jnp.moveaxis(a, start, -1) for a in operands)
    batch, channels = operands[0].shape[:start], operands[0].shape[stop:]
    images = (
        a.reshape(math.prod(batch), *a.shape[start:stop], math.prod(channels)) for a in operands
    )
    y = call(primitive, *images, geometry=geometry, implementation=None, **flags)
    y = y.reshape(*batch, *y.shape[1:-1], *channels)
    return jnp.moveaxis(y, -1, start) if channels_first else y


def _plan(primitive: Primitive, x: Any, y: Any, params: Mapping[str, Any]) -> dict[str, Any]:
    """`_pool`'s parameters. `x` and `y` are the forward pooling's input and output."""
    require(x.dtype in checks.FLOAT_TYPES, f"no pooling kernel takes {x.dtype}")
    require(0 not in (*x.shape, *y.shape), "an operand or the result is empty")
    dilation = *params.get("base_dilation", ()), *params.get("window_dilation", ())
    require(all(step == 1 for step in dilation), "no pooling kernel takes dilation")
    settings = params["window_dimensions"], params["window_strides"], params["padding"]
    axes = list(map(_axis, *settings, y.shape))
    pooled = [i for i, axis in enumerate(axes) if axis != _UNPOOLED]
    span = slice(pooled[0], pooled[-1] + 1) if pooled else slice(0, 0)
    window, size = tuple(axes[span]), x.shape[span]
    require(
        1 <= len(window) <= 3, f"its window spans {len(window)} axes, and the kernels take 1 to 3"
    )
    extents = jax.tree.leaves((size, settings))
    in_range = all(checks.is_integer(n) and abs(n) <= checks.MAX_EXTENT for n in extents)
    require(in_range, "its spatial sizes are symbolic or out of the kernels' range")
    cost_model.check_pooling(x, y, params, is_max_gradient=primitive is max_pool_grad_p)
    return {"primitive": primitive, "geometry": PoolGeometry(size, window), "start": span.start}


@rule(Op("reduce_window_max select_and_scatter_add"))
def max_pool(match: Match) -> Replacement:
    *dy, x = operands = match.equation.invars
    require(
        not dy or match.params["select_prim"] is jax.lax.ge_p, "it is the gradient of a minimum"
    )
    primitive, y = (max_pool_grad_p, dy[0]) if dy else (max_pool_p, match.result)
    layout = layouts_of(match).of(x)
    plan = _plan(primitive, type_in(layout, x), type_in(layout, y), params_in(layout, match.params))
    return replace_in(layout, match, _pool, *operands, **plan)


def _forward_of_gradient(gradient: JaxprEqn, spread: JaxprEqn) -> dict[str, Any]:
    """JAX's gradient spreads dy out with zeros, and sums every window. This finds its pooling."""
    dy, dx = type_of(spread.invars[0]).shape, type_of(gradient.outvars[0]).shape
    taps, strides, padding = gradient.params["window_dimensions"], [], []
    for i, (before, _, gap) in enumerate(spread.params["padding_config"]):
        low = taps[i] - 1 - before
        strides.append(gap + 1)
        padding.append((low, (dy[i] - 1) * (gap + 1) + taps[i] - dx[i] - low))
    return gradient.params | {"window_strides": tuple(strides), "padding": tuple(padding)}


def _spreading(match: Match, x: Atom, is_average: bool) -> JaxprEqn | None:
    """The `pad` before the sum, if the two look more like a gradient than a padded pooling."""
    params, found = match.params, Op("pad", "dy", 0, name="pad").match_result(match.function, x)
    if not found or set(params["window_strides"]) != {1} or any(map(any, params["padding"])):
        return None
    config = found["pad"].params["padding_config"]
    unpooled = (
        own for own, taps in zip(config, params["window_dimensions"], strict=True) if taps == 1
    )
    has_gaps = any(gap for *_, gap in config)
    return found["pad"] if has_gaps or not (is_average or any(map(any, unpooled))) else None


@rule(Op("reduce_window_sum", "x"))
def sum_pool(match: Match, x: Atom) -> Replacement:
    params, result = match.params, match.result
    cost_model.check_size(type_of(x), type_of(result))
    user, taps = (
        next(match.function.sole_users(result), None),
        math.prod(params["window_dimensions"]),
    )
    average = (
        user if user and user.primitive.name == "div" and scalar(user.invars[1]) == taps else None
    )
    source, primitive, ends = x, avg_pool_p, [x, result]
    if spread := _spreading(match, x, average is not None):
        source, params, average = (
            spread.invars[0],
            _forward_of_gradient(match.equation, spread),
            None,
        )
        primitive, ends = avg_pool_grad_p, [result, source]
    layout = layouts_of(match).of(source)
    forward_x, forward_y = (type_in(layout, atom) for atom in ends)
    plan = _plan(primitive, forward_x, forward_y, params_in(layout, params))
    plan |= {"results": average.outvars, "count_include_pad": True} if average else {"sums": True}
    return replace_in(layout, match, _pool, source, **plan)
