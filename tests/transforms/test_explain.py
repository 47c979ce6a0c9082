import collections
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxops
from jaxops.__main__ import main
from jaxops._core.native import BACKENDS
from jaxops.diagnostics import self_check
from tests.support import cpu_settings, kernel_runs, on_cpu
from tests.transforms.table import CASES, distinct, gradients, loss_of, over, plain_conv

CONV = CASES["conv"]
X, KERNEL = CONV.arrays()[0], np.ones((3, 3, 4, 6), np.float32)


def assert_truthful(function, *arrays):
    """The kernels that it names are the ones that run, as often."""
    with kernel_runs() as runs:
        jax.block_until_ready(jax.jit(function)(*arrays))
    ran = collections.Counter()
    for (_, kernel), count in runs.items():
        ran[kernel] += count
    steps = jaxops.explain(function, *arrays)
    assert ran and collections.Counter(step.kernel for step in steps if step.kernel) == ran
    return steps


@over(distinct)
def test_it_names_the_kernels_that_run(case):
    assert_truthful(gradients(case.ours), *case.arrays())


def test_batch_norms_passes_have_their_directions():
    gradient = jax.grad(lambda x: jaxops.batch_norm(x, None, None)[0].sum())
    assert [(step.op, step.direction) for step in jaxops.explain(gradient, X)] == [
        ("batch_norm_moments", "forward"),
        ("batch_norm_sums", "gradient"),
        ("batch_norm", "gradient"),
    ]


def test_it_follows_the_planner():
    x, kernel = jnp.ones((2, 16, 16, 32)), jnp.ones((3, 3, 32, 32))
    seen = set()
    for forced in ("", "direct", "winograd4", "onednn"):
        with cpu_settings(kernel=forced):
            seen.add(assert_truthful(jaxops.conv, x, kernel)[0].kernel)
    assert len(seen) > 1


@pytest.mark.usefixtures("cpu_only")
def test_ops_directions_and_shapes():
    steps = jaxops.explain(gradients(CONV.ours), *CONV.arrays())
    assert {(step.op, step.direction): step.results for step in steps} == {
        ("conv", "forward"): ("f32[8,3,2,6]",),
        ("epilogue", "gradient"): ("f32[6]", "f32[8,3,2,6]"),
        ("conv", "input gradient"): ("f32[8,5,4,4]",),
        ("conv", "kernel gradient"): ("f32[3,3,2,6]",),
    }
    heading, first, *_ = str(steps).splitlines()
    assert " ".join(heading.split()) == "op direction shapes cpu kernel workspace layer notes"
    assert first[heading.index("cpu kernel") :].startswith(steps[0].kernel)
    assert first[heading.index("shapes") :].startswith("f32[8,5,4,4] f32[3,3,2,6] f32[6]")


def test_a_transposed_convolution_is_named_as_one():
    steps = jaxops.explain(gradients(jaxops.conv_transpose), X, KERNEL)
    assert {step.op for step in steps} == {"conv_transpose"}
    assert {step.direction: step.results for step in steps} == {
        "forward": ("f32[8,5,4,6]",),
        "input gradient": ("f32[8,5,4,4]",),
        "kernel gradient": ("f32[3,3,6,4]",),
    }


def test_it_looks_inside_control_flow_and_leaves_out_dead_code():
    def f(x):
        jaxops.softmax(x)
        branch = jax.checkpoint(lambda x: jax.lax.cond(x.sum() > 0, jaxops.tanh, jaxops.lrn, x))
        return jax.lax.fori_loop(0, 2, lambda _, x: jax.jit(branch)(x), x)

    found = jaxops.explain(f, jax.ShapeDtypeStruct((2, 3), jnp.float32))
    assert sorted(step.op for step in found) == ["activation", "lrn"]


def test_reasons():
    def reason(function, *arrays):
        (step,) = jaxops.explain(function, *arrays)
        assert step.kernel is None and step.reason in str(jaxops.explain(function, *arrays))
        return step.reason

    assert reason(lambda x: jaxops.relu(x, implementation="xla"), X) == "implementation='xla'"
    if not on_cpu():
        assert reason(jaxops.relu, X) == "XLA fuses it well on cuda"
        assert reason(jaxops.accelerate(plain_conv), X, KERNEL) == "XLA tunes and fuses it on cuda"
        return
    assert "outside jaxops.accelerate" in reason(plain_conv, X, KERNEL)
    integers = X.astype(np.int32), KERNEL.astype(np.int32)
    assert "int32" in reason(jaxops.accelerate(plain_conv), *integers)


@pytest.mark.parametrize("where", ["inside", "outside"])
def test_accelerated_convolutions(where):
    step = gradients(jaxops.accelerate(plain_conv))
    if where == "inside":
        step = jaxops.accelerate(gradients(plain_conv))
    found = {(step.op, step.direction) for step in assert_truthful(step, X, KERNEL)}
    assert found == {("conv", "forward"), ("conv", "input gradient"), ("conv", "kernel gradient")}


def test_accelerated_pooling():
    def pool(x):
        return nnx.max_pool(x, (2, 2), (2, 2))

    found = assert_truthful(gradients(jaxops.accelerate(pool)), X)
    assert [step.op for step in found] == ["max_pool", "max_pool"]
    assert all(step.reason for step in jaxops.explain(gradients(pool), X))


def test_inside_shard_map():
    mesh, spec = jax.make_mesh((1,), ("data",)), jax.P("data")
    local = gradients(lambda x, w: jaxops.tanh(jaxops.accelerate(plain_conv)(x, w)))
    step = jax.shard_map(local, mesh=mesh, in_specs=(spec, jax.P()), out_specs=(spec, jax.P()))
    assert len(assert_truthful(step, jax.device_put(X, jax.NamedSharding(mesh, spec)), KERNEL)) == 5


@pytest.mark.usefixtures("cpu_only")
def test_modules_keywords_and_static_arguments():
    model = nnx.Conv(4, 6, (3, 3), rngs=nnx.Rngs(0))

    def f(model, x, activation, *, axis):
        return jaxops.softmax(activation(model(x)), axis)

    found = jaxops.explain(jaxops.accelerate(f), model, X, jaxops.relu, axis=1)
    assert [step.op for step in found] == ["conv", "activation", "softmax"]


def test_nothing_to_explain():
    assert "no jaxops ops" in str(jaxops.explain(loss_of(jnp.tanh), X))
    with pytest.raises(TypeError, match="pass the function"):
        jaxops.explain(X)


@pytest.mark.as_shipped
def test_the_self_check_runs_every_kernel(capsys):
    with kernel_runs() as runs:
        assert main() == 0
    output = capsys.readouterr().out
    assert jaxops.backends()["cpu"]["instruction_set"] in output
    assert len(re.findall(r" ok +error ", output)) == len(self_check.CHECKS)
    # `freeze` packs without XLA, so that is no run.
    assert {target for target, _ in runs} == BACKENDS["cpu"].targets - {"jaxops_pack_kernel"}
    assert output.endswith("The self-check passed.\n")


@pytest.mark.parametrize("factor", [1.001, np.nan])
def test_the_self_check_notices_a_wrong_kernel(monkeypatch, capsys, factor):
    def wrong(x, implementation):
        return x * factor if implementation == "native" else x

    ops = {"relu": jaxops.relu, "bad": wrong}
    checks = {name: (partial(self_check._op_error, op), [(9,)]) for name, op in ops.items()}
    monkeypatch.setattr(self_check, "CHECKS", checks)
    assert main() == 1
    assert "bad   FAILED" in capsys.readouterr().out
