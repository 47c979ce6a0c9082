"""A jaxpr at concrete sizes, as a flat graph in which spelling matters as little as it can.

Calls are opened, arithmetic on sizes is done, and moves that keep the order of values are dropped.
"""

import dataclasses
import math
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxops._core.hooks import CLOSED_CALLS, ClosedJaxpr, Jaxpr, JaxprEqn, Literal, type_of
from jaxops.ragged.lifting import symbols
from jaxops.ragged.lifting.guards import Sides


@dataclasses.dataclass(eq=False)
class Node:
    """An equation. One with no `equation` is an argument, or a closed-over `value`.

    Attributes:
      key: what it does, apart from its inputs' values. Equal keys mean equal functions.
      is_fixed: whether it follows from the sizes alone.
    """

    key: Hashable
    inputs: Sequence["Array"] = ()
    equation: JaxprEqn | None = None
    params: dict[str, Any] | None = None  # None if it cannot run alone, as a loop's start cannot
    value: Any = None
    is_fixed: bool = False


class Array(NamedTuple):
    """One of a node's results, perhaps reshaped."""

    node: Node
    place: int
    shape: tuple[int, ...]
    dtype: Any


_CALLS = "jit", *CLOSED_CALLS, "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2"
_CONTROL_FLOW = "scan", "while", "cond"
_KEEPING_ORDER = (
    *("squeeze", "broadcast_in_dim", "slice", "dynamic_slice"),
    *("copy", "convert_element_type", "pvary"),
)
# In Python's precision, in which a function does its own arithmetic on concrete sizes.
_ON_SCALARS: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(operator, name)
        for name in ["add", "sub", "mul", "neg", "lt", "le", "gt", "ge", "eq", "ne"]
    },
    "div": lambda a, b: a / b if b else math.nan,
    "max": max,
    "min": min,
    "select_n": lambda which, *cases: cases[int(which)],
    "convert_element_type": lambda a: a,
}


def _at(value: Any, sides: Sides) -> Any:
    """A parameter with its symbolic sizes replaced."""
    if symbols.is_symbolic(value):
        return int(symbols.evaluate(value, sides))
    if isinstance(value, tuple | list):
        entries = [_at(entry, sides) for entry in value]
        return type(value)(*entries) if hasattr(value, "_fields") else tuple(entries)
    if dataclasses.is_dataclass(value) and type(value).__module__.startswith("jaxops."):
        fields = {f.name: _at(getattr(value, f.name), sides) for f in dataclasses.fields(value)}
        return dataclasses.replace(value, **fields)  # type: ignore[type-var]
    return value


def _key(value: Any) -> Hashable:
    """Functions are made anew in each trace, so they go by what they are written as."""
    if isinstance(value, tuple):
        return tuple(map(_key, value))
    if isinstance(value, Jaxpr | ClosedJaxpr) or not isinstance(value, Hashable):
        return str(value)
    return getattr(value, "__qualname__", type(value)) if callable(value) else value


def _scalar(value: Any, dtype: Any) -> Array:
    kind = {"b": bool, "i": int, "u": int, "c": complex}.get(np.dtype(dtype).kind, float)
    with np.errstate(all="ignore"):
        key = np.asarray(kind(value)).astype(dtype).tobytes(), dtype
    return Array(Node(key, value=kind(value), is_fixed=True), 0, (), dtype)


def _is_scalar(array: Array) -> bool:
    return isinstance(array.node.value, bool | int | float)


def _given(value: Any, dtype: Any = None) -> Array:
    aval = jax.typeof(value)
    if isinstance(value, jax.core.Tracer) or not isinstance(aval.dtype, np.dtype):
        return Array(Node(id(value), value=value), 0, aval.shape, aval.dtype)
    if not aval.shape:
        return _scalar(np.asarray(value).item(), aval.dtype if dtype is None else dtype)
    # Large ones are weights, which are the same objects in every trace.
    key = id(value) if aval.size > 4096 else (np.asarray(value).tobytes(), aval.dtype)
    return Array(Node(key, value=value), 0, aval.shape, aval.dtype)


