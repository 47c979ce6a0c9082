"""Predicts the stock models' speed-up on more cores than this machine has. It is a simulation.

Each model is planned for so many threads and run on one core, where each work item is timed. The
items are then dealt to imaginary threads as the team would take them. Everything outside our
parallel loops counts as serial, XLA's own work included. Memory bandwidth, which real cores share,
is not modelled, nor the larger cache that they have together.
"""

import argparse
import collections
import dataclasses
import fnmatch
import os
import time
from collections.abc import Callable
from typing import NamedTuple

from benchmarks import inference, stock
from benchmarks.cases import Case

CASES: list[Case] = [
    *stock.MODELS.values(),
    *(case for case in inference.CASES if case.batch == 1),
]


class Prediction(NamedTuple):
    seconds: float
    scratch_bytes: int  # of the call that needs most
    lost: dict[str, float]  # by call, the seconds beyond an even share of its work


def predict(step: Callable[[], object], threads: int, runs: int) -> Prediction:
    """Takes each call's best of several runs, since noise only ever lengthens its longest item."""
    from jaxops import _cpu  # type: ignore[attr-defined]

    _cpu.configure(workers=threads, simulate=True)
    outside, all_calls = [], []
    for _ in range(runs):
        start = time.perf_counter()
        step()
        seconds, calls = time.perf_counter() - start, _cpu.take_simulated()
        outside.append(seconds - sum(taken for _, taken, _, _ in calls))
        all_calls.append(sorted(calls, key=lambda call: call[0]))
    total, scratch = min(outside), 0
    lost = collections.defaultdict(float, {"XLA and Python": total})
    for same in zip(*all_calls, strict=True):
        name, taken, predicted, needed = min(same, key=lambda call: call[2])
        total, scratch = total + predicted, max(scratch, needed)
        lost[name] += predicted - taken / threads
    return Prediction(total, scratch, lost)


def _step(case: Case, threads: int) -> Callable[[], object]:
    """Freezing chooses algorithms for the threads that there are, so it is done for each count."""
    from benchmarks.engines import jaxops_engine
    from jaxops import _cpu  # type: ignore[attr-defined]

    _cpu.configure(workers=threads, simulate=True)
    step = jaxops_engine.prepare(case, "enable").step
    _cpu.take_simulated()
    return step


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.simulate", description=__doc__)
    add = parser.add_argument
    add("--cases", nargs="+", default=["*"], help="names, or patterns such as 'resnet*'")
    add("--threads", nargs="+", type=int, default=[8, 16, 64], help="default: 8 16 64")
    add("--batch", type=int, help="of the training steps, in place of each model's own")
    add("--losses", type=int, default=0, help="list this many calls that scale worst")
    add("--smoke", action="store_true", help="tiny sizes, to check the simulation itself")
    options = parser.parse_args()
    cases = [c for c in CASES if any(fnmatch.fnmatch(c.name, name) for name in options.cases)]
    if not cases:
        parser.error(f"no case matches {options.cases}; there are {[c.name for c in CASES]}")
    if hasattr(os, "sched_setaffinity"):  # before JAX sizes its pool
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:1])
    print("| case | one thread (ms) |", " | ".join(f"{n} threads" for n in options.threads), "|")
    print("|---" * (2 + len(options.threads)) + "|")
    for case in cases:
        trains = case in stock.MODELS.values()
        if trains and options.batch:
            case = dataclasses.replace(case, batch=options.batch)
        if options.smoke:
            case = case.shrunk()
        step, found = _step(case, 1), []
        for threads in (1, *options.threads):
            own = step if trains or threads == 1 else _step(case, threads)
            found.append(predict(own, threads, 2 if trains else 10))
        one, *many = found
        cells = (f"{one.seconds / p.seconds:.1f}x, {p.scratch_bytes >> 20} MiB" for p in many)
        print(f"| {case.name} | {1e3 * one.seconds:.1f} |", " | ".join(cells), "|", flush=True)
        for name, seconds in sorted(many[-1].lost.items(), key=lambda p: -p[1])[: options.losses]:
            print(f"    {seconds / many[-1].seconds:4.0%} {name}")


if __name__ == "__main__":
    main()
