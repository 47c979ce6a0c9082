"""Decides whether a kernel can take a scale for each channel without changing a result."""

import numpy as np

from jaxops._graph.function import Function
from jaxops._graph.rewriting import require
from jaxops._jax.core import Atom, type_of
from jaxops.dropin.freezing.store import Store

_GRID_BITS = 12
_LARGEST_SHIFT = 1e30  # sums that overflow once scaled would overflow after such a shift too


def _counts(rows: np.ndarray, largest: np.ndarray) -> bool:
    """Whether some channel holds only integers, or multiples of one fraction such as 1/16. Its sums
    can then be exact, as its scaled sums would not be: nine ninths need not make 1.
    """
    _, exponents = np.frexp(largest)
    shifts = np.maximum(_GRID_BITS - exponents, 0)[:, None]
    suspects = np.flatnonzero(largest)
    for columns in (slice(8), slice(None)):  # a few weights clear most channels
        steps = np.ldexp(rows[suspects, columns], shifts[suspects])
        suspects = suspects[np.all(steps == np.trunc(steps), 1)]
    return bool(suspects.size)


def _survey(kernel: np.ndarray, axis: int) -> tuple[np.ndarray, np.ndarray, bool]:
    """Each channel's largest and least normal magnitude, and whether one counts things."""
    rows = np.moveaxis(kernel, axis, -1).reshape(-1, kernel.shape[axis]).T
    sizes, tiny = np.abs(rows), np.finfo(kernel.dtype).tiny
    largest, least = sizes.max(1, initial=0), sizes.min(1, initial=1)
    if not np.all(least >= tiny):
        least = sizes.min(1, where=sizes >= tiny, initial=1)
    return largest, least, _counts(rows, largest)


def check(
    store: Store, function: Function, kernel: Atom, axis: int, scale: np.ndarray, shift: np.ndarray
) -> None:
    """`scale` and `shift` are float64 vectors along the constant kernel's `axis`."""
    largest, least, counts = store.made_from(function, kernel, _survey, axis)
    limits = np.finfo(type_of(kernel).dtype)
    with np.errstate(all="ignore"):
        factor = np.abs(scale)
        stays_finite = np.maximum(largest, 1) * factor < limits.max / 2
        stays_normal = (least * factor > 2 * limits.tiny) | (factor == 0)
    in_range = stays_finite & stays_normal & (np.abs(shift) < _LARGEST_SHIFT)
    require(in_range.all(), "the scaled weights could overflow or underflow")
    require(not counts, "its weights count things, and scaled sums would not be exact")
