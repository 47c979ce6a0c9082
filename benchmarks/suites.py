"""The suites: their cases, who runs them, the figures that follow and their targets."""

import dataclasses
import functools
import pathlib
import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from benchmarks import cases, inference, odd_calls, stock
from benchmarks.cases import Case, load
from benchmarks.random_layers import random_layers

LAYOUTS = ("channels_first", "channels_last")
# Without the instructions, PyTorch emulates bfloat16, which is no fair rival.
_CPU_INFO = pathlib.Path("/proc/cpuinfo")
HAS_BFLOAT16 = _CPU_INFO.exists() and "bf16" in _CPU_INFO.read_text()
KERNELS = (
    "direct",
    "col2im",
    "depthwise",
    "planar",
    "filter",
    "winograd4",
    "winograd3",
    "winograd2",
    "onednn",
)


@dataclasses.dataclass(frozen=True)
class Entrant:
    """One way to run a case. A column of a table shows the fastest of its entrants."""

    column: str
    engine: str
    variant: str = ""
    cores: int | None = None
    change: Callable[[Any], Case] | None = None  # runs another case in its place
    same_results: bool = True
    own_process: bool = False  # whose peak memory then covers all its steps, not just the first


class Figure(NamedTuple):
    """`formula` takes the named columns' `quantity`. The first column is the suite's subject."""

    title: str
    columns: tuple[str, ...]
    formula: Callable[..., float] = lambda ours, theirs: theirs / ours
    quantity: str = "seconds"
    unit: str = "x"


class Target(NamedTuple):
    figure: Figure
    statistic: str  # "geometric mean", "least" or "greatest"
    goal: float | None = None
    tag: str = ""
    is_ceiling: bool = False  # the goal of the greatest always is one


@dataclasses.dataclass(frozen=True)
class Suite:
    title: str
    cases: Sequence[Case]
    entrants: Callable[[Any], Sequence[Entrant]]
    targets: Sequence[Target] = ()
    weight: float = 1  # a case's share of the run's time
    fresh_processes: bool = False  # so that memory kept from earlier cases hides none of a peak
    by_default: bool = True
    turn: float = 1  # scales the length of a turn
    summary: Callable[[list[float]], float] = statistics.median  # of the rounds

    @property
    def figures(self) -> list[Figure]:
        return list(dict.fromkeys(target.figure for target in self.targets))


def _three_engines(case: Case) -> list[Entrant]:
    is_lrn = isinstance(case, cases.Pointwise) and case.op == "lrn"
    torch_variants = list(LAYOUTS)
    if isinstance(case, cases.RaggedConv):
        torch_variants = [f"{way}, {layout}" for way in ("padded", "loop") for layout in LAYOUTS]
    return [
        Entrant("jaxops", "jaxops"),
        *(Entrant("PyTorch", "torch", variant) for variant in torch_variants),
        *(Entrant("JAX", "jax", v) for v in (("slices", "reduce_window") if is_lrn else ("",))),
    ]


def _against_jax(_: Case) -> list[Entrant]:
    return [Entrant("jaxops", "jaxops"), Entrant("JAX", "jax")]


def _drop_ins(_: Case) -> list[Entrant]:
    return [
        *(Entrant(name, "jaxops", name, own_process=True) for name in DROP_IN_SPEEDS),
        *(Entrant("PyTorch", "torch", layout, same_results=False) for layout in LAYOUTS),
        Entrant("JAX", "jax", own_process=True),
    ]


def _mixed(_: Case) -> list[Entrant]:
    wide = functools.partial(dataclasses.replace, dtype="float32")
    return [
        Entrant("jaxops", "jaxops", "enable", own_process=True),
        Entrant("float32", "jaxops", "enable", change=wide, same_results=False, own_process=True),
        *(Entrant("PyTorch", "torch", way, same_results=False) for way in LAYOUTS if HAS_BFLOAT16),
    ]


