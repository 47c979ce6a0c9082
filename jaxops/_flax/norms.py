"""The computation of group, instance and layer norm, for both the NNX and the Linen modules.

`module` has the attributes of Flax's class. Its settings either amount to one of our ops, or Flax's
own code runs.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxops import lax
from jaxops._calling.activation_argument import activate
from jaxops._calling.convolution import broadcast_residual
from jaxops._calling.running import BARE
from jaxops._flax.batch_norm import data_of, like
from jaxops.lod import LoDTensor


class NormOp(NamedTuple):
    """`function(x, scale, bias, **options)`, for parameters of shape `(channels,)`."""

    function: Callable[..., Any]
    channels: int


def _shape(x: Any) -> tuple[int, ...]:
    """A LoDTensor has the axes of a dense batch of images."""
    return (x.batch_size, *[0] * x.rank, x.channels) if isinstance(x, LoDTensor) else jnp.shape(x)


def _axes(axes: int | Sequence[int], rank: int) -> set[int]:
    return {a + rank if a < 0 else a for a in (axes if isinstance(axes, Sequence) else [axes])}


def _grouped(shape: tuple[int, ...], groups: int, channels_first: bool = False) -> NormOp:
    function = functools.partial(lax.group_norm, groups=groups, channels_first=channels_first)
    return NormOp(function, shape[1 if channels_first else -1])


def group_norm(module: Any, x: Any) -> NormOp | None:
    shape, groups, size = _shape(x), module.num_groups, module.group_size
    others, reduced = set(range(1, len(shape))), module.reduction_axes
    if not others or (reduced is not None and _axes(reduced, len(shape)) != others):
        return None
    if groups is None and size:
        groups = shape[-1] // size
    # Flax explains the settings that do not fit.
    if not groups or groups < 0 or shape[-1] % groups or size not in (None, shape[-1] // groups):
        return None
    return _grouped(shape, groups)


def instance_norm(module: Any, x: Any) -> NormOp | None:
    shape = _shape(x)
    features = _axes(module.feature_axes, len(shape))
    if len(shape) < 2 or 0 in shape[1:2] * (features == {1}) + shape[-1:]:
        return None
    if features == {len(shape) - 1}:
        return _grouped(shape, shape[-1])
    return _grouped(shape, shape[1], channels_first=True) if features == {1} else None


def layer_norm(module: Any, x: Any) -> NormOp | None:
    shape = _shape(x)
    rank = len(shape)
    reduced, features = _axes(module.reduction_axes, rank), _axes(module.feature_axes, rank)
    if len(features) != 1 or not 0 <= (axis := min(features)) < rank:
        return None
    if reduced == features:
        return NormOp(functools.partial(lax.layer_norm, axis=axis - rank), shape[axis])
    if reduced == set(range(1, rank)) and axis in reduced & {1, rank - 1}:
        return _grouped(shape, 1, channels_first=axis != rank - 1)
    return None


def serves(module: Any, x: Any, mask: Any) -> bool:
    types = data_of(x), module.param_dtype, module.dtype or jnp.float32
    is_complex = any(jnp.issubdtype(jnp.result_type(t), jnp.complexfloating) for t in types)
    return mask is None and module.axis_name is None and not is_complex


def run(module: Any, op: NormOp, x: Any, scale: Any, bias: Any, residual: Any) -> Any:
    """`x`, `scale` and `bias` have been promoted."""
    if residual is not None and module.dtype is not None:
        residual = like(residual, jnp.asarray(data_of(residual), data_of(x).dtype))
    return op.function(
        x,
        scale,
        bias,
        epsilon=module.epsilon,
        residual=residual,
        activation=module.activation,
        implementation=module.implementation,
    )


def run_in_flax(module: Any, call: Callable[[Any], jax.Array], x: Any, residual: Any) -> jax.Array:
    """`call` is the Flax class's own."""
    name = type(module).__name__
    rule = "no mask or axis_name, real numbers, the usual axes, and groups that divide the channels"
    if isinstance(x, LoDTensor):
        raise ValueError(f"{name}: x is a LoDTensor, which needs {rule}.")
    y = call(x)
    if module.implementation == "native":
        raise NotImplementedError(
            f"{name}: implementation='native' cannot be met: the kernels need {rule}. Pass "
            "implementation=None to use Flax's code."
        )
    if residual is not None:
        y += broadcast_residual(name, jnp.asarray(residual, module.dtype), y.shape, y)
    return activate(BARE, name, y, module.activation, module.implementation)
