"""Models with attention, in Flax Linen. Between them they spell it in three ways."""

import math

import jax
import jax.numpy as jnp
from flax import linen as nn


def _feed_forward(x: jax.Array, activation: str) -> jax.Array:
    hidden = nn.Dense(4 * x.shape[-1])(nn.LayerNorm()(x))
    hidden = nn.gelu(hidden, approximate=False) if activation == "gelu" else nn.silu(hidden)
    return nn.Dense(x.shape[-1])(hidden)


def _positions(module: nn.Module, x: jax.Array, rows: int = 0) -> jax.Array:
    _, length, width = x.shape
    table = module.param("positions", nn.initializers.zeros, (rows or length, width))
    return x + table[:length].astype(x.dtype)


class Encoder(nn.Module):
    depth: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for _ in range(self.depth):
            x += nn.MultiHeadAttention(x.shape[-1] // 64)(nn.LayerNorm()(x))
            x += _feed_forward(x, "gelu")
        return nn.LayerNorm()(x)


class ViT(nn.Module):
    """ViT-S/16."""

    depth: int
    positions: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = nn.Conv(384, (16, 16), 16, "VALID")(x).reshape(len(x), -1, 384)
        token = self.param("token", nn.initializers.zeros, (1, 1, 384)).astype(x.dtype)
        x = jnp.concatenate([jnp.tile(token, (len(x), 1, 1)), x], 1)
        return nn.Dense(1000)(Encoder(self.depth)(_positions(self, x, self.positions))[:, 0])


class WhisperEncoder(nn.Module):
    """Whisper-tiny's."""

    depth: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for stride in (1, 2):
            x = nn.gelu(nn.Conv(384, (3,), stride, 1)(x), approximate=False)
        return Encoder(self.depth)(_positions(self, x))


class Conformer(nn.Module):
    depth: int
    training: bool
    positions: int
    axis_name: str | None

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = _positions(self, nn.Dense(256)(x), self.positions)
        for _ in range(self.depth):
            x += _feed_forward(x, "silu") / 2
            normed = nn.LayerNorm()(x)
            heads = (nn.DenseGeneral((4, 64))(normed) for _ in range(3))
            x += nn.DenseGeneral(256, (-2, -1))(jax.nn.dot_product_attention(*heads))
            y = nn.glu(nn.Dense(512)(nn.LayerNorm()(x)))
            y = nn.Conv(256, (31,), feature_group_count=256, use_bias=False)(y)
            y = nn.BatchNorm(not self.training, axis_name=self.axis_name)(y)
            x += nn.Dense(256)(nn.silu(y))
            x = nn.LayerNorm()(x + _feed_forward(x, "silu") / 2)
        return x


class GPT(nn.Module):
    depth: int
    vocabulary: int

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = _positions(self, nn.Embed(self.vocabulary, 384)(tokens))
        batch, length, width = x.shape
        for _ in range(self.depth):
            projected = jnp.split(nn.Dense(3 * width)(nn.LayerNorm()(x)), 3, -1)
            q, k, v = (a.reshape(batch, length, -1, 64).swapaxes(1, 2) for a in projected)
            scores = q @ k.swapaxes(-1, -2) / math.sqrt(64)
            scores = jnp.where(jnp.tril(jnp.ones((length, length), bool)), scores, -jnp.inf)
            x += nn.Dense(width)((nn.softmax(scores) @ v).swapaxes(1, 2).reshape(x.shape))
            x += _feed_forward(x, "gelu")
        return nn.Dense(self.vocabulary, use_bias=False)(nn.LayerNorm()(x))
