"""Max and average pooling."""

import dataclasses
from typing import Any

from jaxops._calling import dense_images, ragged_batch
from jaxops._calling.pointwise import Batch, values_of
from jaxops._calling.running import BARE, Run, operation
from jaxops._core import checks
from jaxops._core.checks import Implementation, PerAxis
from jaxops._core.parameters import PoolGeometry
from jaxops._core.window import Padding, WindowAxis, make_window
from jaxops.lod import LoDTensor
from jaxops.primitives.pool import avg_pool_p, max_pool_p


def _round_up(axis: WindowAxis) -> WindowAxis:
    """`ceil_mode` as more high padding, but too little for a new window to start in it."""
    if not axis.ceil_mode:
        return axis
    high = max(axis.high, min(axis.high + axis.stride - 1, axis.taps - 1))
    return dataclasses.replace(axis, high=high, ceil_mode=False)


def _either(op: str, name: str, value: Any, flax_name: str, flax_value: Any) -> Any:
    """An argument that may come under Flax's name for it."""
    if value is None and flax_value is None:
        raise TypeError(f"{op}: {name} is missing; pass it, or {flax_name} as in Flax.")
    if value is not None and flax_value is not None:
        raise TypeError(f"{op}: {name} and {flax_name} are the same argument; pass only one.")
    return flax_value if value is None else value


def _pool(
    run: Run,
    op: str,
    x: Any,
    size: PerAxis,
    strides: PerAxis | None,
    padding: Padding,
    ceil_mode: bool,
    channels_first: bool,
    capacity: int | None,
    implementation: Implementation,
    **params: Any,
) -> Any:
    data, ragged = values_of(op, x), isinstance(x, LoDTensor)
    params["implementation"] = checks.implementation(op, implementation)
    params["channels_first"] = bool(channels_first)
    if ragged:
        ragged_batch.check_tensor(op, "x", x)
        ragged_batch.check_channels_last(op, channels_first)
        rank = x.rank
    else:
        ragged_batch.check_no_capacity(op, capacity)
        input_size = dense_images.spatial_size(op, data, "window", size, channels_first)
        rank = len(input_size)
    strides = 1 if strides is None else strides
    taps = checks.per_axis(op, "window", size, rank)
    window = tuple(map(_round_up, make_window(op, taps, strides, 1, padding, ceil_mode)))
    if not ragged:
        return dense_images.apply(
            run, op, data, rank, geometry=PoolGeometry(input_size, window), **params
        )
    geometry = ragged_batch.make_geometry(op, x, window, capacity)
    sizes = ragged_batch.output_sizes(op, x, geometry)
    y = run(op, dense_images.body, data, *x.sizes, geometry=geometry, **params)
    return ragged_batch.output(y, sizes, geometry)


@operation
def max_pool(
    run: Run,
    x: Batch | None = None,
    window: PerAxis | None = None,
    strides: PerAxis | None = None,
    padding: Padding = "VALID",
    *,
    ceil_mode: bool = False,
    channels_first: bool = False,
    capacity: int | None = None,
    implementation: Implementation = None,
    inputs: Batch | None = None,
    window_shape: PerAxis | None = None,
) -> Batch:
    """The largest value under each window, in 1, 2 or 3 dimensions.

    A window that holds NaN gives NaN, and one that lies wholly in padding gives -inf. Of equal
    values, the first takes the gradient.

    >>> max_pool(jnp.ones((8, 32, 32, 16)), 3, strides=2, padding=1).shape
    (8, 16, 16, 16)

    Args:
      x: `(N, *spatial, C)`, or a LoDTensor, whose images are pooled each on its own.
      window: an int, or one for each spatial axis. With the latter, `x` may have any number
        of batch axes.
      strides, padding: as in `conv`. The strides are 1 unless given.
      ceil_mode: round the output size up, unless the added window would start in padding.
      channels_first: `x` is `(N, C, *spatial)`.
      capacity: a ragged output's rows, as in `conv`.
      implementation: "native" insists on a native kernel and "xla" on plain JAX.
      inputs, window_shape: Flax's names for `x` and `window`, so that its calls work unchanged.
    """
    x = _either("max_pool", "x", x, "inputs", inputs)
    window = _either("max_pool", "window", window, "window_shape", window_shape)
    arguments = x, window, strides, padding, ceil_mode, channels_first, capacity, implementation
    return _pool(run, "max_pool", *arguments, primitive=max_pool_p)


@operation
def avg_pool(
    run: Run,
    x: Batch | None = None,
    window: PerAxis | None = None,
    strides: PerAxis | None = None,
    padding: Padding = "VALID",
    count_include_pad: bool = True,
    *,
    ceil_mode: bool = False,
    channels_first: bool = False,
    capacity: int | None = None,
    implementation: Implementation = None,
    inputs: Batch | None = None,
    window_shape: PerAxis | None = None,
) -> Batch:
    """The mean under each window. The other arguments are `max_pool`'s.

    Args:
      count_include_pad: divide by the whole window's size, padding included, even what
        `ceil_mode` adds. Otherwise divide by the number of pixels under the window.
    """
    x = _either("avg_pool", "x", x, "inputs", inputs)
    window = _either("avg_pool", "window", window, "window_shape", window_shape)
    arguments = x, window, strides, padding, ceil_mode, channels_first, capacity, implementation
    counts = bool(count_include_pad)
    return _pool(run, "avg_pool", *arguments, primitive=avg_pool_p, count_include_pad=counts)


def sum_pool(
    x: Batch, window: PerAxis, strides: PerAxis, padding: Padding, *, capacity: int | None = None
) -> Batch:
    """The sum under each window, on bare primitives. An average times a size would round counts."""
    arguments = x, window, strides, padding, False, False, capacity, None
    return _pool(BARE, "sum_pool", *arguments, primitive=avg_pool_p, sums=True)
