"""Makes the CPU stand in for a GPU: jaxops decides as on cuda, and runs emulated kernels."""

import contextlib
import functools
import importlib
import pathlib

import jax
import numpy as np
import pytest

import jaxops
from jaxops._core import native
from jaxops._framework import custom_call, lowering
from jaxops._framework.factory import DECLARATIONS
from jaxops._jax.core import mlir
from jaxops.dropin import lowering as dropin
from jaxops.dropin.freezing.program import FrozenProgram
from tests.cuda.emulator import Emulator


def _lower_call(emulator, target, ctx, *operands, aliases, attributes, **_):
    attributes = {name: np.asarray(value).tolist() for name, value in attributes().items()}
    described = ([(a.dtype.name, a.shape) for a in v] for v in (ctx.avals_in, ctx.avals_out))
    # The real module must take every call that the emulator is given.
    native.BACKENDS["cuda"].module.plan(target, *described, attributes, 1)

    # As bytes, since XLA's threads do not see the caller's `jax.enable_x64`.
    def on_host(*raw):
        pairs = zip(raw, ctx.avals_in, strict=True)
        arrays = [
            np.frombuffer(np.asarray(b).tobytes(), a.dtype).reshape(a.shape) for b, a in pairs
        ]
        results = emulator.call(target, attributes, arrays, ctx.avals_out, aliases)
        return [result.reshape(-1, 1).view(np.uint8) for result in results]

    def emulated(*arrays):
        avals, cast = ctx.avals_out, jax.lax.bitcast_convert_type
        shapes = [jax.ShapeDtypeStruct((a.size, a.dtype.itemsize), np.uint8) for a in avals]
        # If XLA folds this cast, it scrambles some transposed constants.
        arrays = jax.lax.optimization_barrier(arrays)
        raw = jax.pure_callback(on_host, shapes, *(cast(a, np.uint8) for a in arrays))
        return [cast(b, a.dtype).reshape(a.shape) for b, a in zip(raw, avals, strict=True)]

    emulated.__name__ = target  # so that the lowered text names it
    return mlir.lower_fun(jax.jit(emulated), multiple_results=True)(ctx, *operands)


def _decide_as_on_cuda(patch):
    for primitive, declaration in DECLARATIONS.items():
        rule = functools.partial(lowering._lower, primitive, declaration, "cuda")
        mlir.register_lowering(primitive, rule, platform="cpu")
    rewritten, variant = dropin.rewritten, FrozenProgram.variant
    patch.setattr(dropin, "rewritten", lambda jaxpr, _, n: rewritten(jaxpr, ["cuda"], n))
    patch.setattr(FrozenProgram, "variant", lambda self, _, n: variant(self, ["cuda"], n))
    explain = importlib.import_module("jaxops.diagnostics.explain")
    patch.setattr(explain, "_default_platform", lambda: "cuda")


@contextlib.contextmanager
def emulated_gpu(build):
    """Loads the real module from a build folder, and yields the emulator. It lasts for good."""
    folder = pathlib.Path(build, "ffi/cuda")
    jaxops.__path__.append(str(folder))
    backend = native.BACKENDS["cuda"] = native._load("cuda", "CUDA", "run `make test-cuda`")
    assert backend.module, backend.error
    with Emulator(folder / "emulation/emulator") as emulator, pytest.MonkeyPatch.context() as patch:
        _decide_as_on_cuda(patch)
        patch.setattr(backend.module, "runs", emulator.runs)
        for target in backend.targets:
            rule = functools.partial(_lower_call, emulator, target)
            mlir.register_lowering(custom_call._call_primitive(target), rule, platform="cpu")
        jax.clear_caches()
        yield emulator
