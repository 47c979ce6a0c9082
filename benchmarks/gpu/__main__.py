"""Prints a Markdown table of the CUDA backend's speed against its targets."""

import argparse
import itertools
import os
import statistics
import time
import traceback

import jax

import jaxops
from benchmarks.gpu.comparisons import SUITES, Comparison, Timed

CALLS_PER_ROUND = 10  # queued together, so that dispatch overlaps with the GPU's work


def _one_round(timed: Timed) -> float:
    began = time.perf_counter()
    for _ in range(CALLS_PER_ROUND):
        result = timed.start()
    timed.wait(result)
    return (time.perf_counter() - began) / CALLS_PER_ROUND


def _median_seconds(contenders: list[Timed], rounds: int) -> list[float]:
    """The contenders take turns, so that a drifting clock slows them alike."""
    warm_up_and_rounds = [[_one_round(timed) for timed in contenders] for _ in range(1 + rounds)]
    return [statistics.median(times) for times in zip(*warm_up_and_rounds[1:], strict=True)]


def _report(case: Comparison, dtype: str, rounds: int) -> list[bool]:
    """Prints the case's row, and returns whether it met its target, if it has one."""
    ours, theirs = _median_seconds([case.ours, case.baseline], rounds)
    ratio = case.work * theirs / ours
    met = [ratio >= case.target] if case.target else []
    verdict = f"{case.target} | {'yes' if met[0] else 'no'}" if met else " | "
    print(
        f"| {case.name} | {dtype} | {1e3 * ours:.3f} | {case.baseline_name} "
        f"| {1e3 * theirs:.3f} | {ratio:.2f} | {verdict} |",
        flush=True,
    )
    return met


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=list(SUITES), default=list(SUITES))
    types = ["float32", "bfloat16", "float16"]
    parser.add_argument("--types", nargs="+", choices=types, default=types[:2])
    parser.add_argument("--rounds", type=int, choices=range(1, 101), metavar="N", default=7)
    parser.add_argument("--first", action="store_true", help="only each suite's first case")
    parser.add_argument("--smoke", action="store_true", help="tiny sizes, on any device")
    options = parser.parse_args()
    # PyTorch shares the GPU.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    cuda = jaxops.backends()["cuda"]
    if not cuda["loaded"] or not (options.smoke or jax.default_backend() == "gpu"):
        parser.exit(1, f"The GPU benchmarks cannot run: {cuda['error'] or 'JAX found no GPU'}.\n")

    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}, cuDNN {cuda['cudnn']}\n")
    print("| Case | Type | jaxops, ms | Baseline | Baseline, ms | Speed ratio | Target | Met |")
    print("|---|---|--:|---|--:|--:|--:|---|")
    met: list[bool] = []
    failed = []
    for suite, dtype in itertools.product(options.suites, options.types):
        try:
            cases = SUITES[suite](dtype, options.smoke)
            for case in itertools.islice(cases, 1 if options.first else None):
                met += _report(case, dtype, 1 if options.smoke else options.rounds)
        except Exception:  # time on a GPU is scarce, so the other suites still run
            traceback.print_exc()
            failed.append(f"{suite} in {dtype}")
    print(f"\n{sum(met)} of {len(met)} targets met{', at sizes that mean nothing' * options.smoke}")
    if failed:
        parser.exit(1, f"Failed: {', '.join(failed)}\n")


if __name__ == "__main__":
    main()
