"""Batch-norm folding: a scale and shift for each channel fold into the product before them.

Its kernel takes the scale, and one addition remains. Each weight is rounded once more, and
`scaling.py` says where that would do harm.
"""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxops._core.parameters import Epilogue
from jaxops._graph import moves, views
from jaxops._graph.atoms import is_static
from jaxops._graph.constants import Constants
from jaxops._graph.patterns import Op
from jaxops._graph.rewriting import Match, Replacement, Rule, require, rule
from jaxops._graph.views import View
from jaxops._jax.core import JaxprEqn, Primitive, Var, type_of
from jaxops.dropin.freezing import scaling
from jaxops.dropin.freezing.store import Store
from jaxops.dropin.rules import products
from jaxops.primitives.conv import conv_p
from jaxops.primitives.var_conv import var_conv_p

_STEPS = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide}


class _Channels(NamedTuple):
    """Which operand is the kernel, and the output channels' axis in it and in the result."""

    operand: int
    kernel_axis: int
    result_axis: int


def _channels(match: Match) -> _Channels | None:
    equation, params, last = match.equation, match.params, type_of(match.result).ndim - 1
    if equation.primitive in (conv_p, var_conv_p):
        axes = (
            type_of(equation.invars[1]).ndim - 1,
            2 if params["geometry"].channels_first else last,
        )
        return _Channels(1, *axes) if params["epilogue"] == Epilogue() else None
    numbers = params["dimension_numbers"]
    if equation.primitive.name == "conv_general_dilated":
        return _Channels(1, numbers.rhs_spec[0], numbers.out_spec[1])
    side = int(equation.invars[1] in match.constants)
    free = [a for a in range(type_of(equation.invars[side]).ndim) if a not in numbers[0][side]]
    if not free or numbers[1][0]:
        return None
    return _Channels(1, free[-1], last) if side else _Channels(0, free[0], 0)


def _by_channel(value: np.ndarray, shape: tuple[int, ...], axis: int) -> np.ndarray | None:
    spread = np.broadcast_to(value, shape)
    if any(shape[i] > 1 and step for i, step in enumerate(spread.strides) if i != axis):
        return None
    return spread[tuple(slice(None) if i == axis else 0 for i in range(len(shape)))].astype(float)


class _Affine(NamedTuple):
    """`end` is `scale * sums + shift`, with the channels along `axis`. `view` leads to the sums.

    `samples` has what the steps make of sums of -1, 0 and 1. The second row is the shift.
    """

    end: Var
    view: View
    axis: int
    scale: np.ndarray
    samples: np.ndarray
    steps: int = 0

    @property
    def keeps_signs(self) -> bool:
        """Folded, the steps end in a sum, which is never -0 as a product may be."""
        return not np.any(np.signbit(self.samples) & (self.samples == 0))

    def then(self, equation: JaxprEqn, constants: Constants) -> "_Affine | None":
        name, (result,), before = equation.primitive.name, equation.outvars, type_of(self.end)
        if (move := moves.permutation_of(equation)) is not None:
            axis, view = moves.moved_axis(equation, self.axis), views.compose(move, self.view)
            return (
                None
                if axis is None or view is None
                else self._replace(end=result, view=view, axis=axis)
            )
        if name not in _STEPS or (type_of(result).shape, type_of(result).dtype) != (
            before.shape,
            before.dtype,
        ):
            return None
        first = equation.invars[0] is self.end
        if equation.invars[first] not in constants or (name == "div" and not first):
            return None
        value = _by_channel(constants.value(equation.invars[first]), before.shape, self.axis)
        if value is None:
            return None
        with np.errstate(all="ignore"):
            factor = {"mul": value, "div": 1 / value, "add": 1, "sub": 1 if first else -1}[name]
            operands = (self.samples, value) if first else (value, self.samples)
            scale, samples = self.scale * factor, _STEPS[name](*operands)
        return self._replace(end=result, scale=scale, samples=samples, steps=self.steps + 1)


def along(vector: jax.Array, axis: int, ndim: int) -> jax.Array:
    return jax.lax.expand_dims(vector, [i for i in range(ndim) if i != axis])


def _folded(
    scale: jax.Array,
    shift: jax.Array,
    *given: jax.Array,
    primitive: Primitive,
    channels: _Channels,
    write: tuple[View, tuple[int, ...], int],
    **params: Any,
) -> jax.Array:
    """`write` has the view from the result to the sums, its shape, and its channels' axis."""
    operands, (side, kernel_axis, _), (view, shape, axis) = list(given), channels, write
    operands[side] = jax.lax.mul(given[side], along(scale, kernel_axis, given[side].ndim))
    (sums,) = jax.tree.leaves(primitive.bind(*operands, **params))
    return jax.lax.add(views.gather(sums, view, shape), along(shift, axis, len(shape)))


def _fold(match: Match, store: Store) -> Replacement | None:
    channels, constants, sums = _channels(match), match.constants, type_of(match.result)
    if channels is None or (kernel := match.equation.invars[channels.operand]) not in constants:
        return None
    if match.result in constants or not is_static(match.result) or not sums.size:
        return None
    if not jax.numpy.issubdtype(sums.dtype, jax.numpy.floating):
        return None
    count, dtype = sums.shape[channels.result_axis], type_of(kernel).dtype
    start = np.ones(count), np.tile([[-1.0], [0], [1]], count)
    chain = [_Affine(match.result, views.identity(sums.size), channels.result_axis, *start)]
    for user in match.function.sole_users(match.result):
        if (further := chain[-1].then(user, constants)) is None:
            break
        chain.append(further)
    found = next(prefix for prefix in reversed(chain) if prefix.keeps_signs)
    if found.steps < 2 and np.all(found.scale == 1):  # a bias, which is as folded as can be
        return None
    is_wide = dtype == sums.dtype and dtype in (np.float32, np.float64)
    require(is_wide, f"the scaled weights would be rounded to {dtype}")
    products.check_precision(match.equation)
    require(type_of(kernel).size > count, "it has one weight a channel, and a product may be -0")
    scaling.check(
        store, match.function, kernel, channels.kernel_axis, found.scale, found.samples[1]
    )
    return match.replace(
        _folded,
        *(match.function.add_weight(v.astype(dtype)) for v in (found.scale, found.samples[1])),
        *match.equation.invars,
        results=[found.end],
        primitive=match.equation.primitive,
        channels=channels,
        write=(found.view, type_of(found.end).shape, found.axis),
        **match.params,
    )


def folding_with(store: Store) -> Rule:
    @rule(Op((conv_p, var_conv_p, jax.lax.conv_general_dilated_p, jax.lax.dot_general_p)))
    def fold_scale_and_shift(match: Match) -> Replacement | None:
        return _fold(match, store)

    return fold_scale_and_shift
