"""`freeze` packs the weights inside loops and branches."""

import jax
import jax.numpy as jnp
import pytest

import jaxops
from tests.shipped.exactly import check, normal

pytestmark = [pytest.mark.as_shipped, pytest.mark.usefixtures("cpu_only")]

X, KERNELS, BIASES = normal(20, 32), normal(3, 32, 32, seed=1) / 6, normal(3, 32, seed=2)


def layer(x, weights):
    y = jnp.tanh(x @ weights[0] + weights[1])
    return y, y.sum(0)


def stack(x, reverse=False):
    return jax.lax.scan(layer, x, (KERNELS, BIASES), reverse=reverse)


def shared(x):
    return layer(x, (KERNELS[0], BIASES[0]))


# With the products that each runs.
LOOPS = {
    "layers": (stack, 3),
    "reversed layers": (lambda x: stack(x, reverse=True)[1], 3),
    "time": (lambda x: jax.lax.scan(lambda h, t: shared(h + t), x, jnp.tile(x, (10, 1))), 200),
    "layers in each step": (lambda x: jax.lax.fori_loop(0, 4, lambda _, x: stack(x)[0], x), 12),
    "while": (
        lambda x: jax.lax.while_loop(
            lambda state: state[0] < 5, lambda state: (state[0] + 1, shared(state[1])[0]), (0, x)
        ),
        5,
    ),
    "cond": (lambda x: jax.lax.cond(x[0, 0] < 9, stack, lambda x: (x, x[:3] @ KERNELS[1]), x), 3),
}


@pytest.mark.parametrize("name", LOOPS)
def test_each_product_is_packed(name):
    f, products = LOOPS[name]
    assert check(f, X, dropin=jaxops.freeze, scaled=3e-6)["packed_conv"] == products


def test_a_long_scan_stays_a_loop():
    kernels = normal(200, 32, 32) / 6

    def f(x):
        return jax.lax.scan(lambda x, kernel: (x + 0.01 * x @ kernel, None), x, kernels)[0]

    assert not check(f, X, dropin=jaxops.freeze, scaled=3e-6)["packed_conv"]
    assert "more than 128 layers" in str(jaxops.explain(jaxops.freeze(f), X))


def test_a_scan_over_noise_stays_a_loop():
    noise = normal(50, *X.shape)

    def f(x):
        return jax.lax.scan(lambda x, step: (stack(x + step)[0], None), x, noise)[0]

    assert len([step for step in jaxops.explain(jaxops.freeze(f), X) if step.op == "conv"]) == 3


def test_a_mapped_loop_ends_for_each_sample():
    def f(x):
        def going(state):
            return state[0] < 3 + x[0]

        return jax.lax.while_loop(going, lambda s: (s[0] + 1, shared(s[1])[0]), (0, x))

    check(jax.vmap(f), X, dropin=jaxops.freeze, scaled=3e-6)
