"""Group, instance and layer normalisation as modules."""

import functools
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from flax.linen.dtypes import canonicalize_dtype
from jax.typing import ArrayLike

from jaxops._calling.activation_argument import ActivationLike
from jaxops._calling.pointwise import Batch
from jaxops._core.checks import Implementation
from jaxops._flax import norms as layer
from jaxops._flax.batch_norm import data_of, like
from jaxops.lod import LoDTensor


def promoted(module: Any, x: Batch, channels: int) -> tuple[list[Any], jnp.dtype]:
    """Declares the parameters. Gives `[x, scale, bias]` in one type, and the result's type."""
    data, scale, bias = jnp.asarray(data_of(x)), None, None
    if module.use_scale:
        scale = module.param("scale", module.scale_init, (channels,), module.param_dtype)
    if module.use_bias:
        bias = module.param("bias", module.bias_init, (channels,), module.param_dtype)
    dtype = canonicalize_dtype(data, scale, bias, dtype=module.dtype)
    # Data wider than the result is rounded afterwards, not before its statistics are taken.
    computed = jnp.promote_types(data.dtype, dtype)
    parameters: list[Any] = [None if p is None else jnp.asarray(p, computed) for p in (scale, bias)]
    return [like(x, data.astype(computed)), *parameters], jnp.dtype(dtype)


def narrowed(y: Batch, dtype: jnp.dtype, computed: jnp.dtype) -> Batch:
    return y if computed == dtype else like(y, data_of(y).astype(dtype))


class _LinenNorm(nn.Module):
    """Comes before one of Flax's norms among a class's bases."""

    activation: ActivationLike = None
    implementation: Implementation = None

    @nn.nowrap
    def _op(self, x: Batch) -> layer.NormOp | None:
        raise NotImplementedError

    @nn.compact
    def __call__(
        self,
        x: Batch,
        residual: LoDTensor | ArrayLike | None = None,
        *,
        mask: ArrayLike | None = None,
    ) -> Any:
        """`activation(normalised x + residual)`, for an array or a LoDTensor."""
        op = self._op(x) if layer.serves(self, x, mask) else None
        if op is None:
            return layer.run_in_flax(
                self, functools.partial(super().__call__, mask=mask), x, residual
            )
        (x, scale, bias), dtype = promoted(self, x, op.channels)
        return narrowed(layer.run(self, op, x, scale, bias, residual), dtype, x.dtype)


class GroupNorm(_LinenNorm, nn.GroupNorm):  # type: ignore[misc]
    """`flax.linen.GroupNorm` on `jaxops.group_norm`, with the same parameters.

    It takes Flax's arguments, and the op's `activation` and `implementation`.
    """

    @nn.nowrap
    def _op(self, x: Batch) -> layer.NormOp | None:
        both = self.num_groups is not None and self.group_size is not None  # which Linen refuses
        return None if both else layer.group_norm(self, x)


class InstanceNorm(_LinenNorm, nn.InstanceNorm):  # type: ignore[misc]
    """`flax.linen.InstanceNorm` on `jaxops.group_norm`, with the same parameters.

    It takes Flax's arguments, and the op's `activation` and `implementation`.
    """

    @nn.nowrap
    def _op(self, x: Batch) -> layer.NormOp | None:
        return layer.instance_norm(self, x)


class LayerNorm(_LinenNorm, nn.LayerNorm):  # type: ignore[misc]
    """`flax.linen.LayerNorm` on `jaxops.layer_norm`, with the same parameters.

    It takes Flax's arguments, and the op's `activation` and `implementation`.
    """

    @nn.nowrap
    def _op(self, x: Batch) -> layer.NormOp | None:
        return layer.layer_norm(self, x)
