"""The score loop's kernel where it skips columns, and where it must not."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops import _cpu
from jaxops._graph.function import Function
from jaxops.dropin import lowering
from jaxops.primitives.score_loop import score_loop_p
from tests.support import assert_close, cpu_settings, kernel_runs, pair_settings, targets_of
from tests.whole_model.checks import in_float64, with_gradients

pytestmark = pytest.mark.usefixtures("cpu_only")

ROWS, COLUMNS = 211, 333
SETTINGS = (
    *({"instruction_set": name} for name in _cpu.info()["instruction_sets"]),
    {"workers": 7},
    {"workers": 64, "caches": [1024, 16384, 65536]},
)
ROW, COLUMN = np.ogrid[:ROWS, :COLUMNS]
WINDOW = (COLUMN <= ROW + 3) & (COLUMN >= ROW - 70)


def by_choice(q, k, v, seen, fill):
    """Two query heads share their keys."""
    scores = jnp.einsum("htd,sd->hts", q, k) / 4
    return jax.nn.softmax(jnp.where(seen, scores, fill)) @ v


def by_addition(q, k, v, seen, fill):
    return jax.nn.softmax(jnp.einsum("htd,sd->hts", q, k) / 4 + jnp.where(seen, 0, fill)) @ v


def step_of(attend):
    return lambda q, k, v, *mask: with_gradients(lambda *a: attend(*a, *mask))(q, k, v)


def drawn(rng):
    shapes = (2, ROWS, 13), (COLUMNS, 13), (COLUMNS, 21)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def check(ours, wanted, *args):
    for settings in SETTINGS:
        with cpu_settings(**settings), kernel_runs() as runs:
            assert_close(jax.device_get(ours(*args)), wanted)
        assert runs["jaxops_score_loop", "gemm"] == 1


@pytest.mark.parametrize("attend", [by_choice, by_addition])
def test_one_program_on_masks_that_do_and_do_not_empty_columns(attend, rng):
    step = step_of(attend)
    ours, plain, (q, k, v) = jax.jit(jaxops.accelerate(step)), jax.jit(step), drawn(rng)
    with_a_hole = WINDOW | ((ROW == 30) & (COLUMN == 320))
    for seen, fill in ((WINDOW, -np.inf), (with_a_hole, -1e4), (WINDOW, -12)):
        args = q, k, v, seen, np.float32(fill)
        check(ours, in_float64(step, *args), *args)

    # The guess is that the far columns are empty, and each of these proves it wrong.
    loud_key, low_row, no_number = k.copy(), q.copy(), v.copy()
    loud_key[-1], no_number[-1, 0] = [8192] + [0] * 12, np.inf
    low_row[1, 40] = [0] * 12 + [-8192]
    for args in (
        (np.round(q), loud_key, v, WINDOW, np.float32(-2048)),
        (low_row, np.c_[k[:, :12], np.ones(COLUMNS, np.float32)], v, WINDOW, np.float32(-2048)),
        (q, k, no_number, WINDOW, np.float32(-np.inf)),
        (q, k, v, WINDOW & (ROW != 40), np.float32(-1e30)),
        (q, k, v, WINDOW & (ROW != 40), np.float32(-np.inf)),
    ):
        check(lambda *a: ours(*a)[0], plain(*args)[0], *args)


def by_sample(q, k, v, bias, is_lifted=True):
    """Heads share their keys, and samples their bias."""
    rows, columns = [70, 0, 1, 130], [200, 0, 37, 3]

    def attend(q, keys):
        scores = jnp.einsum("thd,sd->hts", q.reshape(-1, 2, 13), keys[:, :13])
        n, m = scores.shape[1:]
        weights = jax.nn.softmax(scores / 4 + bias[:n, :m], where=jnp.tri(n, m, 9, bool))
        return jnp.einsum("hts,se->the", weights, keys[:, 13:]).reshape(n, -1)

    queries = jaxops.LoDTensor.from_sizes(q.swapaxes(0, 1).reshape(ROWS, -1), [rows], [ROWS])
    keys = jaxops.LoDTensor.from_sizes(jnp.hstack([k, v]), [columns], [COLUMNS])
    if is_lifted:
        return jaxops.ragged.vmap(attend)(queries, keys).data[: sum(rows)]
    return jnp.concatenate(
        [attend(*pair) for pair in zip(queries, keys, strict=True) if len(pair[0])]
    )


def test_a_ragged_loop(rng):
    args = *drawn(rng), rng.random((ROWS, COLUMNS), np.float32)
    wanted = in_float64(with_gradients(lambda *a: by_sample(*a, is_lifted=False)), *args)
    check(jax.jit(with_gradients(by_sample)), wanted, *args)


def with_a_bias(q, k, v, bias):
    return jax.nn.softmax(jnp.einsum("htd,sd->hts", q, k) * bias[0] + bias) @ v


@pytest.mark.parametrize("attend", [with_a_bias, by_sample])
def test_the_twin_is_the_same_loop(attend, rng):
    def with_twins(equation):
        is_loop = equation.primitive is score_loop_p
        return equation.replace(
            params=equation.params | {"implementation": "xla"} if is_loop else None
        )

    step, args = with_gradients(attend), [*drawn(rng), rng.random((ROWS, COLUMNS), np.float32)]
    traced = jax.make_jaxpr(jaxops.accelerate(step))(*args)
    function = Function.of(lowering.rewritten(traced.jaxpr, ["cpu"], 1).jaxpr)
    assert any(equation.primitive is score_loop_p for equation in function.equations)
    twins = Function(function.inputs, list(map(with_twins, function.equations)), function.results)
    with kernel_runs() as runs:
        found = jax.block_until_ready(jax.jit(twins.as_callable())(*traced.consts, *args))
    assert not runs["jaxops_score_loop", "gemm"]
    assert_close(found, in_float64(step, *args))


@pytest.mark.parametrize(
    ("attend", "dtype"),
    [(by_addition, "float16"), (by_choice, "bfloat16"), (by_sample, "bfloat16")],
)
def test_16_bit_matrices(attend, dtype, rng):
    is_ragged, fill = attend is by_sample, np.array(-np.inf, dtype)
    rest = [rng.random((ROWS, COLUMNS)).astype(dtype)] if is_ragged else [WINDOW, fill]
    args = [*(a.astype(dtype) for a in drawn(rng)), *rest]
    looped = functools.partial(attend, is_lifted=False) if is_ragged else attend
    wanted = in_float64(step_of(looped), *(a if a is WINDOW else np.float32(a) for a in args))
    ours = jax.jit(jaxops.accelerate(step_of(attend)))
    for settings in (*SETTINGS, *(pair_settings() if dtype == "bfloat16" else ())):
        with cpu_settings(**settings), kernel_runs() as runs:
            assert_close(jax.device_get(ours(*args)), wanted)
        assert targets_of(runs)["jaxops_score_loop"] == 1
        assert "kernel" not in settings or runs["jaxops_score_loop", "pairs"]
