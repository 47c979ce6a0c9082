"""The edges of the arguments for `freeze`'s folds, in docs/exactness.md."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.shipped.exactly import assert_same, check, conv, counted, drawn, normal
from tests.support import cpu_settings

X, KERNEL = normal(1, 12, 12, 16), normal(3, 3, 16, 16, seed=1) / 12
VECTOR = normal(16, seed=2)


def frozen(f, *args, **tolerances):
    return check(f, *args, dropin=jaxops.freeze, **tolerances)


def test_a_norm_with_ordinary_weights_folds_even_where_its_scale_is_zero():
    scale = np.where(np.arange(16) < 4, 0, VECTOR).astype(np.float32)

    def f(x):
        return (conv(x, KERNEL) - VECTOR) * scale + np.zeros(16, np.float32) + abs(VECTOR)

    assert frozen(f, X, scaled=1e-5)["packed_conv"] == 1
    assert "stablehlo.multiply" not in jax.jit(jaxops.freeze(f)).lower(X).as_text()


def test_a_scale_stays_out_of_a_kernel_that_it_would_overflow_or_underflow():
    huge, tiny, uneven = KERNEL * 1e30, KERNEL * 1e-30, KERNEL.copy()
    uneven[:, :, 0] *= 1e-30

    def f(small, large, lopsided):
        return (
            conv(small, huge) * (abs(VECTOR) * 1e15),
            conv(large, tiny) * (abs(VECTOR) * 1e-15),
            conv(lopsided, uneven) * (abs(VECTOR) * 1e-12),
            small.reshape(-1, 16) @ huge[0, 0] / 1e-15,
        )

    lopsided = X * np.float32([1e30] + [0] * 15)
    assert frozen(f, X * 1e-30, X * 1e30, lopsided, scaled=1e-5)["packed_conv"] == 4


def test_a_ragged_norm_stays_out_of_such_a_kernel_too():
    scale, ones = abs(VECTOR) * 1e15, np.ones(16, np.float32)

    def f(x):
        y = jaxops.var_conv2d(x, KERNEL * 1e30)
        return jaxops.batch_norm(y, scale, ones, mean=ones, var=ones)[0].data

    assert frozen(f, jaxops.LoDTensor.from_list([X[0] * 1e-30]), scaled=1e-5)["packed_var_conv"]


@pytest.mark.parametrize("kernel", ["direct", "winograd4"])
def test_counts_stay_exact(kernel):
    ones, integers = np.ones_like(KERNEL), drawn(range(-1000, 1000), *KERNEL.shape)
    mixed = np.where(np.arange(16) == 5, ones, KERNEL)

    def f(cells):
        return (
            (conv(cells, ones) / 9).astype(np.int32),
            (conv(cells, ones / 16) * 16 - 5) / 7,
            conv(cells, integers) * np.float32(0.1),
            (cells.reshape(-1, 16) @ mixed[0, 0] / 3)[:, 5],
        )

    with cpu_settings(kernel=kernel):
        assert frozen(f, drawn([0, 1, 1, 1], *X.shape))["packed_conv"] == 4


def test_a_folded_scale_keeps_the_sign_of_zero():
    def f(x):
        negative = -abs(VECTOR)
        return conv(x, KERNEL) * negative, conv(x, KERNEL) * (VECTOR > 0), -conv(x, KERNEL) / 3

    x = X * (np.arange(12) < 6)[:, None]
    assert frozen(f, x.astype(np.float32), scaled=1e-5)["packed_conv"] == 3


def test_a_convolution_with_one_weight_for_each_channel_is_a_product():
    def f(x):
        return conv(x, -abs(KERNEL[:1, :1, :1])) * abs(VECTOR)

    zeros = np.zeros((4, 32, 32, 16), np.float32)
    assert not frozen(f, zeros) and not check(f, zeros)


def test_a_large_mean_cancels_as_well_as_in_plain_jax():
    x, kernel = X + 1000, abs(KERNEL)
    mean = np.asarray(conv(x, kernel, "VALID")).mean((0, 1, 2))

    def f(x):
        return (conv(x, kernel.astype(x.dtype), "VALID") - mean) * VECTOR + 1

    with jax.enable_x64():
        exact = np.asarray(f(x.astype(float)))
    with cpu_settings(kernel="direct"):
        found, calls = counted(jaxops.freeze(f), x)
    assert calls["packed_conv"] == 1
    assert np.abs(found - exact).max() < 4 * np.abs(jax.jit(f)(x) - exact).max()


def test_fused_activations_keep_zeros_and_infinities():
    functions = [jax.nn.relu, jax.nn.relu6, jax.nn.silu, jax.nn.sigmoid, jnp.tanh, jax.nn.elu]
    functions += [jax.nn.hard_swish, jax.nn.gelu, lambda x: jax.nn.gelu(x, False)]
    functions += [lambda x, slope=slope: jax.nn.leaky_relu(x, slope) for slope in (0.1, 0.0, -1.0)]
    kernel = np.ones((1, 1, 2, 16), np.float32)

    def f(x):
        return [function(conv(x, kernel)) for function in functions]

    x = drawn([0, 1e3, -1e3, 1e10, -1e10, np.inf, -np.inf, np.nan], 1, 8, 8, 1) * np.ones(2, "f")
    assert frozen(f, x, rtol=1e-6)["packed_conv"] == len(functions)


def test_constants_are_what_xla_would_compute():
    weights, seed = jnp.float32([1e-40, -1e-40, 1e-20, 1]), jnp.uint32([0, 7])

    def parts(weights, seed):
        with jax.threefry_partitionable(False):
            noise = jax.random.bits(seed, (4,))
        return weights * 1e30, weights * weights * weights, 1 / weights, -weights, noise

    found = jaxops.freeze(lambda x: parts(weights, seed))(X)
    assert_same(found, jax.jit(parts)(weights, seed))


def test_constants_keep_weak_types():
    weak, weights = jnp.asarray(2.0), jnp.asarray(VECTOR)

    def f(x):
        return jnp.exp(weak), weak * 3, jnp.full(3, 1.5) * weak, x * weights

    frozen(f, X)


def test_what_varies_along_a_named_axis_is_not_folded():
    weights = jnp.asarray(VECTOR)

    def f(x):
        def offset(total, _):
            return total + jax.lax.axis_index("batch"), None

        return x + jax.lax.psum(weights, "batch") + jax.lax.scan(offset, weights, length=2)[0]

    found = jax.vmap(jaxops.freeze(f), axis_name="batch")(X[0])
    assert_same(found, jax.vmap(f, axis_name="batch")(X[0]), scaled=1e-6)


def test_a_precision_that_names_an_algorithm_is_kept():
    def f(x):
        return jnp.dot(x.reshape(-1, 16), KERNEL[0, 0], precision="BF16_BF16_F32_X3") * VECTOR + 1

    assert not frozen(f, X, scaled=1e-6)
