"""Argument checks shared by the public functions. Each error names the op and the argument."""

import math
import numbers
import operator
from collections.abc import Sequence
from typing import Any, Literal, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np

Implementation = Literal["native", "xla"] | None
PerAxis = int | Sequence[int]

NARROW_TYPES = np.dtype(jnp.bfloat16), np.dtype(jnp.float16)
WIDENING_TYPES = np.dtype(jnp.float32), *NARROW_TYPES  # kernels compute these in float32
FLOAT_TYPES = np.dtype(jnp.float32), np.dtype(jnp.float64), *NARROW_TYPES
CONVOLUTION_TYPES = FLOAT_TYPES + tuple(map(np.dtype, (jnp.complex64, jnp.complex128)))
# Strides, padding and sizes stay below this, so that their products fit 64 bits.
MAX_EXTENT = 2**31 - 1


def is_integer(value: object) -> TypeGuard[int]:
    if isinstance(value, np.ndarray):
        return value.ndim == 0 and value.dtype.kind in "iu"
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def is_sequence(value: object) -> TypeGuard[Sequence[Any]]:
    if isinstance(value, np.ndarray):
        return value.ndim > 0
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def integer(op: str, name: str, value: object, minimum: int = 1) -> int:
    if not is_integer(value):
        raise TypeError(f"{op}: {name}={value!r} must be a Python int, static under jit.")
    if not minimum <= value <= MAX_EXTENT:
        raise ValueError(f"{op}: {name}={value} must be from {minimum} to {MAX_EXTENT}.")
    return operator.index(value)


def number(op: str, name: str, value: object) -> float:
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value.item()
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{op}: {name}={value!r} must be a Python number, static under jit.")
    if not math.isfinite(value):
        raise ValueError(f"{op}: {name}={value} must be finite.")
    return float(value)


def per_axis(op: str, name: str, value: object, rank: int) -> tuple[int, ...]:
    """One positive int for each spatial axis, from an int or a sequence."""
    if not is_sequence(value):
        return (integer(op, name, value),) * rank
    if len(value) != rank:
        raise ValueError(
            f"{op}: {name}={value!r} has {len(value)} entries for {rank} spatial axes; "
            f"pass an int or {rank} of them."
        )
    return tuple(integer(op, f"{name}[{i}]", entry) for i, entry in enumerate(value))


def axis(op: str, value: object, shape: tuple[int, ...]) -> int:
    """The axis, counted from the end so that added leading axes leave it alone."""
    if not is_integer(value):
        raise TypeError(f"{op}: axis={value!r} must be a single Python int.")
    if not -len(shape) <= value < len(shape):
        raise ValueError(f"{op}: axis={value} is not an axis of x, whose shape is {shape}.")
    return int(value) % len(shape) - len(shape)


def implementation(op: str, value: Implementation) -> Implementation:
    if value not in (None, "native", "xla"):
        raise ValueError(f"{op}: implementation={value!r} must be None, 'native' or 'xla'.")
    return value


def names_bfloat16(value: jax.lax.PrecisionLike) -> bool:
    """Whether a precision asks for bfloat16 products; None follows JAX's setting."""
    if is_sequence(value) and len(value) == 2:
        return all(map(names_bfloat16, value))
    chosen = jax.config.jax_default_matmul_precision if value is None else value  # type: ignore[attr-defined]
    preset = jax.lax.DotAlgorithmPreset.BF16_BF16_F32
    spelled_out = jax.lax.DotAlgorithm(jnp.bfloat16, jnp.bfloat16, jnp.float32)
    return chosen in ("bfloat16", preset.name, preset, spelled_out)


def precision(op: str, value: jax.lax.PrecisionLike) -> jax.lax.Precision:
    """The stricter of a pair; None follows `jax.default_matmul_precision`."""
    if is_sequence(value) and len(value) == 2:
        return max((precision(op, entry) for entry in value), key=lambda p: p.value)
    setting = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
    chosen = setting if value is None else value
    presets = jax.lax.DotAlgorithmPreset
    if isinstance(chosen, str) and chosen in presets.__members__:
        chosen = presets[chosen]
    if isinstance(chosen, presets | jax.lax.DotAlgorithm):  # full precision satisfies any of them
        is_rough = chosen == presets.DEFAULT or names_bfloat16(chosen)
        return jax.lax.Precision.DEFAULT if is_rough else jax.lax.Precision.HIGHEST
    try:
        return jax.lax.Precision(chosen)
    except (ValueError, TypeError):
        raise ValueError(
            f"{op}: precision={value!r} must be None, a jax.lax.Precision, a dot algorithm, "
            "'default', 'high' or 'highest'."
        ) from None


def promote(
    op: str, required: int = 1, allowed: Sequence[np.dtype] = FLOAT_TYPES, /, **arrays: Any
) -> list[Any]:
    """Casts the arrays to their common type, as jax.numpy would.

    Those after the first `required` may be None, and stay so.
    """
    given = {n: a for i, (n, a) in enumerate(arrays.items()) if i < required or a is not None}
    for name, array in given.items():
        if not isinstance(array, jax.Array | np.ndarray | np.generic | numbers.Number):
            if not hasattr(array, "__jax_array__"):
                raise TypeError(
                    f"{op}: {name} is a {type(array).__name__}; pass a JAX or NumPy array."
                )
            given[name] = array.__jax_array__()
    dtype = jnp.result_type(*given.values())
    if dtype not in allowed:
        types = ", ".join(f"{name} is {jnp.result_type(a)}" for name, a in given.items())
        raise TypeError(
            f"{op}: {types}; cast to float32, bfloat16, float16 or float64 with `.astype`."
        )
    return [jnp.asarray(given[name], dtype) if name in given else None for name in arrays]
