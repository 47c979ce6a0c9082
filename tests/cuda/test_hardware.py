"""What only a GPU can show.

Without one, the real module plans each call at full size, and the emulator runs a small one.
"""

import concurrent.futures
import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.cases import CONV, VAR_CONV, Conv, VarConv
from tests.cuda.support import ON_GPU, check
from tests.support import TOLERANCE, assert_close


def _after_zeros(tail, count, function):
    """`function` of an array that has `count` zeros before `tail`, in the place of `tail`."""
    function = jax.jit(function)
    function.lower(jax.ShapeDtypeStruct((count + len(tail), *tail.shape[1:]), tail.dtype))
    padding = [(count if ON_GPU else 1, 0)] + [(0, 0)] * (tail.ndim - 1)
    y = function(jax.jit(lambda tail: jnp.pad(tail, padding))(tail))
    return y[-len(tail) :]


def test_tensors_past_32_bit_indices(device, rng):
    """One test for all, since each process that ran a part would keep up to 32 GiB."""
    tail = jnp.asarray(rng.standard_normal((3, 1024)), jnp.bfloat16)
    for op in jaxops.tanh, jaxops.softmax, functools.partial(jaxops.lrn, alpha=1.0):
        found = _after_zeros(tail, 2**22, functools.partial(op, implementation="native"))
        assert_close(found, op(tail, implementation="xla"))


def test_conv_slices_a_batch_past_cudnns_limit(device, rng):
    side = 256 if ON_GPU else 8
    last = jnp.asarray(rng.standard_normal((1, side, side, 16)), jnp.float16)
    kernel = jnp.asarray(rng.standard_normal((3, 3, 16, 16)), jnp.float16)
    found = _after_zeros(
        last, 2**31 // last.size, lambda x: jaxops.conv(x, kernel, implementation="native")
    )
    assert_close(found, jaxops.conv(last, kernel, precision="highest", implementation="xla"))


def _shrunk(case):
    """The case itself on a GPU."""
    if ON_GPU:
        return case
    if isinstance(case, VarConv):
        return dataclasses.replace(case, sizes=((3, 4), (2, 1)))
    return dataclasses.replace(case, batch=1, size=(2,) * len(case.size))


@pytest.mark.parametrize(
    "case", [CONV["large_3x3"], VAR_CONV["large_3x3"]], ids=["dense", "ragged"]
)
def test_deterministic_results_repeat_across_threads(device, case):
    jaxops.config.cudnn_deterministic, case = True, _shrunk(case)
    step, arguments = jax.jit(case.step("native")), case.problem().arguments
    first = jax.device_get(step(*arguments))
    # An emulated kernel is a callback, and several at once would use up XLA's threads.
    threads, calls = (8, 32) if ON_GPU else (1, 2)
    with concurrent.futures.ThreadPoolExecutor(threads) as pool:
        for again in pool.map(lambda _: jax.device_get(step(*arguments)), range(calls)):
            jax.tree.map(np.testing.assert_array_equal, again, first)


def test_a_cuda_graph_is_replayed_on_new_arrays(device, rng):
    """XLA records these calls, which take no scratch, and need not call their handlers again."""

    def chain(x, implementation):
        for op in [jaxops.tanh, functools.partial(jaxops.lrn, alpha=1.0), jaxops.softmax] * 3:
            x = op(8 * x, implementation=implementation)
        return x

    step, before = jax.jit(chain, static_argnums=1), jaxops.native_calls()
    for x in rng.standard_normal((5, 16, 64), np.float32) / 8:
        assert_close(step(x, "native"), step(x, "xla"), 1e-4)
    assert (jaxops.native_calls() - before)["lrn"] >= 3


def test_a_small_workspace(device):
    jaxops.config.cudnn_workspace_limit = 1 << 20
    check(device, _shrunk(CONV["large_3x3"]))


def _against_full_precision(step, arguments, dtype):
    """The default precision, which for float32 is TF32, against the twin on the same values."""
    rounded = jax.tree.map(lambda a: a.astype(dtype) if a.dtype.kind == "f" else a, arguments)
    wide = jax.tree.map(lambda a, like: a.astype(like.dtype), rounded, arguments)
    found = jax.jit(step("native", precision="default"))(*rounded)
    expected = jax.jit(step("xla", precision="highest"))(*wide)
    # TF32 has float16's ten bits of fraction.
    assert_close(found, expected, TOLERANCE["float16" if dtype == "float32" else dtype])


PHOTOS = tuple(map(tuple, np.random.default_rng(0).integers(8, 65, (48, 2)).tolist()))
REAL_SIZES = {
    "stem": Conv(16, (224, 224), 3, 64, 7, strides=2),
    "3x3": Conv(32, (56, 56), 64, 64, 3, bias=True),
    "1x1": Conv(32, (14, 14), 1024, 256, 1),
    "depthwise": Conv(32, (28, 28), 192, 192, 3, groups=192),
    "volume": Conv(2, (16, 32, 32), 32, 32, 3),
    "ragged_stem": VarConv(PHOTOS, 3, 64, 7, strides=2),
    "ragged_3x3": VarConv(PHOTOS, 128, 128, 3, bias=True),
    "ragged_strided": VarConv(PHOTOS, 64, 128, 3, strides=2),
    "ragged_depthwise": VarConv(PHOTOS, 96, 96, 3, groups=96),
}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", REAL_SIZES)
def test_default_precision_at_real_sizes(device, rng, name, dtype):
    def arguments(case):
        inputs = {name: a.astype(np.float32) for name, a in case.draw(rng).items()}
        y = jax.eval_shape(lambda: case.apply(inputs, case.size_arrays()))
        return inputs, case.size_arrays(), rng.standard_normal(y.shape, np.float32)

    case = REAL_SIZES[name]
    if not ON_GPU:
        jax.jit(case.step("native")).lower(*arguments(case))
    _against_full_precision(_shrunk(case).step, arguments(_shrunk(case)), dtype)
