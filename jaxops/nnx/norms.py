"""Group, instance and layer normalisation as modules."""

import functools
from typing import Any

from flax import nnx
from jax.typing import ArrayLike

from jaxops._calling.activation_argument import ActivationLike
from jaxops._calling.pointwise import Batch
from jaxops._core.checks import Implementation
from jaxops._flax import norms as layer
from jaxops._flax.batch_norm import data_of, like
from jaxops.lod import LoDTensor


class _NnxNorm(nnx.Module):
    """Comes before one of Flax's norms among a class's bases."""

    scale: Any
    bias: Any
    dtype: Any
    promote_dtype: Any

    def __init__(
        self,
        *arguments: Any,
        activation: ActivationLike = None,
        implementation: Implementation = None,
        **flax_arguments: Any,
    ) -> None:
        super().__init__(*arguments, **flax_arguments)
        self.activation = activation
        self.implementation = implementation

    def _op(self, x: Batch) -> layer.NormOp | None:
        raise NotImplementedError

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
            call = functools.partial(super().__call__, mask=mask)  # type: ignore[misc]
            return layer.run_in_flax(self, call, x, residual)
        parameters: list[Any] = [None if p is None else p[...] for p in (self.scale, self.bias)]
        data, scale, bias = self.promote_dtype((data_of(x), *parameters), dtype=self.dtype)
        return layer.run(self, op, like(x, data), scale, bias, residual)


class GroupNorm(_NnxNorm, nnx.GroupNorm):  # type: ignore[misc]
    """`flax.nnx.GroupNorm` on `jaxops.group_norm`, with the same parameters.

    >>> norm = GroupNorm(16, num_groups=4, activation="silu", rngs=nnx.Rngs(0))
    >>> import jax.numpy as jnp
    >>> norm(jnp.ones((2, 8, 8, 16))).shape
    (2, 8, 8, 16)

    It takes Flax's arguments, and the op's `activation` and `implementation`.
    """

    _op = layer.group_norm


class InstanceNorm(_NnxNorm, nnx.InstanceNorm):  # type: ignore[misc]
    """`flax.nnx.InstanceNorm` on `jaxops.group_norm`, with the same parameters.

    It takes Flax's arguments, and the op's `activation` and `implementation`.
    """

    _op = layer.instance_norm


class LayerNorm(_NnxNorm, nnx.LayerNorm):  # type: ignore[misc]
    """`flax.nnx.LayerNorm` on `jaxops.layer_norm`, with the same parameters.

    It takes Flax's arguments, and the op's `activation` and `implementation`.
    """

    _op = layer.layer_norm
