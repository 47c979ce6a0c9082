"""The models in Flax Linen. ResNets and diffusion U-Nets are defined here."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn

from benchmarks.cases import StockModel
from benchmarks.stock import batch_of, crnn, transformers
from benchmarks.stock.network import Network, add_noise, zero_kernels

_conv = functools.partial(nn.Conv, use_bias=False)


def _batch_norm(training: bool, **options: Any) -> nn.Module:
    return nn.BatchNorm(use_running_average=not training, momentum=0.9, **options)


class Bottleneck(nn.Module):
    width: int
    stride: int
    training: bool

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        norm = functools.partial(_batch_norm, self.training)
        y = nn.relu(norm()(_conv(self.width, (1, 1))(x)))
        y = nn.relu(norm()(_conv(self.width, (3, 3), self.stride)(y)))
        y = norm(scale_init=nn.initializers.zeros)(_conv(4 * self.width, (1, 1))(y))
        if x.shape != y.shape:
            x = norm()(_conv(4 * self.width, (1, 1), self.stride)(x))
        return nn.relu(x + y)


class ResNet(nn.Module):
    depths: tuple[int, ...]
    classes: int = 1000
    training: bool = True

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = nn.relu(_batch_norm(self.training)(_conv(64, (7, 7), 2, padding=3)(x)))
        x = nn.max_pool(x, (3, 3), (2, 2), "SAME")
        for stage, depth in enumerate(self.depths):
            for block in range(depth):
                x = Bottleneck(64 << stage, 2 if stage and not block else 1, self.training)(x)
        return nn.Dense(self.classes)(x.mean((1, 2)))


class ResNet18(nn.Module):
    depths: tuple[int, ...]
    axis_name: str | None

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        norm = functools.partial(_batch_norm, True, axis_name=self.axis_name)
        x = nn.relu(norm()(_conv(64, (7, 7), 2, padding=3)(x)))
        x = nn.max_pool(x, (3, 3), (2, 2), "SAME")
        for stage, depth in enumerate(self.depths):
            for block in range(depth):
                width, stride = 64 << stage, 2 if stage and not block else 1
                y = nn.relu(norm()(_conv(width, (3, 3), stride)(x)))
                y = norm()(_conv(width, (3, 3))(y))
                if x.shape != y.shape:
                    x = norm()(_conv(width, (1, 1), stride)(x))
                x = nn.relu(x + y)
        return nn.Dense(1000)(x.mean((1, 2)))


class TimedBlock(nn.Module):
    width: int

    @nn.compact
    def __call__(self, x: jax.Array, time: jax.Array) -> jax.Array:
        y = nn.Conv(self.width, (3, 3))(nn.silu(nn.GroupNorm(32)(x)))
        y += nn.Dense(self.width)(nn.silu(time))[:, None, None]
        y = nn.Conv(self.width, (3, 3))(nn.silu(nn.GroupNorm(32)(y)))
        return y + (x if x.shape == y.shape else nn.Conv(self.width, (1, 1))(x))


def _attend(x: jax.Array, heads: int) -> jax.Array:
    pixels = nn.GroupNorm(32)(x).reshape(len(x), -1, x.shape[-1])
    return x + nn.MultiHeadDotProductAttention(num_heads=heads)(pixels).reshape(x.shape)


class DiffusionUNet(nn.Module):
    """DDPM's, with one block on each level going down, and attention at the bottom."""

    widths: tuple[int, ...]
    heads: int = 0  # if not 0, each block of the lowest level is followed by attention too

    @nn.compact
    def __call__(self, x: jax.Array, times: jax.Array) -> jax.Array:
        def block(x: jax.Array, width: int) -> jax.Array:
            x = TimedBlock(width)(x, time)
            return _attend(x, self.heads) if self.heads and width == self.widths[-1] else x

        angles = times[:, None] * 1e-4 ** (jnp.arange(32) / 32)
        time = jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], -1)
        time = nn.Dense(256)(nn.silu(nn.Dense(256)(time)))
        skips = [nn.Conv(self.widths[0], (3, 3))(x)]
        for width in self.widths:
            skips.append(block(skips[-1], width))
            if width != self.widths[-1]:
                skips.append(nn.Conv(width, (3, 3), 2)(skips[-1]))
        x = _attend(TimedBlock(self.widths[-1])(skips[-1], time), self.heads or 1)
        x = TimedBlock(self.widths[-1])(x, time)
        for width in reversed(self.widths):
            for _ in range(2):
                x = block(jnp.concatenate([x, skips.pop()], -1), width)
            if skips:
                x = jax.image.resize(x, (*skips[-1].shape[:-1], width), "nearest")
                x = nn.Conv(width, (3, 3))(x)
        return nn.Conv(3, (3, 3))(nn.silu(nn.GroupNorm(32)(x)))


def network(case: StockModel) -> Network:
    axis_name = "batch" if case.sides else None
    model = {
        "resnet50": ResNet((1, 1) if case.shallow else (3, 4, 6, 3)),
        "resnet18": ResNet18((1, 1) if case.shallow else (2,) * 4, axis_name),
        "diffusion_unet": DiffusionUNet((64, 128) if case.shallow else (64, 128, 256)),
        "attention_unet": DiffusionUNet((64, 128), heads=4),
        "vit_s": transformers.ViT(1 if case.shallow else 12, case.positions),
        "whisper_encoder": transformers.WhisperEncoder(1 if case.shallow else 4),
        "conformer": transformers.Conformer(
            1 if case.shallow else 4, not case.serves, case.positions, axis_name
        ),
        "crnn": crnn.CRNN(case.output[-1], axis_name),
        "gpt": transformers.GPT(1 if case.shallow else 6, case.output[-1]),
    }[case.name]

    @jax.jit
    def initialise(*inputs: jax.Array) -> tuple[Any, Any]:
        state = dict(model.init(jax.random.key(0), *inputs))
        return zero_kernels(state.pop("params")), state

    def with_dtype(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
        """As if each layer had been given `dtype=`."""
        if case.dtype != "float32" and getattr(context.module, "dtype", False) is None:
            object.__setattr__(context.module, "dtype", jnp.dtype(case.dtype))
        return method(*args, **kwargs)

    def apply(parameters: Any, state: Any, *inputs: jax.Array) -> Any:
        with nn.intercept_methods(with_dtype):
            return model.apply({"params": parameters, **state}, *inputs, mutable=["batch_stats"])

    parameters, state = initialise(*batch_of(case, channels_first=False).inputs)
    return Network(apply, add_noise(parameters), state)
