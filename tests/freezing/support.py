"""Layers in plain JAX, and a comparison of a frozen function with its float64 original."""

import collections

import jax
import numpy as np

import jaxops
from tests.support import assert_close, kernel_runs


def draw(rng, *shape):
    fan_in = np.prod(shape[:-1]) if len(shape) > 1 else 4
    return (rng.standard_normal(shape) / np.sqrt(fan_in)).astype(np.float32)


def conv(x, kernel, stride=1, padding="SAME", dilation=1):
    rank = x.ndim - 2
    spatial = "DHW"[-rank:]
    return jax.lax.conv_general_dilated(
        x,
        kernel.astype(x.dtype),
        (stride,) * rank,
        padding,
        rhs_dilation=(dilation,) * rank,
        dimension_numbers=(f"N{spatial}C", f"{spatial}IO", f"N{spatial}C"),
        feature_group_count=x.shape[-1] // kernel.shape[-2],
    )


def normed(rng, *shape, **window):
    """A convolution, then a batch norm in inference."""
    kernel = draw(rng, *shape)
    mean, bias, scale, deviation = (draw(rng, shape[-1]) for _ in range(4))
    return lambda x: (
        (conv(x, kernel, **window) - mean) * jax.lax.rsqrt(deviation**2 + 1) * scale + bias
    )


def counted(frozen, *args):
    """The results, and the calls that a run makes by "target" and by "target: kernel"."""
    with kernel_runs() as runs:
        results = jax.block_until_ready(frozen(*args))
    calls = collections.Counter()
    for (target, kernel), count in runs.items():
        name = target.removeprefix("jaxops_")
        calls.update({name: count, f"{name}: {kernel}": count})
    return results, calls


def check(f, x):
    results, calls = counted(jaxops.freeze(f), x)
    with jax.enable_x64():
        expected = jax.device_get(jax.jit(f)(np.asarray(x, float)))
    assert_close(results, expected)
    return calls
