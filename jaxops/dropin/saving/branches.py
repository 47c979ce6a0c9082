"""Finds Python code that branches on a symbolic size, of which a file would keep only one side.

JAX refuses to say whether `h > 8`, but it answers `h == 8` and `h % 2 == 1` with False. So each
such question is recorded, and the saved graph is tried against the model at sizes where it is true.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._core import formulas
from jaxops._jax.core import ShapedArray
from jaxops.dropin.freezing.arguments import inputs_among, is_static
from jaxops.dropin.freezing.program import ModelTrace
from jaxops.dropin.saving.sizes import Questions, size_at

Tracing = Callable[[Sequence[Any]], tuple[ModelTrace, Any]]

_DRAWS, _LARGEST_SIZE, _TRIES = 50_000, 2048, 4
_TOLERANCE = 1e-2  # of the largest value; the two may round in different places


def _at(kind: Any, point: Mapping[str, int]) -> Any:
    if is_static(kind):
        return kind
    shape = [size_at(size, point) for size in kind.shape]
    return ShapedArray(shape, kind.dtype, weak_type=kind.weak_type)


def _example(kind: Any, rng: np.random.Generator) -> Any:
    if jnp.issubdtype(kind.dtype, jax.dtypes.prng_key):
        return jnp.broadcast_to(jax.random.key(0), kind.shape)
    # Integers are 0 or 1, which suits tokens, masks and lengths.
    return rng.uniform(0.1, 2, kind.shape).astype(kind.dtype)


def _agree(traces: Sequence[tuple[ModelTrace, Any]], kinds: Sequence[Any]) -> bool:
    def results(trace: ModelTrace) -> list[np.ndarray]:
        found = jax.jit(trace.as_callable())(*trace.arrays(), *inputs)
        is_key = [jnp.issubdtype(y.dtype, jax.dtypes.prng_key) for y in found]
        return [
            np.asarray(y, complex) for y, skipped in zip(found, is_key, strict=True) if not skipped
        ]

    def are_close(a: np.ndarray, b: np.ndarray) -> bool:
        limit = _TOLERANCE * np.abs(a[np.isfinite(a)]).max(initial=0)
        return a.shape == b.shape and np.allclose(a, b, 0, limit, equal_nan=True)

    rng = np.random.default_rng(0)
    inputs = [_example(kind, rng) for kind in inputs_among(kinds)]
    (first, structure), (second, other) = traces
    return structure == other and all(map(are_close, results(first), results(second)))


def check(
    questions: Questions,
    facts: Mapping[str, Any],
    kinds: Sequence[Any],
    model: Tracing,
    saved: Tracing,
) -> None:
    """`facts` are the signature's."""
    rng = np.random.default_rng(0)
    draws = {name: (_LARGEST_SIZE ** rng.random(_DRAWS)).astype(int) for name in facts["symbols"]}
    # Small sizes are quick to try, but on an axis of 1 or 2, two sides of a branch may agree.
    cost = np.sum([np.log(sides) + 8 * (sides < 3) for sides in draws.values()], 0)
    tried: list[dict[str, int]] = []
    for question, place in questions.items():
        if any(formulas.evaluate(question, point) for point in tried):
            continue
        with np.errstate(all="ignore"):
            holds = [formulas.evaluate(each, draws) for each in (question, *facts["constraints"])]
        found = np.flatnonzero(np.all(holds, 0))
        found = found[np.argsort(cost[found])]
        # The later tries are for a model that cannot run on the smallest.
        tries = np.geomspace(1, len(found) / 2 + 1, _TRIES if len(found) else 0, dtype=int) - 1
        for draw in found[tries]:
            point = {name: int(sides[draw]) for name, sides in draws.items()}
            concrete = [_at(kind, point) for kind in kinds]
            try:
                expected = model(concrete)
            except Exception:
                continue
            if not _agree([expected, saved(concrete)], concrete):
                raise TypeError(
                    f"save: {place} asks whether {question}, and computes something else where "
                    f"that holds, as at {point}. A file has one graph, so remove the "
                    "branch, exclude those sizes with symbolic_shape's constraints, or fix them."
                )
            tried.append(point)
            break
