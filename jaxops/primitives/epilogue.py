"""The derivative of `y = activation(z + bias)`.

    tangent:   (dz, dbias, *context) -> dy
    gradient:  (dy, *context) -> (dbias, dz), in one pass; dbias alone with no activation

The context is what the activation saved, if there is one: `y`, or `z + bias` where `y` hides the
slope. For a ragged batch its number of real rows, int32 `(E,)`, follows. A ragged batch is one
sample, `(E, 1, capacity, C)`. With `channels_first`, a dense batch is `(E, N, C, ...)`.
"""

from collections.abc import Sequence
from typing import Any

from jaxops._core.activations import Activation
from jaxops._framework import derivatives
from jaxops._framework.declaration import BATCH, WHOLE, Role, like_first
from jaxops._framework.factory import declare
from jaxops._jax.core import ad, dce_rules
from jaxops.primitives import activation as activations
from jaxops.reference import epilogue as reference


def _context_roles(activation: Activation, ragged: bool, **_: Any) -> list[Role]:
    return [BATCH] * (not activation.is_identity) + [WHOLE] * ragged


def _gradient_results(
    dy: Any, *_: Any, activation: Activation, channels_first: bool, **__: Any
) -> list[Any]:
    dbias = dy.shape[0], dy.shape[2 if channels_first else -1]
    return [dbias] + [dy.shape] * (not activation.is_identity)


def _channels_last(channels_first: bool, **_: Any) -> dict[str, Any] | None:
    return {"channels_first": False} if channels_first else None


# XLA fuses this elementwise step, which only forward mode runs.
epilogue_tangent_p = declare(
    name="epilogue_tangent",
    op="epilogue",
    direction="tangent",
    results=like_first,
    roles=lambda **params: ([BATCH, WHOLE, *_context_roles(**params)], [BATCH]),
    twin=lambda *operands, channels_first, **params: reference.tangent(*operands, **params),
    channels_last=_channels_last,
    attributes=None,
)
epilogue_grad_p = declare(
    name="epilogue_grad",
    op="epilogue",
    direction="gradient",
    results=_gradient_results,
    roles=lambda activation, ragged, **_: (
        [BATCH, *_context_roles(activation, ragged)],
        [WHOLE, *_context_roles(activation, False)],
    ),
    twin=lambda *operands, channels_first, **params: reference.gradient(*operands, **params),
    channels_last=_channels_last,
    attributes=lambda activation, **flags: activations.attributes(activation=activation) | flags,
    aliases=lambda activation, **_: {} if activation.is_identity else {0: 1},
)


def _transpose_tangent(dy: Sequence[Any], operands: Sequence[Any], **params: Any) -> list[Any]:
    dbias, *dz = epilogue_grad_p.bind(*dy, *operands[2:], **params)
    # With no activation dz is dy, spare rows and all: no convolution gradient reads those.
    return [(dz or dy)[0], dbias]


def _transpose_gradient(cotangents: Sequence[Any], operands: Sequence[Any], **params: Any) -> Any:
    dy, *context = operands
    dz = cotangents[1] if len(cotangents) > 1 else ad.zeros_like_aval(dy.aval)
    return epilogue_tangent_p.bind(dz, cotangents[0], *context, **params)


def _prune_gradient(used: Sequence[bool], *rest: Any) -> tuple[list[bool], Any]:
    """If nothing reads dbias, what is left is the activation's own gradient."""
    equation = rest[-1]  # later JAX passes the live inputs before it
    count = len(equation.invars)
    if used[0] or not any(used):
        return [used[0]] * count, equation if used[0] else None
    # As with no activation, dz's spare rows are left as they come.
    return [i < 2 for i in range(count)], equation.replace(
        primitive=activations.activation_grad_p,
        invars=equation.invars[:2],
        outvars=equation.outvars[1:],
        params={name: equation.params[name] for name in ("activation", "implementation")},
    )


dce_rules[epilogue_grad_p] = _prune_gradient
derivatives.define_linear(epilogue_tangent_p, _transpose_tangent, linear=2)
derivatives.define_linear(epilogue_grad_p, _transpose_gradient)


def tangent(saved: Any, dz: Any, dbias: Any, rows: Any, channels_first: bool, **params: Any) -> Any:
    """The tangent of `y`. `dbias` is None if it is zero, and `rows` if the batch is dense."""
    activation = params["activation"]
    if dbias is None and activation.is_identity:
        return dz
    if dbias is None:
        return activations.activation_grad_p.bind(dz, saved, **params)[0]
    params |= {"ragged": rows is not None, "channels_first": channels_first}
    if rows is None:
        context = [] if activation.is_identity else [saved]
        return epilogue_tangent_p.bind(dz, dbias, *context, **params)[0]
    context = [] if activation.is_identity else [saved[:, None]]
    return epilogue_tangent_p.bind(dz[:, None], dbias, *context, rows, **params)[0][:, 0]
