import os
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxops
from tests.support import assert_close, kernel_runs, needs_real_calls
from tests.transforms.processes import python
from tests.transforms.table import CASES, TOLERANCE, calls, gradients, over


def export(function, *arguments, **options):
    exporter = jax.export.export(
        jax.jit(function), disabled_checks=jaxops.export_checks(), **options
    )
    return exporter(*arguments)


@over(lambda case: case.batched)
@needs_real_calls
def test_symbolic_batch(case):
    (batch,) = jax.export.symbolic_shape("b")
    specs = [
        jax.ShapeDtypeStruct((batch, *shape[1:]) if i in case.batched else shape, np.float32)
        for i, shape in enumerate(case.shapes)
    ]
    loaded = jax.export.deserialize(export(gradients(case.ours), *specs).serialize())
    assert calls(loaded.mlir_module())
    arrays = [a[:3] if i in case.batched else a for i, a in enumerate(case.arrays())]
    assert_close(loaded.call(*arrays), jax.jit(gradients(case.plain))(*arrays), TOLERANCE)


@pytest.mark.parametrize("name", ["conv", "var_conv2d"])
@needs_real_calls
def test_symbolic_mapped_axis(name):
    case = CASES[name]
    (count,) = jax.export.symbolic_shape("n")
    specs = [jax.ShapeDtypeStruct((count, *shape), np.float32) for shape in case.shapes]
    exported = export(jax.vmap(gradients(case.ours)), *specs)
    for size in (1, 2):
        arrays = [np.stack([a, -a][:size]) for a in case.arrays()]
        expected = jax.jit(jax.vmap(gradients(case.plain)))(*arrays)
        assert_close(exported.call(*arrays), expected, TOLERANCE)


@needs_real_calls
def test_a_loaded_function_is_differentiable():
    case = CASES["conv"]
    loaded = jax.export.deserialize(export(case.ours, *case.arrays()).serialize(vjp_order=1))
    found = jax.jit(gradients(loaded.call))(*case.arrays())
    assert_close(found, jax.jit(gradients(case.plain))(*case.arrays()), TOLERANCE)


@pytest.mark.usefixtures("cpu_only")
def test_one_export_serves_a_platform_with_kernels_and_one_without():
    case = CASES["conv"]
    exported = export(lambda *a: case.call(jaxops, *a), *case.arrays(), platforms=["cpu", "tpu"])
    assert "@jaxops_conv" in exported.mlir_module()
    assert "stablehlo.convolution" in exported.mlir_module()
    assert_close(exported.call(*case.arrays()), jax.jit(case.plain)(*case.arrays()))


@pytest.mark.parametrize("size", [(5,), (2, 3), (2, 1, 3)])
def test_a_ragged_batch_is_an_argument_and_a_result(size):
    x = jaxops.LoDTensor.from_list([np.full((*size, 1), -2, np.float32)])
    found = jax.export.deserialize(export(lambda x: jaxops.relu(x, 0.5), x).serialize()).call(x)
    assert found.max_size == size
    np.testing.assert_array_equal(found[0], x[0] / 2, strict=True)


@needs_real_calls
def test_export_needs_the_checks():
    with pytest.raises(ValueError, match="jaxops_lrn"):
        jax.export.export(jax.jit(jaxops.lrn))(np.ones(3, np.float32))


CACHED_STEP = """
import jax, numpy as np, jaxops

events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
rng = np.random.default_rng(0)
x, kernel = (rng.standard_normal(shape, np.float32) for shape in ((4, 6, 6, 2), (3, 3, 2, 4)))
mesh = jax.make_mesh((2,), ("data",))
x = jax.device_put(x, jax.NamedSharding(mesh, jax.P("data")))
loss = lambda kernel, x: jaxops.conv(x, kernel, activation="tanh", implementation="native").sum()
events.clear()
print(np.asarray(jax.jit(jax.grad(loss))(kernel, x)).sum())
print(*(event.rpartition("/")[2] for event in events))
"""


def test_a_second_process_finds_a_sharded_step_in_the_compilation_cache(tmp_path):
    settings = {
        "JAX_COMPILATION_CACHE_DIR": os.fspath(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "JAX_NUM_CPU_DEVICES": "2",
        "JAX_PLATFORMS": "cpu",
    }
    first, second = (python("-c", CACHED_STEP, **settings).splitlines() for _ in range(2))
    assert "cache_misses" in first[1]
    assert "cache_hits" in second[1] and "cache_misses" not in second[1]
    assert first[0] == second[0]


def unflatten(values, avals):
    pieces = np.split(values, np.cumsum([aval.size for aval in avals])[:-1])
    return [piece.reshape(aval.shape) for piece, aval in zip(pieces, avals, strict=True)]


@pytest.mark.parametrize(
    ("version", "count", "tolerance"),
    [
        ("0.1.0", 32, TOLERANCE),
        ("attributes_2", 4, None),
        ("whole_model", 12, TOLERANCE),
        ("products_and_rows", 2, TOLERANCE),
        ("attention", 3, TOLERANCE),
        ("sequences", 1, TOLERANCE),
        ("mixed_precision", 4, 2**-6),
        ("ragged_ranks", 13, TOLERANCE),
    ],
)
def test_a_function_that_an_earlier_version_exported(version, count, tolerance):
    with np.load(Path(__file__).parent / "stored" / f"{version}.npz") as stored:
        function = jax.export.deserialize(bytearray(stored["function"]))
        inputs = unflatten(stored["inputs"], function.in_avals)
        expected = unflatten(stored["expected"], function.out_avals)
    with kernel_runs() as runs:
        assert_close(function.call(*inputs), expected, tolerance)
    ran = {target.removeprefix("jaxops_") for target, _ in runs}
    assert ran == set(calls(function.mlir_module())) and len(ran) == count
