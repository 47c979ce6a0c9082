"""Helpers shared by the layers in `jaxops.ragged`."""

import jax

from jaxops._calling import running
from jaxops._calling.ragged_batch import bounds_of, check_tensor
from jaxops._core import checks
from jaxops.lod import LoDTensor

__all__ = ["bounds_of", "check_paired", "float_data", "run"]

# These layers have no twin in `jaxops.lax`, so they allow forward mode themselves.
run = running.BARE


def float_data(op: str, x: LoDTensor) -> jax.Array:
    check_tensor(op, "x", x)
    return checks.promote(op, x=x.data)[0]


def check_paired(op: str, x: LoDTensor, name: str, other: LoDTensor) -> None:
    check_tensor(op, name, other)
    if other.batch_size != x.batch_size:
        raise ValueError(
            f"{op}: x has {x.batch_size} images and {name} has {other.batch_size}; they go in "
            "pairs, so fill the shorter batch with empty ones."
        )
