"""Runs unmodified JAX code on the native kernels: one function, or the whole process."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

import jax

from jaxops._core import memory
from jaxops._graph import tagging
from jaxops.dropin import lowering, modules

_Callable = TypeVar("_Callable", bound=Callable[..., Any])

_installing = threading.Lock()


def _call_tagged(f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with _installing:  # here, since a module may have been unpickled in a new process
        lowering.install()
    with tagging.tagged(True):
        return f(*args, **kwargs)


def accelerate(f: _Callable) -> _Callable:
    """`f`, with its convolutions, norms, activations, pooling and dense layers run by jaxops.

    `f` is called as it is, so it may take and update modules, and do anything else that
    Python can. It works through `jit`, control flow, `checkpoint` and custom derivatives, with
    `grad` inside or outside. What no kernel serves, or would slow down, stays with XLA: `explain`
    says why. Layers are fused only under `jit`. On a GPU or TPU, everything stays with XLA.

    Given an NNX or Equinox module, it gives one of a subclass, which shares its parameters.

    >>> blur = accelerate(lambda x, k: jax.lax.conv(x, k, (1,), "VALID"))
    >>> blur(jax.numpy.ones((1, 1, 4)), jax.numpy.ones((1, 1, 3))).tolist()
    [[[3.0, 3.0]]]
    """
    if not callable(f):
        raise TypeError(f"accelerate: f is a {type(f).__name__}; pass a function or a module.")
    return modules.wrap(f, _call_tagged)


def _switch(on: bool, keep_memory: bool) -> None:
    with _installing:
        if on:
            lowering.install()
        starts_keeping = keep_memory and memory.keep_freed_memory()
        if not keep_memory:
            memory.release_kept_memory()
        if tagging.accelerate_untagged(on) or starts_keeping:
            jax.clear_caches()  # so that functions which were jitted earlier follow


def enable(*, keep_memory: bool = True) -> None:
    """Accelerates everything in the process from here on, as `accelerate` does one function.

    Functions that were jitted earlier compile again at their next call. `jax.export` is not
    affected: it gives portable StableHLO, unless the function itself uses jaxops.

    Args:
      keep_memory: keep the memory that a step frees for the next one, so that the system need not
        map and clear it again. This changes the C library's allocator for the whole process.
    """
    if not isinstance(keep_memory, bool):
        raise TypeError(f"enable: keep_memory={keep_memory!r} must be True or False.")
    _switch(True, keep_memory)


def disable() -> None:
    """Undoes `enable`, and gives the kept memory back. `accelerate` still works."""
    _switch(False, keep_memory=False)
