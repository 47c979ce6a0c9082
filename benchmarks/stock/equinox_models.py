"""A U-Net with batch norm and bilinear upsampling, in Equinox: channels first, under `vmap`."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from benchmarks.cases import StockModel
from benchmarks.stock.network import Network, add_noise, cast_kernels, zero_kernels


class DoubleConv(eqx.Module):
    convs: list[eqx.nn.Conv2d]
    norms: list[eqx.nn.BatchNorm]

    def __init__(self, inputs: int, width: int, key: jax.Array) -> None:
        self.convs = [
            eqx.nn.Conv2d(channels, width, 3, padding=1, use_bias=False, key=key)
            for channels, key in zip((inputs, width), jax.random.split(key), strict=True)
        ]
        self.norms = [eqx.nn.BatchNorm(width, "batch", mode="batch") for _ in self.convs]

    def __call__(self, x: jax.Array, state: eqx.nn.State) -> tuple[jax.Array, eqx.nn.State]:
        for conv, norm in zip(self.convs, self.norms, strict=True):
            y, state = norm(conv(x).astype(jnp.float32), state)
            x = jax.nn.relu(y.astype(x.dtype))
        return x, state


class UNet(eqx.Module):
    down: list[DoubleConv]
    up: list[DoubleConv]
    pool: eqx.nn.MaxPool2d
    head: eqx.nn.Conv2d

    def __init__(self, widths: tuple[int, ...], key: jax.Array) -> None:
        keys = iter(jax.random.split(key, 2 * len(widths)))
        self.down = [
            DoubleConv(i, w, next(keys)) for i, w in zip((3, *widths), widths, strict=False)
        ]
        self.up = [DoubleConv(3 * width, width, next(keys)) for width in widths[-2::-1]]
        self.pool = eqx.nn.MaxPool2d(2, 2)
        self.head = eqx.nn.Conv2d(widths[0], 2, 1, key=next(keys))

    def __call__(self, x: jax.Array, state: eqx.nn.State) -> tuple[jax.Array, eqx.nn.State]:
        skips = []
        for block in self.down[:-1]:
            x, state = block(x, state)
            skips.append(x)
            x = self.pool(x)
        x, state = self.down[-1](x, state)
        for block, skip in zip(self.up, reversed(skips), strict=True):
            x = jax.image.resize(x, (len(x), *skip.shape[1:]), "bilinear")
            x, state = block(jnp.concatenate([skip, x]), state)
        return self.head(x), state


def network(case: StockModel) -> Network:
    @eqx.filter_jit
    def initialise() -> Any:
        widths = (32, 64) if case.shallow else (32, 64, 128, 256)
        model, state = eqx.nn.make_with_state(UNet)(widths, jax.random.key(0))
        parameters, static = eqx.partition(model, eqx.is_inexact_array)
        return zero_kernels(parameters), static, state

    parameters, static, state = initialise()

    def apply(parameters: Any, state: eqx.nn.State, x: jax.Array) -> Any:
        model, x = eqx.combine(cast_kernels(parameters, case.dtype), static), x.astype(case.dtype)
        if case.sides:  # x holds one sample, and `ragged.vmap` names the axis
            y, state = model(x[0], jax.tree.map(lambda a: a, state))
            return y[None], state
        return jax.vmap(model, in_axes=(0, None), out_axes=(0, None), axis_name="batch")(x, state)

    return Network(apply, add_noise(parameters, output_axis=0), state, channels_first=True)
