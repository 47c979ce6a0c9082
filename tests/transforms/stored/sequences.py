"""A function with ragged score loops."""

import jax
import numpy as np

import jaxops

LENGTHS = 70, 0, 9


def attention(which):
    def attend(x):
        heads = x.reshape(-1, 2, 4)
        return jax.nn.dot_product_attention(heads, heads / 2, -heads).reshape(x.shape)

    def of_rows(rows):
        x = jaxops.LoDTensor.from_sizes(rows, [LENGTHS], [79])
        if which == "bare":
            return jaxops.ragged.vmap(attend)(x).data
        return jax.numpy.concatenate([attend(x[0]), attend(x[2])])

    def run(rows):
        y, pullback = jax.vjp(of_rows, rows)
        return [y, *pullback(y)]

    return jax.jit(run)


def example_inputs():
    return [np.float32(np.random.default_rng(0).integers(-3, 4, (sum(LENGTHS), 8)) / 2)]
