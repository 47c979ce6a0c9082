"""Attention in many spellings under the drop-ins, against plain JAX in float64."""

import math
import os
import re

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import jaxops
from jaxops import _cpu
from tests.shipped import attention_programs
from tests.shipped.exactly import counted, fast, normal, scratch
from tests.support import assert_close, cpu_settings, enabled
from tests.whole_model.checks import assert_same, in_float64, with_gradients

B, T, S, H, D = 2, 70, 101, 4, 16
Q, K, V = normal(B, T, H, D), normal(B, S, H, D, seed=1), normal(B, S, H, D, seed=2)
BIAS, KEY = normal(1, H, T, S, seed=3), jax.random.key(0)
PADDING = np.arange(S) < np.array([60, S])[:, None, None, None]
SETTINGS = (
    *({"instruction_set": name} for name in _cpu.info()["instruction_sets"]),
    {"workers": 7},
    {"workers": 64, "caches": [1024, 16384, 65536]},
)


def scores(q, k):
    return jnp.einsum("bthd,bshd->bhts", q, k) / math.sqrt(q.shape[-1])


def mix(weights, v):
    return jnp.einsum("bhts,bshd->bthd", weights, v)


def attend(change):
    return lambda q, k, v, *others: mix(jax.nn.softmax(change(scores(q, k), *others)), v)


def heads_first(x):
    return x.transpose(0, 2, 1, 3)


def causal(s):
    return jnp.where(jnp.tril(jnp.ones(s.shape[-2:], bool)), s, -jnp.inf)


def one_projection(qkv):
    q, k, v = (heads_first(x.reshape(B, T, H, D)) for x in jnp.split(qkv, 3, -1))
    return heads_first(jax.nn.softmax(causal(q @ k.swapaxes(-1, -2))) @ v).reshape(B, T, -1)


def stacked_projection(qkv):
    q, k, v = qkv.reshape(B, T, 3, H, D).transpose(2, 0, 3, 1, 4)
    return heads_first(jax.nn.softmax(q @ k.mT * 0.25) @ v)


def merged_heads(q, k, v):
    q, k, v = (heads_first(x).reshape(B * H, -1, D) for x in (q, k, v))
    s = (q @ k.mT).reshape(B, H, T, S) + jnp.where(PADDING, 0, jnp.finfo(jnp.float32).min)
    return jax.nn.softmax(s.reshape(B * H, T, S)) @ v


def rotary_and_repeated(q, k, v):
    def rotate(x):
        angles = jnp.arange(x.shape[1])[:, None, None] / 2.0 ** jnp.arange(D // 2)
        a, b, cos, sin = *jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
        return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1)

    return attend(causal)(rotate(q), jnp.repeat(rotate(k), 2, 2), jnp.repeat(v, 2, 2))


def divided_last(q, k, v):
    s = scores(q, k)
    weights = jnp.exp(s - s.max(-1, keepdims=True))
    return mix(weights, v) / weights.sum(-1).swapaxes(1, 2)[..., None]


def by_logsumexp(q, k, v):
    total = jax.nn.logsumexp(s := scores(q, k), -1, keepdims=True)
    return mix(jnp.exp(s - total), v), total


def channels_first(q, k, v):
    q, k, v = (x.transpose(0, 2, 3, 1) for x in (q, k, v))
    return v @ jax.nn.softmax(k.mT @ q, axis=-2)


def dropped(q, k, v):
    keep = jax.random.bernoulli(KEY, np.float32(0.8), (B, H, T, S))
    return mix(jnp.where(keep, jax.nn.softmax(scores(q, k)) / 0.8, 0), v)


def alibi(s, slopes):
    return s - slopes[:, None, None] * jnp.abs(jnp.arange(T)[:, None] - jnp.arange(S))


def differential(q, k, v, weight):
    first, second = (jax.nn.softmax(scores(q[..., i::2], k[..., i::2])) for i in (0, 1))
    return mix(first - weight * second, v)


def per_head(q, k, v):
    def one(q, k, v):
        return jax.nn.softmax(q @ k.T) @ v

    return jax.vmap(jax.vmap(one, 1, 1))(q, k, v)


