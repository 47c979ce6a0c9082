"""How far `freeze(precision="bfloat16")` is from float32, on the examples' published weights."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer, Truncation

import jaxops
from benchmarks import report
from examples import resnet18, sentence_embeddings

PHOTOGRAPHS = *resnet18.PHOTOGRAPHS, "astronaut"
CROPS, SIDE = 64, 224


def _both(f: Callable[..., Any], inputs: Any) -> tuple[np.ndarray, np.ndarray]:
    wide, narrow = (jaxops.freeze(f, precision=p)(inputs) for p in ("float32", "bfloat16"))
    return np.asarray(wide), np.asarray(narrow)


def _line(
    name: str, wide: np.ndarray, narrow: np.ndarray, choose: Callable[..., Any]
) -> dict[str, str]:
    errors = np.linalg.norm(narrow - wide, axis=1) / np.linalg.norm(wide, axis=1)
    return {
        "model": name,
        "mean error": f"{errors.mean():.2%}",
        "largest error": f"{errors.max():.2%}",
        "same first choice": f"{np.sum(choose(wide) == choose(narrow))} of {len(wide)}",
    }


def _classifier() -> dict[str, str]:
    """Its choice is the likeliest class."""
    model = resnet18.ResNet18(
        load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    )
    model.eval()
    rng, crops = np.random.default_rng(0), []
    for image in (resnet18.photograph(name, 288) for name in PHOTOGRAPHS):
        corners = rng.integers(0, np.subtract(image.shape[:2], SIDE), (CROPS, 2))
        crops += [image[top : top + SIDE, left : left + SIDE] for top, left in corners]
    return _line("ResNet-18", *_both(model, np.stack(crops)), lambda logits: logits.argmax(1))


def _encoder() -> dict[str, str]:
    """Its choice is the nearest other text. The texts are the docstrings of NumPy's functions."""
    tokenizer = Tokenizer.from_file(hf_hub_download(sentence_embeddings.MODEL, "tokenizer.json"))
    tokenizer.padding, tokenizer.truncation = None, Truncation(64)
    texts = sorted({f.__doc__ for _, f in inspect.getmembers(np, callable) if f.__doc__})[:256]
    encode = tokenizer.compile().encode
    tokens = [np.array(encode(text).ids, np.int32) for text in texts]
    embed = functools.partial(sentence_embeddings.embed, sentence_embeddings.pretrained_weights())
    vectors = _both(jaxops.ragged.vmap(embed), jaxops.LoDTensor.from_list(tokens))
    return _line("MiniLM", *vectors, lambda v: (v @ v.T - 2 * np.eye(len(v))).argmax(1))


if __name__ == "__main__":
    print(report.table([_classifier(), _encoder()]))
