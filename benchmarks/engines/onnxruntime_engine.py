"""ONNX Runtime, with all its optimisations and a thread for each core."""

import os
from typing import Any

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download

from benchmarks import cases
from benchmarks.engines import Program
from benchmarks.inference import in_onnx


def describe() -> dict[str, Any]:
    return {"onnxruntime": onnxruntime.__version__}


def load(model: bytes | str) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    names = [each.name for each in session.get_inputs()]
    return lambda *inputs: session.run(None, dict(zip(names, inputs, strict=True)))[0]


def _texts(case: cases.Texts, together: int) -> Program:
    """Sorted by length, and padded in batches of so many."""
    run = load(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    tokens = sorted(enumerate(case.tokens()), key=lambda pair: len(pair[1]))
    places, texts = zip(*tokens, strict=True)
    starts = range(0, len(texts), together)
    batches = [cases.pad_to_largest([*texts[i : i + together]]).astype(np.int64) for i in starts]

    def embed(ids: np.ndarray) -> np.ndarray:
        is_real = np.minimum(ids, 1)
        sums = (is_real[:, None].astype(np.float32) @ run(ids, is_real, 0 * ids))[:, 0]
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

    return Program(
        lambda: list(map(embed, batches)),
        lambda parts: [np.concatenate(parts)[np.argsort(places)]],
        sum(ids.nbytes for ids in batches),
    )


def prepare(case: cases.Served | cases.StockModel | cases.Texts, variant: str) -> Program:
    if isinstance(case, cases.Texts):
        return _texts(case, int(variant.split()[0]))
    return in_onnx.program(case, load)
