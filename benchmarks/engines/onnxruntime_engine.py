"""ONNX Runtime, with all its optimisations and a thread for each core."""

import os
from typing import Any

import onnxruntime

from benchmarks import cases
from benchmarks.engines import Program
from benchmarks.inference import in_onnx


def describe() -> dict[str, Any]:
    return {"onnxruntime": onnxruntime.__version__}


def _load(model: bytes) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    names = [each.name for each in session.get_inputs()]
    return lambda *inputs: session.run(None, dict(zip(names, inputs, strict=True)))[0]


def prepare(case: cases.Served | cases.StockModel, _: str) -> Program:
    return in_onnx.program(case, _load)
