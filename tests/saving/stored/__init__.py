"""Saved models that every later release must open, and the functions that they were made from.

Never save one of them again. `python -m tests.saving.stored`, on the oldest JAX, adds new ones.
"""

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from jaxops import LoDTensor
from tests.freezing.support import conv, draw, normed


def dense_model():
    """It has int8 and bfloat16 weights, loops, a static argument, and an FFT, kept as an export."""
    rng = np.random.default_rng(0)
    first, stack = normed(rng, 3, 3, 3, 8, stride=2), draw(rng, 2, 8, 8)
    whole = jnp.asarray(rng.integers(-127, 128, (3, 3, 8, 8), np.int8))
    head = jnp.asarray(draw(rng, 8, 6), jnp.bfloat16)

    def f(x, mode):
        x = jax.nn.gelu(first(x), approximate=False)
        x = jax.nn.relu(conv(x, whole.astype(x.dtype) * 0.0013) + x)
        x = jax.lax.reduce_window(x, -np.inf, jax.lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "SAME")
        x, _ = jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x.mean((1, 2)), stack)
        x = jax.lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, c[1] * 0.7), (0, x))[1]
        x = jax.lax.cond(x.sum() > 100, jnp.cos, jnp.sin, x)
        y = {"same": 1, "double": 2}[mode] * x @ head.astype(x.dtype)
        return {"y": y[:, np.array([4, 0, 2])], "spectrum": jnp.abs(jnp.fft.fft(y))}

    return f


def sample_model():
    rng = np.random.default_rng(0)
    first, second, mixing = (
        normed(rng, 3, 3, 3, 8),
        normed(rng, 3, 3, 8, 8, stride=2),
        draw(rng, 8, 8),
    )

    def f(image):
        x = jax.nn.relu(second(jax.nn.silu(first(image[None]))))
        x = jax.lax.reduce_window(x, -np.inf, jax.lax.max, (1, 2, 2, 1), (1, 1, 1, 1), "SAME")
        x = jax.image.resize(x, (1, *image.shape[:2], 8), "bilinear")[0]
        rows = (x.mean(1) @ mixing)[:, None]
        return x - x.max((0, 1)), jax.nn.dot_product_attention(rows, rows, rows).mean((0, 1))

    return f


def ops_model(ops):
    rng = np.random.default_rng(0)
    kernel, scale, bias = draw(rng, 3, 3, 3, 8), draw(rng, 8), draw(rng, 8)

    def f(x):
        x = jaxops.conv(x, kernel, bias, padding="SAME", activation="elu", **ops)
        x = jaxops.layer_norm(jaxops.avg_pool(jaxops.lrn(x, **ops), 2, **ops), scale, bias, **ops)
        return jaxops.softmax(jaxops.attention(x, x, x, is_causal=True, **ops), **ops)

    return f


def images(*sizes):
    rng = np.random.default_rng(1)
    return [rng.standard_normal((*size, 3), np.float32) for size in sizes]


def packed(samples):
    return LoDTensor.from_list(samples, 200, (12, 12))
