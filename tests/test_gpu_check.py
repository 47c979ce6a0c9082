"""The GPU check's order, deadline, records and resumption, with small programs for its jobs."""

import fcntl
import os
import subprocess
import sys

import pytest

from benchmarks.gpu.comparisons import SUITES
from tests.gpu_check import __main__ as driver
from tests.gpu_check import steps

REAL_STEPS = steps.steps(rehearsal=False)


class Bench:
    """Runs the real steps, in which each job is a Python program: by default, one that passes."""

    def __init__(self, folder, patch):
        self.folder, self.logs, self.patch, self.sources = folder, folder / "logs", patch, "first"
        self.programs, self.changes = {}, {}
        patch.setattr(steps, "TREE", folder)
        patch.setattr(steps, "steps", lambda rehearsal: [self._step(s) for s in REAL_STEPS])
        patch.setattr(driver, "copy_tree", lambda: None)
        patch.setattr(driver, "digest_of_sources", lambda: self.sources)

    def _step(self, step):
        def command(job):
            note = f"print({f'{step.name} {job}'!r}, file=open('ran', 'a'), flush=True)\n"
            program = self.programs.get((step.name, job), "print('fine')")
            return [sys.executable, "-Sc", note + program]

        step = step._replace(jobs={job: command(job) for job in list(step.jobs)[:5]})
        return step._replace(**self.changes.get(step.name, {}))

    def run(self, *options):
        """The exit status, the summary with single spaces, and the jobs that began."""
        (self.folder / "ran").write_text("")
        status = driver.main(["--logs", str(self.logs), *options])
        summary = " ".join((self.logs / "summary.txt").read_text().split())
        return status, summary, (self.folder / "ran").read_text().splitlines()


@pytest.fixture
def bench(tmp_path, monkeypatch):
    return Bench(tmp_path, monkeypatch)


def test_the_core_paths_come_first_then_their_timings_and_all_fits_8_files(bench):
    status, _, ran = bench.run()
    paths = ["conv", "ragged_conv", "var_im2col", "lrn", "activations"]
    assert status == 0 and ran[0] == "build jaxops"
    assert set(ran[1:6]) == {f"core {path}" for path in paths}
    assert ran[6:11] == [f"timing {path}" for path in paths]
    assert len(list(bench.logs.iterdir())) == 8
    assert bench.run()[::2] == (0, ["build jaxops"])


def test_the_real_jobs_name_tests_and_suites_that_exist():
    assert set(steps.SUITES) == set(SUITES) >= {suite for suite, _ in steps.CORE.values()}
    listing = subprocess.run(
        [*steps.PYTEST[:3], "--collect-only", "-q", *steps.KERNEL_TESTS],
        env=os.environ | {"JAXOPS_GPU": "1"},
        cwd=steps.ROOT,
        capture_output=True,
        text=True,
        check=True,
    ).stdout.splitlines()
    known = {*listing, *(line.partition("[")[0] for line in listing)}
    named = [*(tests for _, tests in steps.CORE.values()), *steps.SANITIZED.values()]
    assert {test for tests in named for test in tests if "::" in test} <= known
    assert any("test_hardware.py" in line for line in listing)


def test_a_timing_is_in_the_summary(bench):
    bench.programs["timing", "lrn"] = "print('| lrn | 0.25 |\\n\\n1 of 1 targets met')"
    assert "| lrn | 0.25 |" in bench.run("--steps", "timing")[1]


def test_nothing_runs_without_a_build(bench):
    bench.programs["build", "jaxops"] = "raise SystemExit('no nvcc')"
    status, summary, ran = bench.run()
    assert (status, ran) == (1, ["build jaxops"])
    assert "no nvcc" in summary and "core conv NOT RUN" in summary


def test_a_run_that_is_cut_off_shows_what_it_found_and_the_next_goes_on(bench):
    bench.programs["timing", "var_im2col"] = "import time; print('so far'); time.sleep(999)"
    status, summary, _ = bench.run("--steps", "core", "timing", "--deadline", "5")
    assert status == 1 and "timing ragged_conv passed" in summary and "run it again" in summary
    assert "[var_im2col] so far" in (bench.logs / "benchmark.log").read_text()
    bench.programs.clear()
    with (bench.logs / "results.jsonl").open("a") as file:
        file.write('\n{"step": "tim')
    status, _, ran = bench.run("--steps", "core", "timing")
    assert status == 0 and ran[1:] == ["timing var_im2col", "timing lrn", "timing activations"]


