"""Top-k average pooling, which is linear in the values once `x` has ranked them.

(values, x, heights, widths) -> y        values and x are (E, capacity, C)
(dy, x, heights, widths) -> dvalues      y is (E, output capacity, C * len(ks))
"""

from typing import Any

from jaxops._framework import derivatives
from jaxops._framework.declaration import WHOLE
from jaxops._framework.factory import declare
from jaxops.primitives.resize import max_size_attribute
from jaxops.reference import topk_avg_pool as reference

_COMMON: dict[str, Any] = {
    "roles": ([WHOLE] * 4, [WHOLE]),
    "attributes": lambda top: {"ks": top.ks, "max_size": max_size_attribute(top.input)},
}

topk_avg_pool_p = declare(
    name="topk_avg_pool",
    op="topk_avg_pool",
    results=lambda x, *_, top: [(x.shape[0], top.output_capacity, x.shape[-1] * len(top.ks))],
    twin=reference.forward,
    **_COMMON,
)
topk_avg_pool_grad_p = declare(
    name="topk_avg_pool_grad",
    op="topk_avg_pool",
    direction="gradient",
    results=lambda dy, x, *_, top: [x.shape],
    twin=reference.gradient,
    **_COMMON,
)

derivatives.define_linear(topk_avg_pool_p, derivatives.transposes_to(topk_avg_pool_grad_p))
derivatives.define_linear(topk_avg_pool_grad_p, derivatives.transposes_to(topk_avg_pool_p))
