"""What the GPU check runs, in the order of what it proves."""

import pathlib
import sys
from typing import NamedTuple

ROOT = pathlib.Path(__file__).resolve().parents[2]
OBJECTS = ROOT / "build/gpu/objects"
# A copy of the tests beside the built package, which the sources would otherwise hide.
TREE = ROOT / "build/gpu/tree"


class Step(NamedTuple):
    name: str
    log: str
    # Each job is a process of its own, since one illegal access ends a process's use of the GPU.
    jobs: dict[str, list[str]]
    hang_seconds: float  # a job that takes longer has failed
    side_by_side: bool = False
    is_essential: bool = False  # it runs again until it has passed on these very sources


PYTEST = [sys.executable, "-m", "pytest", "-v", "--tb=short", "-p", "no:cacheprovider"]
RESUMABLE_PYTEST = [
    *PYTEST,
    *["-p", "tests.gpu_check.plugin", "--no-summary", "--continue-on-collection-errors"],
    # Small chunks keep the workers in the tests' order.
    *["-n", "auto", "--maxprocesses", "14", "--maxschedchunk", "2"],
]


def _kernel_tests(*names: str) -> list[str]:
    return [f"tests/cuda/test_kernels.py::test_{name}" for name in names]


def _in_two_types(path: str) -> list[str]:
    return _kernel_tests(f"paths[{path}-float32]", f"paths[{path}-bfloat16]")


_ACTIVATIONS = "relu", "tanh", "sigmoid", "silu", "gelu", "gelu_tanh", "hard_swish"
# Each core path's benchmark suite, and its tests: forward and backward, against float64.
CORE = {
    "conv": ("dense", _in_two_types("conv") + _kernel_tests("cudnn_at_the_default_precision")),
    "ragged_conv": (
        "ragged",
        _in_two_types("var_packed")
        + _kernel_tests("paths_in_float32_take_tensor_cores_by_default[var_packed]"),
    ),
    "var_im2col": ("im2col", _in_two_types("im2col")),
    "lrn": ("lrn", _in_two_types("lrn_packed")),
    "activations": (
        "pointwise",
        _in_two_types("activation_with_tail")
        + _kernel_tests(*(f"cases_shared_with_the_cpu[activation-{a}]" for a in _ACTIVATIONS)),
    ),
}
# The most telling come first.
SUITES = "ragged", "dense", "pointwise", "lrn", "im2col", "tiles", "layers", "models", "loop"
SANITIZED = {
    "paths": [*_kernel_tests("paths"), "-k", "bfloat16"],
    "tiles": [*_kernel_tests("every_tile_size"), "-k", "float32"],
    "invalid_sizes": [
        f"tests/cuda/test_{file}.py::test_invalid_sizes_give_nan_in_their_member_alone"
        for file in ("kernels", "ragged")
    ],
    "models": ["tests/cuda/test_ragged.py::test_a_lifted_model_equals_a_loop"],
}
KERNEL_TESTS = [
    f"tests/cuda/test_{name}.py" for name in ("kernels", "ragged", "hardware", "module")
]
OTHER_TESTS = "dropin", "layers", "differential", "flax_modules", "transforms", "core"


def _build(rehearsal: bool) -> dict[str, list[str]]:
    defines = {
        "JAXOPS_CUDA": "ON",
        "JAXOPS_ONEDNN": "OFF",
        "JAXOPS_CPU_ISAS": "portable",
        "JAXOPS_TESTING": "ON" if rehearsal else "OFF",
        "CMAKE_CUDA_ARCHITECTURES": "90" if rehearsal else "native",
        "CMAKE_CUDA_FLAGS": "-lineinfo",
    }
    install = [sys.executable, "-m", "pip", "install", "--verbose", "--target", str(TREE)]
    install += ["--no-index", "--no-build-isolation", "--no-deps", f"-Cbuild-dir={OBJECTS}"]
    install += [f"-Ccmake.define.{name}={value}" for name, value in defines.items()]
    emulator = ["cmake", "--build", str(OBJECTS), "--parallel", "2", "--target", "emulator"]
    return {"jaxops": [*install, str(ROOT)]} | ({"emulator": emulator} if rehearsal else {})


def _sanitizers(rehearsal: bool) -> dict[str, list[str]]:
    if rehearsal:  # the emulator has sanitizers of its own
        return {name: PYTEST + tests for name, tests in SANITIZED.items()}
    # So that memcheck sees each allocation's exact size. XLA's other allocators pool or pad.
    sanitizer = ["env", "XLA_PYTHON_CLIENT_ALLOCATOR=cuda_async", "compute-sanitizer"]
    sanitizer += ["--error-exitcode", "1", "--report-api-errors", "no"]
    sanitizer += ["--kernel-name", "kns=jaxops"]
    return {
        f"{tool} {name}": [*sanitizer, "--tool", tool, *PYTEST, *tests]
        for tool in ("memcheck", "racecheck", "synccheck")
        for name, tests in SANITIZED.items()
    }


def steps(rehearsal: bool) -> list[Step]:
    """The first is the build."""
    benchmark = [sys.executable, "-m", "benchmarks.gpu", *["--smoke"] * rehearsal]
    one_timing = [*benchmark, "--first", "--types", "float32", "--suites"]
    core = {path: PYTEST + tests for path, (_, tests) in CORE.items()}
    timing = {path: [*one_timing, suite] for path, (suite, _) in CORE.items()}
    suites = {suite: [*benchmark, "--suites", suite] for suite in SUITES}
    other_tests = RESUMABLE_PYTEST + [f"tests/{folder}" for folder in OTHER_TESTS]
    never = float("inf")  # for tests, the plugin finds a hang
    return [
        Step("build", "build", _build(rehearsal), never),
        Step("core", "core", core, 120, side_by_side=True, is_essential=True),
        Step("timing", "benchmark", timing, 60, is_essential=True),
        Step("kernels", "kernels", {"tests/cuda": RESUMABLE_PYTEST + KERNEL_TESTS}, never),
        Step("smoke", "kernels", {"self-check": [sys.executable, "-m", "jaxops"]}, 240),
        Step("benchmark", "benchmark", suites, 180),
        Step("sanitizers", "sanitizers", _sanitizers(rehearsal), 300, side_by_side=True),
        Step("tests", "tests", {"others": other_tests}, never),
    ]
