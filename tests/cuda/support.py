"""What the CUDA tests share."""

import collections
import os

import jax
import jax.numpy as jnp
import numpy as np

from tests import cases
from tests.support import TOLERANCE, assert_close

ON_GPU = bool(os.environ.get("JAXOPS_GPU"))
TYPES = ["float32", "float64", "bfloat16", "float16"]


def check(device, case, dtype="float32", precision="highest"):
    """Compares a case with the float64 oracle. Gives the CUDA kernels that ran, by target."""
    problem = case.problem(jnp.dtype(dtype))
    multiplies = isinstance(case, cases.Conv | cases.VarConv)
    step = case.step("native", **({"precision": precision} if multiplies else {}))
    before = collections.Counter(device.runs())
    with jax.enable_x64(dtype == "float64"):
        found = jax.tree.map(np.asarray, jax.jit(step)(*problem.arguments))
    # TF32 has float16's ten bits of fraction.
    tf32 = dtype == "float32" and precision != "highest"
    assert found[0].dtype == jnp.dtype(dtype)
    assert_close(found, (problem.y, problem.gradients), TOLERANCE["float16" if tf32 else dtype])
    runs = collections.Counter(device.runs()) - before
    assert runs or problem.y.size == 0
    return {target.removeprefix("jaxops_"): kernel for target, kernel in runs}
