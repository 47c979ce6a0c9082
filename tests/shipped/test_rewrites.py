"""The edges of each rule's argument in docs/exactness.md, apart from fused loops and folds."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxops
from jaxops.ops.pool import sum_pool
from jaxops.primitives.resample import resample_p
from tests.shipped.exactly import (
    assert_same,
    check,
    conv,
    counted,
    drawn,
    fast,
    normal,
    scratch,
)
from tests.support import cpu_settings, targets
from tests.transforms.processes import python

SHAPE = 4, 16, 16, 16
X, KERNEL = normal(*SHAPE), normal(3, 3, 16, 16, seed=1) / 12
CELLS = drawn([0, 1], *SHAPE)


def with_gradient(f):
    """The cotangent is the result, so that it is exact wherever that is."""

    def both(*args):
        y, pullback = jax.vjp(f, *args)
        return y, pullback(y)

    return both


def window_sum(x, taps, stride=1):
    return lax.reduce_window(x, 0.0, lax.add, (1, taps, taps, 1), (1, stride, stride, 1), "SAME")


@pytest.mark.parametrize("kernel", ["vector", "separable"])
def test_window_sums_and_their_gradients_are_exact_and_finite(kernel):
    def f(cells, small):
        sums = [with_gradient(lambda x, s=s: window_sum(x, 7, s))(cells) for s in (1, 2)]
        averages = window_sum(cells, 5) / 25, window_sum(cells, 3) / 4
        return sums, averages, window_sum(small, 7), window_sum(-0.0 * cells, 3)

    with cpu_settings(kernel=kernel):
        calls = check(f, CELLS, CELLS * np.float32(2.0**-126))
    assert calls == {"avg_pool": 6, "avg_pool_grad": 2}


@pytest.mark.parametrize("implementation", ["native", "xla"])
def test_ragged_window_sums_are_exact(implementation, monkeypatch):
    if implementation == "xla":
        monkeypatch.setattr("jaxops._framework.lowering.why_xla_is_preferred", lambda *_: "twin")
    images = [drawn([0, 1], *size, 3 + (implementation == "xla")) for size in ((9, 12), (7, 8))]
    batch = jaxops.LoDTensor.from_list(images)
    pool = with_gradient(lambda data: sum_pool(batch.with_data(data), 7, 1, "SAME").data)
    (y, (dx,)), calls = counted(jax.jit(pool), batch.data)
    assert bool(calls) == (implementation == "native")
    for i, image in enumerate(images):
        expected = window_sum(image[None], 7)
        assert_same(batch.with_data(y)[i], expected[0])
        assert_same(batch.with_data(dx)[i], window_sum(expected, 7)[0])


def test_a_whole_row_is_one_window_but_a_huge_ones_gradient_stays_with_xla():
    def peaks(x):
        return lax.reduce_window(x, -np.inf, lax.max, (1, x.shape[1]), (1, 1), "VALID")

    rows = drawn(range(99), 16, 4096)
    assert check(with_gradient(peaks), rows) == {"max_pool": 1, "max_pool_grad": 1}
    assert check(with_gradient(peaks), rows.reshape(1, -1)) == {"max_pool": 1}


def test_running_sums_and_maxima_stay_with_xla():
    def f(x, rows):
        return jnp.cumsum(x), lax.cumsum(rows, 1, reverse=True), lax.cummax(rows, 0)

    assert not check(f, np.ones(20000, np.float32), drawn([0, 1], 200, 300))


@pytest.mark.parametrize("kernel", ["vector", "separable"])
def test_max_pooling_puts_negative_zero_below_zero(kernel):
    def pool(x):
        return lax.reduce_window(x, -np.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME")

    with cpu_settings(kernel=kernel):
        calls = check(pool, drawn([0.0, *[-0.0] * 6, -1, -np.inf], *SHAPE))
    assert calls == {"max_pool": 1}


def test_a_comparison_moves_past_a_clamp_only_where_the_answer_is_kept():
    tiny, tenth = 1e-40, float(np.float32(0.1))
    cases = [(0, 0), (tiny, 0), (0, -tiny), (0, tiny), (tenth, 0.1), (0.1, tenth), (6, 0), (0, 6)]

    def f(z):
        results = []
        for bound, threshold in cases:
            for clamp in (lax.max, lax.min):
                own = lax.optimization_barrier(z)
                clamped = clamp(own, float(bound))
                results += [clamped > 1, own > float(threshold), own < float(threshold)]
        return results

    check(f, drawn([0, -0.0, tiny, -tiny, 0.1, 1, -1, 6, 7, np.inf, -np.inf, np.nan], 16384))


def test_epilogues_take_only_floats():
    def f(x, mask, open_channels):
        derived = x > 1
        return (
            conv(x, KERNEL) + mask.astype(np.float32),
            jax.nn.relu(conv(x, KERNEL) + open_channels),
            conv(x, KERNEL) + derived,
            derived,
        )

    assert check(f, X, X > 0, X[0, 0, 0] > 0, scaled=1e-5)["conv"] >= 1


@pytest.mark.parametrize(
    ("kernel", "inputs"), [("direct", 16), ("depthwise", 1), ("planar", 16), ("onednn", 16)]
)
def test_epilogues_keep_signs_of_zero_and_nan(kernel, inputs):
    def f(x, w, bias, residual):
        def sums():
            return conv(lax.optimization_barrier(x), w) + bias

        return sums(), jax.nn.relu(sums()), jax.nn.relu6(sums() + residual)

    x = np.zeros(SHAPE, np.float32)
    x[0, 5, 5], x[1, 5, 5] = np.nan, -np.inf
    w, bias = -np.ones((3, 3, inputs, 16), np.float32), drawn([-0.0, 0, 1, -1], 16)
    with cpu_settings(kernel=kernel):
        assert check(f, x, w, bias, drawn([-0.0, 0, 7], *SHAPE)) == {"conv": 3}


@pytest.mark.parametrize("kernel", ["winograd4", "winograd2"])
def test_convolutions_of_integers_are_exact_in_every_direction(kernel):
    def f(x, w, dy):
        y, pullback = jax.vjp(conv, x, w)
        return y, pullback(dy)

    w = drawn(range(-1000, 1000), *KERNEL.shape)
    with cpu_settings(kernel=kernel):
        for unit in (1, 1 / 256):
            calls = check(f, CELLS, w * np.float32(unit), drawn(range(1, 9), *SHAPE))
    assert calls == {"conv": 1, "conv_input_grad": 1, "conv_kernel_grad": 1}


def test_padding_joins_a_convolution_only_if_it_is_zero():
    def f(x, w):
        amounts = (0, 0), (2, 1), (0, 3), (0, 0)
        padded = [jnp.pad(x, amounts, constant_values=value) for value in (0, -0.0, 2.0**-20)]
        return [conv(a, w, "VALID") for a in padded], conv(x, w)[:, 3:, :-5]

    assert check(f, CELLS, drawn([0, 1], *KERNEL.shape) * (np.arange(16) == 3)[:, None])["conv"]


@pytest.mark.parametrize(
    ("stride", "spread", "layout", "is_native"),
    [
        (16, 17, "NHWC", False),
        (17, 16, "NHWC", False),
        (17, 16, "CHWN", False),
        (1, 4, "NHWC", True),
    ],
)
def test_a_convolution_stores_no_gaps(stride, spread, layout, is_native):
    def f(x, w):
        numbers, steps = (layout, "HWIO", "NHWC"), ((stride,) * 2, ((1, 1),) * 2, (spread,) * 2)
        return lax.conv_general_dilated(x, w, *steps, (1 + (layout == "CHWN"),) * 2, numbers)

    x, w = (jax.ShapeDtypeStruct(s, np.float32) for s in ((16, 32, 32, 16), (40, 3, 16, 16)))
    assert ("convolution" not in targets(fast(f), x, w)) == is_native
    assert scratch(fast(f), x, w) <= scratch(jax.jit(f), x, w) + 4 * x.size * 4


def test_a_nearest_resize_copies_bits_and_needs_no_matrix():
    def f(x):
        return jax.image.resize(x, (4, 23, 32, 16), "nearest")

    values = drawn([0.0, -0.0, 1, 3, np.inf, -np.inf, np.nan], *SHAPE)
    assert check(with_gradient(f), values) == {"resample": 4}
    clip = jax.ShapeDtypeStruct((1, 160_000, 8), np.float32)
    upsample = fast(with_gradient(lambda x: jax.image.resize(x, (1, 320_000, 8), "nearest")))
    assert targets(upsample, clip) == {"jaxops_resample": 2}
    assert scratch(upsample, clip) < clip.size * 4


@pytest.mark.parametrize("inner", [1, 1030])
def test_indices_outside_are_clamped_or_dropped(inner):
    x, indices = drawn(range(9), 1, 3, 6, inner), np.int32([[4, -1, 0, 2**31 - 1, 4, 5]])
    for by in ("gather", "scatter"):
        size = 6 if by == "gather" else 5
        ours, twin = (
            resample_p.bind(x, indices, by=by, size=size, implementation=implementation)
            for implementation in ("native", "xla")
        )
        assert_same(ours, twin)


@pytest.mark.parametrize(
    ("by", "inputs", "indices"),
    [
        ("gather", 3, np.zeros((1, 3), np.int32)),
        ("gather", 0, np.zeros((1, 5), np.int32)),
        ("scatter", 3, np.zeros((1, 5), np.int32)),
        ("scatter", 3, np.zeros((1, 3), np.int8)),
        ("scatter", 3, np.int32(0)),
        ("other", 3, np.zeros((1, 3), np.int32)),
    ],
)
def test_indices_that_do_not_fit_are_refused(by, inputs, indices):
    call = jax.ffi.ffi_call("jaxops_resample", jax.ShapeDtypeStruct((1, 2, 5, 4), np.float32))
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match=r"indices|gather|unknown"):
        call(normal(1, 2, inputs, 4), indices, by=by, version=np.int64(2)).block_until_ready()


def test_a_linear_resize_spreads_nan_as_the_whole_product_does():
    def f(x):
        return (
            jax.image.resize(x, (4, 32, 16, 16), "linear"),
            jax.image.resize(x, (4, 16, 4, 16), "linear", antialias=False),
            jax.image.resize(x, (4, 16, 16, 32), "linear"),
        )

    x = X.copy()
    x[0, 3, 0, 1], x[1, 7, 5, 2], x[2, 2:4, 9, 3] = np.nan, np.inf, -np.inf
    assert check(f, x, scaled=1e-6) == {"resample": 3}


def test_resampling_is_told_by_its_matrix_and_not_by_a_name():
    @jax.jit
    def _resize(x, given):
        places = jnp.arange(256.0)
        return x @ given, x @ jnp.sin(places[:, None] * places / 256)

    def banded(x):
        places = jnp.arange(256.0)
        return jnp.einsum("nic,io->noc", x, jnp.maximum(2 - abs(places[:, None] - places), 0))

    x = normal(2, 256, 256)
    assert check(_resize, x, x[0], scaled=1e-5) == {"conv": 2}
    assert check(banded, x, scaled=1e-6) == {"resample": 1}


def test_an_opened_call_keeps_its_context():
    def f(x, seed):
        with jax.threefry_partitionable(False):
            keep = jax.jit(lambda seed: jax.random.bernoulli(seed, 0.5, SHAPE))(seed)
        return (x * keep).sum(3)

    assert check(f, CELLS, np.uint32([0, 7])) == {"fused_loop": 1}


def test_rules_work_under_strict_settings_and_keep_weak_types():
    def f(x, w):
        y = jax.nn.relu(conv(x, w, precision="highest") + x)
        y = window_sum(jax.image.resize(y, (4, 32, 16, 16), "nearest"), 3)
        weak = jnp.tanh(jnp.full(SHAPE, 0.5))
        return y - y.mean(3, keepdims=True), weak, weak * y[:, :16]

    with jax.enable_x64(), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        calls = check(f, X, KERNEL, scaled=1e-5)
    assert set(calls) == {"conv", "resample", "avg_pool", "fused_loop"}


def test_a_crop_inside_accelerate_joins_a_convolution_outside_only_on_our_kernel():
    def crop(y):
        return y[:, 5:-1, 3:]

    found, calls = counted(jax.jit(lambda x, k: jaxops.accelerate(crop)(conv(x, k))), X, KERNEL)
    assert_same(found, crop(conv(X, KERNEL)), scaled=1e-5)
    assert calls == {"conv": 1}


@pytest.mark.parametrize(("others", "divisor"), [(0, 9), (1, 1)])
def test_a_padded_pooling_is_not_taken_for_a_gradient(others, divisor):
    def f(x):
        x = jnp.pad(x, [(0, others), (1, 1), (1, 1), (0, others)])
        return lax.reduce_window(x, 0.0, lax.add, (1, 3, 3, 1), (1,) * 4, "VALID") / divisor

    assert check(f, CELLS, rtol=2e-7) == {"avg_pool": 1}


def test_a_bias_that_jax_writes_as_a_literal():
    program = """
from tests.shipped.exactly import check, conv, normal
x, kernel, bias = normal(4, 16, 16, 16), normal(3, 3, 16, 16), normal(16)
print(dict(check(lambda x, kernel: conv(x, kernel) + bias, x, kernel, scaled=1e-5)))
"""
    assert "{'conv': 1}" in python("-c", program, JAX_USE_SIMPLIFIED_JAXPR_CONSTANTS="1")
