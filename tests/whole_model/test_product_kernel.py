"""The batched product's kernel alone, on each instruction set, against float64 NumPy."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxops import _cpu
from jaxops._core.parameters import NO_CASTS, Casts, ProductLabels
from jaxops._framework.factory import call
from jaxops.primitives.matmul import matmul_p
from tests.support import cpu_settings, kernel_runs, pair_settings, targets_of

ORDERS = list(itertools.product([(0, 2), (2, 0)], [(2, 1), (1, 2)], [(0, 1), (1, 0)]))
SETTINGS = (
    *({"instruction_set": name} for name in _cpu.info()["instruction_sets"]),
    {"workers": 7},
    {"workers": 64, "caches": [1024, 16384, 65536]},
)


def check(all_labels, sizes, dtype, rng, draw=None):
    """`sizes` is by label. The error may be a float32 sum's, and one rounding to `dtype`."""
    draw = draw or rng.standard_normal
    operands = [
        [draw([sizes[i] for i in own]).astype(dtype) for own in labels[:2]] for labels in all_labels
    ]

    def products(operands, how):
        pairs = zip(operands, all_labels, strict=True)
        return [
            call(matmul_p, *two, labels=labels, casts=NO_CASTS, implementation=how)
            for two, labels in pairs
        ]

    def compare(results):
        for found, (a, b), (left, right, result) in zip(results, operands, all_labels, strict=True):
            wanted = np.einsum(a.astype(float), left, b.astype(float), right, result, optimize=True)
            spread = max(np.abs(wanted).max(initial=0), 1)
            atol = spread * (1e-13 if dtype == np.float64 else 2e-6)
            assert found.dtype == dtype
            np.testing.assert_allclose(found.astype(float), wanted, jnp.finfo(dtype).eps / 2, atol)

    with jax.enable_x64(dtype == np.float64):
        run = jax.jit(products, static_argnums=1)
        for settings in (*SETTINGS, *(pair_settings() if dtype == jnp.bfloat16 else ())):
            with cpu_settings(**settings), kernel_runs() as runs:
                results = jax.device_get(run(operands, "native"))
            assert targets_of(runs) == {"jaxops_matmul": len(all_labels)}
            assert "kernel" not in settings or set(runs) == {("jaxops_matmul", "pairs")}
            compare(results)
        compare(jax.device_get(run(operands, "xla")))


@pytest.mark.parametrize(
    "sizes", [(1, 1, 1), (3, 200, 300), (197, 24, 65), (50, 80, 600), (130, 1, 70), (7, 5, 0)]
)
def test_each_transpose(sizes, rng):
    check([ProductLabels(*order) for order in ORDERS], sizes, np.float32, rng)


@pytest.mark.parametrize("dtype", [np.float64, jnp.bfloat16, np.float16])
def test_each_stored_type(dtype, rng):
    check([ProductLabels(*order) for order in ORDERS], (53, 43, 1061), dtype, rng)


def test_batch_axes_lie_anywhere_or_are_missing(rng):
    labels = [
        ProductLabels((3, 0, 4, 2), (3, 1, 4, 2), (3, 4, 0, 1)),
        ProductLabels((3, 4, 0, 2), (2, 3, 4, 1), (3, 0, 4, 1)),
        ProductLabels((4, 2, 3, 0), (2, 4, 1), (1, 3, 4, 0)),
    ]
    check(labels, (19, 33, 20, 2, 3), np.float32, rng)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_a_long_sum_keeps_its_digits(dtype, rng):
    labels = [ProductLabels((2, 0), (2, 1), (0, 1))]
    for sizes in ((5, 9, 100_000), (2, 144, 30_000)):
        check(labels, sizes, dtype, rng, lambda shape: 1.1 + rng.random(shape) / 100)


@pytest.mark.parametrize(
    ("left", "right", "casts"),
    [
        ("bfloat16", "float32", Casts("bfloat16", "float32")),
        ("float32", "float32", Casts("bfloat16", "bfloat16")),
        ("float32", "float16", Casts("float16", "float32")),
        ("float32", "bfloat16", Casts("", "float32")),
    ],
)
def test_casts_inside_the_kernel(left, right, casts, rng):
    a, b = rng.standard_normal((2, 45, 45)).astype(np.float32)
    a, b = a.astype(left), b.astype(right)
    orders = [ProductLabels(*order) for order in ORDERS]

    def products(a, b, how):
        return [call(matmul_p, a, b, labels=o, casts=casts, implementation=how) for o in orders]

    run, rounded = (
        jax.jit(products, static_argnums=2),
        [x.astype(casts.rounded or x.dtype) for x in (a, b)],
    )
    for how, settings in (("xla", {}), ("native", {}), *(("native", s) for s in pair_settings())):
        with cpu_settings(**settings):
            results = jax.device_get(run(a, b, how))
        for found, (i, j, k) in zip(results, orders, strict=True):
            wanted = np.einsum(np.float64(rounded[0]), i, np.float64(rounded[1]), j, k)
            assert found.dtype == casts.result
            np.testing.assert_allclose(
                np.float64(found), wanted, float(jnp.finfo(found.dtype).eps) / 2, 3e-5
            )


def test_pairs_flush_subnormal_factors():
    small, large = (np.full((8, 8), value, jnp.bfloat16) for value in (2.0**-130, 2.0**100))
    multiply = jax.jit(
        lambda a, b: call(
            matmul_p,
            a,
            b,
            labels=ProductLabels(*ORDERS[0]),
            casts=NO_CASTS,
            implementation="native",
        )
    )
    for settings in pair_settings():
        with cpu_settings(**settings):
            assert not np.any(multiply(small, large)) and np.all(multiply(large, 1 / large) == 8)
