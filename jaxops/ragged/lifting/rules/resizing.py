"""The lifting rule for `jax.image.resize`."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._calling.running import BARE
from jaxops._core import checks
from jaxops._core.parameters import Alignment, Bounds, Interpolation
from jaxops._graph.tagging import tagged
from jaxops._jax.core import eval_context
from jaxops.ops.resize import resize_each
from jaxops.ragged.lifting import symbols
from jaxops.ragged.lifting.batch import Batch, Value
from jaxops.ragged.lifting.gather import varying
from jaxops.ragged.lifting.interpreter import lifted
from jaxops.ragged.lifting.matching import RaggedMatch, rule
from jaxops.ragged.lifting.refusal import OP
from jaxops.ragged.lifting.resize_calls import resizing_of
from jaxops.ragged.lifting.rules.as_lod import LoDView
from jaxops.ragged.lifting.symbols import Shape, Size
from jaxops.reference.resize import nearest_sources


def _cubic(t: jax.Array) -> jax.Array:
    near, far = (1.5 * t - 2.5) * t * t + 1, ((2.5 - 0.5 * t) * t - 4) * t + 2
    return jnp.where(t < 1, near, jnp.where(t < 2, far, 0))


def _lanczos(radius: int, t: jax.Array) -> jax.Array:
    return jnp.where(t < radius, jnp.sinc(t) * jnp.sinc(t / radius), 0)


# Each method's radius, and its weight at a distance.
_FILTERS: dict[str, tuple[int, Callable[[jax.Array], jax.Array]]] = {
    "linear": (1, lambda t: jnp.maximum(1 - t, 0)),
    "cubic": (2, _cubic),
    "lanczos3": (3, functools.partial(_lanczos, 3)),
    "lanczos5": (5, functools.partial(_lanczos, 5)),
}


def _most_shrinking(batch: Batch, old: Size, new: Size) -> float:
    if not symbols.spatial_axes((old, new)):
        return max(old / new, 1)
    return max(float(np.divide(*batch.capacities.at_every_size(old, new)).max()), 1)


def _filtered(x: jax.Array, axis: int, size: Size, method: str, widest: float) -> jax.Array:
    """One sample along one axis, with a filter stretched up to `widest` times."""
    (radius, weight_at), old = _FILTERS[method], x.shape[axis]
    dtype = jnp.promote_types(x.dtype, np.float32)
    ratio = jnp.asarray(old, dtype) / jnp.asarray(size, dtype)
    centres = ((jnp.arange(size, dtype=dtype) + 0.5) * ratio - 0.5)[:, None]
    reach = math.ceil(radius * widest)
    taps = jnp.floor(centres).astype(np.int32) + jnp.arange(1 - reach, reach + 1, dtype=np.int32)
    weights = weight_at(abs(taps.astype(dtype) - centres) / jnp.clip(ratio, 1, widest))
    weights = jnp.where((taps >= 0) & (taps < old), weights, 0)
    weights /= weights.sum(1, keepdims=True)
    weights = jnp.expand_dims(weights, [*range(axis), *range(axis + 2, x.ndim + 1)])
    values = jnp.take(x, taps, axis, mode="clip").astype(dtype)
    return (values * weights).sum(axis + 1).astype(x.dtype)


@functools.cache
def _nearest_alignment() -> Alignment:
    """How `jax.image.resize` finds the nearest pixel, which depends on what this XLA folds."""
    alignments: list[Alignment] = ["edges", "edges_by_ratio", "edges_by_reciprocal"]
    sizes = [(82, 41), (20001, 4099)]

    def misses(olds: jax.Array, news: jax.Array) -> jax.Array:
        count = jnp.zeros(len(alignments), np.int32)
        for i, (old, new) in enumerate(sizes):
            theirs = jax.image.resize(jnp.arange(old, dtype=np.int32), (new,), "nearest")
            at = jnp.arange(new, dtype=np.int32)
            ours = jnp.stack([nearest_sources(at, olds[i], news[i], way) for way in alignments])
            count += (ours != theirs[None]).sum(1, np.int32)
        return count

    with eval_context(), jax.disable_jit(False), tagged(False):
        return alignments[np.argmin(np.asarray(jax.jit(misses)(*np.array(sizes, np.int32).T)))]


def _nearest(x: jax.Array, axis: int, size: Size) -> jax.Array:
    positions = nearest_sources(
        jax.lax.iota(np.int32, size), x.shape[axis], size, _nearest_alignment()
    )
    return jnp.take(x, positions, axis, mode="clip")


def _on_the_kernel(
    batch: Batch, x: Value, shape: Shape, changed: list[int], how: Interpolation
) -> Value | None:
    axes = sorted({*changed, *symbols.spatial_axes(x.shape)})
    if not x.varies or x.dtype not in checks.FLOAT_TYPES or len(axes) > 3:
        return None
    source, target = (
        LoDView(batch, own, [a for a in axes if not symbols.is_symbolic(own[a])])
        for own in (x.shape, shape)
    )
    if source.axes != target.axes:
        return None
    bounds = Bounds(target.capacity, target.max_size, len(axes))
    y = resize_each(BARE, OP, source.of(x), target.sizes, bounds, how, None)
    return batch.value(target.value(y.data).data, shape)


@rule("jit")
def _resize(match: RaggedMatch) -> Value:
    """Every other call has been inlined."""
    found = resizing_of(match.equation)
    assert found
    (x,), batch, shape, (method, smooths) = match.inputs, match.batch, match.shape, found
    changed = [axis for axis, size in enumerate(shape) if size != x.shape[axis]]
    if x.dtype != match.dtype:
        x = Value(x.data.astype(match.dtype), x.shape, x.varies)
    if method == "nearest":
        how: Interpolation | None = Interpolation("nearest", _nearest_alignment())
        steps = [functools.partial(_nearest, axis=a, size=shape[a]) for a in changed]
    else:
        x = varying(batch, x)
        widest = [_most_shrinking(batch, x.shape[a], shape[a]) if smooths else 1 for a in changed]
        how = Interpolation("linear", "edges") if (method, max(widest)) == ("linear", 1) else None
        steps = [
            functools.partial(_filtered, axis=a, size=shape[a], method=method, widest=w)
            for a, w in zip(changed, widest, strict=True)
        ]
    if how and (y := _on_the_kernel(batch, x, shape, changed, how)):
        return y
    for along in steps:
        (x,) = lifted(batch, along, x)
    return x
