"""The operations that a saved model names, so that the passes can see them after loading.

Each is replayed through JAX's public functions, whose arguments outlast those of its primitives.
The names, and those of the parameters, are a stored format.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops._framework.factory import DECLARATIONS
from jaxops._graph.scans import replay_scan
from jaxops._jax.core import JaxprEqn, type_of
from jaxops._jax.equations import scan_counts
from jaxops.dropin.saving.values import NoEncoding


class Replay(NamedTuple):
    """`run` takes the operands, and then the values of these parameters, by position."""

    run: Callable[..., Any]
    parameters: str = ""


def is_known(value: Any) -> bool:
    """Whether it is a number, and not traced or symbolic."""
    return isinstance(value, int | np.ndarray | np.generic)


def _named(names: str, parameters: str = "") -> dict[str, Replay]:
    """For functions of `jax.lax` that have their primitives' names."""
    return {name: Replay(getattr(lax, name), parameters) for name in names.split()}


def _on_list(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *given: function(given[:-1], given[-1])


def _window(reduce: Callable[..., Any], start: Callable[[np.dtype], Any]) -> Replay:
    def run(x: jax.Array, *window: Any) -> jax.Array:
        return lax.reduce_window(x, np.array(start(x.dtype), x.dtype), reduce, *window)

    return Replay(run, "window_dimensions window_strides padding base_dilation window_dilation")


def _least(dtype: np.dtype) -> Any:
    if jnp.issubdtype(dtype, np.integer):
        return jnp.iinfo(dtype).min
    return False if dtype == np.bool_ else -np.inf


def _slice_at(x: jax.Array, starts: Sequence[Any], sizes: Sequence[Any]) -> jax.Array | None:
    """With symbolic sizes, JAX writes even `x[0]` as a gather, which no rule sees through."""
    if not all(map(is_known, (*starts, *sizes, *x.shape))):
        return None
    ends = [int(start) + size for start, size in zip(starts, sizes, strict=True)]
    is_inside = min(starts, default=0) >= 0 and all(map(operator.le, ends, x.shape))
    return lax.slice(x, list(map(int, starts)), ends) if is_inside else None


def _dynamic_slice(x: jax.Array, *given: Any) -> jax.Array:
    *starts, sizes = given
    part = _slice_at(x, starts, sizes)
    if part is not None:
        return part
    return lax.dynamic_slice(x, starts, sizes, allow_negative_indices=False)


def _gather(x: jax.Array, indices: Any, numbers: Any, sizes: Any, *how: Any) -> jax.Array:
    if is_known(indices) and indices.ndim == 1:
        starts = dict(zip(numbers.start_index_map, indices, strict=True))
        part = _slice_at(x, [starts.get(axis, 0) for axis in range(x.ndim)], sizes)
        if part is not None:
            return lax.squeeze(part, numbers.collapsed_slice_dims)
    names = "unique_indices", "indices_are_sorted", "mode", "fill_value"
    return lax.gather(x, indices, numbers, sizes, **dict(zip(names, how, strict=True)))


def _scatter(function: Callable[..., Any]) -> Replay:
    def run(*given: Any) -> jax.Array:
        *operands, is_sorted, is_unique, mode = given
        return function(
            *operands, indices_are_sorted=is_sorted, unique_indices=is_unique, mode=mode
        )

    return Replay(run, "dimension_numbers indices_are_sorted unique_indices mode")


def _scan(*given: Any) -> list[jax.Array]:
    *operands, body, counts, length, reverse, unroll = given
    return replay_scan(
        body, operands, counts, {"length": length, "reverse": reverse, "unroll": unroll}
    )


def _while(*given: Any) -> list[jax.Array]:
    *operands, goes_on, body, first, more = given
    return lax.while_loop(
        lambda carry: goes_on(*operands[:first], *carry)[0],
        lambda carry: body(*operands[first : first + more], *carry),
        operands[first + more :],
    )


def _ours(primitive: Any, *given: Any) -> list[jax.Array]:
    return primitive.bind(*given[:-1], **dict(given[-1]))


_IDENTITY = Replay(lambda *arrays: arrays)
# These change no value, whatever their parameters say.
_PASSING = "copy", "device_put", "name", "sharding_constraint", "stop_gradient"

OPERATIONS = {
    **dict.fromkeys(_PASSING, _IDENTITY),
    **_named("abs add ceil clamp cos div eq erf erfc exp exp2 expm1 floor ge gt is_finite le log"),
    **_named("log1p logistic lt max min mul ne neg pow rem rsqrt select_n sign sin sqrt square"),
    **_named("sub tanh shift_left shift_right_arithmetic shift_right_logical"),
    **{name: Replay(getattr(lax, f"bitwise_{name}")) for name in ("and", "not", "or", "xor")},
    "add_any": Replay(lax.add),
    **_named("integer_pow", "y"),
    **_named("round", "rounding_method"),
    **_named("convert_element_type bitcast_convert_type", "new_dtype"),
    "dim_as_value": Replay(
        lambda size, dtype: (np if is_known(size) else jnp).asarray(size, dtype), "dim dtype"
    ),
    "iota": Replay(lax.broadcasted_iota, "dtype shape dimension"),
    **_named("broadcast_in_dim", "shape broadcast_dimensions"),
    **_named("reshape", "new_sizes dimensions"),
    **_named("rev squeeze", "dimensions"),
    **_named("transpose", "permutation"),
    **_named("slice", "start_indices limit_indices strides"),
    **_named("pad", "padding_config"),
    **_named("split", "sizes axis"),
    **_named("tile", "reps"),
    **_named("unstack", "axis"),
    "stack": Replay(_on_list(lax.stack), "axis"),
    "concatenate": Replay(_on_list(lax.concatenate), "dimension"),
    "dynamic_slice": Replay(_dynamic_slice, "slice_sizes"),
    "dynamic_update_slice": Replay(
        lambda x, new, *at: lax.dynamic_update_slice(x, new, at, allow_negative_indices=False)
    ),
    "gather": Replay(
        _gather, "dimension_numbers slice_sizes unique_indices indices_are_sorted mode fill_value"
    ),
    "scatter": _scatter(lax.scatter),
    "scatter-add": _scatter(lax.scatter_add),
    **_named("reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum", "axes"),
    # What `vmap` leaves of a sum over its named axis.
    "psum": Replay(lambda *given: [x.sum(given[-1], x.dtype) for x in given[:-1]], "axes"),
    "argmax": Replay(lambda x, axes, dtype: lax.argmax(x, axes[0], dtype), "axes index_dtype"),
    **_named("cummax cummin cumprod cumsum", "axis reverse"),
    "sort": Replay(
        lambda *given: lax.sort(given[:-3], *given[-3:]), "dimension is_stable num_keys"
    ),
    "top_k": Replay(lambda x, k, axis: lax.top_k(x, k, axis=axis), "k axis"),
    "reduce_window_max": _window(lax.max, _least),
    "reduce_window_sum": _window(lax.add, lambda _: 0),
    **_named("dot_general", "dimension_numbers precision preferred_element_type"),
    **_named(
        "conv_general_dilated",
        "window_strides padding lhs_dilation rhs_dilation dimension_numbers feature_group_count "
        "batch_group_count precision preferred_element_type",
    ),
    "scan": Replay(_scan, "jaxpr counts length reverse unroll"),
    "while": Replay(_while, "cond_jaxpr body_jaxpr cond_nconsts body_nconsts"),
    "cond": Replay(lambda index, *rest: lax.switch(index, rest[-1], *rest[:-1]), "branches"),
}
# How JAX builds an index from sizes. On known integers these run at once, in NumPy.
_ON_INDICES: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "lt": np.less,
    "select_n": lambda which, *cases: np.choose(which, cases),
    "convert_element_type": lambda x, dtype: x.astype(dtype),
    "broadcast_in_dim": lambda x, shape, _: x.reshape(shape),
    "concatenate": _on_list(np.concatenate),
}
# They follow from the stored ones, or ask for nothing that the replay does not give.
_IMPLIED = (
    *("update_jaxpr", "weak_type", "sharding", "is_stable"),
    *("num_consts", "num_carry", "linear", "ft_in", "ft_out"),
)


