"""Saves a published image classifier and a sentence encoder, each as one file, for `serve_models`.

    python -m examples.save_models FOLDER

They are timm's ResNet-18, for any number of images of any size, and all-MiniLM-L6-v2, for texts
of different lengths. `resnet18.py` and `sentence_embeddings.py` have the models and their credits.
"""

import argparse
import functools
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

import jaxops
from examples import resnet18, sentence_embeddings

# A batch of texts has this many places, and this many tokens in all.
TEXTS, CAPACITY = 8, 256


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--precision", choices=("float32", "bfloat16"), default="float32")
    options = parser.parse_args(arguments)
    folder, freeze = options.folder, functools.partial(jaxops.freeze, precision=options.precision)
    folder.mkdir(parents=True, exist_ok=True)

    model = resnet18.ResNet18(
        load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    )
    model.eval()

    def classify(images: jax.Array) -> Any:
        """From RGB between 0 and 1, to each class's probability."""
        return jax.nn.softmax(model((images - resnet18.MEAN) / resnet18.DEVIATION))

    images = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, height, width, 3"), np.float32)
    jaxops.save(folder / "classifier.jaxops", freeze(classify), images)
    shutil.copyfile(hf_hub_download("microsoft/resnet-50", "config.json"), folder / "classes.json")

    embed = functools.partial(sentence_embeddings.embed, sentence_embeddings.pretrained_weights())
    texts = jaxops.LoDTensor.from_list([np.zeros(1, np.int32)] * TEXTS, CAPACITY, (CAPACITY,))
    jaxops.save(folder / "encoder.jaxops", freeze(jaxops.ragged.vmap(embed)), texts)
    shutil.copyfile(
        hf_hub_download(sentence_embeddings.MODEL, "tokenizer.json"), folder / "tokenizer.json"
    )
    for path in sorted(folder.glob("*.jaxops")):
        print(f"{path}: {path.stat().st_size / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
