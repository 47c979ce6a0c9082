"""`accelerate` on batched and few-row products."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.shipped.exactly import check, counted, drawn, fast, normal, scratch
from tests.whole_model.checks import assert_same, in_float64

SIZES = {"b": 2, "q": 65, "k": 70, "h": 4, "g": 2, "d": 32, "m": 8, "i": 512, "o": 300, "u": 1}


def operands(formula, draw):
    names = formula.split("->")[0].split(",")
    return [draw(*(SIZES[letter] for letter in own), seed=i) for i, own in enumerate(names)]


def counts(*shape, seed):
    return drawn([-2, 0, 1, 3], *shape, seed=seed)


@pytest.mark.parametrize(
    "formula",
    [
        "bqhd,bkhd->bhqk",
        "bhqk,bkhd->bqhd",
        "bqhgd,bkhd->bhgqk",
        "uhbqd,uhbdk->uhbkq",
        "mi,io->mo",
        "mi,oi->om",
        "bmi,oi->bmo",
    ],
)
def test_a_product_runs_where_its_matrices_lie(formula):
    def f(a, b):
        return jnp.einsum(formula, a, b)

    arrays = operands(formula, counts)
    assert check(f, *arrays) == {"matmul": 1}
    assert "stablehlo.transpose" not in fast(f).lower(*arrays).as_text()


def test_a_batched_product_and_its_gradient():
    gradient = jax.grad(
        lambda a, b: (jnp.einsum("bqhd,bkhd->bhqk", a, b)[..., 1:] ** 2).sum(), (0, 1)
    )
    arrays = [normal(2, 70, 4, 32, seed=seed) for seed in range(2)]
    assert check(gradient, *arrays, scaled=2e-6)["matmul"] == 3
    assert "dot_general" not in fast(gradient).lower(*arrays).as_text()


@pytest.mark.parametrize(
    ("formula", "reason"),
    [
        ("bhui,bhio->bhuo", "times a vector"),
        ("qkmd,qkdm->qk", "summed axes"),
        ("qdhb,kdhb->qkhb", "batch axis comes last"),
    ],
)
def test_what_xla_runs_as_fast_is_left_to_it(formula, reason):
    def f(a, b):
        return jnp.einsum(formula, a, b)

    arrays = operands(formula, counts)
    assert not check(f, *arrays)
    assert reason in str(jaxops.explain(jaxops.accelerate(f), *arrays))


def test_a_recurrent_weights_gradient_is_one_product_after_its_loop():
    def loss(w, xs):
        _, ys = jax.lax.scan(lambda h, x: (jnp.tanh(h @ w.T + x),) * 2, xs[0], xs)
        return jnp.sin(ys).sum()

    args = normal(96, 96) / 9, normal(40, 8, 96)
    found, calls = counted(fast(jax.grad(loss)), *args)
    assert_same(found, in_float64(jax.grad(loss), *args))
    assert calls["conv_kernel_grad"] == 1


def test_a_scan_over_microbatches_keeps_none_of_them():
    def accumulate(w, ids):
        def add(total, own):
            return total + jax.grad(lambda w: jnp.sin(w[own] @ w).sum())(w), None

        def add_product(total, own):
            return total + w[own].T @ jnp.sin(w[own]), None

        return [jax.lax.scan(step, w, ids)[0] for step in (add, add_product)]

    w, ids = normal(96, 96), np.zeros((400, 8), np.int32)
    assert scratch(fast(accumulate), w, ids) < 10 * w.nbytes
