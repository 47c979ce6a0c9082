"""Runs Whisper-tiny's encoder and ViT-Base, as stock Flax models, under `freeze` and `accelerate`.

Neither model knows of jaxops. Their results and gradients are checked against plain JAX.

The weights (151 and 346 MB, both Apache 2.0) come from the Hugging Face Hub. The photograph of a
cat comes with scikit-image, and is by Stefan van der Walt (CC0).
"""

import argparse
import functools
import json
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import skimage.data
import skimage.transform
from flax import linen as nn
from huggingface_hub import hf_hub_download
from safetensors import safe_open
from scipy import signal

import jaxops

WHISPER, VIT = "openai/whisper-tiny", "google/vit-base-patch16-224"
HEAD_WIDTH, RATE = 64, 16_000
TOLERANCE = 1e-3

# The names that each checkpoint has for a block's layers.
_PARTS = "query", "key", "value", "out", "first_norm", "second_norm", "up", "down"
_WHISPER_BLOCK = (
    *(f"self_attn.{name}_proj" for name in ("q", "k", "v", "out")),
    *("self_attn_layer_norm", "final_layer_norm", "fc1", "fc2"),
)
_VIT_BLOCK = (
    *(f"attention.attention.{name}" for name in _PARTS[:3]),
    *("attention.output.dense", "layernorm_before", "layernorm_after"),
    *("intermediate.dense", "output.dense"),
)


class Block(nn.Module):
    epsilon: float

    @nn.compact
    def __call__(self, x: jax.Array, _: None) -> tuple[jax.Array, None]:
        width, norm = x.shape[-1], functools.partial(nn.LayerNorm, self.epsilon)
        x += nn.MultiHeadAttention(width // HEAD_WIDTH, name="attention")(
            norm(name="first_norm")(x)
        )
        hidden = nn.Dense(4 * width, name="up")(norm(name="second_norm")(x))
        return x + nn.Dense(width, name="down")(nn.gelu(hidden, approximate=False)), None


def encode(x: jax.Array, depth: int, epsilon: float) -> jax.Array:
    blocks = nn.scan(Block, {"params": 0}, split_rngs={"params": True}, length=depth)
    return nn.LayerNorm(epsilon, name="norm")(blocks(epsilon, name="blocks")(x, None)[0])


