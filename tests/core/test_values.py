"""Values and gradients against float64, for each implementation, type and CPU setting."""

import pytest

from tests import cases
from tests.core.harness import TYPES, check, each

other_types = pytest.mark.parametrize("dtype", TYPES[1:])


def every_other(table):
    """The same kernels run on all of them in float32."""
    return dict(list(table.items())[::2])


def for_the_twins(table):
    """They are slow to compile, and have no paths that depend on a case's size."""
    return {name: case for name, case in table.items() if not name.startswith(("large", "mostly"))}


@pytest.mark.sampled(35)
@each(cases.CONV, cases.EMPTY_CONV)
def test_native_conv(case):
    check(case, "native")


@each(every_other(cases.CONV))
def test_native_conv_in_float64(case):
    check(case, "native", "float64")


@each(for_the_twins(cases.CONV), cases.EMPTY_CONV)
def test_twin_of_conv(case):
    check(case, "xla")


@other_types
@each(cases.CONV, only=("3x3_fused", "strided", "depthwise", "3d_mixed"))
def test_conv_in_other_types(case, implementation, dtype):
    check(case, implementation, dtype)


@each(cases.VAR_CONV, cases.EMPTY_VAR_CONV)
def test_native_var_conv2d(case):
    check(case, "native")


@each(for_the_twins(cases.VAR_CONV), cases.EMPTY_VAR_CONV)
@pytest.mark.sampled(10)
def test_twin_of_var_conv2d(case):
    check(case, "xla")


@each(every_other(cases.VAR_CONV))
def test_native_var_conv2d_in_float64(case):
    check(case, "native", "float64")


@other_types
@each(cases.VAR_CONV, only=("3x3_fused", "depthwise_strided"))
def test_var_conv2d_in_other_types(case, implementation, dtype):
    check(case, implementation, dtype)


@each(cases.VAR_IM2COL)
def test_var_im2col(case, implementation):
    check(case, implementation)


@other_types
@each(cases.VAR_IM2COL, only=("centered",))
def test_var_im2col_in_other_types(case, implementation, dtype):
    check(case, implementation, dtype)


@each(cases.LRN)
def test_lrn(case, implementation):
    check(case, implementation)


@other_types
@each(cases.LRN, only=("default", "even", "size_2", "channels_first"))
def test_lrn_in_other_types(case, implementation, dtype):
    check(case, implementation, dtype)


@each(cases.SOFTMAX)
def test_softmax(case, implementation):
    check(case, implementation)


@other_types
@each(cases.SOFTMAX, only=("rows", "long", "middle_axis"))
def test_softmax_in_other_types(case, implementation, dtype):
    check(case, implementation, dtype)


@each(cases.ACTIVATION)
def test_activation(case, implementation):
    check(case, implementation)


@other_types
@each(cases.ACTIVATION, only=("leaky_relu", "elu", "elu_negative_alpha", "tanh"))
def test_activation_in_other_types(case, implementation, dtype):
    check(case, implementation, dtype)
