"""The edges of the fused loop's arguments in docs/exactness.md."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback

import jaxops
from jaxops.dropin.fusion import fuse
from tests.shipped.exactly import assert_same, check, conv, counted, drawn, fast, normal, scratch
from tests.support import cpu_settings, targets
from tests.whole_model.checks import in_float64

EDGES = [0.0, 1, 2, 3, 0.5, 20, 88.5, 200, 1e-20, 1e-40, 1e30, 3e38, np.inf]
EDGES = np.float32([*EDGES, *np.negative(EDGES), np.nan])
A, B = (np.resize(a, (128, 132)) for a in np.meshgrid(EDGES, EDGES))


def in_one_loop(steps):
    """A partial sum makes the loop worth having."""

    def f(a, b):
        return {name: step(a, b) for name, step in steps.items()}, jnp.where(a < b, 1.0, 0).sum(0)

    return f


def test_exact_steps_keep_every_bit():
    steps = {
        "max": lax.max,
        "min": lax.min,
        "relu": lambda a, b: jax.nn.relu(a),
        "clamp": lambda a, b: lax.clamp(b, a, jnp.ones_like(a)),
        "add": lax.add,
        "sub": lax.sub,
        "mul": lax.mul,
        "div": lax.div,
        "neg": lambda a, b: -a,
        "abs": lambda a, b: abs(a),
        "sqrt": lambda a, b: jnp.sqrt(a),
        "compare": lambda a, b: (a >= b) ^ (a != b) | ~a.astype(bool),
        "select": lambda a, b: jnp.where(a > b, a, -b),
        "mask": lambda a, b: a * (b > 0),
    }
    normal_a, normal_b = (np.where(abs(x) == np.float32(1e-40), 0, x) for x in (A, B))
    assert check(in_one_loop(steps), normal_a, normal_b) == {"fused_loop": 1}


def test_functions_keep_their_range_and_their_exact_points():
    names = "exp", "expm1", "log", "log1p", "tanh", "logistic", "erf", "erfc", "rsqrt"
    steps = {name: lambda a, b, name=name: getattr(lax, name)(a) for name in names}
    steps |= {f"power {n}": lambda a, b, n=n: a**n for n in (-3, -1, 2, 3)}
    a = np.where(abs(A) == np.float32(1e-40), 0, A)
    (found, _), calls = counted(fast(in_one_loop(steps)), a, B)
    expected, _ = jax.jit(in_one_loop(steps))(a, B)
    assert calls == {"fused_loop": 1}
    assert_same(found, expected, rtol=2e-6)
    exact = np.isin(abs(a), [0, 200, np.inf])
    for name in names:
        got, want = np.asarray(found[name])[exact], np.asarray(expected[name])[exact]
        np.testing.assert_array_equal(got[want == want.round()], want[want == want.round()], name)


def test_what_xla_simplifies_stays_finite():
    steps = {
        "log": lambda a, b: jnp.log(jnp.exp(a)) + b,
        "ratio": lambda a, b: jnp.exp(a) / jnp.exp(b),
        "product": lambda a, b: jnp.exp(a) * jnp.exp(-b),
        "root": lambda a, b: jnp.sqrt((a * 1e30) ** 2),
        "opposites": lambda a, b: (a / 7) * b + -((a / 7) * b),
        "divisors": lambda a, b: b * 1e37 / 0.3 / 1e20 * 1e-10,
        "constants": lambda a, b: a * 1e37 * 1e-30,
        "over": lambda a, b: (a * 1e30) / (b * 1e-20) / (a * 1e20),
        "under": lambda a, b: (a * 1e-30) / ((b * 1e-30) / (a * 1e20)),
    }
    a, b = (drawn([199, 200, 201], 128, 132, seed=seed) for seed in (0, 1))
    plain = jax.jit(in_one_loop(steps))(a, b)[0]
    finite = {name: step for name, step in steps.items() if np.isfinite(plain[name]).all()}
    # Later versions of XLA make fewer of these simplifications.
    assert len(finite) >= (len(steps) if jax.__version__.startswith("0.10.") else 3)
    assert check(in_one_loop(finite), a, b, rtol=1e-6) == {"fused_loop": 1}


def test_every_worker_takes_subnormals_for_zero():
    def f(a):
        return ((a > 0).astype(np.float32) + a * 1e30).sum(0)

    for _ in range(3):
        assert check(f, np.full((4096, 256), 1e-40, np.float32)) == {"fused_loop": 1}


def test_sums_of_negative_zeros_are_zero():
    assert check(lambda a: (a.sum(0), a.sum(1)), np.full((128, 132), -0.0, np.float32))


@pytest.mark.parametrize("axis", [0, 1])
def test_long_sums_do_not_drift(axis):
    x = np.full((2**22, 2) if axis == 0 else (2, 2**22), 0.1, np.float32)
    found, calls = counted(fast(lambda x: x.sum(axis)), x)
    assert calls == {"fused_loop": 1}
    np.testing.assert_allclose(found, x.sum(axis, np.float64), rtol=1e-6)


def test_a_long_ragged_sum_does_not_drift():
    clips = [np.full((size, 1), 0.1, np.float32) for size in (2**22, 3)]
    found, calls = counted(jaxops.ragged.vmap(jnp.sum), jaxops.LoDTensor.from_list(clips))
    assert calls
    np.testing.assert_allclose(found, [clip.sum(dtype=np.float64) for clip in clips], rtol=3e-6)


def test_counts_pass_the_last_exact_integer():
    count = 2**24 + 2**20
    with cpu_settings(workers=1):
        found, calls = counted(fast(lambda x: x.sum(0)), np.ones((count, 2), np.float32))
    assert calls == {"fused_loop": 1}
    np.testing.assert_array_equal(found, [count, count])


def test_factors_stay_inside_their_sums():
    shift = jax.custom_vjp(lambda b, x: x + b)
    shift.defvjp(lambda b, x: (x + b, x), lambda x, g: ((x * (1 / 1024)).sum(0), g))

    def f(b, x, tenths, ten):
        scaled = jax.grad(lambda b, x, c: ((b * c) * x).sum())
        return jax.grad(lambda b: shift(b, x).sum())(b), scaled(jnp.zeros((1, 1)), tenths, ten)

    x = np.full((1024, 16), 2.0**120, np.float32)
    arrays = np.ones(16, np.float32), x, np.full_like(x, 0.1), np.full((1024, 1), 10, np.float32)
    assert check(f, *arrays)["fused_loop"]


def test_a_two_pass_variance_takes_no_extra_pass_backwards():
    def f(x, dy):
        def norm(x):
            return (x - x.mean(0)) * lax.rsqrt(x.var(0) + 1e-5)

        return jax.vjp(norm, x)[1](dy)

    x, dy = normal(128, 132) + 3, normal(128, 132, seed=1)
    for size in (1, 1e30, 1e-30):
        assert check(f, x, dy * np.float32(size), scaled=1e-5) == {"fused_loop": 4}


def test_only_a_sum_about_its_own_mean_loses_its_factor():
    def f(x, other, ten):
        means = x.mean(0), other.mean(0), x.sum(0) / 64, x.mean(1)
        return [((x - mean) * ten).sum(0) for mean in means]

    tenths, ten = np.full((128, 128), 0.1, np.float32), np.full(128, -10, np.float32)
    assert check(f, drawn([0, 1], 128, 128), 0 * tenths, ten)["fused_loop"]
    assert check(lambda *a: f(*a)[1], tenths * 2.0**126, 0 * tenths, ten * 2.0**-20)["fused_loop"]


def test_a_loop_that_is_too_large_gives_up_alone(monkeypatch):
    """The others must then read its values, or the gradient would find no maximum among them."""
    monkeypatch.setattr(fuse, "MAX_VALUES", 24)

    def f(x, z):
        def peaks(z):
            y = jnp.tanh(z)
            for i in range(12):
                y = jnp.tanh(y * (1.0 + i))
            return (y - y.mean(0)).max(0).sum() + y.max(1).sum()

        y = conv(x, normal(3, 3, 16, 16) / 12)
        return y - y.mean(-1, keepdims=True), jax.value_and_grad(peaks)(z)

    x, z = normal(4, 16, 16, 16), normal(128, 132) * 1e-10
    assert check(f, x, z, scaled=1e-5)["fused_loop"] >= 3


def test_a_loop_spreads_no_operand_far_beyond_what_is_in_memory():
    def f(*factors):
        return (factors[0] * factors[1] * factors[2] * factors[3]).sum((0, 2))

    shapes = (s for s in itertools.product((1, 16), repeat=5) if s.count(1) == 1)
    factors = [jax.ShapeDtypeStruct(shape, np.float32) for shape in itertools.islice(shapes, 4)]
    assert scratch(fast(f), *factors) <= scratch(jax.jit(f), *factors) + 4 * 4 * 4 * 16**4
    pairs = jax.ShapeDtypeStruct((2**16, 2), np.float32)
    assert scratch(fast(lambda x: x.sum(1)), pairs) < pairs.size
    assert targets(fast(lambda a, b: (a * b).sum(1)), factors[0], factors[0])


def layer_norm(x, scale):
    centred = x - x.mean(-1, keepdims=True)
    return centred * lax.rsqrt((centred**2).mean(-1, keepdims=True) + 1e-5) * scale


ROW_FUNCTIONS = {
    "layer norm": layer_norm,
    "softmax": lambda x, scale: jax.nn.softmax(x * scale),
    "log softmax": lambda x, scale: jax.nn.log_softmax(x * scale),
    "maximum": lambda x, scale: scale * x / x.max(-1)[..., None],
    "flag": lambda x, scale: jnp.where((x * scale).sum(-1, keepdims=True) > 0, x, scale * x),
}


@pytest.mark.parametrize("name", ROW_FUNCTIONS)
def test_a_rows_sum_and_its_use_are_one_pass(name):
    f, x, scale = ROW_FUNCTIONS[name], normal(4, 50, 97), normal(97, seed=1)
    assert check(f, x, scale, scaled=1e-6) == {"fused_loop": 1}
    gradient = jax.grad(lambda *args: (f(*args) * normal(4, 50, 97, seed=2)).sum(), (0, 1))
    assert check(gradient, x, scale, scaled=3e-6)["fused_loop"] <= 2


def test_a_softmax_keeps_its_masked_and_spoiled_rows():
    x = drawn([-np.inf, -1e9, 0, 3], 200, 100)
    x[0], x[1], x[2, 5], x[3, 5] = -np.inf, -1e9, np.nan, np.inf
    assert check(jax.nn.softmax, x, rtol=1e-6) == {"fused_loop": 1}


def test_rows_of_two_lengths_and_values_that_are_returned():
    def f(x):
        groups = x.reshape(-1, 4, 32)
        total = x.sum(1, keepdims=True)
        y = (groups - groups.max(2, keepdims=True)).reshape(x.shape) * (total + 1)
        return y, total + 1, (x - total).sum(0)

    assert check(f, drawn([-1, 0, 2], 300, 128))["fused_loop"] >= 2


def test_the_backward_pass_recomputes_inputs_and_writes_in_place():
    def loss(kernels, x):
        for kernel in kernels:
            x = jax.nn.silu(conv(x, kernel))
        return x.sum()

    kernels, x = [normal(1, 1, 32, 32, seed=i) / 4 for i in range(8)], normal(2, 48, 48, 32)
    found, calls = counted(fast(jax.grad(loss)), kernels, x)
    assert calls["conv_kernel_grad"] == 8
    assert_same(found, list(np.float32(in_float64(jax.grad(loss), kernels, x))), scaled=2e-6)
    # Keeping each layer's input too would take 15 arrays.
    assert scratch(fast(jax.grad(loss)), kernels, x) < 12 * x.nbytes
    compiled = fast(jax.grad(loss)).lower(kernels, x).compile().as_text()
    assert "output_to_operand_aliasing" in compiled
    assert "copy_fusion" not in compiled


def test_a_gradient_that_an_effect_waits_for_keeps_its_input():
    def f(x, first, second):
        a, undo_activation = jax.vjp(jax.nn.silu, conv(x, first))
        y, undo_convolution = jax.vjp(conv, a, second)
        da, gradient = undo_convolution(y)
        io_callback(lambda _: None, None, gradient, ordered=True)
        scale = io_callback(lambda: np.float32(2), jnp.float32(0), ordered=True)
        return gradient, undo_activation(da * scale)

    kernels = (normal(1, 1, 32, 32, seed=seed) / 6 for seed in (1, 2))
    assert check(f, normal(2, 40, 40, 32), *kernels, scaled=1e-5)["conv_kernel_grad"] == 1


def test_powers_of_two_stay_as_exact_as_jax_makes_them():
    """JAX 0.12 gives them exactly, and `exp(x * log(2))` would not."""

    def f(x):
        powers = jnp.exp2(x)
        return powers, powers.sum(0)

    x = np.tile(np.arange(-32, 32, dtype=np.float32), (512, 1))
    np.testing.assert_array_equal(fast(f)(x)[0], jax.jit(f)(x)[0])
