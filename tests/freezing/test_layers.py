"""What `freeze` folds, packs and fuses gives the original's results."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops import LoDTensor
from tests.freezing.support import check, conv, counted, draw, normed
from tests.support import assert_close, cpu_settings, normal

pytestmark = pytest.mark.as_shipped

LAYERS = {
    "direct": [
        ((2, 9, 7, 70), (3, 3, 70, 150), 1),
        ((1, 30, 12), (5, 4, 21), 2),
        ((1, 3, 3, 600), (1, 1, 600, 200), 1),
    ],
    "winograd4": [((2, 13, 9, 150), (3, 3, 150, 70), 1), ((1, 4, 12, 11, 16), (2, 3, 3, 8, 40), 2)],
    "winograd3": [((3, 7, 7, 24), (3, 3, 24, 130), 1)],
    "winograd2": [((1, 8, 9, 20), (5, 5, 20, 17), 1)],
    "depthwise": [((2, 11, 9, 20), (5, 5, 1, 20), 2)],
    "planar": [((1, 20, 20, 3), (3, 3, 3, 2), 1)],
}


@pytest.mark.parametrize("algorithm", LAYERS)
def test_each_algorithm_with_a_whole_epilogue(algorithm, rng):
    layers = [normed(rng, *kernel, stride=stride) for _, kernel, stride in LAYERS[algorithm]]
    xs = [normal(rng, *shape) for shape, *_ in LAYERS[algorithm]]
    skips = [normal(rng, *jax.eval_shape(f, x).shape) for f, x in zip(layers, xs, strict=True)]

    def f(xs, skips):
        return [jax.nn.relu(f(x) + skip) for f, x, skip in zip(layers, xs, skips, strict=True)]

    with jax.enable_x64():
        expected = jax.device_get(jax.jit(f)(*jax.tree.map(np.float64, (xs, skips))))
    frozen = jaxops.freeze(f)
    # What was packed for one machine's workers and caches serves any other's.
    for settings in ({"kernel": algorithm}, {"workers": 7, "caches": (1024, 16384, 65536)}):
        with cpu_settings(**settings):
            found, calls = counted(frozen, xs, skips)
        assert_close(found, expected)
        ran = calls[f"packed_conv: {algorithm}"]
        # Unforced, the planner may prefer another algorithm on the plain kernel.
        assert calls["packed_conv"] == len(xs) and (ran == len(xs) or "kernel" not in settings)


@pytest.mark.parametrize(("outputs", "groups", "stride"), [(200, 1, 1), (54, 2, 1), (120, 1, 2)])
def test_winograd_transforms_a_kernel_that_is_packed_for_direct(outputs, groups, stride, rng):
    """The NaN sends some tiles back to the direct sum."""
    kernel, x = (
        draw(rng, 3, 3, 96, outputs),
        normal(rng, 4, 32, 32, 96 * groups).at[0, 5, 5, 0].set(np.nan),
    )
    expected = conv(x, kernel, stride)
    for name in jaxops.backends()["cpu"]["instruction_sets"]:
        frozen = jaxops.freeze(lambda x: conv(x, kernel, stride))
        with cpu_settings(instruction_set=name, kernel="direct"):
            frozen.warm_up(x)
        for workers in 1, 40:
            with cpu_settings(instruction_set=name, workers=workers):
                found, calls = counted(frozen, x)
            assert_close(found, expected)
            assert stride > 1 or not calls["packed_conv: direct"]


def test_activations_are_fused(rng):
    names = "relu6", "silu", "sigmoid", "tanh", "elu", "hard_swish", "gelu", "leaky_relu"
    functions = [getattr(jax.nn, name) for name in names]
    functions += [lambda x: jax.nn.gelu(x, False), lambda x: jax.nn.leaky_relu(x, 0.3)]
    layers = [normed(rng, 1, 1, 8, 16) for _ in functions]

    def f(x):
        return [g(8 * layer(x)) for g, layer in zip(functions, layers, strict=True)]

    x = normal(rng, 1, 5, 5, 8)
    assert check(f, x)["packed_conv"] == len(functions)
    text = jax.jit(jaxops.freeze(f)).lower(x).as_text()
    assert not any(f"stablehlo.{op}" in text for op in ("add", "multiply", "maximum", "tanh"))


def test_what_must_not_fold(rng):
    kernel, scale, by_pixel = draw(rng, 3, 3, 8, 8), draw(rng, 8), normal(rng, 8, 1)
    infinite = np.where(np.arange(8) == 3, np.inf, scale).astype(np.float32)

    def f(x):
        shared, gate = conv(x, kernel), jax.nn.sigmoid(inner := conv(x, kernel))
        return (
            *(shared * scale, shared, inner * gate, gate),
            conv(x, kernel) * by_pixel,
            conv(x, kernel).transpose(0, 3, 2, 1) * scale,
            conv(x, kernel).reshape(-1, 4, 16) * jnp.tile(scale, 2),
            scale / (conv(x, kernel) + 20),
            scale - conv(x, kernel) / 3,
            conv(x, kernel) * infinite,
            conv(x, kernel * x.mean()) * scale,
        )

    assert check(f, normal(rng, 1, 8, 8, 8))["packed_conv"]


def test_dense_layers_in_any_arrangement(rng):
    left, heads, scale = draw(rng, 20, 24), draw(rng, 24, 3, 10), draw(rng, 20)

    def f(x):
        mapped = jax.vmap(jax.vmap(lambda row: jnp.tanh(left @ row * scale)))(x)
        return (
            mapped,
            jnp.einsum("ntc,chd->nthd", x, heads) * scale[:10],
            jnp.einsum("oc,ntc->ont", left, x),
        )

    assert check(f, normal(rng, 2, 5, 24))["packed_conv"] == 3


@pytest.mark.parametrize(
    "window",
    [{}, {"stride": 2}, {"dilation": 2, "padding": ((7, 0), (1, 2))}, {"stride": 4}],
    ids=str,
)
def test_inverted_residual_blocks_run_in_bands(window, rng, monkeypatch):
    monkeypatch.setattr("jaxops.dropin.freezing.chains._MIN_LINK", 1)
    monkeypatch.setattr("jaxops.dropin.cost_model.MIN_LOOP", 512)
    expand, project = normed(rng, 3, 1, 12, 40), normed(rng, 1, 1, 40, 12)
    same, spatial = normed(rng, 3, 3, 1, 40), normed(rng, 3, 3, 1, 40, **window)
    excite = draw(rng, 40, 40)

    def f(x):
        x += project(jax.nn.relu6(same(jax.nn.relu6(expand(x)))))
        y = jax.nn.silu(spatial(jax.nn.silu(expand(x))))
        return project(y * jax.nn.sigmoid(y.mean((1, 2), keepdims=True) @ excite))

    with cpu_settings(workers=5, caches=(1024, 65536, 65536)):
        calls = check(f, normal(rng, 2, 37, 26, 12))
    assert calls["conv_chain"] == 3 and calls["packed_conv"] == 1 and not calls["fused_loop"]


@pytest.mark.parametrize("algorithm", ["winograd4", "direct"])
def test_locality(algorithm, rng):
    kernel, scale = draw(rng, 3, 3, 16, 16), draw(rng, 16)
    x = np.array(normal(rng, 1, 24, 24, 16))
    x[0, :7], x[0, 12, 12, 3], x[0, 20, 3] = 0, np.nan, 1e12
    with cpu_settings(kernel=algorithm):
        found, calls = counted(jaxops.freeze(lambda x: conv(x, kernel) * scale), x)
    expected, found = np.asarray(conv(x, kernel) * scale), np.asarray(found)
    assert calls[f"packed_conv: {algorithm}"] and not found[0, :6].any()
    assert np.array_equal(np.isnan(found), np.isnan(expected))
    assert_close(found[0, :, 5:], expected[0, :, 5:])


def test_ragged_batches(rng):
    kernel, (bias, scale, mean) = draw(rng, 3, 3, 16, 16), (draw(rng, 16) for _ in range(3))
    images = [normal(rng, *size, 16) for size in ((9, 14), (1, 3), (12, 5))]
    x = LoDTensor.from_list(images, capacity=250)

    def f(x):
        y = jaxops.var_conv2d(x, kernel, bias)
        y, *_ = jaxops.batch_norm(
            y, scale, bias, mean=mean, var=scale**2, residual=x, activation="relu"
        )
        return y, jax.nn.silu((jaxops.var_conv2d(x, kernel).data - mean) * scale + y.data)

    (normed, plain), calls = counted(jaxops.freeze(f), x)
    assert calls["packed_var_conv"] == 2 and not calls["batch_norm"] + calls["var_conv"]
    for image, found in zip(images, normed.to_list(), strict=True):
        y = (conv(image[None], kernel)[0] + bias - mean) * scale / np.sqrt(scale**2 + 1e-5)
        assert_close(found, jax.nn.relu(y + bias + image))
    assert_close((normed, plain), jax.jit(f)(x))  # spare rows too
