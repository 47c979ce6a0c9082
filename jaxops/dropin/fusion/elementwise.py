"""JAX's elementwise primitives, written in a fused loop's operations."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from jaxops._core.checks import WIDENING_TYPES
from jaxops._core.programs import ROUGH
from jaxops._core.programs import Operation as Op
from jaxops._jax.core import JaxprEqn, type_of
from jaxops.dropin.fusion.gaussian import is_gaussian
from jaxops.dropin.fusion.nodes import Node, Nodes

TYPES = *WIDENING_TYPES, np.dtype(bool)
_SAME = {
    "add": Op.ADD,
    "add_any": Op.ADD,
    "sub": Op.SUBTRACT,
    "mul": Op.MULTIPLY,
    "div": Op.DIVIDE,
    "max": Op.MAXIMUM,
    "min": Op.MINIMUM,
    "lt": Op.LESS,
    "le": Op.LESS_EQUAL,
    "eq": Op.EQUAL,
    "ne": Op.NOT_EQUAL,
    "and": Op.MULTIPLY,
    "or": Op.MAXIMUM,
    "xor": Op.NOT_EQUAL,
    "neg": Op.NEGATIVE,
    "abs": Op.ABS,
    "sqrt": Op.SQRT,
    "exp": Op.EXP,
    "expm1": Op.EXPM1,
    "log": Op.LOG,
    "log1p": Op.LOG1P,
    "tanh": Op.TANH,
    "logistic": Op.LOGISTIC,
    "erf": Op.ERF,
    "erfc": Op.ERFC,
}


def _select(nodes: Nodes, which: Node, if_false: Node, if_true: Node) -> Node:
    if which.operation is Op.LESS:
        return nodes.step(Op.WHERE_LESS, *which.inputs, if_true, if_false)
    return nodes.step(Op.WHERE, which, if_true, if_false)


def _power(nodes: Nodes, x: Node, exponent: int) -> Node:
    if exponent < 0:
        return nodes.step(Op.DIVIDE, nodes.constant(1), _power(nodes, x, -exponent))
    if exponent < 2:
        return x if exponent else nodes.constant(1)
    even = _power(nodes, nodes.step(Op.MULTIPLY, x, x), exponent // 2)
    return nodes.step(Op.MULTIPLY, even, x) if exponent % 2 else even


_COMPOSED: dict[str, Callable[..., Node]] = {
    "gt": lambda nodes, a, b: nodes.step(Op.LESS, b, a),
    "ge": lambda nodes, a, b: nodes.step(Op.LESS_EQUAL, b, a),
    "not": lambda nodes, a: nodes.step(Op.EQUAL, a, nodes.constant(0)),
    "square": lambda nodes, a: _power(nodes, a, 2),
    "one_minus_square": lambda nodes, a: nodes.step(
        Op.MULTIPLY, *(nodes.step(op, nodes.constant(1), a) for op in (Op.ADD, Op.SUBTRACT))
    ),
    "is_finite": lambda nodes, a: nodes.step(
        Op.LESS, nodes.step(Op.ABS, a), nodes.constant(math.inf)
    ),
    "rsqrt": lambda nodes, a: _power(nodes, nodes.step(Op.SQRT, a), -1),
    "clamp": lambda nodes, low, x, high: nodes.step(
        Op.MINIMUM, nodes.step(Op.MAXIMUM, x, low), high
    ),
    "select_n": _select,
    "stop_gradient": lambda nodes, a: a,
    "name": lambda nodes, a: a,
}


def is_elementwise(equation: JaxprEqn) -> bool:
    """For an equation on the `TYPES`."""
    name = equation.primitive.name
    if name == "select_n":
        return len(equation.invars) == 3
    if name == "integer_pow":
        return isinstance(equation.params["y"], int)
    return (
        name in _SAME
        or name in _COMPOSED
        or name == "convert_element_type"
        or is_gaussian(equation)
    )


def translate(
    nodes: Nodes,
    equation: JaxprEqn,
    inputs: Sequence[Node],
    single_use: Sequence[bool],
    rough: bool,
) -> Node:
    """`single_use` marks the inputs that nothing else uses. If `rough`, the result need be no more
    exact than bfloat16.

    A multiplication joins an addition here, once, and not in each loop that computes them: the
    gradient of a maximum compares values for equality, so every loop must round alike.
    """
    name = equation.primitive.name
    if _SAME.get(name) is Op.ADD:
        for i, term in enumerate(inputs):
            # It has another use too if the other term is made from it, as in `a * b + -(a * b)`.
            if single_use[i] and term.operation is Op.MULTIPLY and inputs[1 - i] not in term.users:
                return nodes.step(Op.MULTIPLY_ADD, *term.inputs, inputs[1 - i])
    if is_gaussian(equation):
        return nodes.step(Op.EXP, nodes.step(Op.NEGATIVE, _power(nodes, inputs[0], 2)))
    if name == "integer_pow":
        return _power(nodes, inputs[0], equation.params["y"])
    if name == "convert_element_type":
        if (dtype := type_of(equation.outvars[0]).dtype) == np.bool_:
            return nodes.step(Op.NOT_EQUAL, inputs[0], nodes.constant(0))
        return nodes.rounded(inputs[0], dtype)
    if name not in _SAME:
        return _COMPOSED[name](nodes, *inputs)
    return nodes.step(ROUGH.get(_SAME[name], _SAME[name]) if rough else _SAME[name], *inputs)
