"""Calls an op that keeps its input's shape, such as an activation, on a dense or ragged batch."""

from typing import Any, TypeVar

import jax
from jax.typing import ArrayLike

from jaxops._calling.ragged_batch import check_tensor, count_rows
from jaxops._calling.running import Run
from jaxops._core import checks, pixels
from jaxops._core.activations import Activation
from jaxops._core.checks import Implementation
from jaxops._framework.factory import call
from jaxops._framework.placement import sharded_like
from jaxops._jax.core import Primitive
from jaxops.lod import LoDTensor
from jaxops.primitives.activation import activation_p, ragged_activation_p
from jaxops.primitives.softmax import ragged_softmax_p, softmax_p

Batch = TypeVar("Batch", jax.Array, LoDTensor)


def values_of(op: str, x: ArrayLike | LoDTensor) -> jax.Array:
    return checks.promote(op, x=x.data if isinstance(x, LoDTensor) else x)[0]


def channel_axis(op: str, x: ArrayLike | LoDTensor, axis: int) -> int:
    """The axis along which an op mixes values, counted from the end."""
    found = checks.axis(op, axis, values_of(op, x).shape)
    if isinstance(x, LoDTensor) and found != -1:
        raise ValueError(
            f"{op}: axis={axis} would mix a LoDTensor's images; use axis=-1, its channels."
        )
    return found


def _dense_body(x: jax.Array, *, primitive: Primitive, batched: bool, **params: Any) -> jax.Array:
    y = call(primitive, x if batched else x[None], **params)
    return sharded_like(y if batched else y[0], x)


def _ragged_body(
    x: jax.Array, *sizes: jax.Array, primitive: Primitive, max_size: pixels.MaxSize, **params: Any
) -> jax.Array:
    return sharded_like(call(primitive, x, count_rows(sizes, len(x), max_size)[0], **params), x)


def apply(
    run: Run,
    op: str,
    primitives: tuple[Primitive, Primitive],
    x: Batch,
    implementation: Implementation,
    *,
    mixes: int = 0,
    **params: Any,
) -> Batch:
    """Runs the first primitive on an array, or the second on a LoDTensor.

    They mix values along axis `mixes < 0`.
    """
    values, (dense, ragged) = values_of(op, x), primitives
    params["implementation"] = checks.implementation(op, implementation)
    if not isinstance(x, LoDTensor):
        batched = values.ndim + mixes > 0  # the first axis serves as the batch if it is free
        return run(op, _dense_body, values, primitive=dense, batched=batched, **params)
    check_tensor(op, "x", x)
    y = run(op, _ragged_body, values, *x.sizes, primitive=ragged, max_size=x.max_size, **params)
    return x.with_data(y)


def elementwise(
    run: Run, x: Batch, activation: Activation, implementation: Implementation
) -> Batch:
    primitives = activation_p, ragged_activation_p
    return apply(run, activation.name, primitives, x, implementation, activation=activation)


def softmax(run: Run, x: Batch, axis: int, implementation: Implementation) -> Batch:
    axis = channel_axis("softmax", x, axis)
    primitives = softmax_p, ragged_softmax_p
    return apply(run, "softmax", primitives, x, implementation, mixes=axis, axis=axis)
