"""Patches JAX's functions that branch on a size in Python, so that one trace holds at every size.

Otherwise a sample of `ragged.vmap` could be too short for a slice, a reflecting padding or a
`linspace`, and a `fori_loop` along it would have no gradient. On any other sizes, JAX's own
functions run.
"""

import functools
import inspect
import numbers
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._jax.core import max_dim, min_dim
from jaxops._jax.private import MovedError, Private
from jaxops._jax.symbolic import is_ours

Size = Any  # an int, or a symbolic size


def _along(x: jax.Array, axis: int, low: Size, high: Size, mode: str, is_odd: bool) -> jax.Array:
    size = x.shape[axis]
    if size == 0:
        raise ValueError(f"Cannot apply '{mode}' padding to empty axis")
    positions = jax.lax.iota(np.int32, low + size + high) - jnp.asarray(low, np.int32)
    last = jnp.asarray(size - 1, np.int32)
    span = jnp.maximum(last, 1) if mode == "reflect" else last + 1
    turns, rest = jnp.divmod(positions, span)
    is_back = (turns % 2 == 1) & (mode != "wrap")
    y = jnp.take(x, jnp.where(is_back, last - rest, rest), axis, mode="clip")
    if not is_odd:
        return y
    # Each turn mirrors the values about the edge's too.
    is_back, turns = (
        jnp.expand_dims(a, [i for i in range(x.ndim) if i != axis]) for a in (is_back, turns)
    )
    y = jnp.where(is_back, -y, y)
    for count, edge in ((turns % 2 - turns, 0), (turns % 2 + turns, size - 1)):
        term = count.astype(x.dtype) * jax.lax.slice_in_dim(x, edge, edge + 1, axis=axis)
        y = jnp.where(count == 0, y, y + term)
    return y


def _pad(
    original: Callable[..., jax.Array],
    x: jax.Array,
    amounts: Sequence[tuple[Size, Size]],
    *options: Any,
) -> jax.Array:
    if not any(map(is_ours, (*x.shape, *(n for pair in amounts for n in pair)))):
        return original(x, amounts, *options)
    mode, reflect_type = options or ("wrap", "even")
    for axis, pair in enumerate(amounts):
        if not any(map(is_ours, (x.shape[axis], *pair))):
            x = original(x, [p if i == axis else (0, 0) for i, p in enumerate(amounts)], *options)
        elif any(map(is_ours, pair)) or any(pair):
            x = _along(x, axis, *pair, mode, reflect_type == "odd")
    return x


def _slice(original: Callable[..., Any], part: slice, size: Size) -> Any:
    def from_start(index: Any) -> Any:
        if not is_ours(index):
            return index
        # Where it can, an optimistic trace takes these to settle the index's sign.
        max_dim(index, 0), max_dim(-1 - index, 0)
        return max_dim(index + size * min_dim(max_dim(-index, 0), 1), 0)

    if any(map(is_ours, (part.start, part.stop))) and (part.step or 1) > 0:
        part = slice(from_start(part.start), from_start(part.stop), part.step)
    return original(part, size)


def _linspace(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    if given.get("retstep") or not is_ours(count := given.get("num")):
        return original(*args, **kwargs)
    points = original(**given | {"num": max_dim(count, 2)})
    return jax.lax.slice_in_dim(points, 0, count, axis=given.get("axis", 0))


def _while_loop(original: Callable[..., Any], goes_on: Any, step: Any, start: Any) -> Any:
    """`fori_loop` is a scan, and so has a gradient, only if its bounds are numbers."""
    has_our_bound = type(start) is tuple and any(map(is_ours, start[:2]))
    if not has_our_bound or goes_on is not FORI_CONDITION.get():
        return original(goes_on, step, start)
    first, stop, carry = start
    if not all(is_ours(bound) or isinstance(bound, numbers.Integral) for bound in (first, stop)):
        return original(goes_on, step, start)

    def counted(state: Any, _: None) -> tuple[Any, None]:
        return step((state[0], stop, state[1]))[::2], None

    (end, carry), _ = jax.lax.scan(counted, (first, carry), length=max_dim(stop - first, 0))
    return end, stop, carry


def _scan_length(original: Callable[..., Size], xs: Any, types: Any, length: Size) -> Size:
    """JAX takes a symbolic length from the arrays, but not as an argument."""
    if not is_ours(length):
        return original(xs, types, length)
    if xs and (found := original(xs, types, None)) != length:
        raise ValueError(f"scan got a length of {length}, but arrays of length {found}.")
    return length


_LOOPS = "jax._src.lax.control_flow.loops"
FORI_CONDITION = Private(_LOOPS, "_fori_cond_fun", "Lifting fori_loop")
_PADDING = "jax._src.numpy.lax_numpy"
PATCHES: dict[Private, Callable[..., Any]] = {
    Private(_PADDING, "_pad_symmetric_or_reflect", "Lifting a reflecting pad"): _pad,
    Private(_PADDING, "_pad_wrap", "Lifting a wrapping pad"): _pad,
    Private("jax._src.core", "canonicalize_slice", "Lifting a slice at a computed index"): _slice,
    Private("jax._src.numpy.array_creation", "_linspace", "Lifting linspace"): _linspace,
    Private(_LOOPS, "while_loop", "Lifting fori_loop"): _while_loop,
    Private(_LOOPS, "_infer_scan_length", "Lifting a scan with a length"): _scan_length,
}


@functools.cache
def install() -> None:
    """Without its patch, a function's branch is refused like any other, so this only warns."""
    for private in *PATCHES, FORI_CONDITION:
        try:
            original = private.get()
            if patch := PATCHES.get(private):
                private.set(functools.partial(patch, original))
        except MovedError as error:
            warnings.warn(str(error), stacklevel=2)