class Flat:
    """`nodes` are in the order of their equations."""

    def __init__(self, closed: ClosedJaxpr, sides: Sides) -> None:
        self._sides = sides
        self.nodes: list[Node] = []
        arguments = enumerate(closed.jaxpr.invars)
        self.results = self._call(
            closed, [self._of(Node(("argument", i)), 0, v) for i, v in arguments]
        )

    def _of(self, node: Node, place: int, variable: Any) -> Array:
        shape = _at(getattr(variable.aval, "shape", ()), self._sides)
        return Array(node, place, shape, getattr(variable.aval, "dtype", None))

    def _call(self, closed: Any, arguments: Sequence[Array]) -> list[Array]:
        jaxpr = getattr(closed, "jaxpr", closed)
        given = *map(_given, getattr(closed, "consts", ())), *arguments
        arrays = dict(zip((*jaxpr.constvars, *jaxpr.invars), given, strict=True))

        def read(atom: Any) -> Array:
            if isinstance(atom, Literal):
                return _given(atom.val, type_of(atom).dtype)
            return arrays[atom]

        for equation in jaxpr.eqns:
            results = self._apply(equation, list(map(read, equation.invars)))
            arrays.update(zip(equation.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _add(
        self,
        equation: JaxprEqn,
        inputs: Sequence[Array],
        outputs: Any,
        how: Any,
        params: Any = None,
    ) -> list[Array]:
        is_fixed = params is not None and all(array.node.is_fixed for array in inputs)
        node = Node(None, inputs, equation, params, is_fixed=is_fixed)
        results = [self._of(node, place, variable) for place, variable in enumerate(outputs)]
        node.key = equation.primitive.name, how, *(a[2:] for a in (*inputs, *results))
        self.nodes.append(node)
        return results

    def _apply(self, equation: JaxprEqn, inputs: list[Array]) -> list[Array]:
        name = equation.primitive.name
        bodies = [p for p in jax.tree.leaves(equation.params) if isinstance(p, Jaxpr | ClosedJaxpr)]
        if name in _CALLS:
            return self._call(bodies[0], inputs)
        if name in _CONTROL_FLOW:
            how = [_at(equation.params.get(n), self._sides) for n in ("length", "reverse")]
            ends = list(inputs)
            for body in bodies:
                arguments = getattr(body, "jaxpr", body).invars
                ends += self._call(body, self._add(equation, inputs, arguments, "start"))
            return self._add(equation, ends, equation.outvars, tuple(how))
        params = {key: _at(value, self._sides) for key, value in equation.params.items()}
        if len(equation.outvars) == 1:
            result = self._of(Node(None), 0, equation.outvars[0])
            if name == "dim_as_value":
                return [_scalar(params["dim"], result.dtype)]
            if folded := _folded(name, params, inputs, result):
                return [folded]
        return self._add(equation, inputs, equation.outvars, _key(tuple(params.items())), params)


def _keeps_order(name: str, params: dict[str, Any], shape: tuple[int, ...]) -> bool:
    """For an equation whose result has as many values as its operand."""
    if name in ("transpose", "reshape"):
        order = [
            a for a in params.get("permutation", params.get("dimensions")) or () if shape[a] > 1
        ]
        return order == sorted(order)
    if name == "gather":  # as which a slice is written if there are symbolic sizes
        fills = params["mode"] == jax.lax.GatherScatterMode.FILL_OR_DROP
        return params["slice_sizes"] == shape and not fills
    return name in _KEEPING_ORDER


def _folded(name: str, params: dict[str, Any], inputs: list[Array], result: Array) -> Array | None:
    is_single = math.prod(result.shape) == 1 and isinstance(result.dtype, np.dtype)
    if name in _ON_SCALARS and is_single and all(map(_is_scalar, inputs)):
        value = _ON_SCALARS[name](*(array.node.value for array in inputs))
        if math.isfinite(value):
            return _scalar(value, result.dtype)._replace(shape=result.shape)
    if not inputs or (math.prod(result.shape), result.dtype) != (
        math.prod(inputs[0].shape),
        inputs[0].dtype,
    ):
        return None
    x = inputs[0]
    return x._replace(shape=result.shape) if _keeps_order(name, params, x.shape) else None
