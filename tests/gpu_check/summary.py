"""The GPU check's summary: a line for each job, and one for each test that failed."""

import collections

MAX_FAILURES = 20  # listed for one job


def outcome_of(results):
    """A job's, from its results by test."""
    if any(result.outcome == "FAILED" for result in results.values()):
        return "FAILED"
    if "" in results:
        return "passed"
    return "CUT OFF" if results else "NOT RUN"


def describe(step, job, results, sources):
    tests = [result for result in results.values() if result.test]
    counts = collections.Counter(result.outcome.lower() for result in tests)
    notes = [f"{count} {outcome}" for outcome, count in sorted(counts.items())]
    whole = results.get("")
    if whole and (not tests or whole.outcome == "FAILED"):
        notes.append(whole.detail)
    if any(result.sources != sources for result in results.values()):
        notes.append("from before the sources changed" + ", in part" * bool(tests))
    took = f"{whole.seconds:4.0f} s" if whole else ""
    head = f"{step.name:<10} {job:<23} {outcome_of(results):<7} {took:<6}  {', '.join(notes)}"
    failures = [f"    {r.test}: {r.detail}" for r in tests if r.outcome == "FAILED"]
    return "\n".join([head.rstrip(), *failures[:MAX_FAILURES]])


def summarize(steps, journal):
    """The text, and whether every job has passed."""
    lines = ["A rehearsal on the CPU: kernels are emulated, and timings mean nothing."]
    lines, outcomes, has_ended = lines * journal.rehearsal, set(), True
    for step in steps:
        standing = journal.standing(step)
        for job in step.jobs:
            lines.append(describe(step, job, standing[job], journal.sources))
            outcomes.add(outcome_of(standing[job]))
            has_ended &= "" in standing[job]
    if not has_ended:
        lines.append("To go on, run it again with the same --logs.")
    return "\n".join(lines) + "\n", outcomes == {"passed"}
