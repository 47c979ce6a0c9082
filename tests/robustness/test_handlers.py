"""Handlers called directly, with buffers or attributes that do not fit, return errors."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

from jaxops import _cpu
from jaxops._framework.custom_call import ffi_attributes
from jaxops._framework.factory import DECLARATIONS
from jaxops._jax.core import jaxprs_in_params
from tests.transforms.stored import attention, ranks
from tests.transforms.stored.function import every_direction, example_inputs


def f32(*shape):
    return jax.ShapeDtypeStruct(shape, np.float32)


def pair(value):
    return np.array([value, value], np.int64)


@dataclasses.dataclass(frozen=True)
class Call:
    operands: list
    results: list
    attributes: dict

    @property
    def given(self):
        attributes = {"version": np.int64(1)} | self.attributes
        return {name: value for name, value in attributes.items() if value is not None}

    def refusal(self, target):
        """The planner's message, which needs no compilation, or else the running handler's."""
        operands, results = (
            [(np.dtype(b.dtype).name, b.shape) for b in buffers]
            for buffers in (self.operands, self.results)
        )
        attributes = {name: np.asarray(value).tolist() for name, value in self.given.items()}
        try:
            _cpu.plan(f"jaxops_{target}", operands, results, attributes, 2)
        except ValueError as error:
            return str(error)
        return self.refusal_at_run_time(target)

    def refusal_at_run_time(self, target):
        with pytest.raises(jax.errors.JaxRuntimeError, match=f"ARGUMENT: jaxops_{target}") as error:
            self.run(target)
            pytest.fail(f"accepted {self}")
        return str(error.value)

    def run(self, target):
        call = functools.partial(jax.ffi.ffi_call(f"jaxops_{target}", self.results), **self.given)
        operands = (np.ones(operand.shape, operand.dtype) for operand in self.operands)
        return jax.device_get(jax.jit(call)(*operands))


ZERO, ONE = np.int64(0), np.int64(1)
RELU = {"activation": "relu", "alpha": 0.0}
EPILOGUE = RELU | {"bias": ONE, "residual": ONE}
STEPS = {"strides": pair(1), "dilation": pair(1), "low_padding": pair(1)}
PRODUCT = {"groups": ONE, "precision": "default"}
WINDOW = STEPS | {"window": pair(3), "padding": "SAME", "high_padding": pair(0)}
WINDOW |= {"ceil_mode": ZERO, "max_size": pair(-1)}
LRN = {"size": np.int64(3), "alpha": 1.0, "beta": 0.75, "k": 1.0, "axis": -ONE}
PROGRAM = {"size": np.array([4, 3]), "constants": pair(0), "outputs": pair(4)}
PROGRAM |= {"steps": np.array([4, 0, 1, 2])}
LABELS = {"left": np.array([3, 0, 2]), "right": np.array([1, 3, 2]), "result": np.array([3, 0, 1])}

X, W, Y, BIAS = f32(1, 2, 4, 4, 3), f32(1, 3, 3, 3, 5), f32(1, 2, 4, 4, 5), f32(1, 5)
X_ROWS, Y_ROWS, COLUMNS = f32(1, 6, 3), f32(1, 6, 5), f32(1, 6, 27)
SIZES = [jax.ShapeDtypeStruct((1, 2), np.int32)] * 2

CALLS = {
    "conv": Call([X, W, BIAS, Y], [Y], STEPS | PRODUCT | EPILOGUE),
    "conv_input_grad": Call([Y, W], [X], STEPS | PRODUCT),
    "conv_kernel_grad": Call([X, Y], [W], STEPS | PRODUCT),
    "var_conv": Call([X_ROWS, W, *SIZES, BIAS, Y_ROWS], [Y_ROWS], WINDOW | PRODUCT | EPILOGUE),
    "var_conv_input_grad": Call([Y_ROWS, W, *SIZES], [X_ROWS], WINDOW | PRODUCT),
    "var_conv_kernel_grad": Call([X_ROWS, Y_ROWS, *SIZES], [W], WINDOW | PRODUCT),
    "var_im2col": Call([X_ROWS, *SIZES], [COLUMNS], WINDOW),
    "var_im2col_grad": Call([COLUMNS, *SIZES], [X_ROWS], WINDOW),
    "epilogue_grad": Call([Y, Y], [BIAS, Y], RELU | {"ragged": ZERO}),
    "activation": Call([X], [X], RELU),
    "activation_grad": Call([X, X], [X], RELU),
    "softmax": Call([X], [X], {"axis": -ONE}),
    "softmax_grad": Call([X, X], [X], {"axis": -ONE}),
    "lrn": Call([X], [X], LRN),
    "lrn_grad": Call([X, X], [X], LRN | {"transpose": ONE}),
    "fused_loop": Call([X, f32(1, 2, 1, 1, 3)], [X, f32(1, 2, 4, 1, 3)], PROGRAM),
    "resample": Call([X, f32(1, 4, 6)], [f32(1, 2, 4, 6, 3)], {}),
    "matmul": Call([f32(1, 2, 4, 3), f32(1, 5, 2, 3)], [f32(1, 2, 4, 5)], LABELS),
}

BAD_VALUES = {
    "strides": [pair(0), np.ones(4, np.int64)],
    "dilation": [pair(-1), pair(2**31 - 1)],
    "low_padding": [pair(2**62)],
    "window": [pair(0), pair(2)],
    "max_size": [pair(-2), np.array([-1]), np.full(3, -1), np.full(4, -1)],
    "groups": [ZERO, np.int64(2)],
    "padding": ["FULL"],
    "precision": [ONE],
    "activation": ["mish"],
    "alpha": ["1"],
    "bias": [ZERO],
    "axis": [ZERO, np.int64(-6)],
    "size": [ZERO, pair(0), pair(4)],
    "steps": [np.array([99, 0, 1]), np.array([0, 0, 4]), np.array([0, 1]), np.array([0, -1, 0])],
    "left": [np.array(labels) for labels in ([0, 2, 3], [3, 1, 2], [4, 0, 2], [0, 0, 2], [2])],
    "result": [np.array(labels) for labels in ([3, 0, 2], [3, 3, 0, 1], [3, 1, 0], [0])],
    "outputs": [pair(5), np.array([4])],
}


def bad_buffers(buffers):
    yield buffers[:-1] or buffers * 2
    yield [*buffers, buffers[0]]
    for i, buffer in enumerate(buffers):
        first, *rest = buffer.shape
        *others, last = buffer.shape
        for shape, dtype in (
            ((first + 1, *rest), buffer.dtype),
            ((*others, last - 1 or 2), buffer.dtype),  # XLA drops calls with no output
            ((), buffer.dtype),
            (buffer.shape, np.int8),
        ):
            yield [*buffers[:i], jax.ShapeDtypeStruct(shape, dtype), *buffers[i + 1 :]]


def bad_calls(call):
    for field in ("operands", "results"):
        for buffers in bad_buffers(getattr(call, field)):
            yield dataclasses.replace(call, **{field: buffers})
    changes = [{name: value} for name in call.attributes for value in BAD_VALUES.get(name, ())]
    for change in (
        *changes,
        {"version": np.int64(999)},
        {next(iter(call.attributes), "version"): None},
    ):
        yield dataclasses.replace(call, attributes=call.attributes | change)


def assert_refused(target, calls):
    """Gives the messages. The first call goes through XLA."""
    first, *others = calls
    messages = [first.refusal_at_run_time(target), *(call.refusal(target) for call in others)]
    assert all(messages)
    return messages


@pytest.mark.parametrize("target", CALLS)
def test_inconsistent_calls_are_refused(target):
    assert_refused(target, bad_calls(CALLS[target]))
    assert all(np.isfinite(result).all() for result in CALLS[target].run(target))


def test_a_dense_resize_refuses_inconsistent_calls():
    attributes = {"ragged": ZERO, "rank": np.int64(2), "method": "linear", "alignment": "corners"}
    call = Call([X], [f32(1, 2, 7, 3, 3)], attributes)
    changes = {"rank": ONE}, {"rank": np.int64(4)}, {"method": "nearest"}, {"ragged": ONE}
    changed = (dataclasses.replace(call, attributes=attributes | change) for change in changes)
    assert_refused("resize", [*bad_calls(call), *changed])
    np.testing.assert_allclose(call.run("resize")[0], 1, rtol=1e-6)


def test_a_ragged_loop_refuses_inconsistent_calls():
    operands, results = (
        [f32(1, 1, 4, 3), f32(1, 3, 1, 3), SIZES[0]],
        [f32(1, 1, 4, 3), f32(1, 3, 1, 3)],
    )
    call = Call(operands, results, PROGRAM | {"ragged": ONE})
    sliced_rows = dataclasses.replace(call, operands=[f32(1, 3, 4, 3), *operands[1:]])
    assert_refused("fused_loop", [*bad_calls(call), sliced_rows])
    assert call.run("fused_loop")[1][0, :, 0, 0].tolist() == [1, 1, 2]


def test_a_loop_that_overwrites_and_reduces_refuses_inconsistent_calls():
    attributes = PROGRAM | {"slices": np.int64(2), "aliases": pair(0), "outputs": pair(5)}
    attributes |= {"steps": np.array([4, 0, 1, 2, 24, 4])}
    call = Call([f32(1, 6, 4), f32(1, 1, 1, 3)], [f32(1, 6, 4), f32(1, 2, 4, 1)], attributes)
    wide = Call([f32(1, 1, 4, 4097)] * 2, [f32(1, 1, 4, 4097)] * 2, attributes)
    changes = {"slices": ONE}, {"slices": -ONE}, {"aliases": pair(1)}, {"aliases": None}
    changed = [dataclasses.replace(call, attributes=attributes | change) for change in changes]
    too_long = attributes | {"slices": ONE, "size": np.array([4, 4097])}
    changed.append(dataclasses.replace(wide, attributes=too_long))
    assert "at most 4096" in assert_refused("fused_loop", changed)[-1]
    assert all((result == 3).all() for result in call.run("fused_loop"))


def test_a_score_loop_refuses_what_would_leave_its_arrays():
    """For `(a @ b.T + c) @ d`, with 4 rows, 5 columns and lines of 3."""
    by_row, by_column, each = [0, 3, 3, 0, 1], [0, 3, 0, 3, 1], [0, 1, 5, 1, 1]

    def layouts(operands=(by_row, by_column, each, by_column), result=by_row):
        return {"operands": np.ravel(operands), "results": np.array(result)}

    attributes = {"size": np.array([4, 5]), "constants": pair(0)[:0], "steps": np.array([0, 0, 1])}
    attributes |= {"outputs": np.array([2]), "products": ONE, "multiplies": np.array([1])}
    call = Call([f32(4, 3), f32(5, 3), f32(4, 5), f32(5, 3)], [f32(4, 3)], attributes | layouts())
    changes = [
        *({"size": np.array(size)} for size in ([5, 5], [4, 6], [3, 5], [4, 0], [2**31 - 1] * 2)),
        *({"products": np.int64(count)} for count in (0, 2)),
        {"multiplies": np.array([0])},
        *(layouts(result=bad) for bad in ([1, 3, 3, 0, 1], [0, 3, 2, 0, 1], [0, 3, 0, 0, 1])),
        *(
            layouts(bad)
            for bad in (
                ([1, 3, 3, 0, 1], by_column, each, by_column),
                (by_row, [0, 2, 0, 3, 1], each, by_column),
                (by_row, by_column, [0, 1, 1, 4, 1], by_column),
                (by_row, by_column, each, by_row),
            )
        ),
    ]
    changed = [dataclasses.replace(call, attributes=call.attributes | each) for each in changes]
    for dtype in bool, np.float64:
        operands = [jax.ShapeDtypeStruct((4, 3), dtype), *call.operands[1:]]
        changed.append(dataclasses.replace(call, operands=operands))
    assert_refused("score_loop", changed)
    assert (call.run("score_loop")[0] == 20).all()


def test_a_ragged_score_loop_refuses_what_would_leave_its_arrays():
    """For `(a @ b.T) @ d`, in 2 samples of up to 4 rows and 5 columns, with lines of 3."""
    by_row, by_column = [0, 3, 12, 3, 0, 1], [0, 3, 15, 0, 3, 1]
    attributes = {"size": np.array([2, 4, 5]), "constants": pair(0)[:0], "steps": pair(0)[:0]}
    attributes |= {"outputs": np.array([0]), "products": ONE, "multiplies": np.array([1])}
    attributes |= {
        "operands": np.ravel([by_row, by_column, by_column]),
        "results": np.array(by_row),
    }
    attributes |= {"samples": np.array([1]), "packed": np.array([1, 2, 2, 1])}
    operands = [f32(3, 3), f32(2, 3), f32(2, 3), SIZES[0], SIZES[0]]
    call = Call(operands, [f32(3, 3)], attributes)
    changes = [
        *({"samples": np.array(bad)} for bad in ([2], [1, 1])),
        *({"packed": np.array(bad)} for bad in ([2, 2, 2, 1], [0, 2, 2, 1], [3, 2, 2, 1], [1, 2])),
        *({"results": np.array(bad)} for bad in ([1, *by_row[1:]], [0, 3, 3, 6, 0, 1])),
    ]
    changed = [dataclasses.replace(call, attributes=attributes | each) for each in changes]
    for bad in operands[:1], [*operands[:4], f32(1, 2)], [f32(1, 3), *operands[1:]]:
        changed.append(dataclasses.replace(call, operands=bad))
    assert_refused("score_loop", [*changed, dataclasses.replace(call, results=[f32(1, 3)])])
    assert call.run("score_loop")[0][:, 0].tolist() == [3, 3, 0]


def packed_calls():
    """With the depthwise algorithm, whose packed kernel is a header of 16 values and the kernel."""
    kernel = {
        "kernel_shape": np.array([3, 3, 1, 3]),
        "groups": np.int64(3),
        "algorithm": "depthwise",
    }
    product, packed, bias = PRODUCT | EPILOGUE | kernel, f32(1, 16 + 27), f32(1, 3)
    stage = STEPS | PRODUCT | RELU | kernel | {"output_size": pair(4)}
    chain = {"stages": ONE, "gate": ONE, "sums": ONE, "residual": ONE}
    chain |= {f"0.{name}": value for name, value in stage.items()}
    ragged = WINDOW | product | {"fills_spare_rows": ONE}
    return {
        "pack_kernel": Call([f32(1, 3, 3, 1, 3)], [packed], {"strides": pair(1)} | kernel),
        "packed_conv": Call([X, packed, bias, X], [X], STEPS | product),
        "packed_var_conv": Call([X_ROWS, packed, *SIZES, bias, X_ROWS], [X_ROWS], ragged),
        "conv_chain": Call([X, f32(1, 2, 3), packed, bias, X], [X, f32(1, 2, 3)], chain),
    }


@pytest.mark.parametrize(("target", "call"), packed_calls().items(), ids=packed_calls())
def test_inconsistent_packed_calls_are_refused(target, call):
    """A buffer of ones was packed by nobody, so only the good call gets as far as its header."""
    prefix = "0." * (target == "conv_chain")
    changes = [{f"{prefix}algorithm": name} for name in ("", "fastest", "direct", "winograd4")]
    changes += [{f"{prefix}kernel_shape": np.array([3, 2**30, 2**30, 3])}]
    changed = (dataclasses.replace(call, attributes=call.attributes | c) for c in changes)
    messages = assert_refused(target, [*bad_calls(call), *changed])
    assert not any("instruction set" in message for message in messages)
    if target != "pack_kernel":
        with pytest.raises(jax.errors.JaxRuntimeError, match="packed for another instruction set"):
            call.run(target)


def traced_calls(jaxpr):
    for equation in jaxpr.eqns:
        declaration = DECLARATIONS.get(equation.primitive)
        if declaration and declaration.attributes:
            params = {k: v for k, v in equation.params.items() if k != "implementation"}
            operands, results = (
                [jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in variables]
                for variables in (equation.invars, equation.outvars)
            )
            yield declaration.name, Call(operands, results, ffi_attributes(declaration, params))
        for inner in jaxprs_in_params(equation.params):
            yield from traced_calls(inner)


@pytest.fixture(scope="module")
def real_calls():
    """Where both functions call a target, the call on clips or volumes is kept."""
    first = jax.make_jaxpr(every_direction("bare"))(*example_inputs())
    second = jax.make_jaxpr(ranks.every_rank("bare"))(*ranks.example_inputs())
    third = jax.make_jaxpr(attention.every_call("bare"))(*attention.example_inputs())
    calls = [*traced_calls(first.jaxpr), *traced_calls(second.jaxpr)]
    # Of attention's, the dense call has the most operands.
    return dict([*reversed(list(traced_calls(third.jaxpr))), *calls])


TARGETS = {target.removeprefix("jaxops_") for target in _cpu.handlers()}
OTHERS = sorted(TARGETS - CALLS.keys() - packed_calls().keys() - {"score_loop"})


@pytest.mark.parametrize("target", OTHERS)
def test_every_other_target_refuses_inconsistent_buffers(target, real_calls):
    real = real_calls[target]
    for field in ("operands", "results"):
        changes = ({field: buffers} for buffers in bad_buffers(getattr(real, field)))
        assert_refused(target, (dataclasses.replace(real, **change) for change in changes))
    assert len(real.run(target)) == len(real.results)
