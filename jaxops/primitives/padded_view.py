"""A ragged batch seen as a dense one, in which each sample is padded to the largest size.

    to_padded     (E, capacity, ...), *sizes -> (E, B, *extents, ...), with zeros as padding
    from_padded   the reverse, with zeros in the spare rows
    fill_padding  (E, B, ...), *lengths -> the same, with `fill` past each length along `axes`

Sizes and lengths are `(E, B)`. XLA runs all three. They are primitives so that they are still
there after `grad`, for `explain` to report and for the attention pass to leave the padding out.

That pass relies on a promise: padding reaches no real value except through `fill_padding`, with a
fill that changes nothing, such as 0 before a sum or -inf before a maximum.
"""

from collections.abc import Sequence
from typing import Any

from jaxops._core.parameters import PaddedView
from jaxops._framework import derivatives
from jaxops._framework.declaration import WHOLE, Roles, like_first
from jaxops._framework.factory import declare
from jaxops.reference import padded_view as reference


def _roles(view: PaddedView) -> Roles:
    return [WHOLE] * (1 + len(view.extents)), [WHOLE]


to_padded_p = declare(
    name="to_padded",
    op="to_padded",
    results=lambda x, size, *_, view: [(*size.shape, *view.extents, *x.shape[2:])],
    roles=_roles,
    twin=reference.to_padded,
    attributes=None,
)
from_padded_p = declare(
    name="from_padded",
    op="from_padded",
    results=lambda x, *sizes, view: [(x.shape[0], view.capacity, *x.shape[2 + len(sizes) :])],
    roles=_roles,
    twin=reference.from_padded,
    attributes=None,
)
fill_padding_p = declare(
    name="fill_padding",
    op="fill_padding",
    results=like_first,
    roles=lambda axes, fill: ([WHOLE] * (1 + len(axes)), [WHOLE]),
    twin=reference.fill_padding,
    attributes=None,
)


def _zero_padding(_: Any, operands: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
    return fill_padding_p.bind(tangents[0], *operands[1:], **params | {"fill": 0})[0]


derivatives.define_linear(to_padded_p, derivatives.transposes_to(from_padded_p))
derivatives.define_linear(from_padded_p, derivatives.transposes_to(to_padded_p))
derivatives.define_linear(fill_padding_p, derivatives.transposes_to(fill_padding_p))
derivatives.define_jvp(fill_padding_p, _zero_padding)