def _lifted(case: Any) -> list[Entrant]:
    kinds = "padded", "loop", *["packed"] * case.aligns
    ways = [f"{kind}, {layout}" for kind in kinds for layout in LAYOUTS]
    return [
        Entrant("jaxops", "jaxops", "accelerate"),
        Entrant("dense", "jaxops", "accelerate", change=stock.dense_like, same_results=False),
        *(Entrant("PyTorch", "torch", way, same_results=False) for way in ways),
    ]


def _drop_in_targets(name: str, goals: dict[str, tuple[float | None, float]]) -> list[Target]:
    """`goals` has, for each kind of model, the geometric mean and the least."""
    speed = DROP_IN_SPEEDS[name]
    memory = Figure(f"{name}'s peak memory / JAX's", ("JAX", name), quantity="peak_bytes")
    compiling = Figure(f"{name}'s compile time / JAX's", ("JAX", name), quantity="compile_seconds")
    return [
        *(
            Target(speed, statistic, goal, tag)
            for tag, pair in goals.items()
            for statistic, goal in zip((MEAN, "least"), pair, strict=True)
        ),
        Target(memory, "greatest", 1),
        Target(compiling, "greatest", 1.2),
    ]


def _one_and_two_cores(_: Case) -> list[Entrant]:
    return [Entrant("two cores", "jaxops", cores=2), Entrant("one core", "jaxops", cores=1)]


def _batch_times(factor: int, column: str) -> Entrant:
    def change(case: Any) -> Case:
        return dataclasses.replace(case, batch=case.batch * factor)

    return Entrant(column, "jaxops", change=change, same_results=False)


def _direction(computes: str) -> Entrant:
    def change(case: Any) -> Case:
        return dataclasses.replace(case, computes=computes)

    return Entrant(computes.replace("_", " "), "jaxops", change=change, same_results=False)


def _named(pool: Sequence[Case], *names: str) -> list[Case]:
    return [case for case in pool if case.name in names]


MEAN = "geometric mean"
VS_TORCH = Figure("vs PyTorch", ("jaxops", "PyTorch"))
VS_JAX = Figure("vs JAX", ("jaxops", "JAX"))
VS_FLOAT32 = Figure("vs float32", ("jaxops", "float32"))
TEMPORARY = Figure(
    "temporary memory / float32's", ("float32", "jaxops"), quantity="temporary_bytes"
)
MEMORY = Figure("peak memory / JAX's", ("JAX", "jaxops"), quantity="peak_bytes")
DROP_IN_SPEEDS = {
    name: Figure(f"{name} vs PyTorch", (name, "PyTorch")) for name in ("accelerate", "enable")
}
VS_ENGINES = Figure(
    "vs the better engine",
    ("freeze", "ONNX Runtime", "OpenVINO"),
    lambda ours, *theirs: min(theirs) / ours,
)
VS_ALL_ENGINES = VS_ENGINES._replace(
    title="vs the best engine", columns=(*VS_ENGINES.columns, "PyTorch")
)
VS_OPENVINO = Figure("vs OpenVINO", ("jaxops", "OpenVINO"))
TWO_CORES = Figure("speed-up", ("two cores", "one core"))
TEN_TIMES = ("batch", "10 x batch")

CONV, RAGGED = load("conv", cases.Conv), load("ragged", cases.RaggedConv)
DENSE = [
    cases.Conv(f"{model}_{layer}", batch, [tokens], inputs * width, outputs * width, kernel=1)
    for model, batch, tokens, width in (("vit_s", 4, 197, 384), ("bert_base", 8, 128, 768))
    for layer, inputs, outputs in (("projection", 1, 1), ("up", 1, 4), ("down", 4, 1))
]
ATTENTION = [
    cases.Attention(f"{tokens}{'_causal' * is_causal}", batch, tokens, heads, is_causal)
    for tokens, batch, heads in ((64, 16, 8), (197, 4, 6), (512, 2, 8), (2048, 1, 4), (8192, 1, 2))
    for is_causal in (False, True)
]
CONV_TARGETS = (
    Target(VS_TORCH, MEAN, 2.3),
    Target(VS_TORCH, "least", 1.0),
    Target(VS_TORCH, MEAN, 1.7, "3x3"),
    Target(VS_JAX, MEAN, 6),
)
REGRET = Figure("chosen / best forced", ("best forced", "chosen"))
OVERHEAD = load("overhead", cases.Conv)

