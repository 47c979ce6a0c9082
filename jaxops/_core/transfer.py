"""Makes JAX arrays of very many NumPy ones."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxops._jax.core import ShapedArray, Tracer


def put_each(arrays: Sequence[Any]) -> list[jax.Array]:
    """`jax.device_put` of arrays of one kind and type, without its checks for each one."""
    first = jax.device_put(list(arrays[:1]))
    if len(arrays) > 1 and isinstance(arrays[0], np.ndarray) and not isinstance(first[0], Tracer):
        try:
            return _put_like(first[0], arrays)
        except (ImportError, TypeError):  # a later JAX has changed its private function
            pass
    return first + jax.device_put(list(arrays[1:]))


def _put_like(model: jax.Array, arrays: Sequence[np.ndarray]) -> list[jax.Array]:
    from jax._src.interpreters.pxla import batched_device_put

    aval = functools.cache(lambda shape: ShapedArray(shape, model.dtype))
    sharding, devices, committed = model.sharding, list(model.devices()), model.committed
    if len(devices) > 1 or model.dtype != arrays[0].dtype:
        return jax.device_put(list(arrays))
    return [batched_device_put(aval(a.shape), sharding, [a], devices, committed) for a in arrays]
