"""Decomposes jaxops's own layers into plain JAX, so that they fold as any library's do."""

from typing import Any

import jax
import numpy as np

from jaxops._core.activations import Activation
from jaxops._core.parameters import Epilogue, Form
from jaxops._graph import moves
from jaxops._graph.atoms import is_static
from jaxops._graph.patterns import Op
from jaxops._graph.rewriting import Match, Replacement, Rule, require, rule
from jaxops._jax.core import Atom, JaxprEqn, type_of
from jaxops.dropin.freezing import scaling
from jaxops.dropin.freezing.affine import along
from jaxops.dropin.freezing.store import Store
from jaxops.primitives.activation import activation_p
from jaxops.primitives.batch_norm import apply_p
from jaxops.primitives.conv import conv_p
from jaxops.primitives.var_conv import var_conv_p


def _is_plain(equation: JaxprEqn) -> bool:
    """Whether it is one member, in float32, that the caller has not given to XLA."""
    result = type_of(equation.outvars[0])
    is_one = is_static(*equation.outvars) and result.shape[0] == 1 and result.size > 0
    return is_one and result.dtype == np.float32 and equation.params["implementation"] != "xla"


def _activate(x: jax.Array, activation: Activation) -> jax.Array:
    return activation.definition.value(x, activation.alpha)


def _normalise(x: jax.Array, *others: jax.Array, form: Form) -> jax.Array:
    mean, factor, bias = (along(vector[0], x.ndim - 1, x.ndim) for vector in others[:3])
    y = (x - mean) * factor + bias
    return _activate(y + others[3] if form.residual else y, form.activation)


def _convolve(x: jax.Array, kernel: jax.Array, bias: jax.Array, geometry: Any) -> jax.Array:
    (y,) = conv_p.bind(x, kernel, geometry=geometry, epilogue=Epilogue(), implementation=None)
    return y + along(bias[0], 2 if geometry.channels_first else y.ndim - 1, y.ndim)


@rule(Op((activation_p, apply_p, conv_p)))
def decompose(match: Match) -> Replacement | None:
    primitive, operands, params = match.equation.primitive, match.equation.invars, match.params
    if not _is_plain(match.equation):
        return None
    if primitive is activation_p:
        return match.replace(_activate, *operands, activation=params["activation"])
    if primitive is apply_p and not params["form"].ragged and operands[2] in match.constants:
        return match.replace(_normalise, *operands, form=params["form"])
    if primitive is conv_p and params["epilogue"] == Epilogue(bias=True):
        return match.replace(_convolve, *operands, geometry=params["geometry"])
    return None


def _normalised_conv(
    scale: jax.Array,
    shift: jax.Array,
    x: jax.Array,
    kernel: jax.Array,
    *rest: jax.Array,
    geometry: Any,
    form: Form,
    shape: tuple[int, ...],
) -> jax.Array:
    """`rest` has the sizes, and then the residual if there is one."""
    count = len(rest) - form.residual
    (y,) = var_conv_p.bind(
        x,
        kernel * along(scale[0], kernel.ndim - 1, kernel.ndim),
        *rest[:count],
        shift,
        *(residual.reshape(1, -1, shift.size) for residual in rest[count:]),
        geometry=geometry,
        epilogue=Epilogue(True, form.residual, form.activation),
        implementation=None,
    )
    return y.reshape(shape)


def _fold_ragged_norm(match: Match, sums: Atom, store: Store) -> Replacement | None:
    """It is not decomposed, since it must leave zeros in the spare rows, as a convolution does."""
    (conv, in_order), norm, form = (
        moves.sole_source(match.function, sums),
        match.equation,
        match.params["form"],
    )
    if (
        not conv
        or conv.primitive is not var_conv_p
        or not in_order
        or not form.ragged
        or form.by_image
    ):
        return None
    epilogue, constants = conv.params["epilogue"], match.constants
    same_channels = type_of(conv.outvars[0]).shape[-1] == type_of(sums).shape[-1]
    if not same_channels or not _is_plain(conv) or not _is_plain(norm):
        return None
    require(
        epilogue in (Epilogue(), Epilogue(bias=True)),
        "its convolution has a residual or an activation",
    )
    count = len(conv.invars) - epilogue.bias
    kernel, vectors = conv.invars[1], (*norm.invars[1:4], *conv.invars[count:])
    require(all(atom in constants for atom in (kernel, *vectors)), "its weights are not constant")
    mean, scale, bias, *own = (constants.value(vector).astype(float) for vector in vectors)
    with np.errstate(all="ignore"):
        shift = (sum(own) - mean) * scale + bias
    scaling.check(store, match.function, kernel, -1, scale[0], shift[0])
    return Match(match.function, conv).replace(
        _normalised_conv,
        *(match.function.add_weight(vector.astype(np.float32)) for vector in (scale, shift)),
        *conv.invars[:count],
        *norm.invars[4:5] * form.residual,
        results=norm.outvars,
        geometry=conv.params["geometry"],
        form=form,
        shape=type_of(match.result).shape,
    )


def folding_ragged_with(store: Store) -> Rule:
    @rule(Op(apply_p, "sums"))
    def fold_ragged_norm(match: Match, sums: Atom) -> Replacement | None:
        return _fold_ragged_norm(match, sums, store)

    return fold_ragged_norm
