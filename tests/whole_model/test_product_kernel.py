"""The batched product's kernel alone, on each instruction set, against float64 NumPy."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxops import _cpu
from jaxops._core.parameters import ProductLabels
from jaxops._framework.factory import call
from jaxops.primitives.matmul import matmul_p
from tests.support import cpu_settings, kernel_runs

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
        return [call(matmul_p, *two, labels=labels, implementation=how) for two, labels in pairs]

    def compare(results):
        for found, (a, b), (left, right, result) in zip(results, operands, all_labels, strict=True):
            wanted = np.einsum(a.astype(float), left, b.astype(float), right, result, optimize=True)
            spread = max(np.abs(wanted).max(initial=0), 1)
            atol = spread * (1e-13 if dtype == np.float64 else 2e-6)
            assert found.dtype == dtype
            np.testing.assert_allclose(found.astype(float), wanted, jnp.finfo(dtype).eps / 2, atol)

    with jax.enable_x64(dtype == np.float64):
        run = jax.jit(products, static_argnums=1)
        for settings in SETTINGS:
            with cpu_settings(**settings), kernel_runs() as runs:
                results = jax.device_get(run(operands, "native"))
            assert runs == {("jaxops_matmul", "gemm"): len(all_labels)}
            compare(results)
        compare(jax.device_get(run(operands, "xla")))


@pytest.mark.parametrize(
    "sizes", [(1, 1, 1), (3, 200, 300), (197, 24, 65), (50, 80, 600), (130, 1, 70), (7, 5, 0)]
)
def test_each_transpose(sizes, rng):
    check([ProductLabels(*order) for order in ORDERS], sizes, np.float32, rng)


@pytest.mark.parametrize("dtype", [np.float64, jnp.bfloat16, np.float16])
def test_each_stored_type(dtype, rng):
    check([ProductLabels(*order) for order in ORDERS], (53, 43, 530), dtype, rng)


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
