"""The geometry of a sliding window: padding forms and output sizes, dense or ragged.

`ffi/common/window.h` holds the same formulas for the kernels.
"""

import dataclasses
from collections.abc import Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._core import checks
from jaxops._jax.core import max_dim

Padding = str | int | Sequence[int | Sequence[int]]
_Size = TypeVar("_Size", int, np.ndarray, jax.Array)

PADDING_NAMES = ("SAME", "SAME_LOWER", "VALID", "CENTERED", "PADDLE_LITE")


def _not_negative(value: _Size) -> _Size:
    if isinstance(value, jax.Array):
        return jnp.maximum(value, 0)
    return np.maximum(value, 0) if isinstance(value, np.ndarray) else max_dim(value, 0)


@dataclasses.dataclass(frozen=True)
class WindowAxis:
    """A window along one axis. Its methods take an int or an array of sizes."""

    taps: int
    stride: int
    dilation: int
    padding: str  # "EXPLICIT", or one of PADDING_NAMES other than "VALID"
    low: int = 0
    high: int = 0
    ceil_mode: bool = False

    @property
    def extent(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    def output_size(self, size: _Size) -> _Size:
        if self.padding != "EXPLICIT":
            return -(-size // self.stride)
        room = size + self.low + self.high - self.extent
        steps = -(-room // self.stride) if self.ceil_mode else room // self.stride
        return _not_negative(steps + 1)

    def ragged_output_size(self, size: _Size) -> _Size:
        """As `output_size`, but an empty image stays empty however it is padded."""
        if isinstance(size, jax.Array):
            return jnp.where(size > 0, self.output_size(size), 0)
        return self.output_size(size) * (size > 0)

    def low_padding(self, size: _Size) -> _Size | int:
        if self.padding == "EXPLICIT":
            return self.low
        if self.padding == "CENTERED":
            return self.extent // 2
        if self.padding == "PADDLE_LITE":
            return ((self.stride - 1) * size + self.extent - 1) // 2
        total = _not_negative((self.output_size(size) - 1) * self.stride + self.extent - size)
        return total // 2 if self.padding == "SAME" else total - total // 2

    def padding_pair(self, size: int) -> tuple[int, int]:
        """The low padding, and the high padding at which the last window just fits."""
        low = self.low_padding(size)
        return low, (self.output_size(size) - 1) * self.stride + self.extent - size - low

    def excess(self) -> int:
        """The most by which `output_size(size) * stride` can exceed `size`."""
        if self.padding != "EXPLICIT":
            return self.stride - 1
        rounding = self.stride - 1 if self.ceil_mode else 0
        return max(self.low + self.high - self.extent + self.stride + rounding, 0)


Window = tuple[WindowAxis, ...]


def _explicit_pairs(op: str, padding: Padding, rank: int) -> list[tuple[int, int]]:
    entries = padding if checks.is_sequence(padding) else (padding,) * rank
    pairs = [entry if checks.is_sequence(entry) else (entry, entry) for entry in entries]
    if len(pairs) != rank or any(len(pair) != 2 for pair in pairs):
        raise ValueError(
            f"{op}: padding={padding!r} does not fit {rank} spatial axes; pass a name, an "
            "int, or an int or a (low, high) pair for each axis."
        )

    def amount(value: object) -> int:
        return checks.integer(op, "padding", value, minimum=-checks.MAX_EXTENT)

    return [(amount(low), amount(high)) for low, high in pairs]


def make_window(
    op: str,
    taps: Sequence[int],
    strides: checks.PerAxis,
    dilation: checks.PerAxis,
    padding: Padding,
    ceil_mode: bool = False,
) -> Window:
    """Checks a windowed op's arguments and gives one `WindowAxis` for each axis."""
    rank = len(taps)
    form, pairs = "EXPLICIT", [(0, 0)] * rank
    if not isinstance(padding, str):
        pairs = _explicit_pairs(op, padding, rank)
    elif padding.upper() == "CAUSAL":
        if rank != 1:
            raise ValueError(
                f"{op}: padding='CAUSAL' needs one spatial axis, but the window is {tuple(taps)}; "
                "give a (low, high) pair for each axis."
            )
        pairs = [((taps[0] - 1) * checks.per_axis(op, "dilation", dilation, 1)[0], 0)]
    elif padding.upper() not in PADDING_NAMES:
        raise ValueError(
            f"{op}: padding={padding!r} is unknown; use ints, 'CAUSAL' or one of {PADDING_NAMES}."
        )
    elif padding.upper() != "VALID":
        form = padding.upper()
    window = tuple(
        WindowAxis(size, stride, step, form, low, high, bool(ceil_mode) and form == "EXPLICIT")
        for size, stride, step, (low, high) in zip(
            taps,
            checks.per_axis(op, "strides", strides, rank),
            checks.per_axis(op, "dilation", dilation, rank),
            pairs,
            strict=True,
        )
    )
    if any(axis.extent > checks.MAX_EXTENT for axis in window):
        raise ValueError(
            f"{op}: dilation={dilation!r} stretches the window {tuple(taps)} past "
            f"{checks.MAX_EXTENT} pixels; use a smaller dilation."
        )
    return window
