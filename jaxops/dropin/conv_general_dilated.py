"""`jax.lax.conv_general_dilated` on the native kernels."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxops._core import checks
from jaxops._core.checks import Implementation
from jaxops._framework import placement
from jaxops._graph.rewriting import Declined
from jaxops.dropin import conv_equation

_OP = "conv_general_dilated"


def conv_general_dilated(
    lhs: jax.Array,
    rhs: jax.Array,
    window_strides: Sequence[int],
    padding: str | Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: Any = None,
    feature_group_count: int = 1,
    batch_group_count: int = 1,
    precision: jax.lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: Any = None,
    *,
    implementation: Implementation = None,
) -> jax.Array:
    """`jax.lax.conv_general_dilated`, with its arguments, errors and results.

    Pass it to a Flax `Conv` as `conv_general_dilated=`. XLA runs what no kernel serves:
    integers, and other than 1 to 3 spatial axes. There `implementation="native"` raises instead.
    """
    implementation = checks.implementation(_OP, implementation)
    on_xla = functools.partial(
        jax.lax.conv_general_dilated,
        window_strides=window_strides,
        padding=padding,
        lhs_dilation=lhs_dilation,
        rhs_dilation=rhs_dilation,
        dimension_numbers=dimension_numbers,
        feature_group_count=feature_group_count,
        batch_group_count=batch_group_count,
        precision=precision,
        preferred_element_type=preferred_element_type,
        out_sharding=out_sharding,
    )
    # JAX checks the arguments and puts them in one form.
    equations = jax.make_jaxpr(on_xla)(lhs, rhs).eqns
    (equation,) = (e for e in equations if e.primitive is jax.lax.conv_general_dilated_p)
    avals, result = [v.aval for v in equation.invars], equation.outvars[0].aval
    try:
        call = conv_equation.plan(avals, result, equation.params, implementation)
    except Declined as reason:
        if implementation == "native" and result.size != 0:
            raise NotImplementedError(
                f"{_OP}: implementation='native' cannot be met: {reason}. "
                "Pass implementation=None to use plain JAX there."
            ) from None
        return on_xla(lhs, rhs)
    # XLA places what is in between, since the call's reshapes may cut a sharded axis.
    placed = placement.automatically(lambda *operands: [call(*operands)], [result])
    with jax.named_scope(f"jaxops.{_OP}"):
        return placed(jnp.asarray(lhs), jnp.asarray(rhs))[0]