SUITES = {
    "stock": Suite(
        "A training step of an unmodified model. Compile time includes tracing and lowering",
        list(stock.MODELS.values()),
        _drop_ins,
        (
            *_drop_in_targets("accelerate", {"CNN": (1.5, 1.0), "attention": (None, 1.0)}),
            *_drop_in_targets("enable", {"CNN": (1.9, 1.25), "attention": (1.35, 1.15)}),
        ),
        weight=8,
        fresh_processes=True,
    ),
    "mixed": Suite(
        "A training step of a stock model in mixed bfloat16 under `enable()`, against our own "
        "float32 and `torch.autocast`. Without bfloat16 arithmetic, PyTorch is not run",
        [dataclasses.replace(model, dtype="bfloat16") for model in stock.MODELS.values()],
        _mixed,
        (
            *(Target(VS_FLOAT32, *goal) for goal in ((MEAN, 1.0), ("least", 0.93))),
            Target(TEMPORARY, MEAN, 0.65, is_ceiling=True),
            Target(TEMPORARY, "greatest"),
            *(Target(VS_TORCH, *goal) for goal in ((MEAN, 1.35), ("least", 1.1)) if HAS_BFLOAT16),
        ),
        weight=8,
        fresh_processes=True,
    ),
    "lifted": Suite(
        "A training step of a stock model under `ragged.vmap`, against the best of PyTorch's "
        "padding, loop and packed sequences, and against a dense batch of as many pixels under "
        "`accelerate`",
        stock.RAGGED_MODELS,
        _lifted,
        (
            Target(VS_TORCH, MEAN, 3, "CNN"),
            Target(VS_TORCH, MEAN, 1.8, "sequence"),
            Target(VS_TORCH, "least", 1.3, "sequence"),
            Target(Figure("vs dense", ("jaxops", "dense")), MEAN, 0.9),
        ),
        weight=8,
        fresh_processes=True,
    ),
    "texts": Suite(
        "MiniLM under `freeze` and `ragged.vmap`, against the best of ONNX Runtime's loop and "
        "length-sorted batches",
        [cases.Texts("short", 64, (6, 48)), cases.Texts("long", 32, (20, 256))],
        lambda _: [
            Entrant("freeze", "jaxops"),
            *(Entrant("ONNX Runtime", "onnxruntime", f"{n} at a time") for n in (1, 4, 8, 16)),
        ],
        (Target(Figure("vs ONNX Runtime", ("freeze", "ONNX Runtime")), MEAN, 1.25),),
        weight=4,
        by_default=False,
    ),
    "conv": Suite("Dense convolution", CONV, _three_engines, CONV_TARGETS),
    "conv_other": Suite(
        "Other shapes of the same kinds",
        load("conv_other", cases.Conv),
        _three_engines,
        CONV_TARGETS,
    ),
    "dense": Suite(
        "A transformer's dense layers, as the 1x1 convolutions that `accelerate` makes of them",
        DENSE,
        _three_engines,
        (Target(VS_TORCH, MEAN), Target(VS_JAX, MEAN)),
        turn=2,
    ),
    "attention": Suite(
        "`jaxops.attention` and its gradients, by the number of tokens",
        ATTENTION,
        lambda _: [Entrant("jaxops", "jaxops"), *(Entrant("PyTorch", "torch", v) for v in LAYOUTS)],
        (Target(VS_TORCH, MEAN, 1.3), Target(VS_TORCH, "least", 1.0)),
        weight=2,
        turn=2,
    ),
    "ragged": Suite(
        "Ragged convolution, against padded JAX and the better of PyTorch's padding and loop",
        RAGGED,
        _three_engines,
        (Target(VS_TORCH, MEAN, 2.5), Target(VS_TORCH, "least", 2), Target(VS_JAX, MEAN, 10)),
        weight=2,
    ),
    "pointwise": Suite(
        "LRN and activations",
        load("pointwise", cases.Pointwise),
        _three_engines,
        (
            Target(VS_TORCH, MEAN, 20, "lrn"),
            Target(VS_JAX, MEAN, 20, "lrn"),
            Target(VS_TORCH, MEAN, 1.3, "activation"),
            Target(VS_TORCH, "least", 0.95, "activation"),
            Target(VS_JAX, MEAN, 1.2, "activation"),
        ),
    ),
    "model": Suite(
        "A training step of a convolutional trunk",
        load("model", cases.Model),
        _three_engines,
        (
            Target(VS_TORCH, MEAN, 1.7),
            Target(VS_TORCH, "least", 1.2),
            Target(VS_JAX, MEAN, 6),
            Target(MEMORY, "greatest", 1),
        ),
        weight=8,
        fresh_processes=True,
    ),
    "reported": Suite(
        "Cases that JAX's users report as slow",
        load("reported"),
        _three_engines,
        (Target(VS_TORCH, "least", 0.9), Target(VS_JAX, "least", 1)),
        weight=2,
    ),
    "odd": Suite(
        "Small and odd calls under `accelerate`",
        [cases.OddCall(name) for name in odd_calls.CALLS],
        _against_jax,
        (Target(VS_JAX, MEAN), Target(VS_JAX, "least", 0.9)),
        weight=0.5,
        turn=0.5,
    ),
    "types": Suite(
        "Float64 and complex convolution",
        load("types", cases.Conv),
        _against_jax,
        (Target(VS_JAX, "least", 3),),
    ),
    "bfloat16": Suite(
        "Convolution of bfloat16 data, against the same in float32 and plain JAX",
        load("bfloat16", cases.Conv),
        lambda case: [
            *_against_jax(case),
            Entrant(
                "float32", "jaxops", change=functools.partial(dataclasses.replace, dtype="float32")
            ),
        ],
        (Target(VS_FLOAT32, MEAN), Target(VS_JAX, MEAN)),
    ),
    "accelerate": Suite(
        "`accelerate` on a plain model, against jaxops.conv with bias and activation outside",
        load("accelerate", cases.Model),
        lambda _: [
            Entrant("accelerate", "jaxops", "accelerate"),
            Entrant("by hand", "jaxops", "unfused"),
        ],
        (Target(Figure("time / by hand", ("by hand", "accelerate")), "greatest", 1.1),),
        weight=2,
    ),
    "ragged_model": Suite(
        "A ragged ResNet's training step. Unmasked padding gives other results, and bounds what "
        "any masking could reach",
        load("ragged_model", cases.Model),
        lambda _: [
            Entrant("ragged", "jaxops", "ragged"),
            Entrant("masked", "jaxops", "masked"),
            Entrant("unmasked", "jaxops", "padded", same_results=False),
        ],
        (
            Target(Figure("vs masked", ("ragged", "masked")), "least", 2),
            Target(Figure("vs unmasked", ("ragged", "unmasked")), "least"),
        ),
        weight=4,
    ),
    "overhead": Suite(
        f"A chain of {OVERHEAD[0].repeat} tiny convolutions in one program",
        OVERHEAD,
        _against_jax,
        (
            Target(
                Figure(
                    "more for each call",
                    ("jaxops", "JAX"),
                    lambda ours, theirs: (ours - theirs) * 1e6 / OVERHEAD[0].repeat,
                    unit=" µs",
                ),
                "greatest",
                10,
            ),
        ),
    ),
    "cores": Suite(
        "Two cores against one",
        _named([*CONV, *RAGGED], "resnet_3x3_56", "resnet_1x1", "single_image_3x3", "feature_maps"),
        _one_and_two_cores,
        (Target(TWO_CORES, MEAN, 1.8),),
        weight=0.5,
    ),
    "frozen_cores": Suite(
        "Two cores against one, under `freeze` at batch 1",
        [case for case in inference.CASES if case.batch == 1],
        _one_and_two_cores,
        (Target(TWO_CORES, MEAN, 1.7), Target(TWO_CORES, "least", 1.5)),
        weight=2,
        turn=3,
    ),
    "batch": Suite(
        "Ten times the batch",
        _named([*CONV, *RAGGED], "resnet_3x3_56", "many_tiny"),
        lambda _: [Entrant("batch", "jaxops"), _batch_times(10, "10 x batch")],
        (
            Target(Figure("growth in time", TEN_TIMES), "greatest"),
            Target(Figure("growth in memory", TEN_TIMES, quantity="peak_bytes"), "greatest"),
        ),
        fresh_processes=True,
    ),
    "inference": Suite(
        "Inference under `freeze`, against dedicated engines with the same weights",
        inference.CASES,
        lambda _: [
            Entrant("freeze", "jaxops"),
            Entrant("loaded", "jaxops", "loaded", own_process=True),
            Entrant("ONNX Runtime", "onnxruntime"),
            Entrant("OpenVINO", "openvino"),
        ],
        (
            Target(VS_ENGINES, MEAN, 1.15),
            Target(VS_ENGINES, MEAN, 1.3, "batch 1"),
            Target(VS_ENGINES, MEAN, 1.15, "batch 8"),
            Target(VS_ENGINES, "least", 1.0),
            Target(Figure("loaded vs freeze", ("loaded", "freeze")), MEAN, 0.95),
        ),
        weight=8,
        turn=4,
    ),
    "bfloat16_inference": Suite(
        'Inference at batch 1 under `freeze(precision="bfloat16")`, against our own float32 and '
        "OpenVINO's defaults, which are bfloat16 where the CPU has that arithmetic",
        [dataclasses.replace(c, precision="bfloat16") for c in inference.CASES if c.batch == 1],
        lambda _: [
            Entrant("jaxops", "jaxops"),
            Entrant(
                "float32",
                "jaxops",
                change=functools.partial(dataclasses.replace, precision="float32"),
                own_process=True,
            ),
            Entrant("OpenVINO", "openvino"),
        ],
        (
            Target(VS_OPENVINO, MEAN, 1.15),
            Target(VS_OPENVINO, "least", 0.9),
            Target(VS_FLOAT32, MEAN),
            Target(VS_FLOAT32, "least", 1.0),
        ),
        weight=8,
        turn=4,
    ),
    "served": Suite(
        "Stock models with attention under `freeze`, at batch 1. The engines run PyTorch's export",
        stock.SERVED_MODELS,
        lambda _: [
            Entrant("freeze", "jaxops"),
            Entrant("ONNX Runtime", "onnxruntime", same_results=False),
            Entrant("OpenVINO", "openvino", same_results=False),
            *(Entrant("PyTorch", "torch", layout, same_results=False) for layout in LAYOUTS),
            Entrant("JAX", "jax"),
        ],
        (Target(VS_ALL_ENGINES, MEAN, 1.15), Target(VS_ALL_ENGINES, "least", 1.0)),
        weight=8,
        turn=4,
    ),
    "planner": Suite(
        "The planner's choice on random layers, against the best kernel that can be forced",
        random_layers(200, seed=0),
        lambda _: [
            Entrant("chosen", "jaxops", "automatic"),
            *(Entrant("best forced", "jaxops", kernel) for kernel in KERNELS),
        ],
        (Target(REGRET, MEAN, 1.05, is_ceiling=True), Target(REGRET, "greatest", 1.3)),
        weight=0.2,
        by_default=False,
        turn=0.2,
        summary=min,  # the best of many medians would be the luckiest
    ),
    "directions": Suite(
        "Each direction of the dense convolutions alone",
        CONV,
        lambda _: [_direction(name) for name in ("forward", "input_gradient", "kernel_gradient")],
        by_default=False,
    ),
}
