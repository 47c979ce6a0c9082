"""Compares a lifted function with a loop over its samples, in values and in gradients."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from jaxops import LoDTensor, ragged
from tests.whole_model.checks import assert_same


def pack(samples, spare=7):
    """With an empty sample first, and NaN in the spare rows."""
    empty = np.zeros((0,) * (samples[0].ndim - 1) + samples[0].shape[-1:], samples[0].dtype)
    x = LoDTensor.from_list([empty, *samples])
    fill = np.nan if samples[0].dtype.kind == "f" else 1 << 20
    data = np.pad(x.data, ((0, spare), (0, 0)), constant_values=fill)
    return LoDTensor.from_sizes(data, x.sizes, x.max_size)


def unpack(y):
    """Without the empty sample."""
    return (y.to_list() if isinstance(y, LoDTensor) else list(y))[1:]


def _score(y):
    """A sum that a misplaced value is unlikely to keep. Zeros add nothing to it."""
    values = y.data if isinstance(y, LoDTensor) else y
    return jnp.sin(values).sum() if jnp.issubdtype(values.dtype, jnp.floating) else 0.0


def check(f, weights, samples, tolerance=2e-5, in_float64=False, pads=True, **options):
    """For `f(weights, sample)`, with traced sizes. Gives the native calls.

    The loop needs `in_float64` on large samples, whose sums XLA rounds more than we do.
    """

    def lifted(weights, data, x):
        y = ragged.vmap(lambda sample: f(weights, sample), **options)(x.with_data(data))
        return _score(y), y

    def looped(weights, samples):
        ys = [f(weights, sample) for sample in samples]
        return sum(map(_score, ys)), ys

    x, before = pack(samples), jaxops.native_calls()
    step = jax.jit(jax.grad(lifted, (0, 1), True))
    (dw, dx), y = jax.block_until_ready(step(weights, x.data, x))
    if not pads:
        assert not [s for s in jaxops.explain(step, weights, x.data, x) if s.op.endswith("_padded")]
    calls = jaxops.native_calls() - before
    given = weights, samples
    with jax.enable_x64(in_float64):
        given = jax.tree.map(np.float64, given) if in_float64 else given
        gradients, ys = jax.device_get(jax.jit(jax.grad(looped, (0, 1), True))(*given))
    assert [a.shape for a in unpack(y)] == [a.shape for a in ys]
    assert_same(unpack(y), ys, tolerance)
    assert_same((dw, unpack(x.with_data(dx))), gradients, tolerance)
    assert not np.asarray(dx)[-7:].any()
    return calls
