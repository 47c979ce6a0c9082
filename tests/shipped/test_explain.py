"""`explain` accounts for every product, and admits what it cannot see."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import Primitive

import jaxops
from jaxops._core.native import BACKENDS


def array(*shape, dtype=np.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


LARGE = array(256, 64), array(64, 64)
MATMUL = jaxops.accelerate(jnp.matmul)


@pytest.mark.parametrize(
    ("f", "operands", "reason"),
    [
        (jnp.matmul, LARGE, "outside jaxops.accelerate"),
        (MATMUL, (array(4, 8), array(8, 8)), "so small"),
        (MATMUL, (array(2, 2, 1024), array(2, 1024, 512)), "times a vector"),
        (MATMUL, [array(*a.shape, dtype=jnp.int32) for a in LARGE], "not int32"),
        (
            jaxops.accelerate(lambda a, b: jnp.tensordot(a, b, ((0, 2), (0, 1)))),
            (array(16, 64, 16), array(16, 16, 64)),
            "summed axes",
        ),
        (
            jaxops.accelerate(lambda a, b: jnp.dot(a, b, precision="F32_F32_F32")),
            LARGE,
            "algorithm",
        ),
        (jaxops.freeze(jnp.matmul), (array(2, 4, 4), array(2, 4, 4)), "so small"),
    ],
)
def test_a_product_that_stays_with_xla_has_its_reason(f, operands, reason):
    (step,) = jaxops.explain(f, *operands)
    assert (step.op, step.kernel) == ("lax.dot_general", None) and reason in step.reason
    assert "@jaxops_" not in jax.jit(f).lower(*operands).as_text()


def test_every_product_of_a_training_step_is_listed():
    @jaxops.accelerate
    def loss(w, x):
        y = (x @ w).reshape(4, 64, 64)
        return jax.lax.map(jax.checkpoint(lambda y: jnp.sin(y @ y.T)), y @ y).sum()

    step, operands = jax.grad(loss), LARGE[::-1]
    ops = [step.op for step in jaxops.explain(step, *operands)]
    text = jax.jit(step).lower(*operands).as_text()
    assert ops.count("lax.dot_general") == text.count("stablehlo.dot_general") > 0
    assert ops.count("conv") == 2


def test_missing_kernels_are_the_reason(monkeypatch):
    missing = dataclasses.replace(BACKENDS["cpu"], module=None, error="no module")
    monkeypatch.setitem(BACKENDS, "cpu", missing)
    assert [step.reason for step in jaxops.explain(MATMUL, *LARGE)] == ["no module"]


def test_an_export_is_not_denied():
    exported = jax.export.export(jax.jit(MATMUL), disabled_checks=jaxops.export_checks())(*LARGE)
    steps = jaxops.explain(jax.jit(exported.call), *LARGE)
    assert [step.opaque for step in steps] == [True]
    assert "cannot see inside an exported function, which calls jaxops_conv" in str(steps)
    assert "XLA" not in str(steps) and "XLA" not in steps.table(grouped=True)


def test_other_opaque_calls():
    foreign = Primitive("foreign")
    foreign.def_abstract_eval(lambda x: x)

    def f(x):
        jax.debug.print("{}", x)
        y = jax.ffi.ffi_call("theirs", array(3))(jax.pure_callback(np.sin, array(3), x))
        return foreign.bind(y) + jax.random.normal(jax.random.key(0), 3)

    steps = jaxops.explain(f, array(3))
    assert sorted(step.op for step in steps) == ["ffi_call", "foreign", "pure_callback"]
    assert all(step.opaque and "cannot see" in step.reason for step in steps)
