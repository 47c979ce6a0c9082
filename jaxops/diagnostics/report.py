"""What `explain` returns, and how it prints."""

import collections
import dataclasses
import math
import re
from collections.abc import Iterable, Iterator, Sequence

_LONGEST = 20  # more steps than this print in groups


@dataclasses.dataclass(frozen=True)
class Step:
    """One op in one direction. It has either a `kernel`, or the `reason` that XLA runs it.

    `layer` says where in the model it is, and `target` is its FFI target, if it is one of our ops.
    An `opaque` step is a call that cannot be looked into, which `reason` says; it may run anything.
    """

    op: str
    direction: str
    operands: tuple[str, ...]
    results: tuple[str, ...]
    kernel: str | None = None
    reorders: str = ""
    workspace_bytes: int = 0
    reason: str | None = None
    layer: str = ""
    target: str = ""
    opaque: bool = False


@dataclasses.dataclass(frozen=True)
class DeclinedRule:
    """A rewrite rule that found an `op` of its kind in a `layer`, and left it for this `reason`."""

    rule: str
    op: str
    layer: str
    reason: str


def _runner(step: Step) -> str:
    return step.kernel or ("unknown" if step.opaque else "XLA")


def _size(count: int) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count} B" if count else ""


def _row(step: Step) -> tuple[str, ...]:
    notes = step.reason or (step.reorders and f"reorders: {step.reorders}")
    how = _runner(step), _size(step.workspace_bytes), step.layer, notes
    return step.op, step.direction, shapes_of(step), *how


def shapes_of(step: Step) -> str:
    """A fused loop has too many arrays to list, so its largest stands for them."""
    if step.op != "fused_loop":
        return f"{' '.join(step.operands)} -> {' '.join(step.results)}"
    arrays = (*step.operands, *step.results)
    return max(arrays, key=lambda array: math.prod(map(int, re.findall(r"[\[,](\d+)", array))))


def some_layers(steps: Iterable[Step | DeclinedRule]) -> str:
    """The first name, from its last two parts, and how many others there are."""
    first, *others = dict.fromkeys(step.layer for step in steps)
    return "/".join(first.split("/")[-2:]) + f" and {len(others)} more" * bool(others)


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """A function's steps on one platform. Iterate over it, or print it."""

    platform: str
    steps: tuple[Step, ...]
    declined: tuple[DeclinedRule, ...] = ()

    def __iter__(self) -> Iterator[Step]:
        return iter(self.steps)

    def __len__(self) -> int:
        return len(self.steps)

    def __getitem__(self, index: int) -> Step:
        return self.steps[index]

    def __repr__(self) -> str:
        text = "The function has no jaxops ops, convolutions or matrix products."
        if self.steps:
            text = self.table(grouped=len(self.steps) > _LONGEST)
        groups = collections.defaultdict(list)
        for each in self.declined:
            groups[each.rule, each.op, each.reason].append(each)
        rows = [
            (rule, op, str(len(d)), some_layers(d), why) for (rule, op, why), d in groups.items()
        ]
        heading = "rule not applied", "op", "times", "layers", "why"
        return f"{text}\n\n{table([heading, *rows])}" if rows else text

    def table(self, grouped: bool = False) -> str:
        """A row for each step, or for all the steps that run the same way."""
        kernel = f"{self.platform} kernel"
        if not grouped:
            heading = "op", "direction", "shapes", kernel, "workspace", "layer", "notes"
            return table([heading, *map(_row, self.steps)])
        groups = collections.defaultdict(list)
        for step in sorted(self.steps, key=lambda step: (step.kernel is None, step.op)):
            groups[step.op, step.direction, _runner(step), step.reason or ""].append(step)
        rows = [(*how, str(len(s)), some_layers(s), why) for (*how, why), s in groups.items()]
        return table([("op", "direction", kernel, "calls", "layers", "notes"), *rows])
