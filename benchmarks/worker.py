"""An engine in a process of its own, so that no thread pool or allocator is shared."""

import collections
import contextlib
import ctypes
import gc
import importlib
import multiprocessing
import os
import pathlib
import re
import time
import traceback
from typing import Any

import numpy as np

from benchmarks.cases import Case
from benchmarks.engines import Program

SAMPLED_VALUES = 20_000


class WorkerError(Exception):
    """The engine raised, or its process ended."""


def resident_bytes(field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+) kB", pathlib.Path("/proc/self/status").read_text())
    return int(found[1]) * 1024 if found else 0


def _reset_peak_memory() -> int | None:
    """Gives the resident bytes from which the new peak starts, where Linux allows it."""
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
        pathlib.Path("/proc/self/clear_refs").write_text("5")
        return resident_bytes("VmRSS")
    return None


def _sample(array: np.ndarray) -> np.ndarray:
    flat = np.arange(array.size)
    if array.size > SAMPLED_VALUES:
        flat = np.random.default_rng(0).integers(array.size, size=SAMPLED_VALUES)
    return np.atleast_1d(array).flat[flat].astype(np.complex128)


def _wait_until_idle() -> None:
    """OpenMP's threads spin after their work, and would take cores from the next engine."""
    for _ in range(200):
        before = time.process_time()
        time.sleep(0.01)
        if time.process_time() - before < 0.001:
            return


class _Engine:
    """The worker's side. Its methods are the requests."""

    def __init__(self, name: str) -> None:
        self.module = importlib.import_module(f"benchmarks.engines.{name}_engine")
        self.programs: dict[int, Program] = {}
        self.floors: dict[int, int | None] = {}  # resident before the first step, less the inputs

    def describe(self) -> dict[str, Any]:
        return self.module.describe()

    def prepare(self, key: int, case: Case, variant: str) -> None:
        self.programs[key] = self.module.prepare(case, variant)

    def first_step(self, key: int) -> dict[str, Any]:
        program, runs = self.programs[key], getattr(self.module, "kernel_runs", dict)
        runs_before, resident = collections.Counter(runs()), _reset_peak_memory()
        self.floors[key] = resident and resident - program.input_bytes
        start = time.perf_counter()
        results = program.step()
        seconds = time.perf_counter() - start
        peak = self.peak_bytes(key)
        ran = collections.Counter(runs()) - runs_before
        values = [_sample(array) for array in program.canonical(results)]
        del results
        _reset_peak_memory()
        return program.facts | {
            "first_seconds": seconds,
            "peak_bytes": peak,
            "kernels": {f"{target}: {kernel}": n for (target, kernel), n in ran.items()},
            "values": values,
        }

    def peak_bytes(self, key: int) -> int | None:
        """Of the whole process, since the last first step began or ended."""
        floor = self.floors[key]
        return floor and resident_bytes("VmHWM") - floor

    def time(self, key: int, seconds: float, warms: bool) -> list[float]:
        """Each step's time, for at least one step after the one that `warms`."""
        step, end = self.programs[key].step, time.perf_counter() + seconds
        times: list[float] = []
        while len(times) <= warms or time.perf_counter() < end:
            start = time.perf_counter()
            step()
            times.append(time.perf_counter() - start)
        return times

    def forget(self) -> None:
        self.programs.clear()
        gc.collect()


def _serve(connection: Any, name: str, cores: int | None) -> None:
    if cores:  # before the engine is imported, and sizes its thread pool
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    engine = _Engine(name)
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while True:
            request, arguments = connection.recv()
            try:
                reply = getattr(engine, request)(*arguments)
            except Exception as error:
                traceback.print_exc()
                reply = WorkerError(f"{type(error).__name__}: {error}")
            _wait_until_idle()
            connection.send(reply)


class Worker:
    """The driver's side. A reply comes only once the process is idle again."""

    def __init__(self, engine: str, cores: int | None = None) -> None:
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, engine, cores), daemon=True)
        self._process.start()
        theirs.close()

    @property
    def alive(self) -> bool:
        return not self._connection.closed

    def ask(self, request: str, *arguments: Any, timeout: float | None = None) -> Any:
        """After a timeout the process is ended, since a step cannot be interrupted."""
        try:
            self._connection.send((request, arguments))
            answered = self._connection.poll(timeout)
            reply = self._connection.recv() if answered else None
        except (EOFError, OSError):
            self.close()
            raise WorkerError(f"its process ended with status {self._process.exitcode}") from None
        if not answered:
            self.close()
            raise TimeoutError
        if isinstance(reply, WorkerError):
            raise reply
        return reply

    def close(self) -> None:
        self._connection.close()
        self._process.kill()
        self._process.join()
