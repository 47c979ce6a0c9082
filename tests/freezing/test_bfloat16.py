"""`freeze(precision="bfloat16")`, on each library that multiplies pairs or has a stand-in."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops import LoDTensor
from tests.freezing.support import conv, counted, draw, normed
from tests.support import assert_close, cpu_settings, normal, pair_settings

pytestmark = [pytest.mark.as_shipped, pytest.mark.usefixtures("cpu_only")]

NARROW = {"precision": "bfloat16"}


def rounded(a):
    return np.asarray(a).astype(jnp.bfloat16).astype(np.float32)


def test_any_window_sums_rounded_factors_in_float32(rng):
    cases = [
        ((2, 9, 11, 3), (7, 7, 3, 20), {"stride": 2}),
        ((1, 5, 6, 33), (3, 3, 33, 80), {}),
        ((1, 4, 4, 330), (3, 3, 330, 130), {"padding": "VALID"}),
        ((3, 12, 1), (4, 1, 9), {"dilation": 2}),
        ((1, 3, 4, 5, 6), (2, 3, 2, 6, 16), {}),
        ((2, 7, 7, 48), (1, 1, 48, 70), {"stride": 2}),
        ((1, 3, 5, 1101), (1, 1, 1101, 17), {}),
    ]
    xs, kernels = [normal(rng, *c[0]) for c in cases], [draw(rng, *c[1]) for c in cases]

    def f(kernels, xs):
        return [jax.nn.silu(conv(x, k, **c[2])) for x, k, c in zip(xs, kernels, cases, strict=True)]

    with jax.enable_x64():
        expected = jax.device_get(
            jax.jit(f)(*jax.tree.map(lambda a: rounded(a).astype(float), (kernels, xs)))
        )
    for settings in pair_settings():
        with cpu_settings(**settings, workers=3):
            found, calls = counted(jaxops.freeze(lambda xs: f(kernels, xs), **NARROW), xs)
        assert_close(found, expected)
        assert calls["packed_conv: pairs"] == len(cases)


@pytest.mark.parametrize("channels", [64, 21])
def test_activations_between_layers_are_stored_narrow(rng, channels):
    """Small integers stay exact, so every value must be right."""
    shapes = (3, 3, 4, channels), (1, 1, channels, channels), (3, 3, channels, channels)
    kernels = [rng.choice([-1, 0, 1], s, p=[0.02, 0.96, 0.02]).astype(np.float32) for s in shapes]
    x = rng.integers(-3, 4, (2, 9, 8, 4)).astype(np.float32)

    def f(x):
        x = jax.nn.relu(conv(x, kernels[0]) + np.arange(channels, dtype=np.float32) % 3)
        x = jax.lax.reduce_window(x, -np.inf, jax.lax.max, (1, 2, 2, 1), (1, 1, 1, 1), "SAME")
        x = jax.nn.relu6(conv(x, kernels[1]) + x)
        x = conv(x, kernels[2]) + x
        return conv(x, kernels[1]) + x

    for settings in pair_settings():
        with cpu_settings(**settings):
            found, _ = counted(frozen := jaxops.freeze(f, **NARROW), x)
            steps = [step for step in jaxops.explain(frozen, x) if step.op == "conv"]
        np.testing.assert_array_equal(found, f(x), strict=True)
        assert [step.results[0].partition("[")[0] for step in steps] == ["bf16"] * 3 + ["f32"]


def test_chains_and_ragged_batches(rng):
    layers = normed(rng, 1, 1, 8, 48), normed(rng, 3, 3, 1, 48), normed(rng, 1, 1, 48, 8)
    last, samples = normed(rng, 3, 3, 8, 16), [normal(rng, 40, 40, 8), normal(rng, 3, 9, 8)]

    def f(image):
        x = image[None]
        return last(layers[2](jax.nn.relu6(layers[1](jax.nn.relu6(layers[0](x))))) + x)[0]

    expected = list(map(jax.jit(f), samples))
    for settings in pair_settings()[:1]:
        with cpu_settings(**settings):
            frozen = jaxops.freeze(f, **NARROW)
            found, calls = counted(frozen, samples[0])
            batch, ragged = counted(jaxops.ragged.vmap(frozen), LoDTensor.from_list(samples, 1700))
        assert_close([found, *batch.to_list()], [expected[0], *expected], 1.6e-2)
        assert calls["conv_chain"] == 1 and ragged["packed_var_conv: pairs"]


def test_a_large_kernel_serves_pairs_and_winograd(rng):
    kernel = rounded(draw(rng, 3, 3, 192, 192))
    frozen, ran = jaxops.freeze(lambda x: conv(x, kernel), **NARROW), set()
    for x in rounded(normal(rng, 1, 3, 3, 192)), rounded(normal(rng, 2, 48, 48, 192)):
        found, calls = counted(frozen, x)
        assert_close(found, conv(x, kernel))
        ran |= set(calls)
    assert "packed_conv: winograd4" in ran


def test_float32_stays_where_pairs_would_not_help_or_are_refused(rng):
    kernel, x = draw(rng, 64, 64), normal(rng, 9, 64)
    choices = [({"kernel": "direct"}, None), *((s, "highest") for s in pair_settings()[:1])]
    for settings, precision in choices:
        with cpu_settings(**settings):
            frozen = jaxops.freeze(lambda x, p=precision: jnp.dot(x, kernel, precision=p), **NARROW)
            found, calls = counted(frozen, x)
        assert_close(found, x @ kernel)
        assert calls["packed_conv: direct"] == 1
