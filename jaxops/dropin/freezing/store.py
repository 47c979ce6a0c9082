"""Holds a frozen function's weights, so that its programs for different shapes share them."""

import hashlib
from collections.abc import Callable, Hashable

import jax
import numpy as np

from jaxops._jax.core import eval_context


class Store:
    def __init__(self) -> None:
        self._arrays: dict[Hashable, jax.Array] = {}

    def made_from(
        self, value: np.ndarray, recipe: Hashable, make: Callable[[np.ndarray], jax.Array]
    ) -> jax.Array:
        """`make(value)`, for a `make` that follows from `recipe`."""
        value = np.asarray(value, order="C")
        digest = hashlib.blake2b(value.reshape(-1).view(np.uint8).data).digest()
        key = recipe, value.shape, value.dtype, digest
        if key not in self._arrays:
            with eval_context():
                self._arrays[key] = jax.block_until_ready(make(value))
        return self._arrays[key]

    def on_device(self, value: np.ndarray | jax.Array) -> jax.Array:
        return (
            value if isinstance(value, jax.Array) else self.made_from(value, None, jax.device_put)
        )
