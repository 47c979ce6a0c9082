"""The layers that Paddle's text-matching model puts before and after its convolution."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxops._calling.ragged_batch import check_rank, check_tensor, host_sizes, longest
from jaxops._core import checks, pixels
from jaxops._core.checks import Implementation
from jaxops._core.parameters import Matching, TopK
from jaxops._core.sizes import check_sizes, concrete
from jaxops._framework.factory import call
from jaxops.lod import LoDTensor
from jaxops.primitives.match_matrix import match_matrix_p
from jaxops.primitives.topk_avg_pool import topk_avg_pool_p
from jaxops.ragged._layer import bounds_of, check_paired, float_data, run


def _lengths(x: LoDTensor) -> pixels.Sizes:
    return pixels.areas(host_sizes(x))


def _match_capacity(op: str, x: LoDTensor, y: LoDTensor) -> int:
    if x.max_size or y.max_size:
        m, n = longest(x), longest(y)
        return min(x.batch_size * m * n, x.capacity * n, m * y.capacity)
    if not concrete(*x.sizes, *y.sizes):
        raise ValueError(
            f"{op}: capacity=None, but the lengths are traced and have no bound; pass capacity, "
            "or give x and y a max_size."
        )
    return int(_lengths(x) @ _lengths(y))


def _match(
    x: jax.Array,
    y: jax.Array,
    w: jax.Array,
    *sizes: jax.Array,
    precision: jax.lax.Precision,
    **params: Any,
) -> jax.Array:
    x = jnp.where(pixels.real_rows(sizes[: params["matching"].left.rank], len(x))[:, None], x, 0)
    left = jnp.dot(x, jax.lax.collapse(w, 1), precision=precision)
    return call(match_matrix_p, left, y, *sizes, **params)


def match_matrix(
    x: LoDTensor,
    y: LoDTensor,
    w: ArrayLike,
    *,
    capacity: int | None = None,
    precision: jax.lax.PrecisionLike = None,
    implementation: Implementation = None,
) -> LoDTensor:
    """`out[b][i, j, t] = x[b][i] @ w[:, t, :] @ y[b][j]`: an image for each pair of sequences.

    >>> x = LoDTensor.from_list([np.ones((n, 4), np.float32) for n in (2, 5)])
    >>> [out.shape for out in match_matrix(x, x, jnp.ones((4, 3, 4))).to_list()]
    [(2, 2, 3), (5, 5, 3)]

    Args:
      x, y: `B` sequences each, of `(length, channels)`. An image counts as its pixels in order.
      w: `(x's channels, T, y's channels)`.
      capacity: the output's rows. By default a bound that follows from `max_size`.
      precision: of the product of `x` and `w`.
    """
    op = "ragged.match_matrix"
    check_tensor(op, "x", x)
    check_paired(op, x, "y", y)
    arrays = checks.promote(op, 3, x=x.data, y=y.data, w=w)
    if (shape := arrays[2].shape)[::2] != (x.channels, y.channels) or len(shape) != 3:
        raise ValueError(
            f"{op}: w has shape {shape}; for these x and y it must be ({x.channels}, T, "
            f"{y.channels})."
        )
    rows = _match_capacity(op, x, y) if capacity is None else capacity
    rows = checks.integer(op, "capacity", rows, minimum=0)
    lengths = _lengths(x), _lengths(y)
    check_sizes(f"{op}'s output", lengths, rows, None)
    data = run(
        op,
        _match,
        *arrays,
        *x.sizes,
        *y.sizes,
        matching=Matching(bounds_of(x), bounds_of(y), rows, shape[1], y.channels),
        precision=checks.precision(op, precision),
        implementation=checks.implementation(op, implementation),
    )
    return LoDTensor(
        data, *lengths, (longest(x), longest(y)) if x.max_size and y.max_size else None
    )


def _top(x: jax.Array, *sizes: jax.Array, **params: Any) -> jax.Array:
    # A small change in x leaves the ranking as it is.
    return call(topk_avg_pool_p, x, jax.lax.stop_gradient(x), *sizes, **params)


def topk_avg_pool(
    x: LoDTensor,
    ks: int | Sequence[int],
    *,
    capacity: int | None = None,
    implementation: Implementation = None,
) -> LoDTensor:
    """For each row, channel and `k`, the sum of the `min(k, width)` largest values, over `k`.

    An `h` by `w` image gives `h` by 1, with its `C * len(ks)` channels ordered by channel, then
    `k`. Ties take the lowest index, NaN counts as largest, and rows of no width give 0.

    Args:
      capacity: the output's rows. By default `B` times the largest height if `x` has a
        `max_size`, else `x`'s capacity.
    """
    op = "ragged.topk_avg_pool"
    data = float_data(op, x)
    check_rank(op, "x", x, 2, "it pools the rows of a matrix")
    listed = ks if checks.is_sequence(ks) else [ks]
    if not len(listed):
        raise ValueError(f"{op}: ks={ks!r} is empty; give at least one k.")
    if capacity is None:
        capacity = x.capacity if x.max_size is None else x.batch_size * x.max_size[0]
    rows = checks.integer(op, "capacity", capacity, minimum=0)
    ones = np.ones(x.batch_size, np.int32)
    check_sizes(f"{op}'s output", (x.heights, ones), rows, None)
    pooled = run(
        op,
        _top,
        *(data, x.heights, x.widths),
        top=TopK(checks.per_axis(op, "ks", listed, len(listed)), bounds_of(x), rows),
        implementation=checks.implementation(op, implementation),
    )
    return LoDTensor(pooled, x.heights, ones, x.max_size and (x.max_size[0], 1))
