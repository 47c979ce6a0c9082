"""Fits the costs in ffi/cpu/machine.h to this CPU, and prints them.

It times every kernel that serves each direction of some random layers, on one core. The planner
counts each one's work by kind, and the costs are those that best explain the times.
JAXOPS_CPU_ISA chooses the instruction set.
"""

import argparse
import collections
import json
import pathlib
import statistics
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize

from benchmarks.cases import Conv, normal
from benchmarks.random_layers import random_layers
from benchmarks.suites import KERNELS
from jaxops import _cpu  # type: ignore[attr-defined]

SEED = 1  # not the planner suite's, which therefore judges the fit on other layers
# Kernels slower than this many times the best need only be known to lose.
MAX_SLOWDOWN = 3


class Timing(NamedTuple):
    call: str
    kernel: str
    seconds: float
    work: dict[str, float]


def _calls(case: Conv, channels_first: bool) -> Iterator[tuple[str, list[Any], Any, Any]]:
    """Each direction's target, the shapes of its operands and result, and its attributes."""
    x, w, y = case.shapes
    if channels_first:
        x, y = ((shape[0], shape[-1], *shape[1:-1]) for shape in (x, y))
    steps = {"strides": case.stride, "dilation": case.dilation, "low_padding": case.pad}
    attributes: dict[str, Any] = {name: [step] * len(case.size) for name, step in steps.items()}
    attributes |= {"version": 2, "groups": case.groups, "channels_first": int(channels_first)}
    attributes |= {"precision": "default", "activation": "identity", "alpha": 0.0}
    attributes |= {"bias": 0, "residual": 0}
    yield "jaxops_conv", [x, w], y, attributes
    yield "jaxops_conv_input_grad", [y, w], x, attributes
    yield "jaxops_conv_kernel_grad", [x, y], w, attributes


def _time_call(name: str, dtype: str, call: Any, rounds: int) -> Iterator[Timing]:
    target, shapes, result, attributes = call
    plans = {}
    for kernel in KERNELS if dtype == "float32" else ["onednn"]:
        _cpu.configure(kernel=kernel, workers=1, instruction_set=_instruction_set())
        plan = _cpu.plan(target, [(dtype, s) for s in shapes], [(dtype, result)], attributes, 1)
        # A plan whose estimate is unreliable lists no work.
        if plan["kernel"] == kernel and plan["work"]:
            plans[kernel] = plan
    encoded = {k: v if isinstance(v, str) else np.asarray(v)[()] for k, v in attributes.items()}
    native = jax.ffi.ffi_call(target, jax.ShapeDtypeStruct(result, dtype))
    function = jax.jit(lambda *arrays: native(*arrays, **encoded))
    arrays = [jnp.asarray(array.astype(jnp.dtype(dtype))) for array in normal(*shapes)]
    least = dict.fromkeys(plans, np.inf)
    for number in range(rounds + 1):
        for kernel in plans:
            if number > 3 and least[kernel] > 2 * MAX_SLOWDOWN * min(least.values()):
                continue
            _cpu.configure(kernel=kernel, workers=1, instruction_set=_instruction_set())
            start = time.perf_counter()
            function(*arrays).block_until_ready()
            least[kernel] = min(least[kernel], time.perf_counter() - start)
    return (Timing(f"{name} {target}", k, least[k], plans[k]["work"]) for k in plans)


def _instruction_set() -> str:
    return _cpu.info()["instruction_set"]


def measure(count: int, rounds: int) -> Iterator[Timing]:
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    for index, case in enumerate(random_layers(count, SEED)):
        forms = [("float32", False)] + [("float32", True)] * (index % 4 == 0)
        for dtype, first in forms + [("bfloat16", False)] * (index % 4 == 1):
            for call in _calls(case, first):
                yield from _time_call(f"{case.name} {first}-{dtype}", dtype, call, rounds)


def _by_call(timings: list[Timing]) -> list[list[Timing]]:
    grouped = collections.defaultdict(list)
    for timing in timings:
        grouped[timing.call].append(timing)
    return list(grouped.values())


def fit(timings: list[Timing]) -> dict[str, float]:
    """The seconds for each kind of work, none negative, with the least relative errors."""
    kept = [
        timing
        for rivals in _by_call(timings)
        for timing in rivals
        if timing.seconds <= MAX_SLOWDOWN * min(rival.seconds for rival in rivals)
    ]
    kinds = sorted({kind for timing in kept for kind in timing.work})
    # The last column is the cost of any call, which is no kernel's.
    shares = np.array([[*(t.work.get(kind, 0) for kind in kinds), 1] for t in kept], float)
    shares /= np.array([[timing.seconds] for timing in kept])
    scales = shares.max(axis=0)
    start = scipy.optimize.nnls(shares / scales, np.ones(len(kept)))[0] + 1e-3
    # Errors count by ratio, and the few timings that a busy machine spoilt count little.
    found = scipy.optimize.least_squares(
        lambda costs: np.log(shares / scales @ costs),
        start,
        bounds=(0, np.inf),
        loss="soft_l1",
        f_scale=0.1,
    )
    return dict(zip(kinds, found.x / scales, strict=False))


def regrets(timings: list[Timing], costs: dict[str, float]) -> list[float]:
    """For each call, the time of the kernel that the costs would choose over the best one's."""

    def estimate(timing: Timing) -> float:
        return sum(costs.get(kind, 0) * count for kind, count in timing.work.items())

    return [
        min(rivals, key=estimate).seconds / min(rival.seconds for rival in rivals)
        for rivals in _by_call(timings)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fit_costs", description=__doc__)
    parser.add_argument("--layers", type=int, default=300, help="default: 300")
    parser.add_argument("--rounds", type=int, default=7, help="runs of each kernel (default: 7)")
    parser.add_argument("--ghz", type=float, default=3.5, help="the clock (default: 3.5)")
    parser.add_argument("--save", type=pathlib.Path, help="write the timings to this JSON file")
    options = parser.parse_args()
    timings = list(measure(options.layers, options.rounds))
    if options.save:
        options.save.write_text(json.dumps([timing._asdict() for timing in timings]))
    costs = fit(timings)
    for kind, seconds in costs.items():
        print(f"{kind:20} {seconds * options.ghz * 1e9:.3g}")
    found = regrets(timings, costs)
    mean = statistics.geometric_mean(found)
    print(
        f"On {_instruction_set()}, choices by these costs take {mean:.3f} "
        f"times as long as the best, and at worst {max(found):.2f}."
    )


if __name__ == "__main__":
    main()