def test_after_a_change_the_failures_and_the_essentials_run_again(bench):
    bench.programs["benchmark", "dense"] = bench.programs["core", "lrn"] = "raise SystemExit('bad')"
    options = "--steps", "core", "benchmark"
    status, summary, _ = bench.run(*options)
    assert status == 1 and summary.count("FAILED") == 2 and "benchmark lrn passed" in summary
    assert bench.run(*options)[::2] == (1, ["build jaxops", "core lrn"])
    bench.programs, bench.sources = {}, "mended"
    status, summary, ran = bench.run(*options)
    assert status == 0 and len(ran) == 7 and ran[-1] == "benchmark dense"
    assert summary.count("from before the sources changed") == 4


def test_a_rehearsal_does_not_count_for_a_gpu(bench):
    assert "A rehearsal" in bench.run("--steps", "smoke", "--rehearse")[1]
    assert "smoke self-check" in bench.run("--steps", "smoke")[2]


def test_a_job_that_hangs_fails_and_no_worker_outlives_it(bench):
    bench.changes["smoke"] = {"hang_seconds": 2}
    bench.programs["smoke", "self-check"] = """
import fcntl, os, time
held = open("held", "w")
fcntl.flock(held, fcntl.LOCK_EX)
os.fork()
time.sleep(30)
print("survived", file=held, flush=True)
"""
    status, summary, _ = bench.run("--steps", "smoke", "tests")
    assert status == 1 and "It hangs." in summary and "tests others passed" in summary
    with (bench.folder / "held").open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)  # granted once the worker is gone
        assert held.read() == ""


SUITE = """
import os, time
import jax, pytest

@pytest.mark.parametrize("name", ["good", "wrong", "cut", "fatal", "hangs", "last"])
def test(name):
    print(name, file=open("ran", "a"), flush=True)
    assert name != "wrong", "a wrong sum"
    if name == "fatal":
        jax.device_put = None
        raise RuntimeError("an illegal access")
    if name == "cut":
        open("cut", "w").close()
    if name == "hangs" or os.path.exists("first run") and name == "cut":
        time.sleep(999)
"""


def test_a_suite_goes_on_from_test_to_test(bench):
    """Past a failure, a lost device, a hang and the deadline."""
    (bench.folder / "jax.py").write_text("device_put = device_get = int")
    (bench.folder / "test_suite.py").write_text(SUITE)
    (bench.folder / "first run").touch()
    bench.changes["tests"] = {"jobs": {"all": [*steps.RESUMABLE_PYTEST, "-n1", "test_suite.py"]}}
    bench.patch.setenv("PYTHONPATH", str(steps.ROOT))
    bench.patch.delenv("PYTEST_ADDOPTS", raising=False)
    bench.patch.setattr(driver, "TEST_HANG_SECONDS", 3)
    has_ended = driver.Check.has_ended

    def until_cut(check, *arguments):
        if (bench.folder / "cut").exists() and (bench.folder / "first run").exists():
            check.end = 0
        return has_ended(check, *arguments)

    bench.patch.setattr(driver.Check, "has_ended", until_cut)
    status, summary, ran = bench.run("--steps", "tests")
    assert status == 1 and ran[1:] == ["good", "wrong", "cut"] and "run it again" in summary
    assert "1 failed, 1 passed" in summary and "test[wrong]: AssertionError: a wrong sum" in summary

    (bench.folder / "first run").unlink()
    status, summary, ran = bench.run("--steps", "tests")
    assert status == 1 and sorted(ran[1:]) == ["cut", "fatal", "hangs", "last"]
    assert "3 failed, 3 passed" in summary and "run it again" not in summary
    log = (bench.logs / "tests.log").read_text()
    assert "a wrong sum" in log and "an illegal access" in log

    bench.sources = "mended"
    (bench.folder / "test_suite.py").write_text(SUITE.partition("    assert")[0])
    status, summary, ran = bench.run("--steps", "tests")
    assert status == 0 and ran[1:] == ["wrong", "fatal", "hangs"] and "6 passed" in summary
