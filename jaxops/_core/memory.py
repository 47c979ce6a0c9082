"""Keeps the memory that a step frees, so that the next step need not fault it in again.

malloc cannot tell XLA's blocks from others. So it keeps them all, from the first large CPU
computation on, and a thread gives them back whenever they exceed what such a computation takes.

glibc's malloc can keep a block of over 64 MiB only for the main thread, and XLA allocates on the
thread that runs a computation. So computations must also run on the thread that calls them.
"""

import functools
import os
import threading
import warnings
from typing import Any

import jax

from jaxops._core import native
from jaxops._jax.compiling import watch_cpu_compilation
from jaxops._jax.private import MovedError

_ASYNC_DISPATCH = "jax_cpu_enable_async_dispatch"
_LARGE_STEP_BYTES = 1 << 20
_SECONDS_BETWEEN_LOOKS = 0.5

_cpu: Any = native.BACKENDS["cpu"].module
_switching = threading.RLock()
_dispatch_before: bool | None = None  # the user's setting, while memory is to be kept


class _Keeper:
    """While there is one, malloc keeps freed memory, up to about `needed` bytes."""

    def __init__(self, needed: int) -> None:
        self.needed = needed
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="jaxops memory", daemon=True)
        self._thread.start()
        _cpu.set_keeping_memory(True)

    def _watch(self) -> None:
        while not self._stopped.wait(_SECONDS_BETWEEN_LOOKS):
            _cpu.trim_surplus(self.needed)

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()
        _cpu.set_keeping_memory(False)


_keeper: _Keeper | None = None


def keep_freed_memory() -> bool:
    """For what is compiled from now on. Says whether that is a change: it needs glibc's malloc."""
    global _dispatch_before
    with _switching:
        if _dispatch_before is not None or not (_cpu and _cpu.can_keep_memory() and _install()):
            return False
        _dispatch_before = jax.config.values[_ASYNC_DISPATCH]
        jax.config.update(_ASYNC_DISPATCH, False)  # read only as the backend starts
        return True


def release_kept_memory() -> None:
    """Gives free memory back to the system, and has malloc map large blocks afresh again.

    Two things stay. malloc's thresholds are fixed at the largest values that it would adapt them
    to. A backend started, or a function compiled, while memory was kept still runs computations
    on the calling thread.
    """
    global _dispatch_before, _keeper
    with _switching:
        if _dispatch_before is not None:
            jax.config.update(_ASYNC_DISPATCH, _dispatch_before)
        if _keeper:
            _keeper.stop()
        _dispatch_before = _keeper = None


def _keep_enough_for(executable: Any) -> None:
    global _keeper
    sizes = executable.get_compiled_memory_stats()
    needed = sizes.temp_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    with _switching:
        if _keeper:
            _keeper.needed = max(_keeper.needed, needed)
        elif _dispatch_before is not None and needed >= _LARGE_STEP_BYTES:
            _keeper = _Keeper(needed)


def _start_afresh_in_child() -> None:
    """A forked worker has neither the parent's steps nor its threads."""
    global _keeper, _switching
    _switching = threading.RLock()
    if _keeper:
        _keeper = None
        _cpu.set_keeping_memory(False)


@functools.cache
def _install() -> bool:
    try:
        # Where the backend started first, it is too late for the setting that keeps computations on
        # their caller's thread.
        watch_cpu_compilation(lambda: _dispatch_before is not None, _keep_enough_for)
    except MovedError as error:
        warnings.warn(f"enable: memory is not kept. {error}", stacklevel=4)
        return False
    os.register_at_fork(after_in_child=_start_afresh_in_child)
    return True
