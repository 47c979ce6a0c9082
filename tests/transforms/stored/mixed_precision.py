"""A function whose kernels take bfloat16, and round float32 to it."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxops


def layer(which):
    def narrow(x):
        return x.astype(jnp.bfloat16) if which == "bare" else x

    def forward(x, kernel):
        y = jax.nn.silu(narrow(x) @ narrow(kernel))
        y = jax.nn.gelu(y - y.mean(-1, keepdims=True), approximate=False)
        return jax.nn.softmax(jnp.tanh(y) @ y.mT / 64) @ y

    def run(x, kernel):
        y, pullback = jax.vjp(lambda kernel: forward(x, kernel), kernel)
        return [y[:, :4].astype(x.dtype), *pullback(y)]

    return jax.jit(jaxops.accelerate(run) if which == "bare" else run)


def example_inputs():
    rng = np.random.default_rng(0)
    return [np.float32(rng.integers(-1, 2, shape) / 2) for shape in ((2, 128, 64), (64, 64))]
