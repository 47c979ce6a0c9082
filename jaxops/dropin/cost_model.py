"""The cost model: which equations stay with XLA on the CPU, because a kernel would be slower.

A call into a kernel costs a few microseconds, and stops XLA from fusing the equation with its
neighbours. Each `check_` function declines with its reason.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxops._core import checks
from jaxops._graph.rewriting import require

# The multiply-adds or comparisons that XLA gets through, in a loop's body, in the time of a call.
MIN_WORK = 32768
# A 1x1 window makes a matrix product, at which it is this many times faster.
_MATRIX_SPEED = 8
# With no more weights than this, such a product runs at the memory's speed either way.
_FEW_WEIGHTS = 64

# The values in an array below which a fused loop's call costs more than it saves.
MIN_LOOP = 16384

# The gradient of a maximum keeps a window's values and their places, in the cache up to here.
_LARGEST_WINDOW = 1 << 16

TOO_SMALL = "it is so small that XLA is faster"


def _is_under(work: Any, least: int) -> bool:
    return checks.is_integer(work) and work < least


def check_size(*avals: Any) -> None:
    """For work that makes one pass over these arrays."""
    require(all(checks.is_integer(aval.size) for aval in avals), "its sizes are symbolic")
    require(max(aval.size for aval in avals) >= MIN_LOOP, TOO_SMALL)


def check_not_scaling(kernel: Any, params: Mapping[str, Any]) -> None:
    """XLA multiplies by one weight for each channel, which unlike a sum can give -0."""
    scales = kernel.size == params["feature_group_count"]
    require(not scales, "it only scales each channel, which XLA fuses with its neighbours")


def check_convolution(avals: Sequence[Any], result: Any, params: Mapping[str, Any]) -> None:
    kernel = avals[1].shape
    outputs, inputs, *window = (kernel[axis] for axis in params["dimension_numbers"].rhs_spec)
    positions, weights = result.size // outputs, math.prod(kernel)
    ungrouped = params["feature_group_count"] == params["batch_group_count"] == 1
    steps = (*window, *params["window_strides"], *params["lhs_dilation"])
    is_product = ungrouped and all(step == 1 for step in steps)
    least = MIN_WORK * (_MATRIX_SPEED if is_product else 1)
    require(not _is_under(positions * weights, least), TOO_SMALL)
    # With the channels anywhere else, XLA would transpose the images first.
    channels_last = params["dimension_numbers"].lhs_spec[1] == len(kernel) - 1
    tiny = _is_under(weights, _FEW_WEIGHTS + 1) or 1 in (inputs, outputs)
    require(
        not (is_product and channels_last and tiny),
        "it is a product with a tiny matrix, which XLA runs as fast",
    )
    require(
        not (ungrouped and positions == 1 and inputs * outputs != 1),
        "it is a matrix times a vector, which XLA runs without reordering the matrix",
    )
    check_not_scaling(avals[1], params)


def check_pooling(x: Any, y: Any, params: Mapping[str, Any], is_max_gradient: bool) -> None:
    """`x` and `y` are the forward pooling's input and output."""
    taps = math.prod(params["window_dimensions"])
    require(not _is_under(y.size * taps, MIN_WORK), TOO_SMALL)
    if is_max_gradient:
        fits = not checks.is_integer(taps) or taps < _LARGEST_WINDOW
        require(fits, "its window is so large that the kernel would need several copies of it")
        return
    is_pair = taps <= 2 and math.prod(params["window_strides"]) == 1
    require(not is_pair, "it compares each value with one neighbour, which XLA runs as fast")
    windows = params["window_dimensions"], params["window_strides"], params["padding"]
    for size, along, stride, pair in zip(x.shape, *windows, strict=True):
        is_running = (along, stride, sorted(pair)) == (taps, 1, [0, taps - 1]) and size == taps
        require(not is_running, "it is a running sum or maximum, which XLA computes in one pass")


def is_large_product(rows: int, inputs: int, outputs: int) -> bool:
    """Whether enough rows share the matrix to pay for reordering it."""
    return rows >= 64 and min(inputs, outputs) >= 16 and rows * inputs * outputs >= 2**20


def check_batched_product(count: int, rows: int, columns: int, depth: int, *, narrow: bool) -> None:
    """For `count` products, each of which reorders a matrix of its own."""
    each = rows * columns * depth
    if narrow:  # XLA would first copy both matrices to float32, and afterwards the result
        return require(count * each >= 2**17 and each >= MIN_WORK, TOO_SMALL)
    require(count * each >= 2**20 and each >= MIN_WORK, TOO_SMALL)
    require(min(rows, columns) >= 4, "it is nearly a matrix times a vector, which XLA runs as fast")
    require(depth >= 16, "it sums so few terms that XLA runs it as fast")


def check_scores(count: int, rows: int, columns: int) -> None:
    """For a loop over `count` matrices of scores, each of which packs its keys and values."""
    # With few rows, the work is in reading the keys, which XLA would first transpose.
    each = max(rows, 8) * columns
    require(count * each >= MIN_LOOP and each >= 256, TOO_SMALL)


def is_sparse(matrix: np.ndarray, channels: int) -> bool:
    """Whether skipping its zeros, on vectors of channels, is faster than XLA's whole product."""
    skipping = int(np.count_nonzero(matrix)) * -(-channels // 8)
    return skipping <= channels * (matrix.size / 16 + 2 * sum(matrix.shape))
