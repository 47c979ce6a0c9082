"""Times jaxops beside plain JAX and its peers, and writes results.json, results.md and charts."""

import argparse
import contextlib
import fnmatch
import importlib.util
import json
import os
import pathlib
import shlex
import sys
import time
from collections.abc import Iterator
from typing import Any

from benchmarks import report, roofline
from benchmarks.cases import Case
from benchmarks.measure import Budget, Workers, measure
from benchmarks.suites import SUITES, Entrant

ENGINES = ("jaxops", "jax", "torch", "onnxruntime", "openvino")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    usual = [name for name, suite in SUITES.items() if suite.by_default]
    installed = [name for name in ENGINES if importlib.util.find_spec(name)]
    add(
        "--suites",
        nargs="+",
        choices=SUITES,
        default=usual,
        help="default: all but texts, planner and directions",
    )
    add("--cases", nargs="+", default=["*"], help="names, or patterns such as '*3x3*'")
    add("--engines", nargs="+", choices=installed, default=installed, help="default: all")
    add("--rounds", type=int, default=5, help="turns for each engine on each case (default: 5)")
    add("--turn", type=float, default=0.1, help="seconds of steps in a turn (default: 0.1)")
    add("--minutes", type=float, default=60, help="rounds are cut to fit this (default: 60)")
    add("--kernel", help="force this CPU kernel wherever it serves, as JAXOPS_CPU_KERNEL does")
    add("--smoke", action="store_true", help="tiny sizes, to check the benchmark itself")
    add("--output", type=pathlib.Path, default="build/benchmark", help="default: build/benchmark")
    add("--replay", type=pathlib.Path, help="run nothing, and report on this results.json")
    options = parser.parse_args()
    if not any(selected(options)):
        parser.error(f"no case of {options.suites} matches {options.cases} on {options.engines}")
    return options


def selected(options: argparse.Namespace) -> Iterator[tuple[str, Case, list[Entrant]]]:
    for name in options.suites:
        for case in SUITES[name].cases:
            entrants = [e for e in SUITES[name].entrants(case) if e.engine in options.engines]
            if entrants and any(fnmatch.fnmatch(case.name, pattern) for pattern in options.cases):
                yield name, case.shrunk() if options.smoke else case, entrants


def run(options: argparse.Namespace) -> dict[str, Any]:
    end = time.monotonic() + 60 * options.minutes
    os.environ["JAX_PLATFORMS"] = "cpu"
    if options.kernel:
        os.environ["JAXOPS_CPU_KERNEL"] = options.kernel
    workers, queue = Workers(), list(selected(options))
    results: dict[str, Any] = {
        "command": shlex.join(["python", "-m", "benchmarks", *sys.argv[1:]]),
        "machine": roofline.measure_machine(0.001 if options.smoke else 1),
        "versions": workers.versions,
        "suites": {},
    }
    with contextlib.closing(workers):
        for i, (name, case, entrants) in enumerate(queue):
            suite, now = SUITES[name], time.monotonic()
            share = suite.weight / sum(SUITES[later].weight for later, *_ in queue[i:])
            budget = Budget(
                rounds=options.rounds,
                turn=0 if options.smoke else options.turn * suite.turn,
                allowance=4 * options.rounds * options.turn * max(suite.weight / 2, 1),
                patience=10 * max(suite.weight / 2, 1),
                deadline=now + share * (end - now),
                summary=suite.summary,
            )
            if suite.fresh_processes and not options.smoke:
                workers.close()
            row = measure(case, entrants, workers, budget)
            results["suites"].setdefault(name, []).append(row)
            (options.output / "results.json").write_text(json.dumps(results, indent=1) + "\n")
            line = report.cells(suite, row, results["machine"]).items()
            progress = "; ".join(f"{heading} {cell}" for heading, cell in line if cell)
            print(f"[{i + 1}/{len(queue)}] {name} {progress}", file=sys.stderr)
    return results


def main() -> int:
    options = parse_options()
    options.output.mkdir(parents=True, exist_ok=True)
    results = json.loads(options.replay.read_text()) if options.replay else run(options)
    tables = report.markdown(results)
    (options.output / "results.md").write_text(tables, encoding="utf-8")
    print(tables)
    if importlib.util.find_spec("matplotlib"):
        from benchmarks import chart

        chart.draw(results, options.output)
    else:
        print("No chart: matplotlib is not installed.", file=sys.stderr)
    return int(any(report.failures(results)))


if __name__ == "__main__":
    sys.exit(main())
