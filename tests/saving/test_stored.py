"""Files that earlier releases saved give the results of plain JAX, on our kernels."""

from pathlib import Path

import jax
import numpy as np
import pytest

import jaxops
from tests.freezing.support import counted
from tests.saving import stored
from tests.support import assert_close

pytestmark = pytest.mark.as_shipped


def load(name):
    return jaxops.load(Path(stored.__file__).parent / f"{name}.jaxops")


def test_dense():
    (x,) = stored.images((3, 21, 14))
    found, calls = counted(load("dense_1"), x, "double")
    assert_close(found, jax.jit(stored.dense_model(), static_argnums=1)(x, "double"))
    assert calls["packed_conv"] >= 2


def test_ragged():
    samples = stored.images((9, 12), (3, 5), (9, 12 - 5))
    (pixels, vectors), calls = counted(load("ragged_1"), stored.packed(samples))
    expected = list(map(jax.jit(stored.sample_model()), samples))
    assert_close(list(zip(pixels.to_list(), np.asarray(vectors), strict=True)), expected)
    assert calls["packed_var_conv"] == 3


def test_our_own_ops():
    (x,) = stored.images((2, 8, 8))
    found, calls = counted(load("ops_1"), x)
    assert_close(found, jax.jit(stored.ops_model({"implementation": "xla"}))(x))
    assert {"packed_conv", "lrn", "layer_norm", "attention"} <= set(calls)
