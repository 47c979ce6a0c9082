"""`profile`: where a function's time goes, from JAX's own profiler."""

import collections
import dataclasses
import gzip
import json
import pathlib
import re
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax

from jaxops.diagnostics import explain, report
from jaxops.diagnostics.flat_call import over_arrays
from jaxops.diagnostics.report import Step

_RUNS = 3
_SHOWN = 15
# The time of these is that of the instructions inside them.
_CONTAINERS = "while", "conditional", "call"
_INSTRUCTION = re.compile(r"^\s*(?:ROOT )?%(\S+) = (.*?) ([\w-]+)\((.*)$", re.MULTILINE)


@dataclasses.dataclass(frozen=True)
class Timing:
    """Calls of one op on one set of shapes. For XLA's own work, `kernel` is "XLA"."""

    layers: str
    op: str
    direction: str
    kernel: str
    shapes: str
    calls: int = 0
    seconds: float = 0.0


@dataclasses.dataclass(frozen=True, repr=False)
class Profile:
    """One run's `timings`, the longest first, and the `seconds` that it took. Print it.

    XLA runs independent ops at the same time, so the timings may add up to more.
    """

    timings: tuple[Timing, ...]
    seconds: float

    def __iter__(self) -> Iterator[Timing]:
        return iter(self.timings)

    @property
    def xla_share(self) -> float:
        """Of the ops' time, the part outside our kernels."""
        total = sum(timing.seconds for timing in self)
        return sum(t.seconds for t in self if t.kernel == "XLA") / total if total else 0.0

    def __repr__(self) -> str:
        total = sum(timing.seconds for timing in self) or 1

        def row(timings: list[Timing], *names: str) -> tuple[str, ...]:
            seconds, calls = sum(t.seconds for t in timings), sum(t.calls for t in timings)
            return f"{1e3 * seconds:.2f}", f"{seconds / total:.0%}", str(calls), *names

        def total_row(timings: list[Timing], name: str, kernel: str = "") -> tuple[str, ...]:
            return row(timings, name, kernel, "", "")

        kinds = collections.defaultdict(list)
        for t in self:
            kinds[("", t.kernel) if t.kernel == "XLA" else (t.op, t.kernel)].append(t)
        rows = [
            ("ms", "share", "calls", "op", "kernel", "layers", "shapes"),
            *(
                row([t], f"{t.op} {t.direction}".strip(), t.kernel, t.layers, t.shapes)
                for t in self.timings[:_SHOWN]
            ),
            ("",) * 7,
            *(total_row(ts, f"all {op}".strip(), kernel) for (op, kernel), ts in kinds.items()),
            total_row(list(self), "total"),
        ]
        return f"{report.table(rows)}\nA run takes {1e3 * self.seconds:.2f} ms."


def _sizes(types: Iterable[str]) -> tuple[tuple[str, ...], ...]:
    """What the types in a `Step` and in XLA's text have in common."""
    shapes = re.findall(r"\w\[([\d,]*)\]", " ".join(types))
    return tuple(tuple(n for n in shape.split(",") if n not in ("", "1")) for shape in shapes)


def _instructions(text: str, steps: Iterable[Step]) -> dict[str, Timing]:
    """What each of a compiled module's instructions is, by name."""
    alike = collections.defaultdict(list)
    for step in steps:
        alike[step.target, _sizes(step.operands), _sizes(step.results)].append(step)
    found = {}
    for name, result, opcode, rest in _INSTRUCTION.findall(text):
        call = re.search(r'"(jaxops_\w+)", operand_layout_constraints=\{(.*?\})\}', rest)
        same = alike.get((call[1], _sizes([call[2]]), _sizes([result]))) if call else None
        if same:
            step = same[0]
            how = step.op, step.direction, step.kernel or "", report.shapes_of(step)
            found[name] = Timing(report.some_layers(same), *how)
        elif opcode not in _CONTAINERS:
            op = re.sub(r"[.\d]*(\.clone.*)?$", "", name)
            shape = re.sub(r"\{.*?\}", "", result)
            found[name] = Timing("", op, "", "native" if call else "XLA", shape)
    return found


def _events(run: Callable[[], Any]) -> Iterator[tuple[str, float]]:
    """Each instruction that ran, and its seconds."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            run()
        # Not through ProfileData, which aborts on some events in JAX 0.12.
        (path,) = pathlib.Path(folder).rglob("*.trace.json.gz")
        trace = json.loads(gzip.decompress(path.read_bytes()))
    for event in trace["traceEvents"]:
        if name := event.get("args", {}).get("hlo_op"):
            yield name, event["dur"] / 1e6


def profile(f: Callable[..., Any], *args: Any, **kwargs: Any) -> Profile:
    """Compiles `f(*args, **kwargs)`, runs it a few times, and says where its time goes.

    Pass the function as you run it, with `accelerate` and `grad`. It runs a copy, so every model
    is left as it was, and nothing is donated. JAX's profiler must not be running already.
    """
    of_arrays, arrays = over_arrays("profile", f, args, kwargs)
    if any(isinstance(array, jax.ShapeDtypeStruct) for array in arrays):
        raise TypeError("profile: an argument is a ShapeDtypeStruct; pass arrays, or use explain.")
    arrays = jax.device_put(arrays)
    compiled = jax.jit(of_arrays).lower(*arrays).compile()
    known = _instructions(compiled.as_text() or "", explain.explanation_of(of_arrays, arrays))
    durations = []

    def run() -> None:
        for _ in range(_RUNS):
            start = time.perf_counter()
            jax.block_until_ready(compiled(*arrays))
            durations.append(time.perf_counter() - start)

    jax.block_until_ready(compiled(*arrays))
    times = collections.defaultdict(list)
    for name, seconds in _events(run):
        if name in known:
            times[known[name]].append(seconds)
    timings = (
        dataclasses.replace(timing, calls=len(seconds) // _RUNS, seconds=sum(seconds) / _RUNS)
        for timing, seconds in times.items()
    )
    return Profile(tuple(sorted(timings, key=lambda t: -t.seconds)), statistics.mean(durations))
