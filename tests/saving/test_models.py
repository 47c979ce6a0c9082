"""A loaded model takes the arguments that it was saved for, and gives the original's results."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxops
from benchmarks.stock.linen_models import ResNet
from jaxops import LoDTensor
from jaxops.dropin.saving import graph
from jaxops.dropin.saving.operations import OPERATIONS
from tests.freezing import test_libraries as libraries
from tests.freezing.support import conv, counted, draw, normed
from tests.saving.support import reloaded, spec
from tests.support import assert_close, normal

pytestmark = pytest.mark.as_shipped


def assert_same(path, f, specs, *calls, **options):
    """The very bits, from the very kernels."""
    frozen, loaded = jaxops.freeze(f, **options), reloaded(path, f, *specs, **options)
    for arguments in calls:
        (found, ran), (expected, wanted) = (counted(g, *arguments) for g in (loaded, frozen))
        jax.tree.map(np.testing.assert_array_equal, found, expected)
        assert ran == wanted and ran


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", ["linen", "flax_nnx", "ours", "equinox", "haiku", "keras_3"])
def test_each_library(name, path, rng):
    x = normal(rng, *libraries.SHAPE)
    f, _ = getattr(libraries, name)(x)
    shape = (
        "b, 16, h, w"
        if name == "equinox"
        else "b, 16, 16, 16"
        if name == "keras_3"
        else "b, h, w, 16"
    )
    assert_same(path, f, [spec(shape)], [x])


def test_a_stock_resnet_at_any_size(path, rng):
    """JAX alone cannot see that a strided block and its shortcut have one size."""
    model = ResNet((1, 1), 10, training=False)
    shapes = jax.eval_shape(model.init, jax.random.key(0), np.ones((1, 8, 8, 3), np.float32))
    variables = jax.tree.map(lambda a: draw(rng, *a.shape) ** (1 + (a.ndim == 1)), shapes)
    x = normal(rng, 2, 37, 22, 3)
    assert_same(
        path, lambda x: model.apply(variables, x), [spec("b, h, w, 3")], [x], precision="bfloat16"
    )


def test_attention_over_any_length(path, rng):
    table, positions, kernel = (jnp.asarray(draw(rng, *s)) for s in ((50, 32), (200, 32), (32, 32)))

    def f(tokens):
        x = (table[tokens] + positions[: tokens.shape[1]]) @ kernel
        x = x.reshape(*tokens.shape, 2, 16)
        return jax.nn.dot_product_attention(x, x, x, is_causal=True)

    tokens = rng.integers(0, 50, (2, 150), np.int32)
    loaded = reloaded(path, f, spec("b, n", np.int32, constraints=["n <= 200"]))
    found, calls = counted(loaded, tokens)
    assert_close(found, jax.jit(f)(tokens))
    assert calls["score_loop"] == calls["packed_conv"] == 1
    with pytest.raises(
        ValueError, match=r"where n <= 200\. It was given args\[0\]: int32\[1, 201\]"
    ):
        loaded(np.zeros((1, 201), np.int32))


def test_indices_that_follow_from_sizes_become_slices(path):
    def f(x):
        n = x.shape[0]
        return (
            x[0],
            x[-1],
            x[-2, 1:],
            x[:, -2:],
            x[1 : n - 1],
            lax.dynamic_slice(x, (n // 2, 0), (1, 2)),
        )

    x, loaded = (
        np.arange(20.0, dtype=np.float32).reshape(5, 4),
        reloaded(path, f, spec("a + 2, b + 2")),
    )
    assert_close(loaded(x), f(x))
    text = loaded.lower(x).as_text()
    assert "gather" not in text and "dynamic_slice" not in text
    # An index beyond the end keeps its meaning.
    beyond = reloaded(path, lambda x: (x[7], x.at[7].get(mode="fill")), spec("a, 4"))
    assert_close(beyond(x), (x[4], np.full(4, np.nan)))


def every_operation(x, i):
    unary = "abs ceil cos erf erfc exp exp2 expm1 floor log log1p logistic neg round rsqrt sign sin"
    binary = "add div eq ge gt le lt max min mul ne pow rem sub"
    bits = (
        "shift_left shift_right_arithmetic shift_right_logical bitwise_and bitwise_or bitwise_xor"
    )
    mask, rows = x > 1, x.shape[0]
    yield [getattr(lax, name)(x) for name in f"{unary} sqrt square tanh is_finite".split()]
    yield [getattr(lax, name)(x, x[::-1]) for name in binary.split()]
    yield [getattr(lax, name)(i, i + 1) for name in bits.split()]
    yield ~mask, mask.all(0), mask.any(1), x.max(0), x.min(1), x.prod(1), x.mean(0), x.argmax(1)
    yield lax.clamp(0.7, x, 1.1), jnp.where(mask, x, -0.0), x**3, x.view(np.int32), jnp.array(x)
    yield (
        x.T @ x,
        x.reshape(-1),
        x[:, 1::2],
        x[:, 0],
        jnp.pad(x, 1),
        jnp.tile(x, 2),
        jnp.arange(rows),
    )
    yield jnp.split(x, 2, 1), lax.unstack(x, 1), lax.stack([x, x]), jnp.concatenate([x, x])
    yield x[:, i[0]], x.at[:, i[1]].get(mode="fill"), x[i], x.at[i].set(1), x.at[i].add(np.nan)
    yield lax.dynamic_update_slice(x, x[:1, :1], (i[0], i[1])), x.cumsum(0), lax.cummax(x, 1, True)
    yield [
        lax.reduce_window(x, *how, (2, 2), (2, 1), "SAME")
        for how in ((0.0, lax.add), (-np.inf, lax.max))
    ]
    yield jax.vmap(lambda column: lax.psum(column, "columns"), 1, axis_name="columns")(x)
    yield x.cumprod(0), lax.cummin(x), x.argsort(0), lax.top_k(x, 2)
    yield conv(x[None], x[:1, :, None]), lax.stop_gradient(x), jax.grad(lambda x: (x * x).sum())(x)
    yield lax.scan(lambda c, row: (c + row, c * row), x[0], x, reverse=True)
    yield lax.while_loop(lambda c: c.sum() < x.sum() * 5, lambda c: c + x, x)
    yield lax.switch(i[1], [jnp.sin, jnp.cos, lambda y: y * x], x)


def test_every_operation_is_replayed_and_none_is_exported(path, rng, monkeypatch):
    def f(x, i):
        return list(every_operation(x, i))

    named, usual = set(), graph.operation_named
    monkeypatch.setattr(graph, "operation_named", lambda name: named.add(name) or usual(name))
    x, i = rng.uniform(0.5, 1.5, (5, 4)).astype(np.float32), np.array([1, 2], np.int32)
    loaded = reloaded(path, f, spec("n, 4", constraints=["n >= 3"]), i)
    assert_close(loaded(x, i), jax.jit(f)(x, i))
    assert "export" not in named
    assert set(OPERATIONS) - named <= {"device_put", "name", "sharding_constraint", "stop_gradient"}


def test_other_primitives_are_exported(path, rng):
    held = jax.random.key(3)

    def f(x, key):
        noise = jax.random.normal(key, x.shape) + jax.random.uniform(held, x.shape[1:])
        return lax.cumlogsumexp(x + noise), jnp.linalg.cholesky(x.T @ x + jnp.eye(3))

    x, key = normal(rng, 2, 5, 3), jax.random.key(1)
    loaded = reloaded(path, f, spec("n, 3"), key)
    assert_close(jax.vmap(loaded, (0, None))(x, key), jax.vmap(f, (0, None))(x, key))


@pytest.mark.parametrize(
    "branching",
    [
        lambda x: x[0] if len(x.shape) and x.shape[0] == 1 else x,
        lambda x: x if x.shape[0] != x.shape[1] else x.T,
        lambda x: x if x.shape[1] % 2 else -x,
        lambda x: x * (1 + (x.shape[1:] == (4096,))),
        lambda x: x * (1 + (x.shape == (224, 160))),
        lambda x: abs(x) if x.shape[0] == 3 else x,
        lambda x: x.astype(jnp.float16) if x.shape[0] == 3 else x,
        lambda x: x * {1: 1.001}.get(x.shape[0], 1),
    ],
    ids=range(8),
)
def test_a_branch_on_a_symbolic_size_is_refused(branching, path):
    frozen, x = jaxops.freeze(jax.jit(branching)), spec("a, b")
    for _ in range(2):  # the second time, jit has a trace already
        with pytest.raises(TypeError, match=r"(models\.py:\d+ asks whether|unlike numbers).* else"):
            jaxops.save(path, frozen, x)


def test_len_of_a_symbolic_axis_gets_advice(path):
    with pytest.raises(TypeError, match=r"Write x\.shape\[0\] for len"):
        jaxops.save(path, jaxops.freeze(lambda x: x / len(x)), spec("b"))


def test_a_type_as_a_static_argument(path):
    loaded = reloaded(path, lambda x, to: x.astype(to), spec("3"), jnp.bfloat16, static_argnums=1)
    assert loaded(np.ones(3, np.float32), jnp.bfloat16).dtype == jnp.bfloat16


def test_a_harmless_or_excluded_branch_is_saved(path):
    def f(x):
        return (x if x.shape[0] == 1 else x.mean(0, keepdims=True)) * (1 + (x.shape[1] == 2))

    x = np.arange(4.0, dtype=np.float32)[None]
    assert_close(reloaded(path, f, spec("a, b", constraints=["b >= 3"]))(x), f(x))


def test_wrong_arguments(path, rng):
    def f(x, count, *, mode):
        return x * count

    frozen, x = jaxops.freeze(f, static_argnames="count"), np.ones((2, 4, 3), np.float32)
    jaxops.save(path, frozen, spec("b, 2 * h, 3"), 2, mode="same")
    loaded = jaxops.load(path)
    assert_close(loaded(x, 2, mode="same"), 2 * x)
    takes = r"takes args\[0\]: float32\[b, 2\*h, 3\], args\[1\]=2, kwargs\['mode'\]='same'\."
    wrong = x[0], x[..., :2], x[:, :3], x[:0], x.astype(np.int32), [x]
    for arguments, mode in (
        *(((y, 2), "same") for y in wrong),
        ((x, 2.0), "same"),
        ((x, 2), "other"),
    ):
        with pytest.raises(ValueError, match=takes):
            loaded(*arguments, mode=mode)


def test_a_ragged_capacity(path, rng):
    layer = normed(rng, 3, 4, 16)
    lifted = jaxops.ragged.vmap(lambda clip: layer(clip[None])[0])
    first, second = ([normal(rng, n, 4) for n in sizes] for sizes in ((3, 4, 5), (20, 0, 9)))
    batches = [LoDTensor.from_list(clips, 32) for clips in (first, second)]
    assert_same(path, lifted, batches[:1], batches[1:])
    with pytest.raises(ValueError, match=r"args\[0\]\.data: float32\[32, 4\].* float32\[40, 4\]"):
        jaxops.load(path)(LoDTensor.from_list(first, 40))


def test_a_loaded_model_is_frozen_like_any_other(path, rng):
    layer, samples = normed(rng, 3, 3, 4, 16), [normal(rng, 5, 7, 4), normal(rng, 6, 2, 4)]

    def f(image):
        return jax.nn.relu(layer(image[None])[0])

    loaded = reloaded(path, f, spec("h, w, 4"))
    found, calls = counted(jaxops.ragged.vmap(loaded), LoDTensor.from_list(samples))
    assert_close(found.to_list(), list(map(f, samples)))
    assert calls["packed_var_conv"] == 1
    assert_close(jax.jit(loaded)(samples[0]), f(samples[0]))
    again = reloaded(path, lambda x: -loaded(x), spec("a, 2, 4"))
    assert_close(again(samples[1]), -f(samples[1]))


def test_float64_is_never_narrowed(path):
    x = np.ones(3, np.float32)
    with jax.enable_x64():
        loaded = reloaded(path, lambda x: (x.astype(float) + 1e9 - 1e9).astype(x.dtype), spec("3"))
        assert loaded(x).tolist() == [1, 1, 1]
    with pytest.raises(TypeError, match="64-bit types"):
        loaded(x)
