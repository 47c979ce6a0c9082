"""16-bit programs under the drop-ins: their errors, their roundings and their memory."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from sklearn.datasets import load_digits

import jaxops
from benchmarks import stock
from benchmarks.stock import training
from jaxops import LoDTensor
from tests.shipped.exactly import assert_same, check, conv, counted, fast, normal
from tests.shipped.models import keras
from tests.support import cpu_settings, enabled, kernel_runs, pair_settings
from tests.whole_model.checks import in_float64

BF16, F16, F32 = jnp.bfloat16, jnp.float16, jnp.float32
narrow_types = pytest.mark.parametrize("dtype", [BF16, F16], ids=["bfloat16", "float16"])


def error(found, exact):
    """Of all leaves together, relative to their norm."""
    found, exact = (
        np.concatenate([np.float64(a).ravel() for a in jax.tree.leaves(tree)])
        for tree in (found, exact)
    )
    return np.linalg.norm(found - exact) / np.linalg.norm(exact)


class Convolutional(nn.Module):
    dtype: object

    @nn.compact
    def __call__(self, x):
        layer = functools.partial(nn.Conv, dtype=self.dtype)
        x = nn.silu(nn.GroupNorm(4, dtype=self.dtype)(layer(32, (3, 3))(x)))
        y = nn.gelu(layer(32, (3, 3), feature_group_count=32)(x))
        y = layer(32, (1, 1))(nn.avg_pool(y, (2, 2), (2, 2)))
        return x + jax.image.resize(y, x.shape, "bilinear")


class Transformer(nn.Module):
    dtype: object

    @nn.compact
    def __call__(self, x):
        x = nn.Dense(64, dtype=self.dtype)(x)
        attend = nn.MultiHeadAttention(2, dtype=self.dtype)
        x += attend(nn.LayerNorm(dtype=self.dtype)(x), mask=jnp.tri(x.shape[-2], dtype=bool))
        y = nn.Dense(256, dtype=self.dtype)(nn.LayerNorm(dtype=self.dtype)(x))
        return x + nn.Dense(64, dtype=self.dtype)(nn.gelu(y, approximate=False))


MODELS = {
    "cnn": (Convolutional, (4, 32, 32, 16), {"conv", "avg_pool", "resample", "fused_loop"}),
    "transformer": (Transformer, (4, 128, 32), {"conv", "score_loop", "fused_loop"}),
}


@functools.cache
def problem(name):
    model, shape, _ = MODELS[name]
    x = normal(*shape)
    shapes = jax.eval_shape(model(None).init, jax.random.key(0), x)
    leaves, tree = jax.tree.flatten(shapes)
    drawn = [
        normal(*a.shape, seed=i) * (a.shape[-1] / a.size) ** 0.5 / 2 for i, a in enumerate(leaves)
    ]

    def step(dtype):
        def run(parameters, x):
            y, pullback = jax.vjp(lambda p: model(dtype).apply(p, x), parameters)
            return y, pullback(normal(*y.shape, seed=99).astype(y.dtype))

        return run

    arguments = tree.unflatten(drawn), x
    return step, arguments, in_float64(step(None), *arguments)


@pytest.mark.parametrize(("name", "dtype"), [("cnn", BF16), ("transformer", BF16), ("cnn", F16)])
def test_a_model_errs_no_more_than_in_plain_jax(name, dtype):
    step, arguments, exact = problem(name)
    plain, ours = jax.jit(step(dtype))(*arguments), fast(step(dtype)).lower(*arguments)
    compiled = ours.compile()
    for settings in ({}, *pair_settings()[:1]):
        with cpu_settings(**settings):
            found, calls = counted(compiled, *arguments)
        assert set(calls) >= MODELS[name][2]
        for got, theirs, wanted in zip(found, plain, exact, strict=True):
            assert error(got, wanted) <= error(theirs, wanted)
    # No activation is widened, and no kernel is cast, outside the kernels.
    activation = "x".join(map(str, exact[0].shape[:-1]))
    assert not re.findall(rf"convert.*-> tensor<{activation}x\d+xf32>", ours.as_text())
    assert not re.findall(r"convert.*-> tensor<(3x3x|64x256|256x64)\w*f16", ours.as_text())


def test_keras_mixed_policy_under_enable():
    def gradients(dtype):
        layers = (
            keras.layers.Conv2D(32, 3, dtype=dtype),
            keras.layers.BatchNormalization(dtype=dtype),
        )
        model = keras.Sequential(
            [keras.Input(x.shape[1:]), *layers, keras.layers.ReLU(dtype=dtype)]
        )
        given = [normal(*v.shape) / 4 for v in model.trainable_variables]
        state = [v.value for v in model.non_trainable_variables]

        def loss(weights):
            y, _ = model.stateless_call(weights, state, x, training=True)
            return (y.astype(F32) ** 2).mean()

        return jax.jit(jax.grad(loss))(given)

    x = normal(4, 18, 18, 16)
    with enabled():
        found, calls = counted(gradients, "mixed_bfloat16")
    assert calls["conv_kernel_grad"] and calls["fused_loop"]
    assert error(found, gradients("float32")) < 2**-7


def test_a_step_takes_far_less_memory():
    def temporary(dtype):
        step, arguments = training.build(
            dataclasses.replace(stock.MODELS["gpt"], shallow=True, dtype=dtype)
        )
        return fast(step).lower(*arguments).compile().memory_analysis().temp_size_in_bytes

    assert temporary("bfloat16") < 0.65 * temporary("float32")


@pytest.mark.parametrize("name", MODELS)
def test_a_frozen_model(name):
    _, (parameters, x), (exact, _) = problem(name)
    predict = functools.partial(MODELS[name][0](BF16).apply, parameters)
    found, calls = counted(jaxops.freeze(predict), x)
    assert found.dtype == BF16 and calls["packed_conv"] >= 3 and not calls["conv"]
    assert error(found, exact) <= error(jax.jit(predict)(x), exact)


def test_a_frozen_dense_layer_in_pairs():
    x, kernel = normal(70, 131).astype(BF16), normal(131, 50, seed=1).astype(BF16)
    if not (choices := pair_settings()):
        pytest.skip("this CPU lacks the instruction, and no library with a stand-in was built")
    with cpu_settings(**choices[0]), kernel_runs() as runs:
        found = jax.device_get(jaxops.freeze(lambda x: x @ kernel)(x))
    assert runs["jaxops_packed_conv", "pairs"] == 1
    np.testing.assert_allclose(np.float64(found), np.float64(x) @ np.float64(kernel), 2**-8, 1e-4)


@pytest.mark.parametrize("name", MODELS)
def test_a_ragged_batch(name):
    model, shape, _ = MODELS[name]
    _, (parameters, x), _ = problem(name)
    samples = [x[0], x[1, :20]] if name == "cnn" else [x[0], x[1, :70], x[2, :101]]

    def apply(dtype, parameters, sample):
        return model(dtype).apply(parameters, sample[None])[0]

    def lifted(parameters, batch):
        return jaxops.ragged.vmap(
            functools.partial(apply, BF16, parameters), multiple_of=2 if name == "cnn" else 1
        )(batch).data

    def looped(parameters, samples):
        each = (apply(None, parameters, sample) for sample in samples)
        return jnp.concatenate([y.reshape(-1, y.shape[-1]) for y in each])

    def with_gradient(f):
        def run(parameters, inputs):
            y, pullback = jax.vjp(lambda p: f(p, inputs), parameters)
            return y, pullback(normal(*y.shape).astype(y.dtype))

        return run

    batch = LoDTensor.from_list(samples, max_size=shape[1:-1])
    found, calls = counted(fast(with_gradient(lifted)), parameters, batch)
    assert calls["fused_loop"] and calls["var_conv" if name == "cnn" else "score_loop"]
    for got, wanted in zip(
        found, in_float64(with_gradient(looped), parameters, samples), strict=True
    ):
        assert error(got, wanted) < 2**-6


@narrow_types
def test_a_round_trip_rounds_in_every_kernel(dtype):
    def trip(x):
        return x.astype(dtype).astype(F32)

    def f(x, whole):
        lost = x * 3 - trip(x * 3)
        scores = jnp.einsum("btd,bsd->bts", whole, whole[::-1]) * 1025
        attended = jnp.einsum("bts,bsd->btd", scores - trip(scores), whole)
        products = trip(whole @ (whole[0, :64] * 1025)), trip(x) @ jnp.diag(whole[0, 0])
        return lost, (lost == 0).sum(1, dtype=F32), attended, products

    whole = np.round(normal(4, 256, 64, seed=1) / 2)
    calls = check(f, np.round(normal(4, 256, 64) * 2**15) / 2**15, whole + 0.0)
    assert calls["fused_loop"] and calls["score_loop"] and calls["conv"] == 2


@narrow_types
def test_counts_and_maxima_are_those_of_plain_jax(dtype):
    def f(a, b, c):
        y = a * b + c
        gradient = jax.grad(lambda c: (a * b + c).max(1).astype(F32).sum())(c)
        weights = jnp.exp((a * b) * 999 - ((a * b) * 999).max(-1, keepdims=True))
        return (
            (y > a).sum(1, dtype=F32),
            gradient.astype(F32).sum(1),
            weights.max(-1),
            (a * b - a * b).sum(1),
        )

    assert check(f, *(normal(8, 64, 64, seed=i).astype(dtype) for i in range(3)), rtol=0.01)[
        "fused_loop"
    ]


def test_a_root_of_what_rounds_to_zero_stays_finite():
    def f(z, small):
        ratio = z * (1 / z.max(-1, keepdims=True))
        return jnp.sqrt(1 - ratio).sum(-1), jnp.sqrt(1 - jax.lax.erfc(small)).sum(-1)

    z = np.abs(normal(256, 128))
    found, calls = counted(fast(f), z.astype(F16), (z / 1e5).astype(BF16))
    assert calls["fused_loop"] and all(np.isfinite(np.float32(y)).all() for y in found)


@narrow_types
def test_a_cast_in_a_custom_gradient_rounds(dtype):
    identity = jax.custom_vjp(lambda x, scale: x)
    identity.defvjp(
        lambda x, scale: (x, scale), lambda scale, g: ((g.astype(dtype) * scale).astype(F32), None)
    )

    def f(g, scale):
        (gradient,) = jax.vjp(lambda x: identity(x, scale), g)[1](g)
        return gradient, gradient.sum(0)

    assert check(f, np.full((256, 128), 1.0001, np.float32), np.ones(128, dtype))["fused_loop"]


def test_attention_to_the_largest_scores_keeps_as_many_keys():
    def f(q, k, v):
        scores = jnp.einsum("btd,bsd->bts", q, k) / 3
        best = jax.lax.top_k(scores, 1)[0]
        return jax.nn.softmax(jnp.where(scores >= best, scores, -jnp.inf)) @ v

    whole = [jnp.asarray(np.round(8 * normal(4, 128, 16, seed=i)), BF16) for i in range(3)]
    found, calls = counted(fast(f), *whole)
    # Against each step on its own: under `jit`, later XLA rounds the quotient another way.
    assert_same(found, f(*whole), scaled=2**-7)
    assert calls["score_loop"]


def test_hidden_rows_and_long_sums():
    def f(q, hidden, ones):
        bias = jnp.where(hidden, jnp.finfo(BF16).min, 0).astype(BF16)
        attended = jax.nn.softmax(jnp.einsum("btd,bsd->bts", q, q) / 4 + bias) @ q
        kernel_gradient = jax.grad(lambda w: (ones @ w.astype(BF16)).astype(F32).sum())
        return attended.astype(F32), kernel_gradient(jnp.ones((16, 16)))

    hidden = ~np.tri(128, k=-1, dtype=bool)
    arguments = normal(4, 128, 16).astype(BF16), hidden, np.ones((100_000, 16), BF16)
    (attended, total), calls = counted(fast(f), *arguments)
    assert calls["score_loop"] and calls["conv_kernel_grad"] and np.all(total == 100_000)
    assert error(attended, jax.jit(f)(*arguments)[0]) < 2**-7


@pytest.mark.parametrize(
    ("setting", "precision", "rounds"),
    [
        (None, None, False),
        (None, "default", False),
        ("bfloat16", "highest", False),
        ("bfloat16", None, True),
        ("BF16_BF16_F32", None, True),
        (None, "BF16_BF16_F32", True),
    ],
)
def test_float32_products_round_their_factors_only_if_asked(setting, precision, rounds):
    def f(x, kernel, precision=None, own=conv):
        flat = x.reshape(2, -1, 32)
        scores = jnp.einsum("btd,bsd->bts", flat[:, :128], flat[:, 128:256], precision=precision)
        dense = jnp.dot(flat, kernel[0, 0], precision=precision)
        return (
            conv(x, kernel, precision=precision),
            dense,
            scores,
            own(x, -kernel, precision=precision),
        )

    given = normal(2, 24, 24, 32), normal(3, 3, 32, 32, seed=1)
    wanted = in_float64(f, *(a.astype(BF16).astype(F32) if rounds else a for a in given))
    own = functools.partial(jaxops.conv, padding="SAME")
    with jax.default_matmul_precision(setting):
        found, calls = counted(fast(lambda *a: f(*a, precision, own)), *given)
    assert calls == {"conv": 3, "matmul": 1}
    assert max(map(error, found, wanted)) < 1e-5


def test_a_small_model_trains_as_well_as_in_float32():
    digits = load_digits()
    images, labels = np.float32(digits.images[..., None] / 16), digits.target

    def accuracy(dtype):
        layers = [nn.Conv(16, (3, 3), dtype=dtype), nn.GroupNorm(4, dtype=dtype), nn.gelu]
        layers += [nn.Conv(32, (3, 3), dtype=dtype), nn.relu, lambda x: x.reshape(len(x), -1)]
        model, optimiser = nn.Sequential([*layers, nn.Dense(10, dtype=dtype)]), optax.sgd(0.02, 0.9)

        def loss(parameters, rows):
            logits = model.apply(parameters, jnp.asarray(images)[rows]).astype(F32)
            return optax.softmax_cross_entropy_with_integer_labels(
                logits, jnp.asarray(labels)[rows]
            ).mean()

        def update(state, rows):
            steps, moments = optimiser.update(jax.grad(loss)(state[0], rows), state[1])
            return (optax.apply_updates(state[0], steps), moments), None

        def train(parameters, batches):
            (parameters, _), _ = jax.lax.scan(
                update, (parameters, optimiser.init(parameters)), batches
            )
            return (model.apply(parameters, images[1400:]).argmax(-1) == labels[1400:]).mean()

        batches = np.random.default_rng(0).integers(1400, size=(120, 64))
        found, calls = counted(
            fast(train), jax.jit(model.init)(jax.random.key(0), images[:1]), batches
        )
        assert calls["conv_kernel_grad"] >= 120
        return float(found)

    wide, narrow = accuracy(F32), accuracy(BF16)
    assert wide > 0.9 and abs(narrow - wide) < 0.01
