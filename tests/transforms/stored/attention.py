"""A function with the attention op, dense and ragged, and with score loops."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxops

SHAPES = (2, 48, 4, 8), (1, 4, 1, 48)


def every_call(which):
    how = {"bare": "native", "plain": "xla"}[which]
    lengths = {"query_seq_lengths": np.int32([48, 9]), "key_value_seq_lengths": np.int32([7, 40])}

    def dense(x, bias):
        given = x, x[:, :, :2], x[:, :, 2:], bias, bias > -1
        return jaxops.attention(*given, local_window_size=(9, 3), **lengths, implementation=how)

    def ragged(x, _):
        rows = jaxops.LoDTensor.from_sizes(x.reshape(96, 32), [[30, 0, 50]])
        return jaxops.attention(rows, rows, rows, heads=2, is_causal=True, implementation=how).data

    def spelled(x, bias):
        scores = jnp.einsum("bqhd,bkhd->bhqk", x, x[:, ::-1]) + bias
        weights = jax.nn.softmax(jnp.where(jnp.tri(48, dtype=bool), scores, -jnp.inf))
        return jnp.einsum("bhqk,bkhd->bqhd", weights, x)

    def run(*arrays):
        found = []
        for f in dense, ragged, jaxops.accelerate(spelled) if which == "bare" else spelled:
            y, pullback = jax.vjp(f, *arrays)
            found += [a.ravel()[::7] for a in (y, *pullback(y))]
        return found

    return jax.jit(run)


def example_inputs():
    rng = np.random.default_rng(0)
    return [np.float32(rng.integers(-3, 4, shape) / 2) for shape in SHAPES]
