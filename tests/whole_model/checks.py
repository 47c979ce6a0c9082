"""Compares a function under `accelerate` with the same one in plain JAX."""

import collections
import math
import re

import jax
import numpy as np

import jaxops
from tests.support import kernel_runs


def with_gradients(function):
    def both(*args):
        y, pullback = jax.vjp(function, *args)
        cotangents = jax.tree.map(
            lambda a: np.random.default_rng(1).standard_normal(a.shape).astype(a.dtype), y
        )
        return y, pullback(cotangents)

    return both


def in_float64(function, *args):
    with jax.enable_x64():
        wide = jax.tree.map(lambda a: np.asarray(a, float) if a.dtype == "float32" else a, args)
        # A reference need not be fast, and compiling it is most of a test's time.
        quickly = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}
        return jax.device_get(jax.jit(function, compiler_options=quickly)(*wide))


def assert_same(found, expected, tolerance=2e-5):
    """A gradient that should be zero, as a bias's before a norm, is judged by the others' size."""
    found, expected = jax.tree.leaves(found), jax.tree.leaves(expected)
    sizes = [float(np.abs(np.asarray(a, float)).max()) for a in expected]
    for got, want, size in zip(found, expected, sizes, strict=True):
        limit = tolerance * max(size, max(sizes) / 10)
        np.testing.assert_allclose(np.asarray(got, float), want, rtol=0, atol=limit)


def run(function, *args):
    """The results, the calls by target, and the size of each array that XLA was left to sum."""
    lowered = jax.jit(function).lower(*args)
    with kernel_runs() as runs:
        results = jax.block_until_ready(lowered.compile()(*args))
    calls = collections.Counter()
    for (target, _), count in runs.items():
        calls[target.removeprefix("jaxops_")] += count
    sums = re.findall(r"applies stablehlo.add .*? \(tensor<([\dx]+)xf32>", lowered.as_text())
    return results, calls, [math.prod(map(int, shape.split("x"))) for shape in sums]


def check(function, *args):
    """Values and gradients against float64. Gives the calls, and the largest sum left to XLA."""
    both = with_gradients(function)
    results, calls, sums = run(jaxops.accelerate(both), *args)
    assert_same(results, in_float64(both, *args))
    return calls, max(sums, default=0)
