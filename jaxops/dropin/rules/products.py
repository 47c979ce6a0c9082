"""What the rules for `dot_general` share."""

import jax
import numpy as np

from jaxops._graph.atoms import arrays_of, is_static
from jaxops._graph.rewriting import require
from jaxops._jax.core import JaxprEqn, type_of


def check_float32(equation: JaxprEqn) -> None:
    """For its operands and results, which must not be empty or have symbolic sizes."""
    require(is_static(*arrays_of(equation)), "its sizes are symbolic")
    for aval in map(type_of, arrays_of(equation)):
        require(aval.dtype == np.float32, f"the kernels take float32, not {aval.dtype}")
        require(aval.size, "an operand or the result is empty")


def check_precision(equation: JaxprEqn) -> None:
    """An algorithm asks for other types than the arrays have."""
    precision = equation.params.get("precision")
    is_plain = precision is None or isinstance(precision, tuple | jax.lax.Precision)
    require(is_plain, "its precision names an algorithm")


def check_plain_product(equation: JaxprEqn) -> None:
    check_float32(equation)
    require(not equation.params["dimension_numbers"][1][0], "it has batch axes")
    check_precision(equation)


def labels_of(product: JaxprEqn) -> list[list[int]]:
    """For the two operands and the result, a label for each axis."""
    summed, batch = product.params["dimension_numbers"]
    count = type_of(product.invars[0]).ndim
    shared = dict(zip((*summed[1], *batch[1]), (*summed[0], *batch[0]), strict=True))
    left = list(range(count))
    right = [shared.get(i, count + i) for i in range(type_of(product.invars[1]).ndim)]
    return [left, right, [*batch[0], *(n for n in (*left, *right) if n not in shared.values())]]
