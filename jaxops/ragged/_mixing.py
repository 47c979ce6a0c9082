"""Finds out, where that is safe, whether the function given to `ragged.map` mixes pixels.

The function is traced again, with a number of rows that no other axis is likely to have. An
operation that consumes that axis, or moves along it, mixes rows.
"""

import functools
import inspect
import numbers
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxops._jax.core import Jaxpr, JaxprEqn, dce_jaxpr, jaxprs_in_params

_ROWS = 7919
_PURE_PACKAGES = [
    "jax",
    "jaxlib",
    "jaxops",
    "numpy",
    "math",
    "operator",
    "_operator",
    "flax.nnx",
    "equinox",
    "optax",
]
_VALUES = (jax.Array, np.ndarray, np.generic, np.dtype, numbers.Number, str)


def _is_pure(module: object) -> bool:
    return any(f"{module}.".startswith(f"{package}.") for package in _PURE_PACKAGES)


def _isolated(value: Any) -> Any:
    """A copy whose calls leave the original's state alone. Raises if there may be no such thing.

    A second call must not advance a random key, leak a tracer, or name another Linen layer.
    """
    if not jax.tree_util.all_leaves([value]):
        return jax.tree.map(_isolated, value)
    if isinstance(value, functools.partial):
        function, args, keywords = _isolated((value.func, value.args, value.keywords))
        return functools.partial(function, *args, **keywords)
    if isinstance(value, types.MethodType):
        return types.MethodType(value.__func__, _isolated(value.__self__))
    is_module = isinstance(value, types.ModuleType)
    home = value.__name__ if is_module else getattr(value, "__module__", None)
    wraps = getattr(value, "__wrapped__", None)
    if isinstance(value, _VALUES) or (_is_pure(home) and (wraps is None or _isolated(wraps))):
        return value
    if isinstance(value, jax.stages.Wrapped):
        return _isolated(wraps)
    if getattr(value, "scope", False) is None:  # a Linen module that is not bound to variables
        return value
    if not isinstance(value, types.FunctionType):
        raise TypeError(f"{type(value).__name__} may hold state")
    seen = inspect.getclosurevars(value)
    cells = [types.CellType(_isolated(seen.nonlocals[name])) for name in value.__code__.co_freevars]
    defaults, keywords, names = _isolated((value.__defaults__, value.__kwdefaults__, seen.globals))
    copy = types.FunctionType(value.__code__, names, None, defaults, tuple(cells))
    copy.__kwdefaults__ = keywords
    return copy


def _moves_along(equation: JaxprEqn) -> Sequence[int]:
    """The axes of the first operand that keep their size, though values cross them."""
    name, params = equation.primitive.name, equation.params
    if name.startswith("cum"):
        return [params["axis"]]
    if name == "sort":
        return [params["dimension"]]
    if name == "rev":
        return params["dimensions"]
    if name.startswith("reduce_window"):
        return [axis for axis, taps in enumerate(params["window_dimensions"]) if taps > 1]
    if name == "dot_general":
        return params["dimension_numbers"][0][0]
    if name == "conv_general_dilated":
        image, kernel, _ = params["dimension_numbers"]
        taps = _shapes(equation.invars)[1]
        return [a for a, b in zip(image[2:], kernel[2:], strict=True) if taps[b] > 1]
    return []


def _shapes(variables: Sequence[Any]) -> list[tuple[int, ...]]:
    return [getattr(variable.aval, "shape", ()) for variable in variables]


def _mixers(jaxpr: Jaxpr) -> Iterator[str]:
    # Rows that are cut and joined again may only be going in blocks, as in `jax.lax.map`.
    joins = any(e.primitive.name in ("concatenate", "dynamic_update_slice") for e in jaxpr.eqns)
    for equation in jaxpr.eqns:
        before, after = _shapes(equation.invars), _shapes(equation.outvars)
        if inner := list(jaxprs_in_params(equation.params)):
            yield from (name for each in inner for name in _mixers(each))
        elif joins and equation.primitive.name in ("slice", "dynamic_slice", "split"):
            continue
        elif after and any(_ROWS in shape for shape in before):
            kept = any(n >= _ROWS or n == 0 for shape in after for n in shape)
            if not kept or any(before[0][axis] == _ROWS for axis in _moves_along(equation)):
                yield equation.primitive.name


def _mixer(
    function: Callable[..., Any], arrays: Sequence[jax.Array], pixels: tuple[int, ...]
) -> str | None:
    shapes = (jax.ShapeDtypeStruct((*pixels, array.shape[-1]), array.dtype) for array in arrays)
    try:
        jaxpr = jax.make_jaxpr(lambda *inputs: _isolated(function)(*inputs))(*shapes).jaxpr
    except Exception:  # it cannot be copied, or does not take this shape
        return None
    if [shape[:-1] for shape in _shapes(jaxpr.outvars)] != [pixels]:
        return None
    return next(_mixers(dce_jaxpr(jaxpr, [True])[0]), None)


def check_pixelwise(op: str, function: Callable[..., Any], arrays: Sequence[jax.Array]) -> None:
    # A group norm takes rows for samples, and shows what it is for only on an image.
    for pixels, fault in (
        ((_ROWS,), "mixes rows, which belong to different images"),
        ((1, 3, _ROWS), "mixes an image's pixels, but here would take each for a whole image"),
    ):
        if name := _mixer(function, arrays, pixels):
            raise ValueError(
                f"{op}: function {fault} (in {name}); use ragged.vmap(function)(x) to run it on "
                "each image, or pass check=False if the rows are what you mean."
            )
