"""What the JAX libraries' models have in common."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax


class Network(NamedTuple):
    """`apply(parameters, state, *inputs)` trains, and gives the output and the next state."""

    apply: Callable[..., tuple[jax.Array, Any]]
    parameters: Any
    state: Any
    channels_first: bool = False


def ctc_loss(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """For a batch with no padding."""
    unpadded = jnp.zeros(logits.shape[:2]), jnp.zeros(labels.shape)
    return optax.ctc_loss(logits, unpadded[0], labels, unpadded[1]).mean()


def _is_kernel(array: jax.Array) -> bool:
    return sum(size > 1 for size in array.shape) > 1


def cast_kernels(parameters: Any, dtype: str) -> Any:
    """Mixed precision by hand, for a library whose layers take no `dtype=`."""
    return jax.tree.map(lambda p: p.astype(dtype) if p.ndim > 1 else p, parameters)


def zero_kernels(parameters: Any) -> Any:
    """Under `jit` this drops their random initialisers, which compile for longer than a step."""
    return jax.tree.map(lambda p: jnp.zeros_like(p) if _is_kernel(p) else p, parameters)


def add_noise(parameters: Any, output_axis: int = -1) -> Any:
    """Draws the kernels, and moves scales and biases off the ones and zeros that hide mistakes."""
    rng = np.random.default_rng(1)

    def noisy(array: jax.Array) -> np.ndarray:
        spread = math.sqrt(array.shape[output_axis] / array.size) if _is_kernel(array) else 0.1
        return np.asarray(array) + spread * rng.standard_normal(array.shape, np.float32)

    return jax.tree.map(noisy, parameters)
