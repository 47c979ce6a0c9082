"""BatchNorm's computation, for both NNX and Linen. `module` has the attributes of Flax's class."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops import lax
from jaxops._calling.pointwise import channel_axis
from jaxops._core.accumulate import wide_type
from jaxops.lod import LoDTensor


def sort_arguments(residual: Any, use_running_average: bool | None) -> tuple[Any, bool | None]:
    """Flax's second argument is the flag, and ours the residual. A bool can only be the flag."""
    if isinstance(residual, bool | np.bool_):
        return None, bool(residual)
    return residual, use_running_average


def data_of(x: Any) -> Any:
    return x.data if isinstance(x, LoDTensor) else x


def like(x: Any, data: Any) -> Any:
    """`data` as the same kind of batch as `x`."""
    return x.with_data(data) if isinstance(x, LoDTensor) else data


def _masked_statistics(module: Any, x: Any, mask: Any, axis_name: Any) -> tuple[Any, Any]:
    data, mask = data_of(x), jnp.asarray(mask, bool)
    if isinstance(x, LoDTensor):
        mask &= x.mask[:, None]
    axis = channel_axis("BatchNorm", x, module.axis) + data.ndim
    others = tuple(i for i in range(data.ndim) if i != axis)

    def total(values: Any) -> jax.Array:
        local = jnp.sum(jnp.where(mask, values, 0), others)
        if axis_name is None:
            return local
        return jax.lax.psum(local, axis_name, axis_index_groups=module.axis_index_groups)

    values = jnp.where(mask, data, 0).astype(wide_type(data))
    count = total(jnp.ones_like(values))
    mean = total(values) / count
    return mean, total((values - jnp.expand_dims(mean, others)) ** 2) / count


def normalize(
    module: Any,
    x: Any,
    scale: Any,
    bias: Any,
    *,
    running: tuple[Any, Any] | None,
    residual: Any,
    mask: Any,
    axis_name: Any,
) -> tuple[Any, jax.Array, jax.Array]:
    """`jaxops.batch_norm` by the `running` statistics, or else the batch's."""
    if running is None and mask is not None:
        running = _masked_statistics(module, x, mask, axis_name)
    mean, var = running or (None, None)
    if residual is not None and module.dtype is not None:
        residual = like(residual, jnp.asarray(data_of(residual), data_of(x).dtype))
    return lax.batch_norm(
        x,
        scale,
        bias,
        mean=mean,
        var=var,
        epsilon=module.epsilon,
        axis=module.axis,
        axis_name=axis_name,
        axis_index_groups=module.axis_index_groups,
        residual=residual,
        activation=module.activation,
        implementation=module.implementation,
    )


def moving_average(module: Any, old: jax.Array, new: jax.Array) -> jax.Array:
    return jax.lax.stop_gradient(module.momentum * old + (1 - module.momentum) * new).astype(
        old.dtype
    )
