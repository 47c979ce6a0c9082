"""Splits a ragged batch between devices."""

import math

import jax
import numpy as np

from jaxops._calling.ragged_batch import check_tensor
from jaxops._core import checks, pixels
from jaxops._core.sizes import concrete
from jaxops.lod import LoDTensor

_OP = "ragged.shard"


def _deal(areas: np.ndarray, shards: int) -> np.ndarray:
    """`(shards, n)` indices into `areas`, whose length is `shards * n`, with sums near equal.

    In each round the larger images go to the emptier shards, which keeps any two shards within
    one image's area of each other. Swaps between the fullest and the emptiest then narrow that.
    """
    rounds = np.argsort(-areas, kind="stable").reshape(-1, shards)
    hands, loads = np.empty_like(rounds.T), np.zeros(shards, np.int64)
    for turn, images in enumerate(rounds):
        hands[np.argsort(loads, kind="stable"), turn] = images
        loads += areas[hands[:, turn]]
    for _ in range(4 * shards if len(rounds) else 0):
        full, empty = loads.argmax(), loads.argmin()
        gap = loads[full] - loads[empty]
        hands[empty] = hands[empty, np.argsort(areas[hands[empty]], kind="stable")]
        given, offered = areas[hands[full]], areas[hands[empty]]
        taken = np.searchsorted(offered, given - gap / 2).clip(max=len(offered) - 1)
        moved = given - offered[taken]
        best = np.abs(gap - 2 * moved).argmin()
        if not 0 < moved[best] < gap:
            break
        hands[full, best], hands[empty, taken[best]] = hands[empty, taken[best]], hands[full, best]
        loads[[full, empty]] += -moved[best], moved[best]
    return np.sort(hands)


def _safe_capacity(x: LoDTensor, shards: int, images: int) -> int:
    if x.max_size is None:
        return x.capacity
    largest = math.prod(x.max_size)
    return min(x.capacity, images * largest, (x.capacity + (shards - 1) * largest) // shards)


def shard(x: LoDTensor, shards: int, *, capacity: int | None = None) -> tuple[LoDTensor, jax.Array]:
    """Splits a batch into `shards` batches with near equal pixel counts, stacked.

    Call it outside `jit`. Put the stack's first axis on a mesh axis, and map over it with
    `jax.vmap`. Each shard has `ceil(B / shards)` images; empty ones make up the number.

    >>> x = LoDTensor.from_list([np.ones((n, 1, 3)) for n in (9, 5, 4)])
    >>> stack, index = shard(x, 2)
    >>> stack.heights.tolist(), index.tolist()
    ([[9, 0], [5, 4]], [[0, -1], [1, 2]])

    Args:
      capacity: each shard's rows. By default a bound that holds for every batch of `x`'s
        capacity and `max_size`; without a `max_size` that is all of `x`'s capacity.

    Returns:
      The stack, whose leaves have a leading axis of `shards`, and each of its images' index in
      `x`, which is -1 for the added ones. Labels are `labels[index]`, masked by `index >= 0`.
    """
    check_tensor(_OP, "x", x)
    shards = checks.integer(_OP, "shards", shards)
    if not concrete(x.data, *x.sizes):
        raise TypeError(f"{_OP}: x is traced; deal the batch out before passing it to jit.")
    added = (0, -x.batch_size % shards)
    sizes = [np.pad(np.asarray(size), added) for size in x.sizes]
    areas = pixels.areas([size.astype(np.int64) for size in sizes])
    hands = _deal(areas, shards)
    if capacity is None:
        capacity = _safe_capacity(x, shards, hands.shape[1])
    capacity = checks.integer(_OP, "capacity", capacity, minimum=0)
    if (fullest := areas[hands].sum(axis=1).max()) > capacity:
        raise ValueError(
            f"{_OP}: the fullest shard holds {fullest} pixels, more than capacity={capacity}; "
            "raise the capacity, or leave it out for a safe one."
        )
    rows, starts = np.asarray(x.data), np.cumsum(areas) - areas
    data = np.zeros((shards, capacity, x.channels), rows.dtype)
    for part, hand in zip(data, hands, strict=True):
        for image, end in zip(hand, np.cumsum(areas[hand]), strict=True):
            part[end - areas[image] : end] = rows[starts[image] : starts[image] + areas[image]]
    leaves = jax.device_put((data, *(size[hands] for size in sizes)))
    index = np.where(hands < x.batch_size, hands, -1).astype(np.int32)
    return x.tree_unflatten(x.max_size, leaves), jax.device_put(index)
