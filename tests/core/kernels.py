"""The CPU kernels that can be forced, and the calls that each must then serve.

A forced kernel that cannot serve a call gives way to the default. Without these rules, one that
never ran would pass every test.
"""

import math

from jaxops import _cpu
from tests import cases, oracle

WINOGRAD = ("winograd4", "winograd3", "winograd2")
CONVOLUTION = ("onednn", "direct", "col2im", *WINOGRAD, "depthwise", "planar", "filter")
POINTWISE = ("onednn", "vector")
POINTWISE_OPS = {cases.Activation: "activation", cases.Softmax: "softmax", cases.Lrn: "lrn"}


def forcible(case):
    if isinstance(case, cases.VarIm2col):
        return ()
    names = POINTWISE if type(case) in POINTWISE_OPS else CONVOLUTION
    with_onednn = _cpu.info()["onednn"] and not isinstance(case, cases.VarConv)
    return tuple(name for name in names if name != "onednn" or with_onednn)


def _pointwise_targets(kernel, case, dtype):
    op = POINTWISE_OPS[type(case)]
    if kernel == "vector":
        return {op, f"{op}_grad"}
    if dtype != "float32":
        return set()
    if op == "activation" and case.name not in ("relu", "elu", "tanh"):
        return set()
    if op != "activation" and case.axis not in (-1, len(case.shape) - 1):
        return set()
    if op == "softmax" and case.shape[-1] > 2048:
        return set()
    if op == "lrn" and (case.size != 5 or case.beta != 0.75 or case.shape[-1] % 16):
        return set()
    return {op}


def _pads_less_than_the_window(case):
    window = case.window
    axes = zip(window.size, window.output, window.taps, window.strides, window.low, strict=True)
    return all(
        0 <= low < taps <= size and (output - 1) * stride - low < size
        for size, output, taps, stride, low in axes
    )


def _convolution_targets(kernel, case, dtype):
    dense = isinstance(case, cases.Conv)
    op, rank = ("conv", len(case.size)) if dense else ("var_conv", 2)
    taps = oracle.per_axis(case.taps, rank)
    strides, dilation = oracle.per_axis(case.strides, rank), oracle.per_axis(case.dilation, rank)
    # The taps of each phase of the strides, where Winograd applies.
    plain = set(dilation) == {1} and rank == 2 and dtype != "float64"
    plane = plain and tuple(-(-size // stride) for size, stride in zip(taps, strides, strict=True))
    if kernel == "filter":
        serves = case.channels == case.outputs == 1 and {*strides, *dilation} == {1}
        return {op, f"{op}_input_grad"} if serves else set()
    if kernel == "col2im":
        few_columns = math.prod(taps) * case.channels <= 512
        return {f"{op}_input_grad"} if case.groups == 1 and few_columns else set()
    serves = {
        "direct": True,
        "onednn": dense and dtype == "float32" and _pads_less_than_the_window(case),
        "winograd4": plane in ((2, 2), (3, 3)),
        "winograd3": plane == (3, 3),
        "winograd2": plane in ((3, 3), (5, 5)),
        "depthwise": case.channels == case.outputs == case.groups,
        "planar": True,
    }
    return {op, f"{op}_input_grad", f"{op}_kernel_grad"} if serves[kernel] else set()


def _is_empty(case):
    if isinstance(case, cases.Conv):
        return 0 in (case.batch, case.channels, case.outputs, *case.size, *case.window.output)
    if isinstance(case, cases.VarConv):
        return 0 in (case.channels, case.outputs, case.output_capacity - case.spare)
    return 0 in case.shape


def must_serve(kernel, case, dtype):
    """The targets of the case's step that must run `kernel` when it is forced."""
    if not kernel or _is_empty(case):
        return set()
    rules = _pointwise_targets if type(case) in POINTWISE_OPS else _convolution_targets
    return {f"jaxops_{name}" for name in rules(kernel, case, dtype)}
