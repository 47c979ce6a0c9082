"""The networks in plain JAX, channels last, with the equations that Flax's layers make."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks import inference
from benchmarks.cases import Served


class _Layers(inference.Layers):
    def channels(self, x: Any) -> int:
        return x.shape[-1]

    def convolve(self, x: Any, kernel: Any, bias: Any, stride: int, groups: int) -> Any:
        y = jax.lax.conv_general_dilated(
            x,
            kernel,
            (stride, stride),
            [(len(kernel) // 2,) * 2] * 2,
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
            feature_group_count=groups,
        )
        return y if bias is None else y + bias

    def normalise(self, x: Any, scale: Any, bias: Any, mean: Any, variance: Any) -> Any:
        return (x - mean) * (jax.lax.rsqrt(variance + inference.EPSILON) * scale) + bias

    def dense(self, x: Any, kernel: Any, bias: Any) -> Any:
        return x[:, 0, 0] @ kernel + bias

    def activate(self, x: Any, name: str) -> Any:
        return getattr(jax.nn, name)(x)

    def add(self, x: Any, y: Any) -> Any:
        return x + y

    def multiply(self, x: Any, y: Any) -> Any:
        return x * y

    def max_pool(self, x: Any, taps: int, padding: int) -> Any:
        pairs = (0, 0), (padding, padding), (padding, padding), (0, 0)
        return jax.lax.reduce_window(
            x, -jnp.inf, jax.lax.max, (1, taps, taps, 1), (1, 2, 2, 1), pairs
        )

    def mean(self, x: Any) -> Any:
        return x.mean((1, 2), keepdims=True)

    def enlarge_and_join(self, x: Any, skip: Any) -> Any:
        larger = jax.image.resize(x, (*skip.shape[:-1], x.shape[-1]), "bilinear")
        return jnp.concatenate([skip, larger], -1)


def network(case: Served) -> Callable[[jax.Array], jax.Array]:
    """It draws its weights as it is traced."""
    return lambda x: inference.NETWORKS[case.network](_Layers(), x)


def any_images() -> jax.ShapeDtypeStruct:
    """For `jaxops.save`. The U-Net halves each side three times."""
    return jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 8 * h, 8 * w, 3"), jnp.float32)
