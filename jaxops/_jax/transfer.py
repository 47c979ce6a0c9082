"""Makes JAX arrays of very many NumPy ones, several times faster than `jax.device_put` does."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxops._jax.core import ShapedArray, Tracer
from jaxops._jax.private import MovedError, Private

PUT = Private("jax._src.interpreters.pxla", "batched_device_put", "A fast LoDTensor.to_list")


def put_each(arrays: Sequence[Any]) -> list[jax.Array]:
    """`jax.device_put` of arrays of one kind and type, without its checks for each one."""
    first = jax.device_put(list(arrays[:1]))
    if len(arrays) > 1 and isinstance(arrays[0], np.ndarray) and not isinstance(first[0], Tracer):
        model, devices = first[0], list(first[0].devices())
        aval = functools.cache(lambda shape: ShapedArray(shape, model.dtype))
        try:
            if len(devices) == 1 and model.dtype == arrays[0].dtype:
                put, place = PUT.get(), model.sharding
                return [put(aval(a.shape), place, [a], devices, model.committed) for a in arrays]
        except (MovedError, TypeError):
            warnings.warn(str(PUT.error()), stacklevel=3)
    return first + jax.device_put(list(arrays[1:]))
