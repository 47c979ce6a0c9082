"""Patches the function through which JAX compiles, or loads from its cache."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax

from jaxops._jax.core import get_backend
from jaxops._jax.private import Private

COMPILE = Private("jax._src.compiler", "compile_or_get_cached", "Keeping memory between steps")


def _never_called() -> None:
    """XLA runs a computation that holds a host callback on its caller's thread."""


def watch_cpu_compilation(is_on: Callable[[], bool], on_compiled: Callable[[Any], None]) -> None:
    """While `is_on()`, each CPU executable runs on its caller's thread, and is reported."""
    usual = COMPILE.get()
    signature = inspect.signature(usual)
    if not {"backend", "devices", "host_callbacks"} <= set(signature.parameters):
        raise COMPILE.error()

    @functools.wraps(usual)
    def compile_and_report(*args: Any, **kwargs: Any) -> Any:
        if not is_on():
            return usual(*args, **kwargs)
        call = signature.bind(*args, **kwargs)
        given, backend = call.arguments, call.arguments["backend"]
        if backend.platform != "cpu" or backend is not get_backend("cpu"):
            return usual(*args, **kwargs)
        # Added here and not in lowering, the callback does not cost JAX's fast dispatch. It would
        # keep the executable out of the persistent cache.
        if given["devices"].size == 1 and not jax.config.values["jax_compilation_cache_dir"]:
            given["host_callbacks"] = given["host_callbacks"] or (_never_called,)
        executable = usual(*call.args, **call.kwargs)
        on_compiled(executable)
        return executable

    COMPILE.set(compile_and_report)
