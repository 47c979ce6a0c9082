"""What tests of every op share."""

import collections
import contextlib
import os
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops import _cpu
from jaxops._core import native

# Where `make test-cuda` built the emulator. With it, the CPU stands in for a GPU in every test.
EMULATED_BUILD = os.environ.get("JAXOPS_CUDA_BUILD")

# Of the largest expected magnitude. 16-bit results are rounded once; gradients a few times.
TOLERANCE = {"float64": 1e-12, "float32": 1e-5, "float16": 2e-3, "bfloat16": 1.6e-2}
TOLERANCE |= {"complex128": TOLERANCE["float64"], "complex64": TOLERANCE["float32"]}


def normal(rng, *shape, dtype=jnp.float32):
    return jnp.asarray(rng.standard_normal(shape).astype(dtype))


def assert_close(actual, expected, tolerance=None):
    """Compares pytrees, each leaf against its largest finite value. NaN must match NaN."""
    for got, want in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        limit = tolerance or TOLERANCE.get(got.dtype.name, 0)
        wide = np.complex128 if np.iscomplexobj(got) or np.iscomplexobj(want) else np.float64
        got, want = np.asarray(got, wide), np.asarray(want, wide)
        scale = np.abs(want[np.isfinite(want)]).max(initial=0)
        np.testing.assert_allclose(got, want, rtol=0, atol=limit * scale, strict=True)


def targets(function, *args, platform=None):
    """Counts our custom calls, and XLA's convolutions, in the lowered function."""
    platforms = (platform or "cuda",) if platform or EMULATED_BUILD else None
    text = jax.jit(function).trace(*args).lower(lowering_platforms=platforms).as_text()
    found = re.findall(r"custom_call @(jaxops_\w+)|stablehlo\.(convolution)", text)
    return collections.Counter(ours or theirs for ours, theirs in found)


def on_cpu():
    """Whether computations run on the CPU by default."""
    device = jax.config.jax_default_device
    return (
        getattr(device, "platform", device) or jax.default_backend()
    ) == "cpu" and not EMULATED_BUILD


def skip_unless_cpu():
    if not on_cpu():
        pytest.skip("concerns the CPU kernels; run it with JAX_PLATFORMS=cpu")


needs_real_calls = pytest.mark.skipif(
    bool(EMULATED_BUILD), reason="an emulated kernel is a callback, which cannot be exported"
)


def assert_sizes_refused(run, message):
    """For traced sizes that break a bound. A CPU kernel raises, and a GPU's gives NaN."""
    if not on_cpu():
        assert np.isnan(run()).all()
        return
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match=message):
        jax.block_until_ready(run())


@contextlib.contextmanager
def enabled():
    jaxops.enable(keep_memory=False)
    try:
        yield
    finally:
        jaxops.disable()


@contextlib.contextmanager
def cpu_settings(**settings):
    """Forces an `instruction_set`, a `kernel` or simulated `workers` and `caches`.

    The kernels read these as they run, so a compiled function follows them without a new
    compilation. Wait for its results inside the block. On a GPU, forcing skips the test.
    """
    if any(settings.values()):
        skip_unless_cpu()
    _cpu.configure(poison=True, **settings)
    try:
        yield
    finally:
        _cpu.configure(poison=True)


def pair_settings():
    """For each instruction set that multiplies bfloat16 in pairs, or has a stand-in for that."""
    found = []
    for name in _cpu.info()["instruction_sets"]:
        settings, x = (
            {"instruction_set": name, "kernel": "pairs"},
            jnp.ones((1, 8, 8), jnp.bfloat16),
        )
        with cpu_settings(**settings):
            (step,) = jaxops.explain(jaxops.conv, x, x)
        may_lack = name.startswith("neon") or name == "avx512"
        assert step.kernel == "pairs" or (may_lack and "JAXOPS_TEST_PAIRS" not in os.environ)
        found += [settings] * (step.kernel == "pairs")
    return found


def targets_of(runs):
    """The calls of `kernel_runs`, whichever kernel this CPU prefers."""
    return collections.Counter(target for target, _ in collections.Counter(runs).elements())


@contextlib.contextmanager
def kernel_runs(on_gpu_too=False):
    """Yields a Counter of native calls by (target, kernel), filled in when the block ends.

    Wait for results inside the block. On a GPU this skips the test, unless `on_gpu_too`.
    """
    if not on_gpu_too:
        skip_unless_cpu()
    module = _cpu if on_cpu() else native.BACKENDS["cuda"].module
    before, runs = collections.Counter(module.runs()), collections.Counter()
    yield runs
    runs.update(collections.Counter(module.runs()) - before)
