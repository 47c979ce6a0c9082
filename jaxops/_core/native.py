"""Loads the compiled backends and registers their FFI targets with XLA."""

import collections
import contextlib
import ctypes
import dataclasses
import importlib
import importlib.util
import pathlib
from types import ModuleType
from typing import Any

import jax


@dataclasses.dataclass(frozen=True)
class Backend:
    """A compiled module, or the reason that it could not be loaded."""

    module: ModuleType | None
    targets: frozenset[str] = frozenset()
    error: str | None = None


def _load_cudnn() -> None:
    """Picks as JAX's CUDA plugin does: NVIDIA's Python package, or else the loader's own path.

    A process holds one libcudnn.so.9, whichever is loaded first, so both must pick the same.
    """
    with contextlib.suppress(ImportError, OSError):
        package = importlib.import_module("nvidia.cudnn")
        ctypes.CDLL(str(pathlib.Path(package.__path__[0], "lib", "libcudnn.so.9")))


def _load(name: str, xla_platform: str, how_to_build: str) -> Backend:
    module_name = f"jaxops._{name}"
    if importlib.util.find_spec(module_name) is None:
        return Backend(None, error=f"{module_name} is not built; {how_to_build}")
    if name == "cuda":
        _load_cudnn()
    try:
        module = importlib.import_module(module_name)
        handlers = module.handlers()
    except (ImportError, RuntimeError) as error:
        advice = "; install cuDNN 9 with `pip install 'jax[cuda13]'`" * ("libcudnn" in str(error))
        return Backend(None, error=f"{module_name} failed to load: {error}{advice}")
    for type_name, state_type in getattr(module, "state_types", dict)().items():
        jax.ffi.register_ffi_type(type_name, state_type, platform=xla_platform)
    for target, handler in handlers.items():
        jax.ffi.register_ffi_target(target, handler, platform=xla_platform)
    return Backend(module, frozenset(handlers))


BACKENDS = {
    "cpu": _load("cpu", "cpu", "run `pip install .` and start Python outside the source folder"),
    "cuda": _load("cuda", "CUDA", "install with `JAXOPS_CUDA=ON pip install .`"),
}


def backends() -> dict[str, dict[str, Any]]:
    """Says what was built and loaded, by platform.

    Each entry has `loaded` and `error`. A loaded one adds its library versions and the CPU's
    instruction set in use, or the GPU architectures built.
    """
    return {
        platform: {
            "loaded": backend.module is not None,
            "error": backend.error,
            **(backend.module.info() if backend.module else {}),
        }
        for platform, backend in BACKENDS.items()
    }


def native_calls() -> collections.Counter[str]:
    """How many calls into the native kernels have finished in this process, by op.

    JAX runs ahead of Python, so wait for a result before counting. Subtract two counts to get what
    ran in between.

    On a GPU a call counts when it is queued. XLA may record the activations, softmax and LRN's
    forward pass into a CUDA graph: recording counts, but a replay bypasses jaxops and does not.
    `XLA_FLAGS=--xla_gpu_enable_command_buffer=` turns graphs off, and makes the counts exact.
    """
    calls: collections.Counter[str] = collections.Counter()
    for backend in BACKENDS.values():
        for (target, _), count in (backend.module.runs() if backend.module else {}).items():
            calls[target.removeprefix("jaxops_")] += count
    return calls
