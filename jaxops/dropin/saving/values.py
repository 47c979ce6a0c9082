"""An operation's parameters as JSON. Anything but a plain value or a tuple is `{kind: content}`.

The names of these classes, and of their fields, are a stored format.
"""

import dataclasses
import enum
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._core import parameters
from jaxops._core.activations import Activation
from jaxops._core.window import WindowAxis

_CLASSES: dict[str, Any] = {
    kind.__name__: kind
    for kind in (
        *(jax.lax.Precision, jax.lax.DotAlgorithmPreset, jax.lax.RoundingMethod),
        *(jax.lax.ConvDimensionNumbers, jax.lax.GatherDimensionNumbers),
        *(jax.lax.ScatterDimensionNumbers, jax.lax.GatherScatterMode),
        *(Activation, WindowAxis, parameters.Epilogue, parameters.Casts, parameters.Form),
        *(parameters.ConvGeometry, parameters.RaggedGeometry, parameters.PoolGeometry),
        *(parameters.Bounds, parameters.PaddedView, parameters.Attention),
        *(parameters.Interpolation, parameters.DenseResizing, parameters.RaggedResizing),
    )
}


class NoEncoding(Exception):
    """The format has no words for it, so its equation is stored as an export."""


def encode_number(number: np.ndarray) -> dict[str, Any]:
    """By its bits, which keeps NaN and -0."""
    return {"number": [number.dtype.name, number.tobytes().hex()]}


def encode(value: Any) -> Any:
    name = type(value).__name__
    if _CLASSES.get(name) is type(value):
        if isinstance(value, enum.Enum):
            return {name: value.name}
        fields = getattr(value, "_fields", None) or [f.name for f in dataclasses.fields(value)]
        return {name: {field: encode(getattr(value, field)) for field in fields}}
    if isinstance(value, np.integer | np.bool_):
        return value.item()
    if value is None or type(value) in (bool, int, str):
        return value
    if isinstance(value, float):
        return {"float": float(value).hex()}
    if isinstance(value, np.generic):
        return encode_number(np.asarray(value))
    if type(value) in (tuple, list):
        return list(map(encode, value))
    if isinstance(value, np.dtype) or (
        isinstance(value, type) and jnp.issubdtype(value, np.number)
    ):
        return {"dtype": jnp.dtype(value).name}
    if jax.export.is_symbolic_dim(value):
        return {"size": str(value)}
    raise NoEncoding(name)


def decode(stored: Any, size_of: Callable[[str], Any]) -> Any:
    if isinstance(stored, list):
        return tuple(decode(entry, size_of) for entry in stored)
    if not isinstance(stored, dict):
        return stored
    match next(iter(stored.items())):
        case "size", formula:
            return size_of(formula)
        case "dtype", name:
            return jnp.dtype(name)
        case "float", text:
            return float.fromhex(text)
        case "number", [name, bits]:
            return np.frombuffer(bytes.fromhex(bits), jnp.dtype(name))[0]
        case name, str(member):
            return _CLASSES[name][member]
        case name, fields:
            return _CLASSES[name](**{n: decode(entry, size_of) for n, entry in fields.items()})
