"""What the rules for `dot_general` share."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._core import checks
from jaxops._graph import moves
from jaxops._graph.atoms import arrays_of, is_static
from jaxops._graph.function import Function
from jaxops._graph.rewriting import require
from jaxops._jax.core import Atom, JaxprEqn, type_of


def check_types(equation: JaxprEqn) -> None:
    """For its operands and results, which must not be empty or have symbolic sizes."""
    require(is_static(*arrays_of(equation)), "its sizes are symbolic")
    for aval in map(type_of, arrays_of(equation)):
        require(
            aval.dtype in checks.WIDENING_TYPES,
            f"the rules take float32 and 16-bit floats, not {aval.dtype}",
        )
        require(aval.size, "an operand or the result is empty")


def asks_for_bfloat16(equation: JaxprEqn) -> bool:
    """JAX records "bfloat16" as it does "default", so only its setting tells those two apart."""
    precision = equation.params["precision"]
    if precision == (jax.lax.Precision.DEFAULT,) * 2:
        return jax.config.jax_default_matmul_precision == "bfloat16"  # type: ignore[attr-defined]
    return precision is not None and checks.names_bfloat16(precision)


def holds_bfloat16(function: Function, atom: Atom) -> bool:
    """Whether it has that type, or was widened from it."""
    while (maker := function.producer_of(atom)) and type_of(atom).dtype != jnp.bfloat16:
        if not moves.widens(maker) and moves.view_of(maker) is None:
            break
        atom = maker.invars[0]
    return type_of(atom).dtype == jnp.bfloat16


def in_one_type(dtype: np.dtype, *operands: jax.Array) -> list[jax.Array]:
    """For a product whose result has `dtype`. The kernel later takes these casts in."""
    is_alike = all(operand.dtype == dtype for operand in operands)
    return [operand if is_alike else operand.astype(jnp.float32) for operand in operands]


def check_precision(equation: JaxprEqn) -> None:
    """An algorithm may ask for other types than the kernels multiply and sum in."""
    precision = equation.params.get("precision")
    is_plain = precision is None or isinstance(precision, tuple | jax.lax.Precision)
    require(is_plain or asks_for_bfloat16(equation), "its precision names an algorithm")


def check_plain_product(equation: JaxprEqn) -> None:
    check_types(equation)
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
