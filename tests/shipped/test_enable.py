"""What works without `enable()` works with it. Its memory is tested in tests/robustness."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.interpreters import mlir
from jax.experimental import checkify, serialize_executable

import jaxops
from jaxops.dropin import passes
from tests.support import assert_close, enabled
from tests.transforms.processes import python

RNG = np.random.default_rng(0)
X = RNG.standard_normal((4, 16, 16, 16), np.float32)
KERNEL = RNG.standard_normal((3, 3, 16, 16), np.float32) / 12


def conv(x, kernel):
    numbers = "NHWC", "HWIO", "NHWC"
    return jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, numbers)


def norm(x):
    return x - x.mean(-1, keepdims=True)


def model(x, kernel):
    y = jax.lax.fori_loop(0, 2, lambda _, x: norm(jnp.tanh(conv(x, kernel))), x)
    return jax.lax.reduce_window(y, -np.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME")


def layer(x, kernel):
    return norm(jnp.tanh(conv(x, kernel)))


def fresh_jit(f):
    return jax.jit(lambda *args: f(*args))


def native_results(function, *args):
    before = jaxops.native_calls()
    results = jax.block_until_ready(function(*args))
    assert {"conv", "fused_loop"} <= set(jaxops.native_calls() - before)
    return results


@pytest.fixture(scope="module")
def expected():
    return jax.jit(layer)(X, KERNEL)


def code_of(exported):
    return re.sub(r"(?m)^#loc.*\n| loc\(.*\)", "", exported.mlir_module())


@pytest.mark.parametrize(
    ("platforms", "shape"),
    [(None, "4,16,16,16"), (["cpu"], "n,16,16,16"), (["cpu", "cuda", "tpu"], "n,2*h,16,16")],
)
def test_an_export_is_the_one_that_plain_jax_gives(platforms, shape):
    def export():
        x = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), X.dtype)
        exported = jax.export.export(jax.jit(model), platforms=platforms)(x, KERNEL)
        return code_of(exported), code_of(exported.vjp())

    with enabled():
        found = export()
    assert found == export() and "jaxops" not in "".join(found)


def test_exporting_and_running_do_not_share_a_lowering(expected):
    function = fresh_jit(layer)
    with enabled():
        for _ in range(2):
            stored = jax.export.export(function)(X, KERNEL).serialize(vjp_order=1)
            assert_close(native_results(function, X, KERNEL), expected)
        before = jaxops.native_calls()
        assert_close(jax.export.deserialize(stored).call(X, KERNEL), expected)
        assert jaxops.native_calls() == before


def test_an_export_holds_only_the_kernels_that_were_asked_for():
    function = jax.jit(lambda x, kernel: conv(jaxops.accelerate(layer)(x, kernel), kernel))
    with enabled():
        exported = jax.export.export(function, disabled_checks=jaxops.export_checks())(X, KERNEL)
    code = exported.mlir_module()
    assert code.count("call @jaxops_conv(") == code.count("stablehlo.convolution") == 1


def test_strict_settings_do_not_trip_the_rewrites(expected):
    arguments = jax.device_put((X, KERNEL))
    with (
        enabled(),
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
        jax.transfer_guard("disallow"),
        jax.check_tracer_leaks(),
        jax.enable_checks(),
        jax.debug_nans(),
        jax.debug_key_reuse(),
        jax.enable_x64(),
    ):
        found = native_results(
            fresh_jit(jax.value_and_grad(lambda *a: layer(*a).max())), *arguments
        )
    assert_close(found[0], expected.max())


def test_a_nan_is_traced_to_its_source():
    def faulty(x, kernel):
        return jnp.log(layer(x, kernel))

    with enabled():
        checked = jax.jit(checkify.checkify(faulty, checkify.nan_checks))
        assert "primitive: log" in native_results(checked, X, KERNEL)[0].get()
        with jax.debug_nans(), pytest.raises(FloatingPointError, match="in log"):
            jax.jit(faulty)(X, KERNEL)


def test_effects_keep_their_order(expected):
    seen = []

    def step(x, kernel):
        total = jax.new_ref(x)
        jax.debug.callback(seen.append, total[...], ordered=True)
        total[...] = layer(total[...], kernel)
        jax.debug.callback(seen.append, total[...], ordered=True)
        return total[...]

    with enabled():
        found = native_results(jax.jit(step, donate_argnums=0), jnp.array(X), KERNEL)
    jax.effects_barrier()
    assert_close([*seen, found], [X, expected, expected])


def test_a_compiled_function_can_be_costed_and_stored(expected):
    with enabled():
        lowered = fresh_jit(layer).lower(X, KERNEL)
        compiled = lowered.compile()
        assert "flops" in lowered.cost_analysis() and "flops" in compiled.cost_analysis()
        stored = serialize_executable.serialize(compiled)
    loaded = serialize_executable.deserialize_and_load(*stored)
    assert_close(native_results(loaded, X, KERNEL), expected)


def test_a_fault_in_a_rewrite_is_reported_and_the_program_runs(expected, monkeypatch):
    monkeypatch.setattr(passes, "inline", lambda *_: 1 / 0)
    with enabled(), pytest.warns(UserWarning, match="rewriting it raised ZeroDivisionError"):
        assert_close(fresh_jit(layer)(X, KERNEL), expected)


@pytest.mark.parametrize("function", [conv, lambda x, _: norm(x)], ids=["conv", "norm"])
def test_the_user_is_told_if_jax_passes_the_hook_by(function, monkeypatch):
    with enabled(), pytest.warns(UserWarning, match="no longer calls the hook"):
        monkeypatch.setattr(mlir, "jaxpr_subcomp", mlir.jaxpr_subcomp.__wrapped__)
        fresh_jit(function).lower(X, KERNEL)


ON_ONEDNN = """
import jax, jaxops, numpy as np
def loss(x, kernel):
    y = jaxops.relu(jaxops.conv(x, kernel), implementation="native")
    return jaxops.softmax(jaxops.lrn(y), implementation="native").var()
arguments = np.ones((2, 8, 8, 16), "f"), np.ones((3, 3, 16, 16), "f")
jax.block_until_ready(jax.jit(jax.value_and_grad(loss, (0, 1)))(*arguments))
"""


@pytest.mark.skipif(not jaxops.backends()["cpu"]["onednn"], reason="needs oneDNN")
def test_the_environment_does_not_lower_onednns_precision():
    """Only some CPUs act on the mode, but every one logs it for a primitive that has it."""
    settings = {"ONEDNN_DEFAULT_FPMATH_MODE": "BF16", "JAXOPS_CPU_KERNEL": "onednn"}
    log = python("-c", ON_ONEDNN, ONEDNN_VERBOSE="1", **settings)
    for kind in "forward", "backward_data", "backward_weights", "reorder", "eltwise", "softmax":
        assert re.search(f"exec,cpu,.*{kind}", log), log
    assert "fpmath:bf16" not in log
