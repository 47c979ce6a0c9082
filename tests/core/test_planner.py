"""The planner's choices, its cache, and the setting that overrides it."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops import _cpu
from tests import cases
from tests.core import kernels
from tests.core.harness import compare, largest
from tests.support import cpu_settings, kernel_runs
from tests.transforms.processes import python

pytestmark = pytest.mark.usefixtures("cpu_only")
needs_onednn = pytest.mark.skipif(not _cpu.info()["onednn"], reason="built without oneDNN")

SHOW_SETTING = """
import warnings
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    import jaxops
print(jaxops.backends()["cpu"]["kernel"], *(w.message for w in caught))
"""


def explained(x, kernel, dtype="float32", **options):
    arrays = (jax.ShapeDtypeStruct(shape, dtype) for shape in (x, kernel))
    (step,) = jaxops.explain(lambda *arrays: jaxops.conv(*arrays, **options), *arrays)
    return step


@pytest.mark.parametrize("instruction_set", _cpu.info()["instruction_sets"])
@pytest.mark.parametrize(
    ("x", "kernel", "options", "expected"),
    [
        ((8, 56, 56, 64), (3, 3, 64, 64), {}, "winograd4"),
        ((8, 32, 32, 128), (4, 4, 128, 128), {"strides": 2}, "winograd4"),
        ((8, 512, 256), (31, 1, 256), {"groups": 256}, "depthwise"),
        ((8, 64, 64, 2), (3, 3, 2, 2), {}, "planar"),
        ((1, 256, 256, 1), (3, 3, 1, 1), {}, "filter"),
    ],
)
def test_clear_winners_are_chosen_with_no_setting(instruction_set, x, kernel, options, expected):
    with cpu_settings(instruction_set=instruction_set):
        assert explained(x, kernel, **options).kernel == expected


@needs_onednn
def test_onednn_is_chosen_where_it_wins_unless_own_is_set():
    """It skips the padding that makes up most of these windows."""
    layer = (64, 4, 4, 64), (7, 7, 64, 64)
    assert explained(*layer).kernel == "onednn"
    with cpu_settings(kernel="own"):
        assert explained(*layer).kernel != "onednn"


def test_a_plan_is_made_once():
    def made():
        return int(re.search(r"(\d+) made", jaxops.backends()["cpu"]["plan_cache"])[1])

    convolve, before = jax.jit(jaxops.conv), made()
    for _ in range(3):
        convolve(np.ones((1, 7, 43, 11), "f"), np.ones((2, 5, 11, 13), "f")).block_until_ready()
        assert made() == before + 1


def test_blocks_follow_the_caches():
    def workspace(second):
        with cpu_settings(kernel="winograd4", caches=(32 << 10, second, 4 << 20)):
            return explained((8, 56, 56, 512), (3, 3, 512, 512)).workspace_bytes

    assert workspace(256 << 10) < workspace(2 << 20) < 32 << 20


def test_the_setting_is_shown():
    assert jaxops.backends()["cpu"]["kernel"] == "automatic"
    assert python("-c", SHOW_SETTING, JAXOPS_CPU_KERNEL="own").split() == ["own"]


def test_an_unknown_kernel_is_reported_and_ignored():
    shown = python("-c", SHOW_SETTING, JAXOPS_CPU_KERNEL="oneDNM")
    assert shown.startswith("automatic") and "JAXOPS_CPU_KERNEL='oneDNM'" in shown
    assert all(name in shown for name in ("own", *kernels.CONVOLUTION) if name != "onednn")


@needs_onednn
@pytest.mark.parametrize("name", ["3x3_fused", "strided", "large_3x3"])
def test_onednn_convolves_bfloat16_where_it_can(name):
    case = cases.CONV[name]
    problem = case.problem("bfloat16")
    with cpu_settings(kernel="onednn", workers=3), kernel_runs() as runs:
        found = jax.jit(case.step("native"))(*problem.arguments)
        compare(found, problem, largest(problem), "onednn")
    served = {target for target, ran in runs if "conv" in target and ran == "onednn"}
    if not served:
        pytest.skip("oneDNN has no bfloat16 convolution for this CPU")
    assert served == {"jaxops_conv", "jaxops_conv_input_grad"}  # its kernel gradient can be wrong


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_a_16_bit_call_holds_no_widened_copy(dtype):
    for kernel, groups in ((1, 1, 64, 64), 1), ((3, 3, 64, 64), 1), ((5, 5, 1, 64), 64):
        with cpu_settings(workers=2):
            step = explained((64, 128, 128, 64), kernel, dtype, groups=groups)
        assert step.workspace_bytes < 64 * 128 * 128 * 64 // 8
