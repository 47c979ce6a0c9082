"""Asks the native backend which algorithm and layout it would choose for a call."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxops._core import native
from jaxops._framework.custom_call import ffi_attributes, is_static
from jaxops._framework.declaration import Declaration
from jaxops._jax.core import Shaped


def as_call(
    declaration: Declaration,
    operands: Sequence[Any],
    results: Sequence[Any],
    params: Mapping[str, Any],
) -> tuple[Any, ...]:
    """The operands' and results' types, and the attributes, as a native module takes them."""
    attributes = ffi_attributes(declaration, params)
    return (
        *([(aval.dtype.name, aval.shape) for aval in avals] for avals in (operands, results)),
        {name: np.asarray(value).tolist() for name, value in attributes.items()},
    )


def plan(
    declaration: Declaration,
    platform: str,
    operands: Sequence[Shaped],
    results: Sequence[Shaped],
    params: Mapping[str, Any],
) -> dict[str, Any]:
    module = native.BACKENDS[platform].module
    assert module is not None
    return module.plan(
        declaration.target,
        *as_call(declaration, operands, results, params),
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count(),
    )


def cpu_takes_as_given(
    declaration: Declaration,
    operands: Sequence[Shaped],
    results: Sequence[Shaped],
    params: Mapping[str, Any],
) -> bool:
    """Whether the call is faster as it is than with XLA transposing around it.

    The handler runs either form on any CPU, so an exported function does not depend on the answer.
    """
    if native.BACKENDS["cpu"].module is None or not all(map(is_static, (*operands, *results))):
        return False
    return plan(declaration, "cpu", operands, results, params)["takes_as_given"]
