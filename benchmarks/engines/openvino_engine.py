"""OpenVINO, tuned for latency and held to float32. Against bfloat16, it keeps all its defaults."""

import os
from typing import Any

import openvino

from benchmarks import cases
from benchmarks.engines import Program
from benchmarks.inference import in_onnx


def describe() -> dict[str, Any]:
    return {"openvino": openvino.__version__.partition("-")[0]}


def _load(model: bytes, as_it_comes: bool) -> Any:
    core = openvino.Core()
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": len(os.sched_getaffinity(0)),
    }
    request = core.compile_model(
        core.read_model(model), "CPU", {} if as_it_comes else settings
    ).create_infer_request()
    return lambda *inputs: request.infer(inputs, share_inputs=True, share_outputs=True)[0]


def prepare(case: cases.Served | cases.StockModel, _: str) -> Program:
    as_it_comes = isinstance(case, cases.Served) and case.precision == "bfloat16"
    return in_onnx.program(case, lambda model: _load(model, as_it_comes))
