"""Turns clips of different lengths into letters with wav2vec2, and takes one CTC training step.

Its first layer normalises over time, so padding would change every result. In a ragged batch each
clip gets what it gets alone. The weights (378 MB, Apache 2.0) come from the Hugging Face Hub.
"""

import argparse
import functools
import itertools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from scipy import signal
from scipy.io import wavfile

from jaxops import LoDTensor, ragged

MODEL = "facebook/wav2vec2-base-960h"
RATE, STRIDES, LAYERS, HEADS = 16_000, (5, 2, 2, 2, 2, 2, 2), 12, 12
LEARNING_RATE, TOLERANCE = 1e-5, 2e-3

Weights = Mapping[str, jax.Array]


def logits_of(weights: Weights, clip: jax.Array, layers: int) -> jax.Array:
    """For one clip, `(samples,)`. Gives `(frames, letters)`."""
    gelu = functools.partial(jax.nn.gelu, approximate=False)

    def dense(name: str, x: jax.Array) -> jax.Array:
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def norm(name: str, x: jax.Array, axis: int = -1) -> jax.Array:
        normal = jax.nn.standardize(x, axis, variance=x.var(axis, keepdims=True), epsilon=1e-5)
        return normal * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def conv(x: jax.Array, kernel: jax.Array, stride: int, padding: Any) -> jax.Array:
        how: Any = {"dimension_numbers": ("NWC", "OIW", "NWC")}
        how["feature_group_count"] = x.shape[1] // kernel.shape[1]
        return jax.lax.conv_general_dilated(x[None], kernel, [stride], padding, **how)[0]

    x = jax.nn.standardize(clip, epsilon=1e-7)[:, None]
    for i, stride in enumerate(STRIDES):
        x = conv(x, weights[f"feature_extractor.conv_layers.{i}.conv.weight"], stride, "VALID")
        x = gelu(x if i else norm("feature_extractor.conv_layers.0.layer_norm", x, 0))
    x = dense("feature_projection.projection", norm("feature_projection.layer_norm", x))

    size, direction, bias = (
        weights[f"encoder.pos_conv_embed.conv.{name}"] for name in ("weight_g", "weight_v", "bias")
    )
    kernel = size * direction / jnp.linalg.norm(direction, axis=(0, 1))
    x = norm("encoder.layer_norm", x + gelu(conv(x, kernel, 1, [(64, 63)]) + bias))
    for layer in (f"encoder.layers.{i}" for i in range(layers)):
        query, key, value = (
            dense(f"{layer}.attention.{name}_proj", x).reshape(x.shape[0], HEADS, -1)
            for name in "qkv"
        )
        y = jax.nn.dot_product_attention(query, key, value).reshape(x.shape)
        x = norm(f"{layer}.layer_norm", x + dense(f"{layer}.attention.out_proj", y))
        y = gelu(dense(f"{layer}.feed_forward.intermediate_dense", x))
        x = norm(f"{layer}.final_layer_norm", x + dense(f"{layer}.feed_forward.output_dense", y))
    return dense("lm_head", x)


def loss_of(weights: Weights, clip: jax.Array, letters: jax.Array, layers: int) -> Any:
    """With the logits. Optax wants to know what is padding, and here nothing is."""
    logits, labels = logits_of(weights, clip, layers)[None], letters[None]
    loss = optax.ctc_loss(logits, jnp.zeros(logits.shape[:2]), labels, jnp.zeros(labels.shape))
    return loss[0], logits[0]


def read_clip(path: Path) -> np.ndarray:
    rate, sound = wavfile.read(path)
    mono = sound.reshape(len(sound), -1).mean(1)
    return signal.resample_poly(mono / np.abs(mono).max(), RATE, rate).astype(np.float32)


def check(what: str, found: Any, expected: Any) -> None:
    pairs = zip(*jax.device_get(list(map(jax.tree.leaves, (found, expected)))), strict=True)
    gaps, sizes = np.max([(np.abs(a - b).max(), np.abs(b).max()) for a, b in pairs], 0)
    print(f"{what}: {gaps / sizes:.1e} of the largest value from a loop over the clips")
    if not gaps <= TOLERANCE * sizes:
        raise SystemExit(f"that is more than {TOLERANCE}")


def parse_options(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--wav", type=Path, nargs="+", help="files of English speech")
    add("--seconds", type=float, nargs="+", default=[1, 4.5, 2.2], help="of chirps, without --wav")
    add("--says", nargs="+", help="each clip's words, to train on (default: HELLO)")
    add("--layers", type=int, choices=range(LAYERS + 1), default=LAYERS, help="of the transformer")
    options = parser.parse_args(arguments)
    count = len(options.wav or options.seconds)
    options.says = options.says or ["HELLO"] * count
    if len(options.says) != count:
        parser.error(f"--says has {len(options.says)} texts for {count} clips")
    return options


def main(arguments: Sequence[str] | None = None) -> tuple[float, float]:
    """Gives the loss before and after the step."""
    options = parse_options(arguments)
    chirps = (signal.chirp(np.arange(0, n, 1 / RATE), 100, 1, 900) for n in options.seconds)
    clips = [read_clip(p) for p in options.wav] if options.wav else [*map(np.float32, chirps)]
    numbers = json.loads(Path(hf_hub_download(MODEL, "vocab.json")).read_text())
    spelt = (text.upper().replace(" ", "|") for text in options.says)
    labels = [np.array([numbers.get(c, numbers["<unk>"]) for c in t], np.int32) for t in spelt]
    stored = load_file(hf_hub_download(MODEL, "model.safetensors"))
    unused = tuple(f"wav2vec2.encoder.layers.{i}." for i in range(options.layers, LAYERS))
    weights = jax.device_put(
        {n.removeprefix("wav2vec2."): a for n, a in stored.items() if not n.startswith(unused)}
    )
    of_one = functools.partial(loss_of, layers=options.layers)

    def of_batch(weights: Weights, clips: LoDTensor, labels: LoDTensor) -> Any:
        losses, logits = ragged.vmap(of_one, (None, 0, 0))(weights, clips, labels)
        return losses.sum(), logits

    def of_loop(weights: Weights) -> Any:
        losses, logits = zip(*map(functools.partial(of_one, weights), clips, labels), strict=True)
        return sum(losses), logits

    batch = LoDTensor.from_list(clips), LoDTensor.from_list(labels)
    # A GPU would otherwise round each product's operands to TF32.
    with jax.default_matmul_precision(None if jax.default_backend() == "cpu" else "highest"):
        differentiate = jax.jit(jax.value_and_grad(of_batch, has_aux=True))
        (before, logits), gradients = differentiate(weights, *batch)
        expected, alone = jax.jit(jax.grad(of_loop, has_aux=True))(weights)
        stepped = jax.tree.map(
            lambda w, g: np.asarray(w) - LEARNING_RATE * np.asarray(g), weights, gradients
        )
        (after, _), _ = differentiate(stepped, *batch)
    letters = {number: letter for letter, number in numbers.items()}
    for frames in logits.to_list():
        heard = (letters[n] for n, _ in itertools.groupby(np.argmax(frames, 1).tolist()) if n)
        print(f"{len(frames)} frames: {''.join(heard).replace('|', ' ').strip()!r}")
    check("logits", logits.to_list(), alone)
    check("gradients", gradients, expected)
    print(f"one step takes the loss from {before:.2f} to {after:.2f}")
    return float(before), float(after)


if __name__ == "__main__":
    main()
