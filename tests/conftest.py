import collections
import contextlib
import gc
import hashlib
import os
import re

import jax
import jaxlib
import numpy as np
import pytest
from jax._src import compiler

from jaxops.dropin import cost_model
from tests.cuda.as_gpu import emulated_gpu
from tests.support import EMULATED_BUILD, cpu_settings, on_cpu, skip_unless_cpu

# Test processes share a GPU, so none may take most of its memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

# Tracing makes millions of objects, and collecting at the default rate takes a tenth of the time.
gc.set_threshold(100_000)


def pytest_addoption(parser):
    parser.addoption("--sample", type=int, help="run each test on at most this many parameters")
    parser.addoption("--whole", action="store_true", help="run `sampled` tests on all parameters")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """The sample is the same in every run, and differs between tests and versions of JAX."""

    def most(item):
        marker = not config.getoption("whole") and item.get_closest_marker("sampled")
        return config.getoption("sample") or (marker.args[0] if marker else len(items))

    by_test = collections.defaultdict(list)
    salt = jax.__version__.encode()
    for item in sorted(items, key=lambda item: hashlib.sha1(salt + item.nodeid.encode()).digest()):
        by_test[item.path, item.originalname].append(item)
    left_out = {item for cases in by_test.values() for item in cases[most(cases[0]) :]}
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except NotImplementedError as error:
        if not on_cpu() and re.match(
            r"(attention|layer_norm|match_matrix).* no cuda kernel", str(error)
        ):
            pytest.skip("a GPU runs this op as plain JAX")
        raise


@pytest.fixture(scope="module", autouse=True)
def quick_compilation():
    """Tiny programs spend their time in LLVM. Fast math stays off, so results are unchanged."""
    with pytest.MonkeyPatch.context() as patch:
        if jax.default_backend() == "cpu":
            jax.config.update("jax_disable_most_optimizations", True)
        # XLA's older code generator takes half the time. Later versions may not know the flag.
        if jaxlib.__version__.startswith("0.10."):
            patch.setattr(compiler, "get_compile_options", _without_fusion_emitters)
            flags = os.environ.get("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")
            patch.setenv("XLA_FLAGS", flags)  # for child processes; this one has read it already
        yield
        jax.config.update("jax_disable_most_optimizations", False)


def _without_fusion_emitters(*args, usual=compiler.get_compile_options, **kwargs):
    options = usual(*args, **kwargs)
    options.env_option_overrides += [("xla_cpu_use_fusion_emitters", False)]
    return options


@pytest.fixture(scope="session", autouse=True)
def compiler_settings():
    if not on_cpu():
        # A GPU multiplies float32 as TF32 by default, which is far outside the tolerance.
        jax.config.update("jax_default_matmul_precision", "highest")


@pytest.fixture(scope="session", autouse=True)
def running_emulator():
    # The processes that tests start are on the CPU proper.
    os.environ.pop("JAXOPS_CUDA_BUILD", None)
    with emulated_gpu(EMULATED_BUILD) if EMULATED_BUILD else contextlib.nullcontext() as emulator:
        yield emulator


@pytest.fixture
def cpu_only():
    skip_unless_cpu()


@pytest.fixture(params=["native", "xla"])
def implementation(request):
    return request.param


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(autouse=True)
def poisoned_memory():
    """Results and scratch start as NaN, so a kernel that skips or reads them early fails."""
    with cpu_settings():
        yield


@pytest.fixture(autouse=True)
def every_call_is_accelerated(request, monkeypatch):
    """Tests use shapes that `accelerate` would leave to XLA. Those marked `as_shipped` see that."""
    if not request.node.get_closest_marker("as_shipped"):
        for check in "check_convolution", "check_pooling":
            monkeypatch.setattr(cost_model, check, lambda *_, **__: None)
