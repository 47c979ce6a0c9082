"""Times a case: its entrants take turns for several rounds, each with the others idle."""

import dataclasses
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from benchmarks import cases, networks
from benchmarks.suites import KERNELS, Entrant
from benchmarks.worker import Worker, WorkerError

# Of the norm. A network's gradient is looser: rounding flips relus, and batch norm amplifies it.
LAYER_TOLERANCE, NETWORK_TOLERANCE = 1e-3, 5e-2
BFLOAT16_TOLERANCE = 2**-7


@dataclasses.dataclass(frozen=True)
class Budget:
    rounds: int
    turn: float  # seconds for which an entrant repeats its step in each round
    allowance: float  # seconds of steps after which an entrant sits out the other rounds
    patience: float  # seconds after which a first step is abandoned
    deadline: float  # on the monotonic clock; no round but the first starts after it
    summary: Callable[[list[float]], float]  # of the rounds' medians


class Workers:
    """One process for each engine and number of cores, or entrant that asks for its own."""

    def __init__(self) -> None:
        self._started: dict[tuple[str, int | None, str], Worker] = {}
        self.versions: dict[str, Any] = {}

    def of(self, entrant: Entrant) -> Worker:
        key = entrant.engine, entrant.cores, entrant.column if entrant.own_process else ""
        if key not in self._started or not self._started[key].alive:
            self._started[key] = Worker(entrant.engine, entrant.cores)
            self.versions |= self._started[key].ask("describe")
        return self._started[key]

    def close(self) -> None:
        while self._started:
            self._started.popitem()[1].close()


def _warm_up(worker: Worker, key: int, case: cases.Case, entrant: Entrant, patience: float) -> Any:
    try:
        worker.ask(
            "prepare", key, entrant.change(case) if entrant.change else case, entrant.variant
        )
        return worker.ask("first_step", key, timeout=patience)
    except TimeoutError:
        return {"abandoned_after": patience}
    except WorkerError as error:
        return {"error": str(error)}


def _disagreement(ours: list[np.ndarray], theirs: list[np.ndarray]) -> float:
    if [a.shape for a in ours] != [b.shape for b in theirs]:
        return np.inf
    pairs = zip(ours, theirs, strict=True)
    return float(np.max([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs]))


def _check_agreement(case: cases.Case, entrants: Sequence[Entrant], records: list[Any]) -> None:
    is_network = isinstance(case, cases.Model | cases.StockModel)
    tolerance = NETWORK_TOLERANCE if is_network else LAYER_TOLERANCE
    if getattr(case, "dtype", "") == "bfloat16":
        tolerance = BFLOAT16_TOLERANCE
    if getattr(case, "precision", "") == "bfloat16":
        tolerance = NETWORK_TOLERANCE
    first = None
    for entrant, record in zip(entrants, records, strict=True):
        values = record.pop("values", None)
        if values is None or not entrant.same_results:
            continue
        if first is None:
            first = values
            continue
        record["disagreement"] = _disagreement(first, values)
        if not record["disagreement"] <= tolerance:
            record["error"] = f"its results differ from the first's by {record['disagreement']:.2g}"


def _check_parameters(records: list[Any]) -> None:
    counted = [record for record in records if "parameters" in record]
    for record in counted:
        count, expected = record["parameters"], counted[0]["parameters"]
        if count != expected:
            record["error"] = f"it has {count} parameters, and the first has {expected}"


def _drop_unserved(entrants: Sequence[Entrant], records: list[Any]) -> None:
    """A forced kernel that served no call gave way to the planner's choice, so it is not timed."""
    for entrant, record in zip(entrants, records, strict=True):
        ran = {name.split(": ")[1] for name in record.get("kernels", ())}
        if entrant.variant in KERNELS and entrant.variant not in ran:
            record.pop("first_seconds", None)


def _repeats(entrants: Sequence[Entrant], records: list[Any]) -> list[tuple[Any, Any]]:
    """Each forced entrant that ran the very kernels of an earlier one, with that one.

    They are one program. Timed apart, the best of them would be the luckiest, not the fastest.
    """
    pairs = []
    for entrant, record in zip(entrants, records, strict=True):
        if entrant.variant in KERNELS and "first_seconds" in record:
            timed = (other for other in records if "first_seconds" in other)
            first = next(other for other in timed if other["kernels"] == record["kernels"])
            pairs += [(record, first)] * (first is not record)
    return pairs


def _take_turns(workers: list[Worker], records: list[Any], budget: Budget) -> None:
    """A turn's first step is not counted, unless there is no time for a second. A loop never
    pauses, and in a pause the caches go cold and a virtual machine's host takes back free memory.
    """
    spent = [record.get("first_seconds", np.inf) for record in records]
    for number in range(budget.rounds):
        if number and time.monotonic() > budget.deadline:
            return
        for key, (worker, record) in enumerate(zip(workers, records, strict=True)):
            if worker.alive and spent[key] < budget.allowance:
                warms = record["first_seconds"] < budget.allowance / 2
                times = worker.ask("time", key, budget.turn, warms)
                record["rounds"].append(statistics.median(times[warms:]))
                spent[key] += sum(times)


def measure(
    case: cases.Case, entrants: Sequence[Entrant], pool: Workers, budget: Budget
) -> dict[str, Any]:
    """An entrant's `seconds` is the summary of its rounds' medians, or else its first step's."""
    workers, records = [], []
    for key, entrant in enumerate(entrants):
        workers.append(pool.of(entrant))
        record = {"column": entrant.column, "variant": entrant.variant, "rounds": []}
        records.append(record | _warm_up(workers[-1], key, case, entrant, budget.patience))
    _check_agreement(case, entrants, records)
    _check_parameters(records)
    _drop_unserved(entrants, records)
    repeats = _repeats(entrants, records)
    for record, _ in repeats:
        del record["first_seconds"]
    _take_turns(workers, records, budget)
    for record, first in repeats:
        record.update(first_seconds=first["first_seconds"], rounds=first["rounds"])
    for key, (entrant, worker, record) in enumerate(zip(entrants, workers, records, strict=True)):
        if entrant.own_process and worker.alive and record.get("peak_bytes"):
            record["peak_bytes"] = max(record["peak_bytes"], worker.ask("peak_bytes", key))
    for worker in set(workers):
        if worker.alive:
            worker.ask("forget")
    for record in records:
        if "first_seconds" in record:
            record["seconds"] = budget.summary(record["rounds"] or [record["first_seconds"]])
    flops, moved = (networks.Plan(case) if isinstance(case, cases.Model) else case).work()
    return {"case": dataclasses.asdict(case), "flops": flops, "bytes": moved, "entrants": records}