SPELLINGS = {
    "jax_nn": (
        lambda *a: jax.nn.dot_product_attention(*a, is_causal=True, local_window_size=(30, 0)),
        (Q, K[:, :, :2], V[:, :, :2], BIAS),
    ),
    "one_projection": (one_projection, (normal(B, T, 3 * H * D),)),
    "stacked_projection": (stacked_projection, (normal(B, T, 3 * H * D),)),
    "merged_heads": (merged_heads, (Q, K, V)),
    "rotary_and_repeated": (rotary_and_repeated, (Q, K[:, :, :2], V[:, :, :2])),
    "soft_cap": (attend(lambda s: 2 * jnp.tanh(s / 2)), (Q, K, normal(B, S, H, 27))),
    "learned_temperature": (attend(jnp.multiply), (Q, K, V, np.float32(0.7))),
    "key_bias": (attend(lambda s, b: jnp.tanh(s + b)), (Q, K, V, normal(S))),
    "alibi": (attend(alibi), (Q, K, V, normal(H) / 9)),
    "head_mask": (attend(lambda s: jnp.einsum("bhts,h->bhts", s, jnp.arange(4))), (Q, K, V)),
    "divided_last": (divided_last, (Q, K, V)),
    "logsumexp": (by_logsumexp, (Q, K, V)),
    "channels_first": (channels_first, (Q, K, V)),
    "dropout": (dropped, (Q, K, V)),
    "differential": (differential, (Q, K, V, np.float32(0.3))),
    "sigmoid": (lambda q, k, v: mix(jax.nn.sigmoid(scores(q, k)), v), (Q, K, V)),
    "per_head": (per_head, (Q, K, V)),
    "no_batch": (
        lambda q, k, v: jax.nn.softmax(q @ k.T) @ v,
        (normal(150, D), normal(203, D, seed=1), normal(203, D, seed=2)),
    ),
    "shared_queries": (
        lambda q, k, v: mix(jax.nn.softmax(jnp.einsum("thd,bshd->bhts", q, k)), v),
        (Q[0], K, V),
    ),
    "checkpoint": (jax.checkpoint(attend(causal)), (Q, K, V)),
}


def gradient_of(f):
    """The cotangents depend on the results, as they do in training."""

    def loss(*args):
        results = f(*args)
        return sum(jnp.sin(y).sum() for y in jax.tree.leaves(results)), results

    return lambda *args: jax.grad(loss, range(len(args)), has_aux=True)(*args)


def floats_like_scores(function, *args):
    """The float arrays that have a query's and a key's axis, with their sizes."""
    shapes = re.findall(r"tensor<([\dx]+)xf32>", function.lower(*args).as_text())
    sizes = {math.prod(map(int, shape.split("x"))) for shape in shapes}
    return sizes & {B * H * T * S, B * H * T * T, 150 * 203}


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling_stores_no_scores(name):
    f, args = SPELLINGS[name]
    step = jax.jit(gradient_of(jaxops.accelerate(f)))
    wanted = in_float64(gradient_of(f), *args)
    for settings in SETTINGS:
        with cpu_settings(**settings):
            found, calls = counted(step, *args)
        assert_same(found, wanted)
        assert calls["score_loop"] == 2 and "matmul" not in calls
    # The random numbers are the model's own.
    assert name == "dropout" or not floats_like_scores(step, *args)


@pytest.mark.parametrize("name", ["one_projection", "stacked_projection", "merged_heads"])
def test_heads_are_read_where_they_lie(name):
    f, args = SPELLINGS[name]
    text = fast(lambda *a: f(*a)).lower(*args).as_text()
    assert not re.search(r"stablehlo\.(transpose|slice|dot_general)", text)


@pytest.mark.parametrize(
    "hide",
    [
        lambda s, seen: jnp.where(seen, s, -jnp.inf),
        lambda s, seen: jnp.where(seen, s, -1e30),
        lambda s, seen: s + (1 - seen) * -1e9,
    ],
)
def test_a_wholly_masked_row_keeps_its_formulas_answer(hide):
    seen = (np.arange(T) != 7)[:, None] & PADDING
    f = with_gradients(attend(lambda s: hide(s, seen)))
    found, calls = counted(fast(f), Q, K, V)
    assert_close(found, jax.jit(f)(Q, K, V))
    assert calls["score_loop"]


def test_a_hidden_value_that_is_not_finite_still_spoils_the_sum():
    v = V.copy()
    v[0, -1, 0, :2] = np.inf, np.nan
    assert_close(fast(attend(causal))(Q, K, v), jax.jit(attend(causal))(Q, K, v))


