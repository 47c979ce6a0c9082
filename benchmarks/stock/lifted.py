"""A stock model's training step on samples of different sizes, through `ragged.vmap`."""

import importlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from benchmarks.cases import SPARE_SHARE, StockModel
from benchmarks.stock import LEARNING_RATE, ragged_batch_of
from benchmarks.stock.network import Network, ctc_loss
from jaxops import LoDTensor, ragged


def build(case: StockModel) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """As `training.build`, for a case with `sides`."""
    assert case.sides
    library = importlib.import_module(f"benchmarks.stock.{case.library}_models")
    network: Network = library.network(case)
    samples, labels = ragged_batch_of(case)
    longest = max(case.sides)

    def pack(arrays: Any, longest: int) -> LoDTensor:
        capacity = round(sum(array[..., 0].size for array in arrays) * (1 + SPARE_SHARE))
        return LoDTensor.from_list(arrays, capacity, (longest,) * (arrays[0].ndim - 1))

    def loss(parameters: Any, state: Any, x: LoDTensor, labels: Any) -> tuple[jax.Array, Any]:
        def of_one(x: jax.Array, label: jax.Array) -> tuple[jax.Array, Any]:
            axis = 0 if network.channels_first else -1
            y, after = network.apply(parameters, state, jnp.moveaxis(x, -1, axis)[None])
            y = jnp.moveaxis(y[0], axis, -1)
            if case.aligns:
                return ctc_loss(y[None], label.T), after
            if not case.classifies:
                return jnp.mean(y**2), after
            return optax.softmax_cross_entropy_with_integer_labels(y, label[..., 0]).mean(), after

        losses, states = ragged.vmap(of_one, axis_name="batch")(x, labels)
        return losses.mean(), jax.tree.map(lambda stacked: stacked[0], states)

    def step(parameters: Any, *others: Any) -> tuple[jax.Array, Any, Any]:
        (value, state), gradients = jax.value_and_grad(loss, has_aux=True)(parameters, *others)
        return value, jax.tree.map(lambda p, g: p - LEARNING_RATE * g, parameters, gradients), state

    x = pack(samples, longest)
    targets = (
        pack(labels, longest // 16 if case.aligns else longest)
        if labels[0].ndim > 1
        else jnp.stack(labels)
    )
    return step, jax.device_put((network.parameters, network.state, x, targets))
