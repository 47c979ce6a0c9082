"""The GPU check's results, a line of JSON for each, from which a later run goes on."""

import collections
import contextlib
import json
import pathlib
from typing import NamedTuple


class Result(NamedTuple):
    step: str
    job: str
    test: str  # empty for the job as a whole
    outcome: str  # "passed", "skipped" or "FAILED"
    detail: str
    seconds: float
    sources: str  # a digest of the code that ran
    rehearsal: bool


class Journal(NamedTuple):
    path: str
    sources: str
    rehearsal: bool

    def add(self, step, job, test, outcome, detail, seconds):
        result = Result(step, job, test, outcome, detail, round(seconds, 1), *self[1:])
        with open(self.path, "a") as file:
            # The break comes first, in case the last writer was killed in mid-line.
            file.write(f"\n{json.dumps(result._asdict())}")

    def standing(self, step):
        """By job and test, the step's results that need not be found again.

        A change to the sources voids the failures, and all of an essential step.
        """
        latest = {}
        pathlib.Path(self.path).touch()
        for line in pathlib.Path(self.path).read_text().splitlines():
            with contextlib.suppress(json.JSONDecodeError):
                result = Result(**json.loads(line))
                if (result.step, result.rehearsal) == (step.name, self.rehearsal):
                    latest[result.job, result.test] = result
        by_job, reopened = collections.defaultdict(dict), set()
        for (job, test), result in latest.items():
            outlasts_a_change = result.outcome != "FAILED" and not step.is_essential
            if result.sources == self.sources or outlasts_a_change:
                by_job[job][test] = result
            else:
                reopened.add(job)
        for job in reopened:
            if "" in by_job[job] and by_job[job][""].sources != self.sources:
                del by_job[job][""]
        return by_job
