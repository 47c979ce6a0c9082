"""The fused loop's kernel alone, on each instruction set, against float64 NumPy."""

import jax
import numpy as np
import pytest
import scipy.special

from jaxops import _cpu
from jaxops._core.programs import REDUCTIONS, FusedLoop, Operation, Program
from jaxops._framework.factory import call
from jaxops.primitives.fused_loop import fused_loop_p
from tests.support import cpu_settings, kernel_runs

ORACLES = {
    Operation.ADD: (2, np.add),
    Operation.SUBTRACT: (2, np.subtract),
    Operation.MULTIPLY: (2, np.multiply),
    Operation.DIVIDE: (2, np.divide),
    Operation.MULTIPLY_ADD: (3, lambda a, b, c: a * b + c),
    Operation.MAXIMUM: (2, np.maximum),
    Operation.MINIMUM: (2, np.minimum),
    Operation.LESS: (2, np.less),
    Operation.LESS_EQUAL: (2, np.less_equal),
    Operation.EQUAL: (2, np.equal),
    Operation.NOT_EQUAL: (2, np.not_equal),
    Operation.WHERE: (3, np.where),
    Operation.NEGATIVE: (1, np.negative),
    Operation.ABS: (1, np.abs),
    Operation.SQRT: (1, np.sqrt),
    Operation.EXP: (1, np.exp),
    Operation.EXPM1: (1, np.expm1),
    Operation.LOG: (1, np.log),
    Operation.LOG1P: (1, np.log1p),
    Operation.TANH: (1, np.tanh),
    Operation.LOGISTIC: (1, scipy.special.expit),
    Operation.ERF: (1, scipy.special.erf),
    Operation.ERFC: (1, scipy.special.erfc),
    Operation.WHERE_LESS: (4, lambda a, b, c, d: np.where(a < b, c, d)),
}
SPECIAL = [0, 1, -1, 1e-30, -1e-8, 88.5, 88.8, -87, -200, 1e15, -1e15, np.inf, -np.inf, np.nan]


def on_every_kernel(loop, operands):
    """The twin's results, then those of each instruction set and of many workers."""
    twin, native = (
        jax.jit(
            lambda *a, how=how: jax.tree.leaves(
                call(fused_loop_p, *a, loop=loop, implementation=how)
            )
        )
        for how in ("xla", "native")
    )
    yield jax.device_get(twin(*operands))
    choices = [{"instruction_set": name} for name in _cpu.info()["instruction_sets"]]
    for settings in (*choices, {"workers": 7}):
        with cpu_settings(**settings), kernel_runs() as runs:
            results = jax.device_get(native(*operands))
        assert runs == {("jaxops_fused_loop", "vector"): 1}
        yield results


@np.errstate(all="ignore")
def test_each_operation_on_every_kind_of_value(rng):
    assert {*ORACLES, *REDUCTIONS} == set(Operation)
    wide = rng.standard_normal(4000) * 10.0 ** rng.uniform(-4, 1.5, 4000)
    pairs = np.meshgrid(SPECIAL, SPECIAL)
    columns = [np.concatenate([rng.permutation(wide), pairs[i % 2].ravel()]) for i in range(4)]
    operands = [column.astype(np.float32)[None, None] for column in columns]
    operands[2] = np.abs(operands[2]) * np.sign(operands[0] * operands[1])  # so no sum cancels
    steps = tuple((operation, tuple(range(ORACLES[operation][0]))) for operation in ORACLES)
    program, size = Program((), steps, tuple(range(4, 4 + len(steps)))), operands[0].shape[1:]
    for results in on_every_kernel(
        FusedLoop(program, size, (False,) * 4, (size,) * len(steps)), operands
    ):
        for operation, found in zip(ORACLES, results, strict=True):
            count, oracle = ORACLES[operation]
            expected = oracle(*(a.astype(float) for a in operands[:count])).astype(np.float32)
            # Squaring erfc's argument costs a digit in its tail.
            limit = 1e-5 if operation is Operation.ERFC else 1e-6
            np.testing.assert_allclose(found, expected, limit, 1e-37, err_msg=operation.name)


@pytest.mark.parametrize(
    "shape",
    [(1, 1, 5), (3, 37, 1), (2, 301, 7), (5, 9, 700), (1, 3, 9001), (1, 200_000, 3), (40, 2, 16)],
)
def test_each_way_to_broadcast_and_to_sum(shape, rng):
    slices, rows, columns = shape
    forms = (rows, columns), (1, columns), (rows, 1), (1, 1)
    shared = False, slices > 1, False, False
    # Near-constant values, whose long sums lose digits if they are added one by one.
    operands = [
        (1.1 + rng.standard_normal((1 if alone else slices, *form)) / 100).astype(np.float32)
        for form, alone in zip(forms, shared, strict=True)
    ]
    steps = (
        (Operation.MULTIPLY_ADD, (0, 1, 2)),
        (Operation.MULTIPLY, (5, 3)),
        (Operation.ADD, (0, 4)),
    )
    program = Program((int(np.float32(2).view(np.int32)),), steps, (6, 6, 6, 6, 7, 0))
    loop = FusedLoop(program, shape[1:], shared, (*forms, forms[0], forms[1]), aliases=((0, 0),))
    x, a, b, c = (operand.astype(float) for operand in operands)
    y = (x * a + b) * c
    sums = (y.sum(axes, keepdims=True) for axes in ((), 1, 2, (1, 2)))
    expected = *sums, x + 2, x.sum(1, keepdims=True)
    for results in on_every_kernel(loop, operands):
        for found, wanted in zip(results, expected, strict=True):
            np.testing.assert_allclose(found, wanted, 2e-6)


@pytest.mark.parametrize(
    ("areas", "spare", "columns"),
    [([3], 0, 1), ([0, 9000, 0, 0, 1, 2500, 0], 700, 7), ([5] * 400, 0, 40), ([0, 40, 7], 1, 4096)],
)
def test_a_ragged_loop_spreads_and_sums_by_image(areas, spare, columns, rng):
    lengths, rows = [*areas, spare], sum(areas) + spare
    shapes = (1, rows, columns), (len(lengths), 1, columns), (1, rows, 1), (1, 1, columns)
    operands = [(1.1 + rng.standard_normal(shape) / 100).astype(np.float32) for shape in shapes]
    steps = (Operation.MULTIPLY_ADD, (0, 1, 2)), (Operation.MULTIPLY, (4, 3))
    forms = (rows, columns), (1, columns), (rows, 1), (1, 1)
    program, shared = Program((), steps, (5,) * 4), (True, False, True, True)
    loop = FusedLoop(program, forms[0], shared, forms, aliases=((0, 0),), ragged=True)
    x, a, b, c = (operand.astype(float) for operand in operands)
    y = (x * np.repeat(a[:, 0], lengths, 0) + b) * c
    sums = np.stack([part.sum(1) for part in np.split(y, np.cumsum(areas), 1)])
    expected = y, sums, y.sum(2, keepdims=True), sums.sum(2, keepdims=True)
    for i, results in enumerate(on_every_kernel(loop, [*operands, np.int32(areas)])):
        for found, wanted in zip(results, expected, strict=True):
            # The first is the twin's, which adds an image's rows one by one.
            np.testing.assert_allclose(found, wanted, 2e-6 if i else 1e-5, strict=False)
    for bad in (-1, rows + 1):
        with pytest.raises(jax.errors.JaxRuntimeError, match=f"has {bad} pixels"):
            list(on_every_kernel(loop, [*operands, np.int32([bad, *areas[1:]])]))
