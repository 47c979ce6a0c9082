"""A stock model's training step, or its inference, in plain JAX."""

import importlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from benchmarks.cases import StockModel
from benchmarks.stock import LEARNING_RATE, MODELS, batch_of
from benchmarks.stock.network import Network, ctc_loss


def _network(case: StockModel) -> Network:
    return importlib.import_module(f"benchmarks.stock.{case.library}_models").network(case)


def served(case: StockModel) -> tuple[Callable[..., jax.Array], Any, Any]:
    """`predict(parameters, *inputs)`, the parameters and the inputs."""
    apply, parameters, state, channels_first = _network(case)
    parameters, inputs = jax.device_put((parameters, batch_of(case, channels_first).inputs))
    return lambda given, *xs: apply(given, state, *xs)[0], parameters, inputs


def build(model: str | StockModel) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """`step`, not yet jitted, and its arguments. `MODELS[name].shrunk()` is a small model.

    `step(parameters, state, inputs, target)` gives the loss, and the next parameters and state.
    """
    case = MODELS[model] if isinstance(model, str) else model
    network = _network(case)
    batch = batch_of(case, network.channels_first)

    def loss(parameters: Any, state: Any, inputs: Any, target: jax.Array) -> tuple[jax.Array, Any]:
        output, state = network.apply(parameters, state, *inputs)
        batch.check(output.shape)
        output = output.astype(jnp.float32)
        if case.aligns:
            return ctc_loss(output, target), state
        if not case.classifies:
            return jnp.mean((output - target) ** 2), state
        axis = 1 if network.channels_first else -1
        return optax.softmax_cross_entropy_with_integer_labels(output, target, axis).mean(), state

    def step(parameters: Any, *others: Any) -> tuple[jax.Array, Any, Any]:
        (value, state), gradients = jax.value_and_grad(loss, has_aux=True)(parameters, *others)
        return value, jax.tree.map(lambda p, g: p - LEARNING_RATE * g, parameters, gradients), state

    return step, jax.device_put((network.parameters, network.state, batch.inputs, batch.target))
