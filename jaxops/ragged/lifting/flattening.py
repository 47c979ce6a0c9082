"""Turns a jaxpr at concrete sizes into a normalised graph, for `equivalence.py` to compare.

Calls are inlined, arithmetic on sizes is folded, and reshapes that keep the values' order vanish.
"""

import dataclasses
import math
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxops._core import formulas
from jaxops._graph import moves, views
from jaxops._graph.canonical import canonical
from jaxops._graph.function import Function
from jaxops._jax.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Tracer, type_of
from jaxops.ragged.lifting import symbols
from jaxops.ragged.lifting.guards import Sides


@dataclasses.dataclass(eq=False)
class FlatNode:
    """An equation. One with no `equation` is an argument, or a closed-over `value`.

    Attributes:
      key: what it does, apart from its inputs' values. Equal keys mean equal functions.
      is_fixed: whether it follows from the sizes alone.
    """

    key: Hashable
    inputs: Sequence["FlatArray"] = ()
    equation: JaxprEqn | None = None
    params: dict[str, Any] | None = None  # None if it cannot run alone, as a loop's start cannot
    value: Any = None
    is_fixed: bool = False


class FlatArray(NamedTuple):
    """One of a node's results, perhaps reshaped."""

    node: FlatNode
    place: int
    shape: tuple[int, ...]
    dtype: Any


_CONTROL_FLOW = "scan", "while", "cond"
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


def _concretized(value: Any, sides: Sides) -> Any:
    return symbols.substituted(value, lambda size: formulas.evaluate(size, sides))


def _key(value: Any) -> Hashable:
    """A hashable form of a parameter. Functions are new in each trace, so go by name or by text."""
    if isinstance(value, tuple):
        return tuple(map(_key, value))
    if isinstance(value, Jaxpr | ClosedJaxpr) or not isinstance(value, Hashable):
        return str(value)
    return getattr(value, "__qualname__", type(value)) if callable(value) else value


def _scalar(value: Any, dtype: Any) -> FlatArray:
    kind = {"b": bool, "i": int, "u": int, "c": complex}.get(np.dtype(dtype).kind, float)
    with np.errstate(all="ignore"):
        key = np.asarray(kind(value)).astype(dtype).tobytes(), dtype
    return FlatArray(FlatNode(key, value=kind(value), is_fixed=True), 0, (), dtype)


def _is_scalar(array: FlatArray) -> bool:
    return isinstance(array.node.value, bool | int | float)


def _constant(value: Any, dtype: Any = None) -> FlatArray:
    aval = jax.typeof(value)
    if isinstance(value, Tracer) or not isinstance(aval.dtype, np.dtype):
        return FlatArray(FlatNode(id(value), value=value), 0, aval.shape, aval.dtype)
    if not aval.shape:
        return _scalar(np.asarray(value).item(), aval.dtype if dtype is None else dtype)
    # Large ones are weights, which are the same objects in every trace.
    key = id(value) if aval.size > 4096 else (np.asarray(value).tobytes(), aval.dtype)
    return FlatArray(FlatNode(key, value=value), 0, aval.shape, aval.dtype)


class FlatGraph:
    """`nodes` are in the order of their equations."""

    def __init__(self, closed: ClosedJaxpr, sides: Sides) -> None:
        self._sides = sides
        self.nodes: list[FlatNode] = []
        arguments = enumerate(closed.jaxpr.invars)
        self.results = self._call(
            closed, [self._array(FlatNode(("argument", i)), 0, v) for i, v in arguments]
        )

    def _array(self, node: FlatNode, place: int, variable: Any) -> FlatArray:
        shape = _concretized(getattr(variable.aval, "shape", ()), self._sides)
        return FlatArray(node, place, shape, getattr(variable.aval, "dtype", None))

    def _call(self, closed: Any, arguments: Sequence[FlatArray]) -> list[FlatArray]:
        given = Function.of(getattr(closed, "jaxpr", closed), getattr(closed, "consts", ()))
        function = canonical(given, inlines=lambda _: True)
        arrays = {variable: _constant(value) for variable, value in function.weights.items()}
        arrays.update(zip(function.inputs, arguments, strict=True))

        def read(atom: Any) -> FlatArray:
            if isinstance(atom, Literal):
                return _constant(atom.val, type_of(atom).dtype)
            return arrays[atom]

        for equation in function.equations:
            results = self._apply(equation, list(map(read, equation.invars)))
            arrays.update(zip(equation.outvars, results, strict=True))
        return list(map(read, function.results))

    def _add(
        self,
        equation: JaxprEqn,
        inputs: Sequence[FlatArray],
        outputs: Any,
        how: Any,
        params: Any = None,
    ) -> list[FlatArray]:
        is_fixed = params is not None and all(array.node.is_fixed for array in inputs)
        node = FlatNode(None, inputs, equation, params, is_fixed=is_fixed)
        results = [self._array(node, place, variable) for place, variable in enumerate(outputs)]
        node.key = equation.primitive.name, how, *(a[2:] for a in (*inputs, *results))
        self.nodes.append(node)
        return results

    def _apply(self, equation: JaxprEqn, inputs: list[FlatArray]) -> list[FlatArray]:
        name = equation.primitive.name
        bodies = [p for p in jax.tree.leaves(equation.params) if isinstance(p, Jaxpr | ClosedJaxpr)]
        if name in _CONTROL_FLOW:
            how = [_concretized(equation.params.get(n), self._sides) for n in ("length", "reverse")]
            ends = list(inputs)
            for body in bodies:
                arguments = getattr(body, "jaxpr", body).invars
                ends += self._call(body, self._add(equation, inputs, arguments, "start"))
            return self._add(equation, ends, equation.outvars, tuple(how))
        params = {key: _concretized(value, self._sides) for key, value in equation.params.items()}
        if len(equation.outvars) == 1:
            result = self._array(FlatNode(None), 0, equation.outvars[0])
            if name == "dim_as_value":
                return [_scalar(params["dim"], result.dtype)]
            if folded := _folded(name, params, inputs, result):
                return [folded]
        return self._add(equation, inputs, equation.outvars, _key(tuple(params.items())), params)


def _keeps_order(name: str, params: dict[str, Any], x: FlatArray, result: FlatArray) -> bool:
    if (size := math.prod(x.shape)) != math.prod(result.shape) or x.dtype != result.dtype:
        return False
    if name == "gather":  # JAX writes a slice as a gather if there are symbolic sizes
        fills = params["mode"] == jax.lax.GatherScatterMode.FILL_OR_DROP
        return params["slice_sizes"] == x.shape and not fills
    view = moves.view_for(name, params, x.shape, result.shape)
    return name in ("dynamic_slice", "pvary") or view == views.identity(size)


def _folded(
    name: str, params: dict[str, Any], inputs: list[FlatArray], result: FlatArray
) -> FlatArray | None:
    is_single = math.prod(result.shape) == 1 and isinstance(result.dtype, np.dtype)
    if name in _ON_SCALARS and is_single and all(map(_is_scalar, inputs)):
        value = _ON_SCALARS[name](*(array.node.value for array in inputs))
        if math.isfinite(value):
            return _scalar(value, result.dtype)._replace(shape=result.shape)
    is_reshape = inputs and _keeps_order(name, params, inputs[0], result)
    return inputs[0]._replace(shape=result.shape) if is_reshape else None
