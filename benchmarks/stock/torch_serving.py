"""A stock model in PyTorch, ready for inference there or as an ONNX model."""

import io
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from benchmarks import stock
from benchmarks.cases import StockModel
from benchmarks.engines import Program
from benchmarks.stock import torch_models

Load = Callable[[bytes], Callable[..., np.ndarray]]


def program(case: StockModel, variant: str = "", load: Load | None = None) -> Program:
    """`load` compiles a serialised ONNX model into a function of its inputs."""
    torch.manual_seed(0)
    model: Any = torch_models.BUILDERS[case.name](case).eval().requires_grad_(False)
    arrays = stock.batch_of(case, channels_first=True).inputs
    inputs = tuple(map(torch.from_numpy, arrays))
    facts = {"parameters": float(sum(tensor.numel() for tensor in model.parameters()))}
    if "last" in variant:
        model.to(memory_format=torch.channels_last)
    run: Callable[..., Any] = torch.inference_mode()(lambda *_: model(*inputs).numpy())
    if load:
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(model, inputs, file := io.BytesIO(), opset_version=20, dynamo=False)  # type: ignore[arg-type]
        run = load(file.getvalue())
    return Program(lambda: run(*arrays), lambda y: [y], sum(a.nbytes for a in arrays), facts)
