"""A batched matrix product, with its axes in any order: `(E, ...), (E, ...) -> (E, ...)`.

`dropin/rules` makes these while lowering, so they need no derivatives.
"""

from jaxops._core.parameters import Casts, ProductLabels
from jaxops._framework.declaration import WHOLE, Results
from jaxops._framework.factory import declare
from jaxops._jax.core import ShapedArray
from jaxops.reference import matmul as reference


def _results(left: ShapedArray, right: ShapedArray, labels: ProductLabels, casts: Casts) -> Results:
    sizes = dict(zip(labels.left + labels.right, left.shape[1:] + right.shape[1:], strict=True))
    return casts.result_of(left, (left.shape[0], *(sizes[label] for label in labels.result)))


matmul_p = declare(
    name="matmul",
    op="matmul",
    results=_results,
    roles=([WHOLE, WHOLE], [WHOLE]),
    twin=reference.forward,
    attributes=lambda labels, casts: labels._asdict() | casts.attributes(),
)
