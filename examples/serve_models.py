"""Serves the two models of `save_models` from several threads, with no Flax and no model code.

    python -m examples.serve_models FOLDER

The photographs come with scikit-image; `resnet18.py` has their credits.
"""

import argparse
import json
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import skimage.data
import skimage.transform
from tokenizers import Tokenizer, Truncation

import jaxops

TEXTS, CAPACITY = 8, 256  # as the encoder was saved
SIZES = (224, 224), (224, 320)
PHOTOGRAPHS = "chelsea", "coffee", "rocket"
QUESTIONS = "How do I bake bread?", "When can I travel to the sea?", "Which birds are nocturnal?"
ANSWERS = (
    "The train to the coast leaves every hour from the second platform.",
    "Owls hunt at night.",
    "Knead the dough, let it rise overnight, and put the loaf in a hot oven for forty minutes.",
)


class Server:
    """Any thread may call its methods."""

    def __init__(self, folder: Path) -> None:
        self._classifier = jaxops.load(folder / "classifier.jaxops")
        self._encoder = jaxops.load(folder / "encoder.jaxops")
        self._classes = json.loads((folder / "classes.json").read_text())["id2label"]
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        tokenizer.padding, tokenizer.truncation = None, Truncation(CAPACITY // TEXTS)
        self._encode = tokenizer.compile().encode
        # Each shape compiles once, so no request should be the first of its shape.
        for size in SIZES:
            self._classifier.warm_up(jax.ShapeDtypeStruct((1, *size, 3), np.float32))
        self._answers = self._embed(ANSWERS)

    def _embed(self, texts: Sequence[str]) -> np.ndarray:
        tokens = [np.array(self._encode(text).ids, np.int32) for text in texts]
        tokens += [np.zeros(0, np.int32)] * (TEXTS - len(texts))
        batch = jaxops.LoDTensor.from_list(tokens, CAPACITY, (CAPACITY,))
        return np.asarray(self._encoder(batch))[: len(texts)]

    def classify(self, image: np.ndarray) -> str:
        size = min(SIZES, key=lambda size: abs(size[1] / size[0] - image.shape[1] / len(image)))
        resized = skimage.transform.resize(image, size).astype(np.float32)
        return self._classes[str(np.asarray(self._classifier(resized[None])).argmax())]

    def answer(self, question: str) -> str:
        return ANSWERS[np.argmax(self._answers @ self._embed([question])[0])]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--threads", type=int, default=4)
    options = parser.parse_args(arguments)
    start = time.perf_counter()
    server = Server(options.folder)
    print(f"ready after {time.perf_counter() - start:.1f} s")
    with ThreadPoolExecutor(options.threads) as pool:
        replies = {n: pool.submit(server.classify, getattr(skimage.data, n)()) for n in PHOTOGRAPHS}
        replies |= {question: pool.submit(server.answer, question) for question in QUESTIONS}
    for request, reply in replies.items():
        print(f"{request} -> {reply.result()}")


if __name__ == "__main__":
    main()
