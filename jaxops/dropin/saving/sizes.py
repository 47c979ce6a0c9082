"""Evaluates the formulas in which JAX prints symbolic sizes and constraints, without `eval`."""

import ast
import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxops._jax.core import max_dim, min_dim

_OPERATORS: dict[type, Callable[..., Any]] = {
    **{ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Pow: operator.pow},
    **{ast.Eq: operator.eq, ast.GtE: operator.ge, ast.LtE: operator.le},
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "max": lambda a, b: np.maximum(a, b) if _has_array(a, b) else max_dim(a, b),
    "min": lambda a, b: np.minimum(a, b) if _has_array(a, b) else min_dim(a, b),
}


def _has_array(*values: Any) -> bool:
    return any(isinstance(value, np.ndarray) for value in values)


@functools.lru_cache(4096)
def _parsed(formula: str) -> ast.expr:
    return ast.parse(formula.strip().replace("^", "**"), mode="eval").body


def names_in(formula: str) -> set[str]:
    names = {node.id for node in ast.walk(_parsed(formula)) if isinstance(node, ast.Name)}
    return names - _FUNCTIONS.keys()


def evaluate(formula: str, sizes: Mapping[str, Any]) -> Any:
    """`sizes` has an int, another symbolic size or a NumPy array for each name."""

    def value(node: ast.expr) -> Any:
        match node:
            case ast.Constant(int(number)):
                return number
            case ast.Name(name):
                return sizes[name]
            case ast.UnaryOp(ast.USub(), operand):
                return -value(operand)
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                return _OPERATORS[type(op)](value(left), value(right))
            case ast.Call(ast.Name(name), operands):
                return _FUNCTIONS[name](*map(value, operands))
        raise ValueError(f"{formula!r} is no formula for a size")

    return value(_parsed(formula))