@functools.cache
def operation_named(name: str) -> Replay | None:
    ours = (Replay(functools.partial(_ours, p), "all") for p in DECLARATIONS if p.name == name)
    return OPERATIONS.get(name) or next(ours, None)


def as_index(name: str, operands: Sequence[Any], parameters: Sequence[Any]) -> Any:
    """The result, if the operation is a step in making one index. Otherwise None."""
    are_integers = all(is_known(x) and x.dtype.kind in "ib" for x in operands)
    if name not in _ON_INDICES or not are_integers:
        return None
    if name == "broadcast_in_dim" and (operands[0].ndim or parameters[0] != (1,)):
        return None
    if name == "convert_element_type" and parameters[0].kind != "i":
        return None
    with np.errstate(over="ignore"):
        return _ON_INDICES[name](*operands, *parameters)


def parameters_of(equation: JaxprEqn) -> Sequence[Any]:
    """The values that its operation takes. Raises `NoEncoding` if they would leave anything out."""
    name, params = equation.primitive.name, dict(equation.params)
    if (operation := operation_named(name)) is None:
        raise NoEncoding(name)
    if name in _PASSING:
        return []
    if name not in OPERATIONS:
        return [tuple(params.items())]
    if name == "while" and params["cond_jaxpr"].out_avals[0].shape:
        raise NoEncoding("a mapped loop")
    if name == "scan":
        params["counts"] = scan_counts(params)
    if name == "dim_as_value":
        params["dtype"] = type_of(equation.outvars[0]).dtype
    values = [params.pop(stored) for stored in operation.parameters.split()]
    if any(value not in (None, (), False) for n, value in params.items() if n not in _IMPLIED):
        raise NoEncoding(name)
    return values
