"""Evaluates an equation on constants: in NumPy where it can, since XLA would compile it first."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxops._graph.atoms import arrays_of, is_static
from jaxops._graph.function import Function
from jaxops._graph.tagging import tagged
from jaxops._jax.core import Atom, JaxprEqn, Var, eval_context, jaxprs_in_params, type_of

_Table = dict[str, Callable[..., Any]]


def _broadcast(
    x: np.ndarray, shape: Sequence[int], broadcast_dimensions: Sequence[int], **_: Any
) -> Any:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    return np.broadcast_to(x.reshape([sizes.get(axis, 1) for axis in range(len(shape))]), shape)


def _reshape(x: np.ndarray, new_sizes: Sequence[int], dimensions: Any, **_: Any) -> Any:
    return (x if dimensions is None else x.transpose(dimensions)).reshape(new_sizes)


def _iota(shape: Sequence[int], dimension: int, **_: Any) -> Any:
    return _broadcast(np.arange(shape[dimension]), shape, [dimension])


def _plainly(**functions: Callable[..., Any]) -> _Table:
    return {name: lambda *x, f=function, **_: f(*x) for name, function in functions.items()}


_MOVES: _Table = {
    **dict.fromkeys(("copy", "stop_gradient", "convert_element_type"), lambda x, **_: x),
    "neg": lambda x, **_: -x,
    "broadcast_in_dim": _broadcast,
    "reshape": _reshape,
    "slice": lambda x, start_indices, limit_indices, strides: x[
        tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))
    ],
    "squeeze": lambda x, dimensions: x.squeeze(dimensions),
    "transpose": lambda x, permutation: x.transpose(permutation),
}
# XLA's results to rounding, on float32 and float64 that are not subnormal.
EXACT: _Table = (
    _MOVES
    | _plainly(add=np.add, sub=np.subtract, mul=np.multiply, div=np.divide, sqrt=np.sqrt)
    | {"rsqrt": lambda x, **_: 1 / np.sqrt(x)}
)
# Near enough for an estimate.
ROUGH: _Table = {
    **EXACT,
    **_plainly(abs=np.abs, max=np.maximum, min=np.minimum, floor=np.floor, square=np.square),
    **_plainly(lt=np.less, le=np.less_equal, gt=np.greater, ge=np.greater_equal),
    **_plainly(eq=np.equal, ne=np.not_equal, sin=np.sin, pvary=np.asarray),
    **_plainly(**{"and": np.logical_and, "or": np.logical_or, "not": np.logical_not}),
    "iota": _iota,
    "integer_pow": lambda x, y: x.astype(float) ** y,
    "select_n": lambda which, *cases: np.where(which, cases[-1], cases[0]),
    "reduce_sum": lambda x, axes, **_: x.sum(tuple(axes)),
}
# These give another result in each call, on each platform, or at each size.
_VARYING = "rng_uniform", "platform_index", "dim_as_value"


def fits_numpy(atom: Atom) -> bool:
    """Whether it can go to NumPy and back. A random key cannot, nor float64 outside x64 mode."""
    if not is_static(atom) or not isinstance(dtype := type_of(atom).dtype, np.dtype):
        return False
    return jax.dtypes.canonicalize_dtype(dtype) == dtype


def _varies(equation: JaxprEqn) -> bool:
    """Whether it, or an equation inside it, depends on more than its operands."""
    axes = equation.params.get("axes")
    names_axis = "axis_name" in equation.params or (
        isinstance(axes, tuple | list) and not all(isinstance(a, int | np.integer) for a in axes)
    )
    inner = (e for jaxpr in jaxprs_in_params(equation.params) for e in jaxpr.eqns)
    return names_axis or equation.primitive.name in _VARYING or any(map(_varies, inner))


def can_evaluate(equation: JaxprEqn) -> bool:
    return (
        not equation.effects and not _varies(equation) and all(map(fits_numpy, arrays_of(equation)))
    )


def roughly(equation: JaxprEqn, operands: Sequence[np.ndarray]) -> list[np.ndarray]:
    """For a primitive in `ROUGH`."""
    with np.errstate(all="ignore"):
        result = ROUGH[equation.primitive.name](*operands, **equation.params)
        return [np.asarray(result).astype(type_of(equation.outvars[0]).dtype, copy=False)]


def _flushed(x: np.ndarray) -> np.ndarray:
    """XLA's arithmetic on the CPU takes subnormal numbers for zeros, and makes none."""
    tiny = np.finfo(x.dtype).tiny
    # The usual case is quicker to find, in parts that stay in the cache.
    parts: Any = np.nditer(x, ["external_loop", "buffered", "zerosize_ok"], buffersize=1 << 15)
    if all(np.abs(part).min() >= tiny for part in parts):
        return x
    subnormal = (x > -tiny) & (x < tiny) & (x != 0)
    return np.where(subnormal, np.copysign(np.zeros_like(x), x), x) if subnormal.any() else x


def exactly(equation: JaxprEqn, operands: Sequence[np.ndarray]) -> list[np.ndarray]:
    name, types = equation.primitive.name, {type_of(atom).dtype for atom in arrays_of(equation)}
    if name in EXACT and types <= {np.dtype(np.float32), np.dtype(np.float64)}:
        if name in _MOVES and len(types) == 1:
            return roughly(equation, operands)
        return list(map(_flushed, roughly(equation, list(map(_flushed, operands)))))
    # As a jaxpr, the equation runs in its own context.
    inputs = [Var(atom.aval) for atom in equation.invars]
    alone = Function(inputs, [equation.replace(invars=[*inputs])], equation.outvars)
    with eval_context(), tagged(False):
        return list(map(np.asarray, alone.as_callable()(*operands)))
