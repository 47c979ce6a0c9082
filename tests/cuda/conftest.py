"""`make test-cuda` and `make gpu-check` each set a variable. With neither, only quick tests run."""

import pathlib

import jax
import pytest

import jaxops
from jaxops._core import native
from tests.cuda.support import ON_GPU
from tests.support import EMULATED_BUILD as BUILD

collect_ignore = [
    *[f"test_{name}.py" for name in ("kernels", "module", "ragged", "hardware")]
    * (not BUILD and not ON_GPU),
    *["test_emulated.py", "test_emulated_cudnn.py"] * (not BUILD),
]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and (BUILD or ON_GPU):
        report.outcome, report.longrepr = "failed", f"A CUDA test was skipped: {report.longrepr}"
    return report


@pytest.fixture(scope="session")
def module():
    """The real jaxops._cuda."""
    backend = native.BACKENDS["cuda"]
    assert backend.module, backend.error
    return backend.module


@pytest.fixture(scope="session")
def programs():
    return pathlib.Path(BUILD, "ffi/cuda/emulation")


@pytest.fixture
def emulator(running_emulator):
    running_emulator.reset()
    yield running_emulator
    running_emulator.reset()


@pytest.fixture
def device(request, module):
    """Whatever runs the CUDA kernels. `device.runs()` counts calls by (target, kernel)."""
    if not ON_GPU:
        yield request.getfixturevalue("emulator")
        return
    assert jax.default_backend() == "gpu", "JAX found no GPU"
    yield module
    module.force_ragged_tile(-1)


@pytest.fixture(autouse=True)
def restore_config():
    yield
    for name in list(vars(jaxops.config)):
        jaxops.config.update(name, getattr(type(jaxops.config), name))
