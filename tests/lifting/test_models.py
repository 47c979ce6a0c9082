"""Stock models against a loop. JAXOPS_LIFTING_WHOLE=1 runs them at their full depth."""

import dataclasses
import importlib
import os

import equinox as eqx
import jax
import numpy as np
import pytest

from benchmarks.stock import MODELS, equinox_models
from benchmarks.stock.linen_models import ResNet
from benchmarks.stock.network import add_noise, zero_kernels
from tests.lifting.looping import check

WHOLE = bool(os.environ.get("JAXOPS_LIFTING_WHOLE"))


def case_of(name):
    return dataclasses.replace(MODELS[name].shrunk(), shallow=not WHOLE)


def resnet():
    model = ResNet((3, 4, 6, 3) if WHOLE else (1, 1), 10, training=False)
    start = jax.jit(lambda: zero_kernels(model.init(jax.random.key(0), np.zeros((1, 8, 8, 3)))))()
    return lambda w, x: model.apply(start | {"params": w}, x[None])[0], add_noise(start["params"])


def efficientnet():
    os.environ["KERAS_BACKEND"] = "jax"
    keras_efficientnet = importlib.import_module("keras.src.applications.efficientnet")
    one_stage = [keras_efficientnet.DEFAULT_BLOCKS_ARGS[1] | {"filters_in": 32}]
    blocks = "default" if WHOLE else one_stage
    model = keras_efficientnet.EfficientNet(
        1, 1, 224, blocks_args=blocks, include_top=False, weights=None
    )
    state = [variable.value for variable in model.non_trainable_variables]
    weights = add_noise([variable.value for variable in model.trainable_variables])
    return lambda w, x: model.stateless_call(w, state, 255 * x[None])[0][0], weights


def of_the_benchmark(name, *others):
    case = case_of(name)
    network = importlib.import_module(f"benchmarks.stock.{case.library}_models").network(case)
    return lambda w, x: network.apply(w, network.state, x[None], *others)[0][0], network.parameters


def unet():
    widths = (8, 16, 32, 64) if WHOLE else (8, 16)
    model, state = eqx.nn.make_with_state(equinox_models.UNet)(widths, jax.random.key(0))
    weights, static = eqx.partition(model, eqx.is_inexact_array)

    def f(w, x):
        own = jax.tree.map(lambda a: a, state)
        alone = jax.vmap(lambda x: eqx.combine(w, static)(x, own)[0], axis_name="batch")
        return alone(x.transpose(2, 0, 1)[None])[0].transpose(1, 2, 0)

    return f, weights


IMAGES = [(37, 18, 3), (16, 43, 3)]
STOCK = {
    "resnet50": (resnet, IMAGES),
    "efficientnet_b0": (efficientnet, IMAGES),
    "convnext_t": (lambda: of_the_benchmark("convnext_t"), IMAGES),
    "wav2vec2_encoder": (lambda: of_the_benchmark("wav2vec2_encoder"), [(1111, 1), (400, 1)]),
    "unet": (unet, IMAGES),
}


@pytest.mark.parametrize("name", STOCK)
@pytest.mark.sampled(3)
def test_a_stock_model_equals_a_loop(name, rng):
    build, shapes = STOCK[name]
    samples = [rng.standard_normal(shape, np.float32) for shape in shapes]
    calls = check(*build(), samples, 1e-4)
    assert calls["var_conv"] >= 5
