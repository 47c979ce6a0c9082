"""Hashable classes for the primitives' static parameters, such as a convolution's geometry."""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar, Literal, NamedTuple

import jax

from jaxops._core import pixels
from jaxops._core.activations import Activation
from jaxops._core.window import Window


@dataclasses.dataclass(frozen=True)
class Epilogue:
    """What a forward convolution does to its sums, and so which operands it has."""

    bias: bool = False
    residual: bool = False
    activation: Activation = dataclasses.field(default_factory=Activation)


class Casts(NamedTuple):
    """What a product's CPU kernel converts itself. Its arrays may then differ in type.

    Attributes:
      rounded: the 16-bit type to which it rounds a float32 factor, if any.
      result: the result's type, if it is not the first operand's.
    """

    rounded: str = ""
    result: str = ""

    def attributes(self) -> dict[str, str]:
        return {"rounded": self.rounded} if self.rounded else {}

    def result_of(self, first: Any, shape: Sequence[int]) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct(shape, self.result or first.dtype)]


NO_CASTS = Casts()


@dataclasses.dataclass(frozen=True)
class ConvGeometry:
    """A dense convolution, apart from its batch and channel counts.

    `channels_first` is the layout of the primitive's images, which may not be the caller's.
    """

    input_size: tuple[int, ...]
    window: Window
    groups: int
    precision: jax.lax.Precision
    channels_first: bool = False
    transposed: bool = False  # the caller's op is the input gradient; only `explain` cares
    casts: Casts = NO_CASTS

    @property
    def output_size(self) -> tuple[int, ...]:
        return tuple(a.output_size(n) for a, n in zip(self.window, self.input_size, strict=True))

    @property
    def padding(self) -> tuple[tuple[int, int], ...]:
        return tuple(a.padding_pair(n) for a, n in zip(self.window, self.input_size, strict=True))


@dataclasses.dataclass(frozen=True)
class RaggedGeometry:
    """A window over a ragged batch, and the bounds that its run-time sizes must keep."""

    window: Window
    input_capacity: int
    output_capacity: int
    max_size: pixels.MaxSize
    groups: int = 1
    precision: jax.lax.Precision = jax.lax.Precision.DEFAULT
    transposed: bool = False  # as in ConvGeometry
    casts: Casts = NO_CASTS
    channels_first: ClassVar[bool] = False

    @property
    def rank(self) -> int:
        return len(self.window)

    def output_sizes(self, sizes: Sequence[Any]) -> list[Any]:
        return [a.ragged_output_size(n) for a, n in zip(self.window, sizes, strict=True)]


@dataclasses.dataclass(frozen=True)
class LrnParameters:
    """`axis` counts from the end."""

    size: int
    alpha: float
    beta: float
    k: float
    axis: int


@dataclasses.dataclass(frozen=True)
class Form:
    """What a norm's pass fuses, and so which operands it has."""

    activation: Activation = dataclasses.field(default_factory=Activation)
    residual: bool = False
    ragged: bool = False
    by_image: bool = False  # each image of the ragged batch has statistics of its own

    @property
    def keeps_dz(self) -> bool:
        """Whether a residual's gradient has to be written out. Otherwise it is dy itself."""
        return self.residual and (self.ragged or not self.activation.is_identity)

    @property
    def plain(self) -> "Form":
        """The same batch, with nothing fused."""
        return Form(ragged=self.ragged, by_image=self.by_image)


@dataclasses.dataclass(frozen=True)
class PoolGeometry:
    """A dense pooling, apart from its batch and channel counts."""

    input_size: tuple[int, ...]
    window: Window

    @property
    def output_size(self) -> tuple[int, ...]:
        return tuple(a.output_size(n) for a, n in zip(self.window, self.input_size, strict=True))


@dataclasses.dataclass(frozen=True)
class Bounds:
    """What a ragged batch's run-time sizes must keep within. A `max_size` implies the rank."""

    capacity: int
    max_size: pixels.MaxSize = None
    rank: int = 1

    def __post_init__(self) -> None:
        if self.max_size is not None:
            object.__setattr__(self, "rank", len(self.max_size))

    def hold(self, *sizes: jax.Array) -> jax.Array:
        return pixels.sizes_fit(sizes, self.capacity, self.max_size)


@dataclasses.dataclass(frozen=True)
class PaddedView:
    """A batch of `capacity` rows with each sample padded to `extents`, and the `reason` why."""

    capacity: int
    extents: tuple[int, ...]
    reason: str


Method = Literal["nearest", "linear"]
Alignment = Literal["edges", "corners", "origin", "edges_by_ratio", "edges_by_reciprocal"]


@dataclasses.dataclass(frozen=True)
class Interpolation:
    """How a resized image's pixels are found along each axis.

    `alignment` is what the two images have in common: their outer edges, the centres of their
    first and last pixels, or only the centre of the first. The last two are "edges" in the float32
    arithmetic of `jax.image.resize`, which picks other nearest pixels at some ties.
    """

    method: Method = "nearest"
    alignment: Alignment = "origin"


@dataclasses.dataclass(frozen=True)
class DenseResizing:
    input: tuple[int, ...]
    output: tuple[int, ...]
    interpolation: Interpolation


@dataclasses.dataclass(frozen=True)
class RaggedResizing:
    input: Bounds
    output: Bounds
    interpolation: Interpolation
    from_points: bool = False  # whether each input image is known to be one pixel


Resizing = DenseResizing | RaggedResizing


@dataclasses.dataclass(frozen=True)
class Matching:
    """`left` has a vector of `right`'s `depth` for each of the output's `channels`."""

    left: Bounds
    right: Bounds
    output_capacity: int
    channels: int
    depth: int


@dataclasses.dataclass(frozen=True)
class TopK:
    ks: tuple[int, ...]
    input: Bounds
    output_capacity: int


class ProductLabels(NamedTuple):
    """Each axis of a batched product's arrays, named as in an einsum.

    0 is the rows, 1 the columns and 2 the summed axis; the others are batch axes. An operand that
    lacks a batch axis is repeated along it. No array ends in one.
    """

    left: tuple[int, ...]
    right: tuple[int, ...]
    result: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Attention:
    """What an attention call computes, and which inputs follow its query, key and value.

    Attributes:
      window: query i sees the keys from `i - window[0]` to `i + window[1]`. None is no limit.
      shared: for the bias and then the mask, whether one serves all samples; None if it is absent.
      lengths: whether the queries' lengths are given, and whether the keys' are.
      longest: for a ragged batch, bounds on a sample's queries and keys.
    """

    scale: float
    window: tuple[int | None, int | None] = None, None
    shared: tuple[bool | None, bool | None] = None, None
    lengths: tuple[bool, bool] = False, False
    longest: tuple[int, int] | None = None

    @property
    def given(self) -> dict[str, bool]:
        """The optional inputs, in their order."""
        flags = *(shared is not None for shared in self.shared), *self.lengths
        return dict(zip(("bias", "mask", "query_lengths", "key_lengths"), flags, strict=True))
