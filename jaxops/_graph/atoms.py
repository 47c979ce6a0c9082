"""Questions about single variables, literals and equations."""

from collections.abc import Iterable, Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxops._jax.core import (
    Atom,
    Jaxpr,
    JaxprEqn,
    Literal,
    ShapedArray,
    Var,
    jaxprs_in_params,
    type_of,
)

ELEMENTWISE = frozenset(
    """
    abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil clamp
    clz complex conj convert_element_type copy cos cosh digamma div eq eq_to erf erf_inv erfc exp
    exp2 expm1 floor ge gt igamma igammac imag integer_pow is_finite le le_to lgamma log log1p log2
    logistic lt lt_to max min mul name ne neg nextafter not one_minus_square or polygamma polynomial
    population_count pow real reduce_precision regularized_incomplete_beta rem round rsqrt select_n
    shift_left shift_right_arithmetic shift_right_logical sign sin sinh sqrt square stop_gradient
    sub tan tanh xor zeta
    """.split()  # noqa: SIM905
)


def variables(atoms: Iterable[Atom]) -> Iterator[Var]:
    return (atom for atom in atoms if isinstance(atom, Var))


def arrays_of(equation: JaxprEqn) -> tuple[Atom, ...]:
    """Its operands, then its results."""
    return *equation.invars, *equation.outvars


def is_static(*atoms: Atom) -> bool:
    """Whether each is an array with no symbolic size."""
    avals = (atom.aval for atom in atoms)
    return all(isinstance(a, ShapedArray) and all(type(n) is int for n in a.shape) for a in avals)


def scalar(atom: Atom) -> Any:
    """The value of a real literal, as its type holds it, or else None.

    It is None for a subnormal too, which XLA keeps while compiling and flushes while running.
    """
    if not isinstance(atom, Literal) or type_of(atom).shape:
        return None
    dtype = type_of(atom).dtype
    is_float = jnp.issubdtype(dtype, jnp.floating)
    if not is_float and not jnp.issubdtype(dtype, jnp.signedinteger):
        return None
    with np.errstate(all="ignore"):
        value = np.asarray(atom.val).astype(dtype).item()
    return None if is_float and 0 < abs(value) < float(jnp.finfo(dtype).tiny) else value


def equations_in(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """Those of its inner functions too."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations_in(inner)
