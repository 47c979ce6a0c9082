"""Attention, on a query, a key and a value of `(E, batch, length, heads, width)`.

The inputs are those three, and the others that `Attention.given` names. With the context
`(*inputs, y, statistics)`:

    forward  (*inputs) -> (y, statistics)
    tangent  (dquery, dkey, dvalue, [dbias], *context) -> dy
    grad     (dy, *context) -> (dquery, dkey, dvalue, [dbias])

`varied` counts the inputs that have a tangent. The statistics are two numbers for each row of
scores, which only the kernel of `grad` reads. A ragged batch is `(E, 1, capacity, heads, width)`.
"""

from collections.abc import Sequence
from typing import Any

import jax

from jaxops._core import checks
from jaxops._core.accumulate import wide_type
from jaxops._core.parameters import Attention
from jaxops._framework import derivatives
from jaxops._framework.declaration import BATCH, WHOLE, Results, Role
from jaxops._framework.factory import declare
from jaxops._jax.core import ad, dce_rules
from jaxops.reference import attention as reference


def _each(attention: Attention) -> Role:
    """The role of an array with a row for each query or key."""
    return WHOLE if attention.longest else BATCH


def _inputs(attention: Attention) -> list[Role]:
    per_score = [WHOLE if shared else BATCH for shared in attention.shared if shared is not None]
    return [_each(attention)] * 3 + per_score + [_each(attention)] * sum(attention.lengths)


def _context(attention: Attention) -> list[Role]:
    return _inputs(attention) + [_each(attention)] * 2


def _results(query: Any, key: Any, value: Any, *_: Any, **__: Any) -> Results:
    members, batch, queries, heads, _ = query.shape
    return [
        (*query.shape[:-1], value.shape[-1]),
        jax.ShapeDtypeStruct((members, batch, heads, queries, 2), wide_type(query)),
    ]


def _attributes(attention: Attention, varied: int = 3) -> dict[str, Any]:
    return attention.given | {
        "dbias": varied > 3,
        "scale": attention.scale,
        "window": [checks.MAX_EXTENT if most is None else most for most in attention.window],
        "ragged": attention.longest is not None,
    }


attention_p = declare(
    name="attention",
    op="attention",
    results=_results,
    roles=lambda attention: (_inputs(attention), [_each(attention)] * 2),
    twin=reference.forward,
    attributes=_attributes,
)
attention_tangent_p = declare(
    name="attention_tangent",
    op="attention",
    direction="tangent",
    results=lambda *operands, **_: [operands[-2].shape],
    roles=lambda attention, varied: (
        _inputs(attention)[:varied] + _context(attention),
        [_each(attention)],
    ),
    twin=reference.tangent,
    attributes=None,
)
attention_grad_p = declare(
    name="attention_grad",
    op="attention",
    direction="gradient",
    results=lambda dy, *context, varied, **_: [
        jax.ShapeDtypeStruct(a.shape, a.dtype) for a in context[:varied]
    ],
    roles=lambda attention, varied: (
        [_each(attention), *_context(attention)],
        _inputs(attention)[:varied],
    ),
    twin=reference.gradient,
    attributes=_attributes,
)


def _jvp(inputs: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
    y, statistics = attention_p.bind(*inputs, **params)
    varied = 3 + (params["attention"].given["bias"] and not derivatives.is_zero(tangents[3]))
    dense = map(ad.instantiate_zeros, tangents[:varied])
    (dy,) = attention_tangent_p.bind(*dense, *inputs, y, statistics, varied=varied, **params)
    return [y, statistics], [dy, ad.Zero(jax.typeof(statistics).to_tangent_aval())]


def _transpose_tangent(dy: Sequence[Any], operands: Sequence[Any], **params: Any) -> Any:
    return attention_grad_p.bind(*dy, *operands[params["varied"] :], **params)


def _prune_gradient(used: Sequence[bool], *rest: Any) -> tuple[list[bool], Any]:
    """A bias is often a constant, and its gradient is as large as the scores."""
    equation = rest[-1]  # later JAX passes the live inputs before it
    if not any(used[3:]):
        equation = equation.replace(
            outvars=equation.outvars[:3], params=equation.params | {"varied": 3}
        )
    return [any(used)] * len(equation.invars), equation if any(used) else None


ad.primitive_jvps[attention_p] = _jvp
dce_rules[attention_grad_p] = _prune_gradient
derivatives.define_linear(attention_tangent_p, _transpose_tangent, lambda varied, **_: varied)
derivatives.define_linear(attention_grad_p, derivatives.transposes_to(attention_tangent_p))
