"""Mixed precision around products: rounds the operands that `precision` asks for, and moves casts
into the kernels, which convert as they pack.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._core.checks import NARROW_TYPES, WIDENING_TYPES
from jaxops._core.parameters import NO_CASTS, Casts
from jaxops._graph import moves
from jaxops._graph.atoms import arrays_of, is_static
from jaxops._graph.function import Function
from jaxops._graph.patterns import Op
from jaxops._graph.rewriting import Match, Replacement, rule
from jaxops._jax.core import Atom, JaxprEqn, Primitive, Var, type_of
from jaxops.dropin.rules import products
from jaxops.primitives.conv import conv_input_grad_p, conv_kernel_grad_p, conv_p
from jaxops.primitives.matmul import matmul_p
from jaxops.primitives.var_conv import var_conv_input_grad_p, var_conv_kernel_grad_p, var_conv_p

_KERNEL_GRADIENTS = conv_kernel_grad_p, var_conv_kernel_grad_p
_PRODUCTS = (conv_p, conv_input_grad_p, var_conv_p, var_conv_input_grad_p, matmul_p)


def _on_rounded(*operands: jax.Array, primitive: Primitive, **params: Any) -> jax.Array:
    return primitive.bind(*(x.astype(jnp.bfloat16).astype(x.dtype) for x in operands), **params)


@rule(Op("dot_general conv_general_dilated"))
def bfloat16_products(match: Match) -> Replacement | None:
    """The product stays one of float32, which XLA can run whatever its shape."""
    equation = match.equation
    if not products.asks_for_bfloat16(equation) or not is_static(*arrays_of(equation)):
        return None
    if any(type_of(atom).dtype != np.float32 for atom in arrays_of(equation)):
        return None
    if all(products.holds_bfloat16(match.function, atom) for atom in equation.invars):
        return None
    return match.replace(
        _on_rounded, *equation.invars, primitive=equation.primitive, **match.params
    )


def _only_moves(equation: JaxprEqn) -> bool:
    return equation.primitive.name == "rev" or moves.permutation_of(equation) is not None


def _converts(equation: JaxprEqn) -> bool:
    return equation.primitive.name == "convert_element_type"


def _is_cast(equation: JaxprEqn) -> bool:
    """Between float32 and a 16-bit float, either way."""
    types = {type_of(atom).dtype for atom in arrays_of(equation)} if _converts(equation) else set()
    return any(types == {narrow, np.dtype(np.float32)} for narrow in NARROW_TYPES)


class _Factor(NamedTuple):
    """An array, and the moves that lead from it to an operand."""

    atom: Atom
    moves: tuple[JaxprEqn, ...] = ()

    @property
    def dtype(self) -> np.dtype:
        return type_of(self.atom).dtype

    def before_moves(self, function: Function) -> "_Factor":
        maker = function.producer_of(self.atom)
        if not maker or not _only_moves(maker):
            return self
        # A cast that only drops a weak type would fix the type of what is moved.
        kept = () if _converts(maker) else (maker,)
        return _Factor(maker.invars[0], (*kept, *self.moves)).before_moves(function)

    def before_cast(self, function: Function) -> "_Factor | None":
        moved = self.before_moves(function)
        cast = function.producer_of(moved.atom)
        return _Factor(cast.invars[0], moved.moves) if cast and _is_cast(cast) else None


def _like(atom: Atom, dtype: np.dtype) -> Var:
    return Var(type_of(atom).update(dtype=dtype, weak_type=False))


def _moved(atom: Atom, steps: Sequence[JaxprEqn], equations: list[JaxprEqn]) -> Atom:
    """Appends the steps, as they are for an array of this one's type."""
    for step in steps:
        result = _like(step.outvars[0], type_of(atom).dtype)
        equations.append(step.replace(invars=[atom], outvars=[result]))
        atom = result
    return atom


def _factors(match: Match) -> tuple[list[_Factor], str]:
    """Where to read the two factors, and the type to which the float32 ones are then rounded."""
    function, sources = match.function, [_Factor(atom) for atom in match.equation.invars[:2]]
    sources = [s.before_cast(function) or s if s.dtype == np.float32 else s for s in sources]
    dtype = sources[0].dtype
    if dtype not in NARROW_TYPES or sources[1].dtype != dtype:
        return sources, ""

    def uncast(source: _Factor) -> _Factor:
        """Only a parameter or the like is in memory anyway. A loop writes the others narrow."""
        wide = source.before_cast(function)
        is_input = wide and not function.producer_of(wide.before_moves(function).atom)
        return wide if wide and is_input else source

    sources = list(map(uncast, sources))
    return sources, "" if all(source.dtype == dtype for source in sources) else dtype.name


def _result_cast(match: Match) -> list[JaxprEqn]:
    """The moves after the result and then its cast, if the kernel should write that type."""
    users = list(match.function.sole_users(match.result))
    steps = list(itertools.takewhile(lambda user: _only_moves(user) and not _converts(user), users))
    if len(steps) == len(users) or not _is_cast(cast := users[len(steps)]):
        return []
    # XLA skips this rounding too. Other activations stay narrow, to take half the memory.
    is_final = match.function.users_of(cast.outvars[0]) == [None]
    may_widen = is_final or match.equation.primitive in _KERNEL_GRADIENTS
    dtype = type_of(match.result).dtype
    joins = dtype == np.float32 or (dtype == jnp.bfloat16 and may_widen)
    return [*steps, cast] if joins else []


@rule(Op((*_PRODUCTS, *_KERNEL_GRADIENTS)))
def join_casts(match: Match) -> Replacement | None:
    equation, params = match.equation, dict(match.params)
    geometry = params.get("geometry")
    if params["implementation"] == "xla" or not is_static(*arrays_of(equation)):
        return None
    joined = geometry.casts if geometry else params["casts"]
    if type_of(match.result).dtype not in WIDENING_TYPES or joined != NO_CASTS:
        return None
    (sources, rounded), after = _factors(match), _result_cast(match)
    if not after and [source.atom for source in sources] == [*equation.invars[:2]]:
        return None
    result = after[-1].outvars[0] if after else match.result
    casts = Casts(rounded, type_of(result).dtype.name)
    params |= (
        {"geometry": dataclasses.replace(geometry, casts=casts)} if geometry else {"casts": casts}
    )

    equations = list[JaxprEqn]()
    factors = [_moved(*source, equations) for source in sources]
    made = _like(match.result, type_of(result).dtype)
    equations.append(
        equation.replace(invars=[*factors, *equation.invars[2:]], outvars=[made], params=params)
    )
    _moved(made, after[:-1], equations)
    return [*equations[:-1], equations[-1].replace(outvars=[result])]
