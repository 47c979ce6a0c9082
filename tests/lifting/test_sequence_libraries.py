"""Each library's own attention and recurrent layers, unmodified, against a loop."""

import os

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from benchmarks.stock.network import add_noise
from tests.lifting.looping import check

pytestmark = pytest.mark.as_shipped
WIDTH = 16


def of_linen(module):
    start = jax.eval_shape(module.init, jax.random.key(0), jnp.zeros((1, 3, WIDTH)))
    weights = add_noise(jax.tree.map(lambda a: np.zeros(a.shape, a.dtype), start))
    return lambda w, x: module.apply(w, x[None])[0], weights


def linen_recurrent():
    cells = nn.OptimizedLSTMCell(8), nn.GRUCell(8)
    return of_linen(nn.Bidirectional(*map(nn.RNN, cells)))


def nnx_layers():
    rngs = nnx.Rngs(0)
    cells = nnx.LSTMCell(WIDTH, 8, rngs=rngs), nnx.SimpleCell(WIDTH, 8, rngs=rngs)
    layers = nnx.List(
        [
            nnx.Bidirectional(*map(nnx.RNN, cells)),
            nnx.MultiHeadAttention(4, WIDTH, decode=False, rngs=rngs),
        ]
    )
    graph, weights, rest = nnx.split(layers, nnx.Param, ...)

    def f(w, x):
        recur, attend = nnx.merge(graph, w, rest, copy=True)
        return attend(recur(x[None]), mask=nnx.make_causal_mask(x[None, :, 0]))[0]

    return f, weights


def equinox_layers():
    key = jax.random.key(0)
    layers = eqx.nn.GRUCell(WIDTH, WIDTH, key=key), eqx.nn.MultiheadAttention(4, WIDTH, key=key)
    weights, static = eqx.partition(layers, eqx.is_inexact_array)

    def f(w, x):
        cell, attend = eqx.combine(w, static)
        _, y = jax.lax.scan(lambda h, row: (cell(row, h),) * 2, jnp.zeros(WIDTH), x)
        return attend(y, x, x)

    return f, weights


def keras_layers():
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    x = keras.Input((None, WIDTH))
    layers = keras.layers
    backward = layers.GRU(8, return_sequences=True, go_backwards=True)
    y = layers.Bidirectional(layers.LSTM(8, return_sequences=True), backward_layer=backward)(x)
    model = keras.Model(x, layers.MultiHeadAttention(4, 4)(y, y, use_causal_mask=True))
    state = [variable.value for variable in model.non_trainable_variables]
    weights = [variable.value for variable in model.trainable_variables]
    return lambda w, x: model.stateless_call(w, state, x[None])[0][0], weights


@pytest.mark.parametrize("build", [linen_recurrent, nnx_layers, equinox_layers, keras_layers])
def test_a_librarys_layers_equal_a_loop(build, rng):
    samples = [rng.standard_normal((n, WIDTH), np.float32) for n in (50, 3)]
    calls = check(*build(), samples)
    assert calls["var_conv"]  # which projects the inputs, outside the loop
    assert calls["score_loop"] or build is linen_recurrent
