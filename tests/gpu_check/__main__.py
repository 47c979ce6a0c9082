"""Builds jaxops for this machine's GPU and checks it, all within a deadline.

It needs no network, and uses the packages that this Python already has. See docs/cuda.md.
"""

import argparse
import contextlib
import hashlib
import json
import os
import pathlib
import shutil
import signal
import sys
import time

from tests.gpu_check import steps, summary
from tests.gpu_check.journal import Journal
from tests.gpu_check.process import Process

COPIED = "tests", "benchmarks", "examples"
TEST_HANG_SECONDS = 120
EMULATION_SLOWDOWN = 10  # by which a rehearsal's limits grow


def digest_of_sources() -> str:
    digest = hashlib.sha256()
    for folder in "ffi", "cmake", "jaxops", *COPIED:
        for path in sorted((steps.ROOT / folder).rglob("*")):
            if path.is_file() and path.suffix not in (".pyc", ".so"):
                digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


def copy_tree() -> None:
    shutil.rmtree(steps.TREE, ignore_errors=True)
    for folder in *COPIED, "docs":
        shutil.copytree(steps.ROOT / folder, steps.TREE / folder)
    shutil.copy(steps.ROOT / "pyproject.toml", steps.TREE)


class Check:
    def __init__(self, chosen: list[steps.Step], logs: pathlib.Path, rehearsal: bool, end: float):
        self.steps, self.logs, self.end = chosen, logs, end
        self.journal = Journal(str(logs / "results.jsonl"), digest_of_sources(), rehearsal)
        self.patience = EMULATION_SLOWDOWN if rehearsal else 1

    def environment(self, step: steps.Step, job: str) -> dict[str, str]:
        for_plugin = steps.TREE / "job.json"
        facts = {"step": step.name, "job": job, "done": list(self.journal.standing(step)[job])}
        facts |= {"journal": self.journal, "hang_seconds": TEST_HANG_SECONDS * self.patience}
        for_plugin.write_text(json.dumps(facts))
        own = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "PYTHONUNBUFFERED": "1"}
        own |= {"PYTHONPATH": str(steps.TREE)}  # for the scripts that tests start
        own |= {"HF_HUB_OFFLINE": "1", "JAXOPS_GPU_CHECK_JOB": str(for_plugin)}
        if self.journal.rehearsal:
            own |= {"JAX_PLATFORMS": "cpu", "JAXOPS_CUDA_BUILD": str(steps.OBJECTS)}
        else:
            own["JAXOPS_GPU"] = "1"
        # Dozens of processes start, and each would compile JAX's sources again.
        return os.environ | own | {"PYTHONDONTWRITEBYTECODE": ""}

    def has_ended(self, step: steps.Step, process: Process) -> bool:
        """If so, it records and prints the result."""
        status, seconds = process.poll(), time.monotonic() - process.began
        if status is None and seconds < step.hang_seconds * self.patience:
            return False
        process.__exit__()
        if status == 0:
            outcome, detail = "passed", process.last_row or process.last_line
        else:
            outcome, detail = "FAILED", "It hangs." if status is None else process.last_line
        self.journal.add(step.name, process.job, "", outcome, detail.strip("= ")[:200], seconds)
        results = self.journal.standing(step)[process.job]
        print(summary.describe(step, process.job, results, self.journal.sources), flush=True)
        self.summarize()
        return True

    def run(self, step: steps.Step, waiting: list[str]) -> bool:
        """Whether all the jobs ended before the deadline."""
        at_once, running = (os.cpu_count() or 1) if step.side_by_side else 1, []
        with (self.logs / f"{step.log}.log").open("a") as log, contextlib.ExitStack() as processes:
            while (waiting or running) and time.monotonic() < self.end:
                if waiting and len(running) < at_once:
                    job = waiting.pop(0)
                    process = Process(job, step.jobs[job], self.environment(step, job), log)
                    running.append(processes.enter_context(process))
                time.sleep(0.05)
                running = [process for process in running if not self.has_ended(step, process)]
        return not waiting and not running

    def run_all(self) -> None:
        build, *checks = self.steps
        # On record or not, since this may be another machine. Once built, it is quick.
        if not self.run(build, list(build.jobs)):
            return
        if not summary.summarize([build], self.journal)[1]:
            return
        for step in checks:
            standing = self.journal.standing(step)
            ended = {job: results[""].outcome for job, results in standing.items() if "" in results}
            final = ("passed",) if step.is_essential else ("passed", "FAILED")
            self.run(step, [job for job in step.jobs if ended.get(job) not in final])

    def summarize(self) -> tuple[str, bool]:
        text, passed = summary.summarize(self.steps, self.journal)
        (self.logs / "summary.txt").write_text(text)
        return text, passed


def main(arguments: list[str] | None = None) -> int:
    end = time.monotonic()
    parser = argparse.ArgumentParser(prog="make gpu-check ARGS=", description=__doc__)
    parser.add_argument(
        "--logs",
        type=pathlib.Path,
        default=steps.ROOT / "build/gpu/logs",
        help="the folder for the results; a run goes on from those that it finds there",
    )
    parser.add_argument("--deadline", type=float, default=570, metavar="SECONDS")
    names = [step.name for step in steps.steps(False)[1:]]
    parser.add_argument("--steps", nargs="+", choices=names, default=names, help="after the build")
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, with emulated kernels")
    options = parser.parse_args(arguments)
    options.logs.mkdir(parents=True, exist_ok=True)
    copy_tree()
    chosen = [s for s in steps.steps(options.rehearse) if s.name in ("build", *options.steps)]
    check = Check(chosen, options.logs.resolve(), options.rehearse, end + options.deadline)
    try:
        check.run_all()
    finally:
        text, passed = check.summarize()
        print(f"\n{text}The logs are in {options.logs}.")
    return int(not passed)


if __name__ == "__main__":
    # So that the jobs are stopped too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(main())
