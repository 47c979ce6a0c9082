"""A function with batched products, rows' sums inside a loop, and a loop that overwrites."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxops

SHAPES = ((2, 64, 4, 32),)


def attention(which):
    def run(x):
        weights = jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", x, x[:, ::-1]) / 8)
        return [jnp.einsum("bhqk,bkhd->bqhd", weights, x)[:, ::9, :, ::5]]

    return jax.jit(jaxops.accelerate(run) if which == "bare" else run)


def example_inputs():
    rng = np.random.default_rng(0)
    return [np.float32(rng.integers(-2, 3, shape) / 2) for shape in SHAPES]
