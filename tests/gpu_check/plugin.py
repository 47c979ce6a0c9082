"""A pytest plugin for the GPU check: records each test as it ends, and leaves out those on record.

It runs under pytest-xdist, which reports a worker that exits, and starts another.
"""

import faulthandler
import json
import os
import pathlib
import sys

import pytest

from tests.gpu_check.journal import Journal

# What the driver says of this job. It is fixed, since all workers must collect the same tests.
JOB = json.loads(pathlib.Path(os.environ["JAXOPS_GPU_CHECK_JOB"]).read_text())
STDERR = pytest.StashKey[int]()


class Recorder:
    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            self._add(report)

    def pytest_collectreport(self, report):
        if report.failed:
            self._add(report)

    def _add(self, report):
        outcome, detail = report.outcome, ""
        if report.failed:
            # pytest would print it at the end, which a run may not reach.
            print(f"\n{report.nodeid}\n{report.longreprtext}", flush=True)
            crash = getattr(report.longrepr, "reprcrash", None)
            text = crash.message if crash else report.longreprtext.strip().rpartition("\n")[2]
            outcome, detail = "FAILED", " ".join(text.split())[:200]
        names = JOB["step"], JOB["job"], report.nodeid
        Journal(*JOB["journal"]).add(*names, outcome, detail, getattr(report, "duration", 0))


def pytest_configure(config):
    # Before any test's output is captured.
    config.stash[STDERR] = os.dup(sys.__stderr__.fileno())
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(Recorder())


def pytest_collection_modifyitems(items):
    done = set(JOB["done"])
    items[:] = [item for item in items if item.nodeid not in done]


def pytest_sessionfinish(session, exitstatus):
    """The journal has the tests' failures. The exit status says whether the run came to its end."""
    ended = exitstatus in (pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.NO_TESTS_COLLECTED)
    if ended and not hasattr(session.config, "workerinput") and _has_nothing_left(session):
        session.exitstatus = pytest.ExitCode.OK


def _has_nothing_left(session):
    scheduler = session.config.pluginmanager.getplugin("dsession").sched
    return scheduler.collection is not None and not scheduler.has_pending


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    faulthandler.dump_traceback_later(
        JOB["hang_seconds"], exit=True, file=item.config.stash[STDERR]
    )
    try:
        return (yield)
    finally:
        faulthandler.cancel_dump_traceback_later()


def _device_works():
    import jax

    try:
        jax.device_get(jax.device_put(1) + 1)
    except Exception:
        return False
    return True


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """After an illegal access, each later test in the process would fail too."""
    report = yield
    if report.failed and not _device_works():
        os.write(item.config.stash[STDERR], f"{item.nodeid}\n{report.longreprtext}\n".encode())
        os._exit(1)
    return report
