"""How cuDNN's algorithms and layouts are chosen, against its stand-in."""

import itertools

import pytest

import jaxops
from tests.cases import FUSED, Conv
from tests.cuda.support import check
from tests.cuda.test_kernels import PATHS

CONV = Conv(5, (4, 5), 3, 4, 3)
TENSOR_OP_MATH, FMA_MATH = 1, 3
UNUSED_LIMITS = itertools.count(10**6)


def _forget_cudnn_rankings():
    """They are cached by the settings."""
    jaxops.config.cudnn_workspace_limit = next(UNUSED_LIMITS)


@pytest.mark.parametrize("refused", [False, True])
@pytest.mark.parametrize("name", ["conv", "conv_reframed", "conv_3d"])
def test_the_preferred_layout_or_else_the_other(emulator, name, refused):
    _forget_cudnn_rankings()
    prefers_last = name != "conv_3d"
    setattr(emulator, "refuse_channels_last" if prefers_last else "refuse_channels_first", refused)
    check(emulator, PATHS[name][0])
    ran = [record for record in emulator.records if record.kernel == "cudnn"]
    assert [record.cudnn_channels_last for record in ran] == [prefers_last != refused] * 3


def _algorithms(emulator, case=CONV, precision="default"):
    """Forward, and for the input's and the kernel's gradients."""
    emulator.records.clear()
    check(emulator, case, precision=precision)
    used = {record.target: record.cudnn_algorithm for record in emulator.records}
    return [used[f"jaxops_conv{end}"] for end in ("", "_input_grad", "_kernel_grad")]


def test_a_failed_algorithm_gives_way_to_the_next_for_good(emulator):
    """In slices and onto a residual, both of which accumulate."""
    _forget_cudnn_rankings()
    case = Conv(5, (4, 5), 3, 5, 3, residual=True)
    emulator.cudnn_max_elements, emulator.failing_algorithms = 220, (4, 5, 3)
    assert _algorithms(emulator, case) == [1] * 3
    failures = emulator.records[-1].cudnn_failures
    assert _algorithms(emulator, case) == [1] * 3
    assert emulator.records[-1].cudnn_failures == failures > 0


def test_a_workspace_that_cannot_be_had_gives_way_to_a_smaller(emulator):
    """The emulator faults on a request as large as one that it has refused, such as for 5's."""
    _forget_cudnn_rankings()
    emulator.largest_allocation = 4000
    assert _algorithms(emulator) == [1] * 3


def test_a_refused_workspace_is_not_asked_for_in_the_other_layout(emulator):
    _forget_cudnn_rankings()
    emulator.largest_allocation, emulator.failing_algorithms = 4000, (1, 0)
    with pytest.raises(Exception, match="each of cuDNN's algorithms failed"):
        _algorithms(emulator)


def test_a_failed_algorithm_leaves_its_workspace_to_the_next(emulator):
    _forget_cudnn_rankings()
    emulator.failing_algorithms = 4, 5, 3
    _algorithms(emulator)
    for record in emulator.records:
        assert record.scratch_bytes - record.planned_bytes == 8192 + 16384


def test_when_all_fail_the_next_call_tries_again(emulator):
    _forget_cudnn_rankings()
    emulator.failing_algorithms = range(6)
    with pytest.raises(Exception, match=r"each of cuDNN's algorithms failed.*EXECUTION_FAILED"):
        _algorithms(emulator)
    emulator.failing_algorithms = ()
    assert _algorithms(emulator) == [4] * 3


def test_highest_precision_rules_out_fft_and_winograd(emulator):
    assert _algorithms(emulator, precision="highest") == [3, 1, 3]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("options", [{"residual": True}, {"strides": 2, **FUSED}])
def test_batches_too_large_for_cudnn_go_in_slices(emulator, dtype, options):
    emulator.cudnn_max_elements = 220
    check(emulator, Conv(5, (4, 5), 3, 5, 3, **options), dtype)


def test_an_image_too_large_for_cudnn_is_refused(emulator):
    emulator.cudnn_max_elements = 100
    with pytest.raises(Exception, match="has 108 values, more than cuDNN's 100"):
        check(emulator, CONV)


# The stand-in ranks algorithm 4 (8192 bytes), 5 (16384), 3 (4096), 1 (1024, deterministic), then 0.
@pytest.mark.parametrize(
    ("limit", "deterministic", "algorithm"),
    [(4096, False, 3), (4095, False, 1), (0, False, 0), (4096, True, 1)],
)
def test_config_chooses_the_algorithm(emulator, limit, deterministic, algorithm):
    jaxops.config.cudnn_workspace_limit = limit
    jaxops.config.cudnn_deterministic = deterministic
    assert _algorithms(emulator) == [algorithm] * 3


def test_settings_that_no_algorithm_meets(emulator):
    jaxops.config.cudnn_workspace_limit, jaxops.config.cudnn_deterministic = 0, True
    with pytest.raises(Exception, match=r"no deterministic algorithm .* cudnn_workspace_limit=0"):
        check(emulator, CONV)


@pytest.mark.parametrize(
    ("precision", "math"),
    [("default", TENSOR_OP_MATH), ("high", TENSOR_OP_MATH), ("highest", FMA_MATH)],
)
def test_precision_decides_tf32(emulator, precision, math):
    check(emulator, CONV, precision=precision)
    assert [record.cudnn_math for record in emulator.records] == [math] * 3


def test_algorithms_and_handles_are_reused(emulator):
    case = Conv(1, (3, 13), 2, 2, 3)
    check(emulator, CONV)
    before = emulator.records[-1].cudnn_rankings
    for _ in range(2):
        check(emulator, case)
        assert emulator.records[-1].cudnn_rankings == before + 3
    assert emulator.records[-1].cudnn_handles == 1