def test_weights_that_the_model_returns_or_reuses_are_stored():
    def f(q, k, v):
        weights = jax.nn.softmax(s := scores(q, k))
        mixed = weights[..., :T] + weights[..., :T].mT
        return mix(weights, v), weights.transpose(0, 3, 1, 2), s.min(), weights.mean(1), mixed

    step = gradient_of(f)
    found, calls = counted(fast(step), Q, K, V)
    assert_same(found, in_float64(step, Q, K, V))
    assert calls["score_loop"]


def test_one_attention_may_feed_the_next():
    """A score equals its row's maximum only if one loop makes both."""

    def hard(q, k, v):
        top = (s := scores(q, k)).max(-1, keepdims=True)
        return mix(jnp.float32(s == top), v), top

    def f(q, k, v):
        y, top = hard(q, k, v)
        return attend(lambda s: s + y[..., :1].transpose(0, 2, 1, 3))(y, k, v), top

    found, calls = counted(fast(f), Q, K, V)
    assert_close(found, jax.jit(f)(Q, K, V))
    assert calls["score_loop"] == 2 and not floats_like_scores(fast(f), Q, K, V)


def test_scores_may_pass_from_layer_to_layer():
    def f(q, k, v, bias):
        carried = 0
        for _ in range(4):
            carried += scores(q, k)
            q = mix(jax.nn.softmax(carried + bias), v)
        return q

    args = Q[:1], K[:1], V[:1], BIAS
    assert_same(fast(gradient_of(f))(*args), in_float64(gradient_of(f), *args))


def test_long_sequences_need_no_mask_either():
    x = jax.ShapeDtypeStruct((1, 4096, 1, 16), np.float32)
    step = fast(gradient_of(lambda *a: jax.nn.dot_product_attention(*a, is_causal=True)))
    assert scratch(step, x, x, x) < 4096**2 / 8
    args = [normal(1, 4200, 1, 8, seed=seed) for seed in range(3)]

    def f(q, k, v):
        distance = jnp.arange(600)[:, None] * 7 - jnp.arange(4200)
        return attend(lambda s: jnp.where(distance >= 0, s - 0.01 * distance, -1e9))(
            q[:, :600], k, v
        )

    assert_same(fast(gradient_of(f))(*args), in_float64(gradient_of(f), *args))


def layer(x, weights, mask):
    q, k, v = jnp.einsum("btc,nchd->nbthd", x, weights)
    return x + jax.nn.dot_product_attention(q, k, v, mask=mask).reshape(x.shape)


STACK = normal(B, T, H * D), normal(3, 3, H * D, H, D) / 9


@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint], ids=["plain", "checkpoint"])
def test_layers_in_a_scan_stack_no_scores(wrap):
    def f(x, weights):
        def step(x, own):
            return wrap(layer)(x, own, PADDING[..., :T] & jnp.tri(T, dtype=bool)), x.mean()

        return jax.lax.scan(step, x, weights)

    step = fast(gradient_of(f))
    found, calls = counted(step, *STACK)
    assert_same(found, in_float64(gradient_of(f), *STACK))
    assert calls["score_loop"] in (6, 9)
    assert not re.search(f"{T}x{T}xf32", step.lower(*STACK).as_text())


def test_a_scan_may_drop_weights_and_return_them():
    def f(q, k, v):
        def step(q, key):
            weights = jax.nn.softmax(scores(q, k))
            return mix(
                weights * jax.random.bernoulli(key, np.float32(0.8), weights.shape), v
            ), weights

        return jax.lax.scan(step, q, jax.random.split(KEY, 3), reverse=True)

    assert_same(fast(gradient_of(f))(Q, K, V), in_float64(gradient_of(f), Q, K, V))


def test_a_second_scan_may_take_the_firsts_weights():
    def step(q, own):
        weights = jax.nn.softmax(scores(q, own[0]) + own[1])
        return mix(weights, V), weights

    def twice(q, keys, biases):
        y, maps = jax.lax.scan(step, q, (keys, biases))
        return jax.lax.scan(step, y, (2 * keys, maps))[0]

    def only_maps(q, keys, biases):
        return jax.lax.map(lambda maps: maps.max(-1), jax.lax.scan(step, q, (keys, biases))[1])

    args = Q, normal(2, B, S, H, D), normal(2, B, H, T, S)
    for f in twice, only_maps:
        assert_close(fast(f)(*args), jax.jit(f)(*args))


