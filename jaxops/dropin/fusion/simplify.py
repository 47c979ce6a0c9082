"""XLA's algebraic simplifications that keep a result finite, which a fused loop must make too.

Under `jit`, `x * mask` is 0 where a boolean mask is false, even for an infinite x, and
`log(exp(x))` is x. Models rely on that, knowingly or not.
"""

from collections.abc import Sequence

import numpy as np

from jaxops._core.programs import ROUGH, ROUNDINGS
from jaxops._core.programs import Operation as Op
from jaxops._graph.function import Function
from jaxops._jax.core import Atom, JaxprEqn, type_of
from jaxops.dropin.fusion import elementwise, rounding
from jaxops.dropin.fusion.nodes import Node, Nodes

_FLOATS = np.finfo(np.float32)


def _as_scaling(operation: Op | None, inputs: Sequence[Node]) -> tuple[Node, float] | None:
    """`(x, c)` if the step is `x * c` for a constant, as XLA takes `x / (1 / c)` to be."""
    if operation is Op.DIVIDE and inputs[1].is_constant and inputs[1].value:
        with np.errstate(all="ignore"):
            return inputs[0], float(np.float32(1 / inputs[1].value))
    pairs = (inputs, inputs[::-1]) if operation is Op.MULTIPLY else ()
    return next(((x, c.value) for x, c in pairs if c.is_constant), None)


def _scaled_once(nodes: Nodes, scaled: Node, factor: float) -> Node | None:
    """`(x * c) * d` is `x * (c * d)`."""
    inner = _as_scaling(scaled.operation, scaled.inputs)
    if inner is None or not float(_FLOATS.tiny) <= abs(inner[1] * factor) <= float(_FLOATS.max):
        return None
    return nodes.step(Op.MULTIPLY, inner[0], nodes.constant(inner[1] * factor))


def _simplified(
    nodes: Nodes, equation: JaxprEqn, inputs: Sequence[Node], function: Function
) -> Node | None:
    """The node of an elementwise equation, if it is better not computed as it is written."""
    result = type_of(equation.outvars[0])

    def maker(atom: Atom, *names: str) -> JaxprEqn | None:
        """XLA looks through no broadcast."""
        return function.producer_of(atom, *names) if type_of(atom).shape == result.shape else None

    def is_step(i: int, operation: Op, *names: str) -> bool:
        return (
            inputs[i].operation in (operation, ROUGH.get(operation, operation))
            and maker(equation.invars[i], *names) is not None
        )

    def exp_of(operation: Op) -> Node | None:
        if not is_step(0, Op.EXP, "exp") or not is_step(1, Op.EXP, "exp"):
            return None
        return nodes.step(Op.EXP, nodes.step(operation, *inputs[0].inputs, *inputs[1].inputs))

    name = equation.primitive.name
    if outer := _as_scaling({"mul": Op.MULTIPLY, "div": Op.DIVIDE}.get(name), inputs):
        is_direct = maker(equation.invars[inputs.index(outer[0])], "mul", "div")
        if is_direct and (node := _scaled_once(nodes, *outer)):
            return node
    match name:
        case "mul":
            for i, other in ((1, inputs[0]), (0, inputs[1])):
                cast = maker(equation.invars[i], "convert_element_type")
                if cast and type_of(cast.invars[0]).dtype == bool:
                    return nodes.step(Op.WHERE, inputs[i], other, nodes.constant(0))
            return exp_of(Op.ADD)
        case "div" if is_step(0, Op.DIVIDE, "div"):
            (a, b), c = inputs[0].inputs, inputs[1]
            if not b.is_constant and not c.is_constant:
                return nodes.step(Op.DIVIDE, a, nodes.step(Op.MULTIPLY, b, c))
        case "div" if is_step(1, Op.DIVIDE, "div") and not inputs[1].inputs[1].is_constant:
            a, (b, c) = inputs[0], inputs[1].inputs
            return nodes.step(Op.DIVIDE, nodes.step(Op.MULTIPLY, a, c), b)
        case "div":
            return exp_of(Op.SUBTRACT)
        case "max" if result.dtype.name in ROUNDINGS:
            # Rounding keeps the order, and after a relu it can be left to the store.
            for x, bound in (inputs, inputs[::-1]):
                is_exact = bound.is_constant and bound.fits(result.dtype)
                if is_exact and x.operation is ROUNDINGS[result.dtype.name]:
                    return nodes.rounded(nodes.step(Op.MAXIMUM, *x.inputs, bound), result.dtype)
        case "log" if is_step(0, Op.EXP, "exp"):
            return inputs[0].inputs[0]
        case "sqrt" if is_step(0, Op.MULTIPLY, "mul", "square", "integer_pow"):
            a, b = inputs[0].inputs
            return nodes.step(Op.ABS, a) if a is b else None
    return None


def step_of(
    nodes: Nodes,
    equation: JaxprEqn,
    inputs: Sequence[Node],
    function: Function,
    as_written: bool = False,
) -> Node:
    """The node of an elementwise equation. `as_written` rules out rough functions."""
    (result,) = equation.outvars
    rough = (
        not as_written
        and type_of(result).dtype == "bfloat16"
        and result not in function.analysis(rounding.compared)
    )
    single_use = [function.is_used_once(atom) for atom in equation.invars]
    return _simplified(nodes, equation, inputs, function) or elementwise.translate(
        nodes, equation, inputs, single_use, rough
    )
