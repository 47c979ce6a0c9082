"""A lifted equation keeps its context and parameters, and what plain JAX gets exactly."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxops import LoDTensor, native_calls, ragged
from tests.shipped.test_sizes import equals_a_loop, images
from tests.support import assert_close


def test_an_equation_keeps_its_context():
    def f(x):
        with jax.threefry_partitionable(False):
            key, _ = jax.random.split(jax.random.key(0))
            shift = jax.random.normal(key, (3,))
        return (x * jax.random.normal(key, x.shape) + shift).sum()

    equals_a_loop(f, images((3,), (12,)))


def test_a_product_keeps_its_precision():
    def f(x):
        with jax.default_matmul_precision("highest"):
            return x @ jnp.ones((3, 2))

    jaxpr = jax.make_jaxpr(ragged.vmap(f))(LoDTensor.from_list(images((3,), (12,))))
    assert "Precision.HIGHEST" in str(jaxpr)


def test_only_pmean_divides_by_the_samples_that_are_present():
    def f(x):
        total, count = x.sum(), (x > 0).sum()
        plain = lax.psum(total, "batch") / 3, lax.pmax(total, "batch") / lax.axis_size("batch")
        return *plain, lax.pmean(total, "batch"), lax.pmean(count, "batch")

    samples = images((3,), (0,), (12,))
    found = jax.jit(ragged.vmap(f, axis_name="batch"))(LoDTensor.from_list(samples))
    totals, counts = np.array([(x.sum(), (x > 0).sum()) for x in samples[::2]]).T
    expected = totals.sum() / 3, totals.max() / 3, totals.mean(), counts.mean()
    assert_close([y[0] for y in found], list(expected))


def test_a_window_sum_counts():
    def count(cells):
        return lax.reduce_window(cells, 0.0, lax.add, (7, 7, 1), (1, 1, 1), "SAME")

    samples = [np.float32(x > 0) for x in images((20, 31), (9, 4))]
    before = native_calls()
    found = jax.jit(ragged.vmap(count))(LoDTensor.from_list(samples)).to_list()
    for y, cells in zip(found, samples, strict=True):
        np.testing.assert_array_equal(y, count(cells))
    assert (native_calls() - before)["avg_pool"]


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_nearest_resizing_picks_the_pixels_that_jax_does(dtype):
    """At ties its float32 arithmetic decides, as from 82 to 41, and differs with XLA's version."""

    def f(x):
        return [jax.image.resize(x, (n, 1), "nearest") for n in (x.shape[0] // 3 + 1, 41, 4099)]

    clips = [np.arange(n, dtype=dtype)[:, None] for n in (6, 82, 20001)]
    x, before = LoDTensor.from_list(clips), native_calls()
    shrunk, *fixed = jax.jit(ragged.vmap(f))(x)
    expected = jax.jit(lambda clips: list(map(f, clips)))(clips)
    for found in zip(zip(shrunk.to_list(), *fixed, strict=True), expected, strict=True):
        jax.tree.map(np.testing.assert_array_equal, *map(list, found))
    assert (native_calls() - before)["resize"] >= 3 or dtype == np.int32


def test_nearest_resizings_gradient_follows_its_pixels():
    def f(x):
        return (jax.image.resize(x, (41, 47, 3), "nearest") * weights).sum()

    (weights,), samples = images((41, 47)), images((82, 6), (2, 94))
    x = LoDTensor.from_list(samples)
    gradient = jax.grad(lambda data: ragged.vmap(f)(x.with_data(data)).sum())
    for found, sample in zip(
        x.with_data(jax.jit(gradient)(x.data)).to_list(), samples, strict=True
    ):
        assert_close(found, jax.jit(jax.grad(f))(sample))


def test_strict_promotion():
    def f(x):
        return jnp.pad(x[-3:], ((4, 2), (0, 0)), "reflect").max(0)

    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        equals_a_loop(f, images((2,), (12,)))


def test_inside_a_shard_map():
    def f(kernel, x):
        y = jax.nn.relu(lax.conv(x.T[None], kernel, (2,), "SAME")[0].T)[1:]
        return lax.scan(lambda y, k: (y @ k / x.shape[0], None), y, kernel)[0].mean()

    @jax.shard_map(in_specs=(jax.P(), jax.P("devices")), out_specs=jax.P())
    def total(kernel, stack):
        x = jax.tree.map(lambda a: a[0], stack)
        return lax.psum(ragged.vmap(lambda x: f(kernel, x))(x).sum(), "devices")

    kernel, *samples = images((3, 3), (5,), (12,))
    expected = jax.jit(jax.value_and_grad(lambda k: sum(f(k, x) for x in samples)))(kernel)
    stack, _ = ragged.shard(LoDTensor.from_list(samples), 1)
    with jax.set_mesh(jax.make_mesh((1,), ("devices",))):
        found = jax.jit(jax.value_and_grad(total))(kernel, jax.device_put(stack, jax.P("devices")))
    assert_close(found, expected)


def test_a_while_loop_on_a_fixed_size():
    def f(x):
        total = abs(x).sum(0)
        return lax.while_loop(lambda y: y.sum() < 99, lambda y: y + total, jnp.zeros(3))

    equals_a_loop(f, images((2,), (12,)))


@pytest.mark.parametrize(
    ("padding", "taps"), [((1, 1, 0), None), ((0, 0, 1), None), ((0, 0, 0, 2), (2, 2, 2, 1))]
)
def test_padding_that_cannot_join_its_pooling(padding, taps):
    def f(x):
        y = jnp.pad(x, [(n, n) for n in padding])
        return lax.reduce_window(
            y, 0.0, lax.add, taps or (*y.shape[:2], 1), taps or (1, 1, 1), "VALID"
        )

    rank = len(padding) - 1
    equals_a_loop(f, images((4, 5, 6)[:rank], (6, 4, 4)[:rank]))