class WhisperEncoder(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for stride in (1, 2):
            x = nn.gelu(nn.Conv(384, (3,), stride, 1, name=f"conv{stride}")(x), approximate=False)
        positions = self.param("positions", nn.initializers.zeros, (1500, 384))
        return encode(x + positions[: x.shape[1]], 4, 1e-5)


class ViT(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = nn.Conv(768, (16, 16), 16, name="patches")(x).reshape(len(x), -1, 768)
        token = self.param("token", nn.initializers.zeros, (1, 1, 768))
        x = jnp.concatenate([jnp.tile(token, (len(x), 1, 1)), x], 1)
        x += self.param("positions", nn.initializers.zeros, (1, 197, 768))
        return nn.Dense(1000, name="classifier")(encode(x, 12, 1e-12)[:, 0])


class Checkpoint:
    """Gives PyTorch's weights in Flax's layouts."""

    def __init__(self, repository: str) -> None:
        self._file = safe_open(hf_hub_download(repository, "model.safetensors"), "numpy")
        self.array = self._file.get_tensor

    def layer(self, name: str) -> dict[str, np.ndarray]:
        weight, has_bias = self.array(f"{name}.weight"), f"{name}.bias" in self._file.keys()  # noqa: SIM118
        bias = self.array(f"{name}.bias") if has_bias else np.zeros(len(weight), np.float32)
        if weight.ndim == 1:
            return {"scale": weight, "bias": bias}
        return {"kernel": np.moveaxis(weight, (1, 0), (-2, -1)), "bias": bias}

    def _block(self, prefix: str, names: Sequence[str]) -> dict[str, Any]:
        layers = {part: self.layer(prefix + name) for part, name in zip(_PARTS, names, strict=True)}
        attention = {
            part: {
                key: a.reshape(*a.shape[:-1], -1, HEAD_WIDTH) for key, a in layers.pop(part).items()
            }
            for part in _PARTS[:3]
        }
        attention["out"] = out = layers.pop("out")
        out["kernel"] = out["kernel"].reshape(-1, HEAD_WIDTH, len(out["bias"]))
        return {"attention": attention, **layers}

    def blocks(self, prefix: str, depth: int, names: Sequence[str]) -> dict[str, Any]:
        each = (self._block(f"{prefix}.{i}.", names) for i in range(depth))
        return jax.tree.map(lambda *layers: np.stack(layers), *each)


def whisper(seconds: float) -> tuple[nn.Module, Any, np.ndarray]:
    """The model, its parameters, and a chirp's log-mel spectrogram."""
    weights = Checkpoint(WHISPER)
    parameters = {
        **{name: weights.layer(f"model.encoder.{name}") for name in ("conv1", "conv2")},
        "positions": weights.array("model.encoder.embed_positions.weight"),
        "blocks": weights.blocks("model.encoder.layers", 4, _WHISPER_BLOCK),
        "norm": weights.layer("model.encoder.layer_norm"),
    }
    settings = json.loads(Path(hf_hub_download(WHISPER, "preprocessor_config.json")).read_text())
    sound = signal.chirp(np.arange(0, seconds, 1 / RATE), 100, seconds, 3000)
    frames = signal.ShortTimeFFT.from_window("hann", RATE, 400, 240)
    power = frames.spectrogram(sound, p0=0, p1=len(sound) // frames.hop)
    levels = np.log10(np.maximum(np.array(settings["mel_filters"]) @ power, 1e-10))
    return WhisperEncoder(), parameters, (np.maximum(levels, levels.max() - 8).T + 4) / 4


def vit() -> tuple[nn.Module, Any, np.ndarray]:
    """The model, its parameters, and a photograph."""
    weights = Checkpoint(VIT)
    parameters = {
        "patches": weights.layer("vit.embeddings.patch_embeddings.projection"),
        "token": weights.array("vit.embeddings.cls_token"),
        "positions": weights.array("vit.embeddings.position_embeddings"),
        "blocks": weights.blocks("vit.encoder.layer", 12, _VIT_BLOCK),
        "norm": weights.layer("vit.layernorm"),
        "classifier": weights.layer("classifier"),
    }
    return ViT(), parameters, 2 * skimage.transform.resize(skimage.data.chelsea(), (224, 224)) - 1


def compare(what: str, ours: Callable[[], Any], plain: Callable[[], Any], timed: bool) -> Any:
    def run(function: Callable[[], Any]) -> tuple[np.ndarray, float]:
        for _ in range(1 + timed):
            start, results = time.perf_counter(), jax.block_until_ready(function())
        seconds = time.perf_counter() - start
        return np.concatenate(jax.device_get(jax.tree.leaves(results)), axis=None), seconds

    (found, seconds), (expected, plain_seconds) = run(ours), run(plain)
    error = np.abs(found - expected).max() / np.abs(expected).max()
    speed = f", in {1e3 * seconds:.0f} ms against {1e3 * plain_seconds:.0f}" * timed
    print(f"  {what}: {error:.1e} of the largest value from plain JAX{speed}")
    if not error <= TOLERANCE:
        raise SystemExit(f"that is more than {TOLERANCE}")
    return found


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--models", nargs="+", choices=["whisper", "vit"], default=["whisper", "vit"]
    )
    parser.add_argument("--seconds", type=float, default=30, help="of sound, up to 30")
    parser.add_argument("--untimed", action="store_true", help="run each function only once")
    options = parser.parse_args(arguments)
    if not 0.1 <= options.seconds <= 30:
        parser.error(f"--seconds {options.seconds} must be from 0.1 to 30")
    for name in options.models:
        print(name)
        # A GPU would otherwise round each product's operands to TF32.
        with jax.default_matmul_precision(None if jax.default_backend() == "cpu" else "highest"):
            output = check(
                *(vit() if name == "vit" else whisper(options.seconds)), not options.untimed
            )
        if name == "vit":
            classes = json.loads(Path(hf_hub_download(VIT, "config.json")).read_text())["id2label"]
            print(f"  it sees: {classes[str(output.argmax())]}")


def check(model: nn.Module, parameters: Any, sample: np.ndarray, timed: bool) -> np.ndarray:
    """Gives the frozen model's output."""
    variables, x = jax.device_put(({"params": parameters}, sample[None].astype(np.float32)))

    def loss(variables: Any, x: jax.Array) -> jax.Array:
        return jnp.mean(jnp.square(jnp.asarray(model.apply(variables, x))))

    def on_sample(function: Callable[..., Any]) -> Callable[[], Any]:
        return functools.partial(jax.jit(function), variables, x)

    frozen = functools.partial(jaxops.freeze(lambda x: model.apply(variables, x)), x)
    output = compare("freeze", frozen, on_sample(model.apply), timed)
    gradients = (on_sample(jax.grad(f)) for f in (jaxops.accelerate(loss), loss))
    compare("gradients under accelerate", next(gradients), next(gradients), timed)
    return output


if __name__ == "__main__":
    main()
