"""The fused loop's kernel alone, on each instruction set, against float64 NumPy."""

import jax
import numpy as np
import pytest
import scipy.special

from jaxops import _cpu
from jaxops._core.programs import REDUCTIONS, ROUGH, ROUNDINGS, FusedLoop, Operation, Program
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
    assert {*ORACLES, *REDUCTIONS, *ROUNDINGS.values(), *ROUGH.values()} == set(Operation)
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


@pytest.mark.parametrize("shape", [(1, 3, 1), (2, 301, 7), (3, 50, 96), (1, 9, 197), (1, 3, 4096)])
def test_rows_are_reduced_and_used_in_one_pass(shape, rng):
    """A softmax, times a function of each row's own value."""
    x = rng.standard_normal(shape).astype(np.float32) - 5
    x[0, 0, -1], x[0, 1] = np.nan, -np.inf
    scale = rng.random((*shape[:2], 1), np.float32)
    steps = (
        (Operation.ROW_MAX, (0,)),
        (Operation.SUBTRACT, (0, 2)),
        (Operation.EXP, (3,)),
        (Operation.ROW_SUM, (4,)),
        (Operation.TANH, (1,)),
        (Operation.DIVIDE, (6, 5)),
        (Operation.ROW_MAX, (7,)),
        (Operation.MULTIPLY, (4, 7)),
    )
    forms = shape[1:], *[(shape[1], 1)] * 4
    loop = FusedLoop(Program((), steps, (9, 2, 5, 8, 7)), shape[1:], (False, False), forms)
    with np.errstate(invalid="ignore"):
        largest = x.max(2, keepdims=True).astype(float)
        total = np.exp(x - largest).sum(2, keepdims=True)
        factor = np.tanh(scale.astype(float)) / total
        expected = np.exp(x - largest) * factor, largest, total, factor, factor * shape[2]
    for results in on_every_kernel(loop, [x, scale]):
        for found, wanted in zip(results, expected, strict=True):
            np.testing.assert_allclose(found, wanted, 3e-6, strict=False)


@pytest.mark.parametrize("seed", range(4))
def test_random_chains_of_exact_steps(seed):
    """Each cheap step with each of its inputs in registers, on whole and partial tiles."""
    rng = np.random.default_rng(seed)
    slices, rows, columns = 2, int(rng.integers(50, 200)), int(rng.choice([5, 24, 64, 130]))
    forms = (rows, columns), (rows, columns), (1, columns), (rows, 1), (1, 1)
    operands = [rng.integers(-2, 3, (slices, *form)).astype(np.float32) for form in forms]
    values = [np.broadcast_to(a.astype(float), (slices, rows, columns)) for a in operands]
    exact = [op for op in ORACLES if op not in (Operation.DIVIDE, *range(Operation.SQRT, 23))]
    steps = []
    while len(steps) < 120:
        operation = exact[rng.integers(len(exact))]
        count, oracle = ORACLES[operation]
        inputs = rng.integers(len(values), size=count)
        inputs[rng.integers(count)] = len(values) - 1 if rng.random() < 0.8 else 0
        if abs(value := oracle(*(values[i] for i in inputs)).astype(float)).max() < 100:
            steps.append((operation, tuple(map(int, inputs))))
            values.append(value)
    outputs = (*map(int, rng.integers(len(values), size=19)), len(values) - 1)
    kept = forms * 4
    operands[0] = operands[0].reshape(rows, -1)
    program = Program((), tuple(steps), outputs)
    loop = FusedLoop(program, forms[0], (False,) * 5, kept, ((0, 0),), slices=slices)
    for results in on_every_kernel(loop, operands):
        for found, output, form in zip(results, outputs, kept, strict=True):
            wanted = values[output].sum(tuple(1 + i for i in (0, 1) if form[i] == 1))
            np.testing.assert_array_equal(found.ravel(), wanted.ravel())


def test_rough_functions_err_far_less_than_bfloat16_rounds():
    x = np.arange(1 << 16, dtype=np.uint16).view("bfloat16")[None, None]
    program = Program((), tuple((rough, (0,)) for rough in ROUGH.values()), (1, 2, 3, 4))
    for results in on_every_kernel(
        FusedLoop(program, x.shape[1:], (False,), (x.shape[1:],) * 4), [x]
    ):
        for exact, found in zip(ROUGH, results, strict=True):
            with np.errstate(all="ignore"):
                expected = ORACLES[exact][1](x.astype(float)).astype(np.float32)
            np.testing.assert_allclose(found, expected, 2**-8 / 8, 1e-37, err_msg=exact.name)
            assert found[0, 0, 0] == expected[0, 0, 0]
            assert exact is Operation.EXP or np.nanmax(np.abs(found[x >= 0])) <= 1


@pytest.mark.parametrize("dtype", ROUNDINGS)
@np.errstate(all="ignore")
def test_rounding_and_storing_give_numpys_bits(dtype, rng):
    """On every 16-bit value, the ties between them, and their neighbours."""
    every = np.arange(1 << 16, dtype=np.uint16).view(dtype)[:-3]
    half = 1 << (15 if dtype == "bfloat16" else 12)
    nudges = np.uint32([[half - 1], [half], [half + 1]])
    x = (every.astype(np.float32).view(np.uint32) + nudges).view(np.float32)[None]
    program, size = Program((), ((ROUNDINGS[dtype], (0,)),), (2, 0, 1)), x.shape[1:]
    loop = FusedLoop(program, size, (False,) * 2, (size,) * 3, types=("float32", dtype, "float32"))
    narrow = np.broadcast_to(every, x.shape)
    for results in on_every_kernel(loop, [x, narrow]):
        for found, expected in zip(
            results, (x.astype(dtype), x.astype(dtype), narrow), strict=True
        ):
            np.testing.assert_array_equal(np.float32(found), np.float32(expected))
