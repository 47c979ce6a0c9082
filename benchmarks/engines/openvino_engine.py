"""OpenVINO, tuned for latency and held to float32, with a thread for each core."""

import os
from typing import Any

import openvino

from benchmarks import cases
from benchmarks.engines import Program
from benchmarks.inference import in_onnx


def describe() -> dict[str, Any]:
    return {"openvino": openvino.__version__.partition("-")[0]}


def _load(model: bytes) -> Any:
    core = openvino.Core()
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": len(os.sched_getaffinity(0)),
    }
    request = core.compile_model(core.read_model(model), "CPU", settings).create_infer_request()
    return lambda *inputs: request.infer(inputs, share_inputs=True, share_outputs=True)[0]


def prepare(case: cases.Served | cases.StockModel, _: str) -> Program:
    return in_onnx.program(case, _load)
