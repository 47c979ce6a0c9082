"""The twin of a fused loop."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._core import pixels
from jaxops._core.programs import REDUCTIONS, ROUGH, FusedLoop, Operation, Program


def _row_max(a: jax.Array) -> jax.Array:
    """XLA's own can lose a NaN."""
    return jnp.where(jnp.isnan(a).any(-1, keepdims=True), jnp.nan, a.max(-1, keepdims=True))


_FUNCTIONS: dict[Operation, Callable[..., jax.Array]] = {
    Operation.ADD: jnp.add,
    Operation.SUBTRACT: jnp.subtract,
    Operation.MULTIPLY: jnp.multiply,
    Operation.DIVIDE: jnp.divide,
    Operation.MULTIPLY_ADD: lambda a, b, c: a * b + c,
    Operation.MAXIMUM: jnp.maximum,
    Operation.MINIMUM: jnp.minimum,
    Operation.LESS: jnp.less,
    Operation.LESS_EQUAL: jnp.less_equal,
    Operation.EQUAL: jnp.equal,
    Operation.NOT_EQUAL: jnp.not_equal,
    Operation.WHERE: jnp.where,
    Operation.NEGATIVE: jnp.negative,
    Operation.ABS: jnp.abs,
    Operation.SQRT: jnp.sqrt,
    Operation.EXP: jnp.exp,
    Operation.EXPM1: jnp.expm1,
    Operation.LOG: jnp.log,
    Operation.LOG1P: jnp.log1p,
    Operation.TANH: jnp.tanh,
    Operation.LOGISTIC: jax.lax.logistic,
    Operation.ERF: jax.lax.erf,
    Operation.ERFC: jax.lax.erfc,
    Operation.WHERE_LESS: lambda a, b, c, d: jnp.where(a < b, c, d),
    Operation.ROW_SUM: lambda a: a.sum(-1, keepdims=True),
    Operation.ROW_MAX: _row_max,
    Operation.ROUND_TO_BFLOAT16: lambda a: a.astype(jnp.bfloat16),
    Operation.ROUND_TO_FLOAT16: lambda a: a.astype(jnp.float16),
}
_FUNCTIONS |= {rough: _FUNCTIONS[exact] for exact, rough in ROUGH.items()}


def run_program(
    program: Program,
    operands: Sequence[jax.Array],
    shape: tuple[int, ...],
    results: Sequence[tuple[int, int]],
    real: jax.Array | bool = True,
) -> list[jax.Array]:
    """The outputs, summed along the columns where `results` has one, but not yet along the rows.

    Only the `real` values count, and the outputs are 0 at the others.
    """
    constants = np.array(program.constants, np.int32).view(np.float32)
    values = [
        jnp.broadcast_to(value.astype(jnp.float32), shape) for value in (*operands, *constants)
    ]
    reduced = {}
    for operation, inputs in program.steps:
        given = [values[i] for i in inputs]
        if operation in REDUCTIONS:
            given = [jnp.where(real, given[0], 0 if operation == Operation.ROW_SUM else -jnp.inf)]
        value = _FUNCTIONS[operation](*given).astype(jnp.float32)
        if operation in REDUCTIONS:
            reduced[len(values)] = jnp.where(jnp.broadcast_to(real, shape)[..., :1], value, 0)
        values.append(jnp.broadcast_to(value, shape))

    def output(value: int, kept: tuple[int, int]) -> jax.Array:
        if value in reduced and kept == (shape[-2], 1):
            return reduced[value]
        y = jnp.where(real, values[value], 0)
        return y.sum(-1, keepdims=True) if kept[1] == 1 else y

    return list(map(output, program.outputs, results))


def _outputs(operands: Sequence[jax.Array], loop: FusedLoop) -> list[jax.Array]:
    return run_program(loop.program, operands, (max(map(len, operands)), *loop.size), loop.results)


def _results(operands: Sequence[jax.Array], loop: FusedLoop) -> list[jax.Array]:
    if loop.ragged:
        *arrays, areas = operands
        image = pixels.locate([areas], loop.size[0]).image
        outputs = _outputs([a if len(a) == 1 else a[image, 0][None] for a in arrays], loop)
    else:
        outputs = _outputs(operands, loop)

    def sum_rows(y: jax.Array) -> jax.Array:
        if loop.ragged:
            return jax.ops.segment_sum(y[0], image, len(areas) + 1)[:, None]
        return y.sum(1, keepdims=True)

    pairs = zip(outputs, loop.results, strict=True)
    return [sum_rows(y) if rows == 1 else y for y, (rows, _) in pairs]


def forward(*operands: jax.Array, loop: FusedLoop) -> list[jax.Array]:
    aliases = dict(loop.aliases)
    whole = [x.reshape(-1, *loop.size) if i in aliases else x for i, x in enumerate(operands)]
    results = _results(whole, loop)
    for operand, result in loop.aliases:
        results[result] = results[result].reshape(operands[operand].shape)
    return [y.astype(dtype) for y, dtype in zip(results, loop.result_types, strict=True)]