def test_a_scan_under_an_explicit_mesh():
    def f(x, weights):
        return jax.lax.scan(lambda x, own: (layer(x, own, None), None), x, weights)[0]

    wanted = jax.jit(gradient_of(f))(*STACK)
    with jax.set_mesh(jax.make_mesh((1,), ("x",), (jax.sharding.AxisType.Explicit,))):
        assert_close(fast(gradient_of(f))(*STACK), wanted)
        assert_close(jaxops.freeze(lambda x: f(x, STACK[1]))(STACK[0]), wanted[1])


def drawn(initialise):
    """With weights from NumPy, since a library's initialisers compile for longer than the test."""
    rng = np.random.default_rng(0)

    def draw(leaf):
        is_weight = isinstance(leaf, jax.ShapeDtypeStruct)
        return jnp.asarray(rng.standard_normal(leaf.shape, np.float32) / 8) if is_weight else leaf

    return jax.tree.map(draw, eqx.filter_eval_shape(initialise))


def in_linen(x):
    layer = linen.MultiHeadAttention(H, dropout_rate=0.1, normalize_qk=True)
    options = {"mask": linen.make_causal_mask(x[..., 0]), "deterministic": False}
    variables = drawn(lambda: layer.init(KEY, x, deterministic=True))
    return lambda x: layer.apply(variables, x, dropout_rng=KEY, **options)


def in_nnx(x):
    options = {"num_kv_heads": 2, "decode": False}
    layer = drawn(lambda: nnx.MultiHeadAttention(H, x.shape[-1], **options, rngs=nnx.Rngs(0)))
    return lambda x: layer(x, mask=PADDING[..., :T])


def in_equinox(x):
    layer = drawn(lambda: eqx.nn.MultiheadAttention(H, x.shape[-1], key=KEY))
    return jax.vmap(lambda x: layer(x, x, x, mask=jnp.tri(T, dtype=bool)))


def in_haiku(x):
    def attend(x):
        return hk.MultiHeadAttention(H, D, w_init=hk.initializers.VarianceScaling())(x, x, x)

    layer = hk.transform(attend)
    parameters = drawn(lambda: layer.init(KEY, x))
    return lambda x: layer.apply(parameters, None, x)


def in_keras(x):
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    layer = keras.layers.MultiHeadAttention(H, D, kernel_initializer="zeros")
    layer.build(x.shape, x.shape)
    layer.set_weights(drawn(layer.get_weights))
    return lambda x: layer(x, x, use_causal_mask=True)


@pytest.mark.parametrize("build", [in_linen, in_nnx, in_equinox, in_haiku, in_keras])
def test_a_librarys_layer(build):
    x = normal(B, T, H * D)
    f = build(x)
    wanted = jax.jit(gradient_of(f), compiler_options={"xla_backend_optimization_level": 0})(x)
    with enabled():
        step = jax.jit(gradient_of(f))
        found, calls = counted(step, x)
        assert calls["score_loop"] == 2 and not floats_like_scores(step, x)
    assert_close(found, wanted)
    found, calls = counted(jaxops.freeze(f), x)
    assert calls["score_loop"] == 1
    assert_close(found, wanted[1])


@pytest.mark.parametrize("seed", (0, 4))
def test_a_random_spelling(seed):
    assert attention_programs.check(seed)


def test_what_is_not_attention_is_left_alone():
    def dense_layers(x, up, bias, down):
        return jax.nn.gelu(jax.nn.standardize(x @ up + bias), approximate=False) @ down @ up

    args = normal(512, 32), normal(32, 64), normal(64), normal(64, 32)
    assert "score_loop" not in counted(fast(gradient_of(dense_layers)), *args)[1]
    tiny = jaxops.accelerate(attend(causal)), Q[:1, :5], K[:1, :5], V[:1, :5]
    assert "attention" in (said := str(jaxops.explain(*tiny))) and "so small" in said


@pytest.mark.parametrize(("tokens", "width"), [(1, 16), (3, 13)])
def test_a_decoders_step_reads_its_cache_where_it_lies(tokens, width):
    args = normal(B, tokens, H, width), *(normal(B, 301, H, width, seed=i) for i in (1, 2))
    f = attend(lambda s: jnp.where(jnp.arange(301) <= 200, s, -jnp.inf))
    assert "transpose" not in fast(f).lower(*args).as_text()
    found, calls = counted(fast(gradient_of(f)), *args)
    assert_same(found, in_float64(gradient_of(f), *args))
    assert calls["score_loop"] == 2
