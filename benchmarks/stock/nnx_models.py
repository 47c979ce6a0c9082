"""ConvNeXt-T, Flax's quick-start CNN and wav2vec2's feature encoder, in Flax NNX."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from benchmarks.cases import StockModel
from benchmarks.stock.network import Network, add_noise, zero_kernels


class ConvNeXtBlock(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.depthwise = nnx.Conv(width, width, (7, 7), feature_group_count=width, rngs=rngs)
        self.norm = nnx.LayerNorm(width, rngs=rngs)
        self.expand = nnx.Linear(width, 4 * width, rngs=rngs)
        self.project = nnx.Linear(4 * width, width, rngs=rngs)
        self.scale = nnx.Param(jnp.full(width, 1e-6, jnp.float32))

    def __call__(self, x: jax.Array) -> jax.Array:
        y = nnx.gelu(self.expand(self.norm(self.depthwise(x))), approximate=False)
        return x + self.scale[...].astype(x.dtype) * self.project(y)


class ConvNeXt(nnx.Module):
    def __init__(self, case: StockModel, rngs: nnx.Rngs) -> None:
        layers: list[Any] = [nnx.Conv(3, 96, (4, 4), 4, rngs=rngs), nnx.LayerNorm(96, rngs=rngs)]
        for stage, depth in enumerate((1, 1) if case.shallow else (3, 3, 9, 3)):
            width = 96 << stage
            if stage:
                layers.append(nnx.LayerNorm(width // 2, rngs=rngs))
                layers.append(nnx.Conv(width // 2, width, (2, 2), 2, rngs=rngs))
            layers += [ConvNeXtBlock(width, rngs) for _ in range(depth)]
        self.trunk = nnx.Sequential(*layers)
        self.norm = nnx.LayerNorm(width, rngs=rngs)
        self.head = nnx.Linear(width, 1000, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.head(self.norm(self.trunk(x).mean((1, 2))))


class QuickStartCNN(nnx.Module):
    def __init__(self, _: StockModel, rngs: nnx.Rngs) -> None:
        self.first = nnx.Conv(1, 32, (3, 3), rngs=rngs)
        self.second = nnx.Conv(32, 64, (3, 3), rngs=rngs)
        self.hidden = nnx.Linear(7 * 7 * 64, 256, rngs=rngs)
        self.head = nnx.Linear(256, 10, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        for conv in (self.first, self.second):
            x = nnx.avg_pool(nnx.relu(conv(x)), (2, 2), (2, 2))
        return self.head(nnx.relu(self.hidden(x.reshape(len(x), -1))))


class Wav2Vec2Encoder(nnx.Module):
    """The base model's, which normalises each channel of its first layer over time."""

    def __init__(self, _: StockModel, rngs: nnx.Rngs) -> None:
        def conv(inputs: int, taps: int, stride: int) -> nnx.Conv:
            return nnx.Conv(
                inputs, 512, (taps,), stride, padding="VALID", use_bias=False, rngs=rngs
            )

        self.first = conv(1, 10, 5)
        self.norm = nnx.GroupNorm(512, num_groups=512, epsilon=1e-5, rngs=rngs)
        self.others = nnx.List([conv(512, taps, 2) for taps in (3, 3, 3, 3, 2, 2)])

    def __call__(self, x: jax.Array) -> jax.Array:
        x = nnx.gelu(self.norm(self.first(x)), approximate=False)
        for conv in self.others:
            x = nnx.gelu(conv(x), approximate=False)
        return x


_CLASSES: dict[str, Any] = {
    "convnext_t": ConvNeXt,
    "quickstart_cnn": QuickStartCNN,
    "wav2vec2_encoder": Wav2Vec2Encoder,
}


def network(case: StockModel) -> Network:
    @jax.jit
    def initialise() -> Any:
        graph, state = nnx.split(_CLASSES[case.name](case, nnx.Rngs(0)))
        parameters, state = (nnx.filter_state(state, f) for f in (nnx.Param, nnx.Not(nnx.Param)))
        return graph, zero_kernels(parameters), state

    graph, parameters, state = initialise()

    def apply(parameters: Any, state: Any, x: jax.Array) -> tuple[jax.Array, Any]:
        model = nnx.merge(graph, parameters, state, copy=True)
        model.set_attributes(dtype=jnp.dtype(case.dtype))
        return model(x), nnx.state(model, nnx.Not(nnx.Param))

    return Network(apply, add_noise(parameters), state)
