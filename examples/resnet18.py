"""Serves timm's pretrained ResNet-18, a stock Flax model, through `jaxops.freeze`.

It classifies three photographs, and checks the logits against the same model in plain JAX. The same
model then takes all three uncropped, in one ragged batch.

The weights (47 MB, Apache 2.0) and the class names come from the Hugging Face Hub. The photographs
come with scikit-image: the cat by Stefan van der Walt (CC0), the coffee by Rachel Michetti (CC0),
and the rocket by SpaceX (public domain).
"""

import argparse
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import skimage.data
import skimage.transform
from flax import nnx
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

import jaxops

PHOTOGRAPHS = "chelsea", "coffee", "rocket"
BLOCKS = [f"layer{stage}.{index}" for stage in range(1, 5) for index in range(2)]
MEAN, DEVIATION = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)
TOLERANCE = 1e-4

Weights = Mapping[str, Any]


class Layer(nnx.Module):
    """A convolution and its batch norm, by their names in PyTorch's state."""

    def __init__(self, weights: Weights, conv: str, norm: str, stride: int = 1) -> None:
        kernel = weights[f"{conv}.weight"].transpose(2, 3, 1, 0)
        size, _, inputs, outputs = kernel.shape
        self.conv = nnx.Conv(
            inputs,
            outputs,
            (size, size),
            stride,
            padding=size // 2,
            use_bias=False,
            kernel_init=lambda *_: jax.device_put(kernel),
            rngs=nnx.Rngs(0),
        )
        self.norm = nnx.BatchNorm(outputs, rngs=nnx.Rngs(0))
        names = {"scale": "weight", "bias": "bias", "mean": "running_mean", "var": "running_var"}
        for ours, theirs in names.items():
            getattr(self.norm, ours)[...] = jax.device_put(weights[f"{norm}.{theirs}"])

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.norm(self.conv(x))


class Block(nnx.Module):
    def __init__(self, weights: Weights, name: str) -> None:
        halves = f"{name}.downsample.0.weight" in weights
        self.first = Layer(weights, f"{name}.conv1", f"{name}.bn1", 2 if halves else 1)
        self.second = Layer(weights, f"{name}.conv2", f"{name}.bn2")
        shortcut = f"{name}.downsample.0", f"{name}.downsample.1"
        self.shortcut = Layer(weights, *shortcut, 2) if halves else None

    def __call__(self, x: jax.Array) -> jax.Array:
        y = self.second(nnx.relu(self.first(x)))
        return nnx.relu(y + (self.shortcut(x) if self.shortcut else x))


class ResNet18(nnx.Module):
    def __init__(self, weights: Weights) -> None:
        self.stem = Layer(weights, "conv1", "bn1", 2)
        self.blocks = nnx.Sequential(*(Block(weights, name) for name in BLOCKS))
        self.kernel = nnx.Param(jax.device_put(weights["fc.weight"].T))
        self.bias = nnx.Param(jax.device_put(weights["fc.bias"]))

    def __call__(self, x: jax.Array) -> jax.Array:
        x = nnx.max_pool(nnx.relu(self.stem(x)), (3, 3), (2, 2), ((1, 1), (1, 1)))
        return self.blocks(x).mean((1, 2)) @ self.kernel[...] + self.bias[...]


def photograph(name: str, height: int) -> np.ndarray:
    image = getattr(skimage.data, name)()
    image = skimage.transform.resize(image, (height, height * image.shape[1] // len(image)))
    return ((image - MEAN) / DEVIATION).astype(np.float32)


def centre(image: np.ndarray, size: int) -> np.ndarray:
    top, left = ((side - size) // 2 for side in image.shape[:2])
    return image[top : top + size, left : left + size]


def compare(what: str, logits: Any, expected: Any) -> None:
    error = np.abs(np.subtract(logits, expected)).max() / np.abs(expected).max()
    print(f"{what}: the logits differ by {error:.1e} of the largest")
    if not error <= TOLERANCE:
        raise SystemExit(f"that is more than {TOLERANCE}")


def main(arguments: Sequence[str] | None = None) -> list[str]:
    """Gives each photograph's class."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=224, help="the side of the square crops")
    size = parser.parse_args(arguments).size
    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    # timm's repository does not list ImageNet's classes; this one's small config does.
    config = Path(hf_hub_download("microsoft/resnet-50", "config.json"))
    classes = json.loads(config.read_text())["id2label"]

    images = [photograph(name, size + 13 * i) for i, name in enumerate(PHOTOGRAPHS)]
    squares = np.stack([centre(image, size) for image in images])
    model = ResNet18(weights)
    model.eval()
    serve = jaxops.freeze(model)
    # A GPU would otherwise round each product's operands to TF32.
    with jax.default_matmul_precision(None if jax.default_backend() == "cpu" else "highest"):
        logits = np.concatenate([serve(square[None]) for square in squares])
        found = [classes[str(row.argmax())] for row in logits]
        for name, label, row in zip(PHOTOGRAPHS, found, jax.nn.softmax(logits), strict=True):
            print(f"{name}: {label} ({row.max():.0%})")
        compare(
            "against plain JAX", logits, nnx.jit(ResNet18.__call__)(model, jax.device_put(squares))
        )
        whole = jaxops.freeze(jaxops.ragged.vmap(lambda image: model(image[None])[0]))
        alone = [serve(image[None])[0] for image in images]
        compare("whole, in one ragged batch", whole(jaxops.LoDTensor.from_list(images)), alone)
    return found


if __name__ == "__main__":
    main()
