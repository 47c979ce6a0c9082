"""A text recogniser in Flax Linen: convolutions and two bidirectional LSTMs (Shi et al., 2015)."""

import jax
from flax import linen as nn

from benchmarks.stock import CRNN_LAYERS, CRNN_STATE


class CRNN(nn.Module):
    """From `(N, width, 32)` to `(N, width // 4, classes)`."""

    classes: int
    axis_name: str | None

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = x[..., None]
        for width, is_normed, pool in CRNN_LAYERS:
            x = nn.Conv(width, (3, 3))(x)
            x = nn.relu(nn.BatchNorm(False, axis_name=self.axis_name)(x) if is_normed else x)
            x = nn.max_pool(x, pool, pool) if pool else x
        x = nn.relu(nn.Conv(512, (1, 2), padding="VALID")(x))[:, :, 0]
        for outputs in (CRNN_STATE, self.classes):
            forward, backward = (nn.RNN(nn.OptimizedLSTMCell(CRNN_STATE)) for _ in range(2))
            x = nn.Dense(outputs)(nn.Bidirectional(forward, backward)(x))
        return x
