"""One job of the GPU check as a running process, whose output is logged as it comes."""

import contextlib
import os
import signal
import subprocess
import tempfile
import time

from tests.gpu_check import steps


class Process(contextlib.AbstractContextManager):
    def __init__(self, job, command, env, log):
        self.job, self.began, self._log = job, time.monotonic(), log
        self.last_line = self.last_row = self._unfinished_line = ""
        # A file, since a pipe would stay open in any worker that outlives the command.
        self._output, self._copied = tempfile.TemporaryFile(), 0  # noqa: SIM115
        self._process = subprocess.Popen(
            ["env", *command],  # which reports a missing program as any other failure
            stdout=self._output,
            stderr=self._output,
            cwd=steps.TREE,
            env=env,
            start_new_session=True,
        )

    def poll(self):
        """Logs what is new, and gives the exit status once there is one."""
        status = self._process.poll()
        self._copy(to_the_end=status is not None)
        return status

    def _copy(self, to_the_end):
        file = self._output.fileno()
        new = os.pread(file, os.fstat(file).st_size - self._copied, self._copied)
        self._copied += len(new)
        text = self._unfinished_line + new.decode(errors="replace") + "\n" * to_the_end
        *lines, self._unfinished_line = text.split("\n")
        for line in filter(str.strip, lines):
            print(f"[{self.job}] {line}", file=self._log, flush=True)
            self.last_line = line
            if line.startswith("| ") and "| Case |" not in line:
                self.last_row = line

    def __exit__(self, *_):
        if self._output.closed:
            return
        # A worker that outlives its command would hold the GPU during the later jobs.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._copy(to_the_end=True)
        self._output.close()
