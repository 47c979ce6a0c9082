"""`LoDTensor`: a batch of images of different sizes, with no padding between them."""

import dataclasses
import math
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from types import ModuleType
from typing import Any, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxops._core import checks, pixels, rows
from jaxops._core.pixels import MaxSize
from jaxops._core.rows import resize_rows
from jaxops._core.sizes import (
    LAYOUTS,
    NAMES,
    SizesLike,
    as_int32,
    check_sizes,
    concrete,
    named,
    size_array,
    size_arrays,
    size_bound,
)
from jaxops._jax.transfer import put_each

__all__ = ["LoDTensor"]

_NOT_AN_ARRAY = (
    "a LoDTensor is not an array, since its images differ in size. Run a function of one image "
    "with jaxops.ragged.vmap(f)(x), or use x.data, the (capacity, C) rows"
)


def check_unstacked(op: str, name: str, x: "LoDTensor") -> None:
    shapes = [size.shape for size in x.sizes]
    if x.data.ndim != 2 or len(shapes[0]) != 1 or len(set(shapes)) > 1:
        raise ValueError(
            f"{op}: {name} has data {x.data.shape} and {named(shapes)}, not (capacity, C) and "
            "(B,); map over a stack with jax.vmap."
        )


def unchecked(data: Any, sizes: Sequence[Any], max_size: MaxSize) -> "LoDTensor":
    """For sizes that are int32 already, and that something else checks."""
    return LoDTensor.tree_unflatten(max_size, (data, *sizes))


def _operator(function: Callable[[Any, Any], Any], reflected: bool = False) -> Callable[..., Any]:
    op = f"LoDTensor's {function.__name__}"

    def method(x: "LoDTensor", other: Any) -> "LoDTensor":
        check_unstacked(op, "the batch", x)
        if isinstance(other, LoDTensor):
            check_unstacked(op, "the other batch", other)
            other = rows.aligned(
                op, "the other batch", other.data, other.sizes, x.sizes, x.capacity
            )
            other = rows.filled(other, x.mask)
        elif not isinstance(other, jax.Array | np.ndarray | np.generic | int | float | complex):
            return NotImplemented
        elif jnp.ndim(other) > 1:
            raise ValueError(
                f"{op}: the array has shape {jnp.shape(other)}; it must be a scalar or (C,). For a "
                "row for each image use ragged.broadcast(array, x), and for one for each pixel "
                "x.with_data(array)."
            )
        elif jnp.ndim(other):
            other = jnp.asarray(other)[None]
        pair = rows.filled(x.data, x.mask), other
        return x._result(function(*(pair[::-1] if reflected else pair)))

    return method


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(
    init=False, repr=False, eq=False
)  # for tools that list fields, as Linen's do
class LoDTensor:
    """A batch of images of different sizes, as one pytree ("level of detail" in Paddle).

    Sizes are run-time data: batches with the same capacity, image count and `max_size`
    share one compilation. `jax.grad` rejects the integer leaves, so differentiate `.data`
    through `with_data`, or pass `allow_int=True`.

    An image has 1 to 3 spatial axes, so it may be a clip or a volume. Arithmetic works pixel by
    pixel, with a scalar, a `(C,)` array or a batch of the same sizes. `x[i]` is one image.

    Attributes:
      data: `(capacity, C)`: pixels row by row, image after image, then spare rows.
      depths, heights, widths: int32 `(B,)`, or None for the outer axes that the images lack.
        `sizes` holds those that they have.
      max_size: an optional static bound for each axis, which lets strided ops shrink the capacity.
    """

    __slots__ = ("data", "depths", "heights", "max_size", "rank", "widths")

    data: jax.Array
    heights: jax.Array
    widths: jax.Array
    max_size: MaxSize
    depths: jax.Array | None

    def __init__(
        self,
        data: ArrayLike,
        heights: SizesLike | None,
        widths: SizesLike,
        max_size: Sequence[int] | None = None,
        *,
        depths: SizesLike | None = None,
    ) -> None:
        data = jnp.asarray(data)
        if data.ndim != 2:
            raise ValueError(
                f"LoDTensor: data has shape {data.shape}, not (capacity, channels); "
                "use from_list, from_padded or from_paddle for other layouts."
            )
        given: list[Any] = [depths, heights, widths]
        rank = 3 if depths is not None else 2 if heights is not None else 1
        sizes = size_arrays("LoDTensor", given[-rank:])
        bound = size_bound("LoDTensor", max_size, rank)
        check_sizes("LoDTensor", sizes, len(data), bound)
        self._store(data, [as_int32(size) for size in sizes], bound)

    def _store(self, data: Any, sizes: Sequence[Any], max_size: MaxSize) -> None:
        self.data, self.max_size = data, max_size
        self.rank: int = len(sizes)
        padded: list[Any] = [None, None, *sizes]
        self.depths, self.heights, self.widths = padded[-3:]

    @classmethod
    def from_sizes(
        cls, data: ArrayLike, sizes: Sequence[SizesLike], max_size: Sequence[int] | None = None
    ) -> Self:
        """The constructor for any rank. `sizes` has a `(B,)` array for each spatial axis."""
        padded: list[Any] = [None, None, *size_arrays("LoDTensor.from_sizes", sizes)]
        return cls(data, padded[-2], padded[-1], max_size, depths=padded[-3])

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Hashable, jax.Array]], MaxSize]:
        names = "data", *NAMES[self.rank]
        return [(jax.tree_util.GetAttrKey(n), getattr(self, n)) for n in names], self.max_size

    @classmethod
    def tree_unflatten(cls, max_size: MaxSize, leaves: Sequence[jax.Array]) -> Self:
        """Never validates: transformations put placeholders and stacked arrays here."""
        tensor = object.__new__(cls)
        data, *sizes = leaves
        tensor._store(data, sizes, max_size)
        return tensor

    # The state is a stored format: pickle's own for slots, with only the sizes that images have.
    def __getstate__(self) -> tuple[None, dict[str, Any]]:
        return None, {n: getattr(self, n) for n in ("data", *NAMES[self.rank], "max_size")}

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        fields = state[1]
        sizes = [fields[name] for name in (*NAMES[1], *NAMES[3]) if name in fields]
        self._store(fields["data"], sizes, fields["max_size"])

    @property
    def sizes(self) -> tuple[jax.Array, ...]:
        """An int32 `(B,)` array for each spatial axis, outermost first."""
        return (self.depths, self.heights, self.widths)[-self.rank :]  # type: ignore[return-value]

    @property
    def lengths(self) -> jax.Array:
        """`(B,)`: each clip's length, or each image's number of pixels."""
        return pixels.areas(self.sizes)

    @property
    def capacity(self) -> int:
        return self.data.shape[-2]

    @property
    def channels(self) -> int:
        return self.data.shape[-1]

    @property
    def channel_shape(self) -> tuple[int, ...]:
        """What follows the spatial axes in a sample: `(C,)`, or nothing if it was given as 1-D."""
        return () if isinstance(self, LoDSequences) and self.channels == 1 else (self.channels,)

    @property
    def batch_size(self) -> int:
        return self.widths.shape[-1]

    @property
    def dtype(self) -> np.dtype:
        return self.data.dtype

    @property
    def mask(self) -> jax.Array:
        """`(capacity,)` booleans: True at pixels, False at spare rows."""
        return pixels.real_rows(self.sizes, self.capacity)

    @property
    def segment_ids(self) -> jax.Array:
        """`(capacity,)`: each row's image. Spare rows have `B`, which segment sums drop."""
        check_unstacked("LoDTensor.segment_ids", "the batch", self)
        return pixels.locate(self.sizes, self.capacity).image

    @property
    def coordinates(self) -> jax.Array:
        """`(capacity, rank)`: each row's position in its image, and zeros in the spare rows."""
        check_unstacked("LoDTensor.coordinates", "the batch", self)
        at = pixels.locate(self.sizes, self.capacity)
        return jnp.where(at.real[:, None], jnp.stack(at.coordinates, -1), 0)

    def with_data(self, data: ArrayLike) -> Self:
        """The same images with other values, stored as given. The channels may differ."""
        data = jnp.asarray(data)
        if data.shape[:-1] != self.data.shape[:-1]:
            raise ValueError(
                f"LoDTensor.with_data: data has shape {data.shape}, not ({self.capacity}, "
                "channels); use with_capacity to change the number of rows."
            )
        return self.tree_unflatten(self.max_size, (data, *self.sizes))

    def astype(self, dtype: DTypeLike) -> Self:
        """Casts the data. The sizes stay int32."""
        return self.with_data(self.data.astype(dtype))

    def with_capacity(self, n: int) -> Self:
        """The same images in `n` rows. Traced sizes that do not fit give NaN."""
        op = "LoDTensor.with_capacity"
        check_unstacked(op, "the batch", self)
        n = checks.integer(op, "n", n, minimum=0)
        check_sizes(op, self.sizes, n, self.max_size)
        data = resize_rows(jnp.where(self.mask[:, None], self.data, 0).astype(self.dtype), n)
        if not concrete(*self.sizes):
            data = pixels.nan_unless(pixels.sizes_fit(self.sizes, min(n, self.capacity)), data)
        return self.tree_unflatten(self.max_size, (data, *self.sizes))

    def _result(self, data: jax.Array) -> Self:
        return self.with_data(rows.as_result(data, self.sizes, self.max_size))

    __add__, __radd__ = _operator(operator.add), _operator(operator.add, True)
    __sub__, __rsub__ = _operator(operator.sub), _operator(operator.sub, True)
    __mul__, __rmul__ = _operator(operator.mul), _operator(operator.mul, True)
    __truediv__, __rtruediv__ = _operator(operator.truediv), _operator(operator.truediv, True)
    __pow__, __rpow__ = _operator(operator.pow), _operator(operator.pow, True)

    def __neg__(self) -> Self:
        check_unstacked("LoDTensor's neg", "the batch", self)
        return self._result(-self.data)

    def __abs__(self) -> Self:
        check_unstacked("LoDTensor's abs", "the batch", self)
        return self._result(abs(rows.filled(self.data, self.mask)))

    def __matmul__(self, matrix: ArrayLike) -> Self:
        """Each pixel times a `(C, O)` matrix."""
        op = "LoDTensor's matmul"
        check_unstacked(op, "the batch", self)
        shape: tuple[int, ...] = getattr(matrix, "shape", ())
        if len(shape) != 2 or shape[0] != self.channels:
            raise ValueError(f"{op}: the matrix has shape {shape}, not ({self.channels}, O).")
        return self._result(rows.filled(self.data, self.mask) @ matrix)

    __array_ufunc__ = None  # so that NumPy's operators leave the work to ours

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise TypeError(f"Cannot convert: {_NOT_AN_ARRAY}.")

    def __getattr__(self, name: str) -> NoReturn:
        way_out = f": {_NOT_AN_ARRAY}." if hasattr(np.ndarray, name) or name == "at" else ""
        raise AttributeError(f"'LoDTensor' object has no attribute {name!r}{way_out}")

    def __len__(self) -> int:
        return self.batch_size

    def __bool__(self) -> bool:
        return True  # even with no images, or with placeholders for leaves

    def __iter__(self) -> Iterator[jax.Array]:
        return iter(self.to_list())

    def __getitem__(self, index: int) -> jax.Array:
        """One image. The sizes must be concrete."""
        op = "LoDTensor[index]"
        try:
            index = operator.index(index)
        except TypeError:
            raise TypeError(
                f"{op}: index={index!r} must be an int, which picks one image; {_NOT_AN_ARRAY}."
            ) from None
        sizes = self._concrete_sizes(op)
        if not -len(sizes) <= index < len(sizes):
            raise IndexError(f"{op}: index={index} is out of range for {len(sizes)} images.")
        start, size = int(sizes[:index].prod(1).sum()), sizes[index].tolist()
        data = np.asarray(self.data) if concrete(self.data) else self.data
        return jax.device_put(
            data[start : start + math.prod(size)].reshape(*size, *self.channel_shape)
        )

    @classmethod
    def from_list(
        cls,
        images: Sequence[ArrayLike],
        capacity: int | None = None,
        max_size: Sequence[int] | None = None,
    ) -> Self:
        """Packs `(L, C)` clips, `(H, W, C)` images, `(D, H, W, C)` volumes, or `(L,)` token ids.

        Without a capacity, it and `max_size` fit this batch exactly, so a jitted function
        compiles again for the next batch. Give both when training.
        """
        op = "LoDTensor.from_list"
        images = list(images)
        # NumPy packs on the host with no compilation for each new size.
        xp: ModuleType = np if concrete(*images) else jnp
        arrays = [xp.asarray(image) for image in images]
        if not arrays:
            raise ValueError(
                f"{op}: images is empty, so the channels are unknown; "
                "use LoDTensor(jnp.zeros((capacity, C)), [], [])."
            )
        if all(array.ndim == 1 for array in arrays):
            columns = [array[:, None] for array in arrays]
            return LoDSequences.from_list(columns, capacity, max_size)  # type: ignore[return-value]
        rank = arrays[0].ndim - 1
        for i, image in enumerate(arrays):
            if rank not in LAYOUTS or image.shape[rank:] != arrays[0].shape[-1:]:
                raise ValueError(
                    f"{op}: images[{i}] has shape {image.shape}; every image must be "
                    f"{LAYOUTS.get(rank) or ' or '.join(LAYOUTS.values())}, with the same channels."
                )
        sizes = list(np.array([image.shape[:-1] for image in arrays], np.int64).T)
        data = xp.concatenate([a.reshape(math.prod(a.shape[:-1]), a.shape[-1]) for a in arrays])
        if capacity is None:
            capacity = len(data)
            max_size = [size.max() for size in sizes] if max_size is None else max_size
        capacity = checks.integer(op, "capacity", capacity, minimum=0)
        check_sizes(op, sizes, capacity, size_bound(op, max_size, rank))
        return cls.from_sizes(resize_rows(data, capacity), sizes, max_size)

    def _concrete_sizes(self, op: str) -> np.ndarray:
        """`(B, rank)`."""
        check_unstacked(op, "the batch", self)
        if not concrete(*self.sizes):
            raise TypeError(
                f"{op}: the sizes are traced, so the shapes are unknown; "
                "call it outside jit, or use ragged.vmap or to_padded."
            )
        check_sizes(op, self.sizes, self.capacity, self.max_size)
        return np.stack([np.asarray(size, np.int64) for size in self.sizes], -1)

    def to_list(self) -> list[jax.Array]:
        """The images, each `(*spatial, C)`. The sizes must be concrete."""
        data = np.asarray(self.data) if concrete(self.data) else self.data
        images, start, channels = [], 0, self.channel_shape
        for size in self._concrete_sizes("LoDTensor.to_list").tolist():
            end = start + math.prod(size)
            images.append(data[start:end].reshape(*size, *channels))
            start = end
        return put_each(images)

    @classmethod
    def from_padded(
        cls,
        batch: ArrayLike,
        *sizes: Any,
        heights: SizesLike | None = None,
        widths: SizesLike | None = None,
        capacity: int | None = None,
    ) -> Self:
        """Takes the first corner of each image of a `(B, *spatial, C)` or `(B, L)` batch.

        `max_size` is `spatial`, and the capacity is all the batch's pixels unless given.

        Args:
          sizes: a `(B,)` array for each spatial axis. The capacity may follow them.
          heights, widths: the same by name.
        """
        op = "LoDTensor.from_padded"
        batch = jnp.asarray(batch)
        if len(sizes) > 1 and capacity is None and (sizes[-1] is None or np.isscalar(sizes[-1])):
            sizes, capacity = sizes[:-1], sizes[-1]
        given = size_arrays(op, [*sizes, *(size for size in (heights, widths) if size is not None)])
        count, rank = len(given[0]), len(given)
        if (batch.ndim, rank) == (2, 1):
            return LoDSequences.from_padded(batch[..., None], *given, capacity=capacity)  # type: ignore[return-value]
        if batch.ndim != rank + 2 or len(batch) != count:
            raise ValueError(
                f"{op}: batch has shape {batch.shape}; with {count} sizes along each of {rank} "
                f"axes it must be ({count}, {LAYOUTS[rank][1:]}."
            )
        bound, total = batch.shape[1:-1], math.prod(batch.shape[:-1])
        capacity = checks.integer(op, "capacity", total if capacity is None else capacity, 0)
        check_sizes(op, given, capacity, bound, f"batch.shape[1:{rank + 1}]")
        sizes = tuple(map(as_int32, given))
        data = pixels.from_padded(batch, sizes, capacity)
        fit = pixels.sizes_fit(sizes, capacity, bound)
        return cls.from_sizes(pixels.nan_unless(fit, data), sizes, bound)

    def to_padded(
        self, *size: int, height: int | None = None, width: int | None = None
    ) -> jax.Array:
        """`(B, *size, C)`, with each image in the first corner and zeros elsewhere.

        Args:
          size: an int for each spatial axis. By default `max_size`.
          height, width: the same by name.
        """
        op = "LoDTensor.to_padded"
        check_unstacked(op, "the batch", self)
        size = (*size, *(n for n in (height, width) if n is not None)) or self.max_size or ()
        names = [name.removesuffix("s") for name in NAMES[self.rank]]
        if len(size) != self.rank:
            raise TypeError(f"{op}: the size is {size}; pass the {' and the '.join(names)}.")
        bound = tuple(checks.integer(op, *pair, 0) for pair in zip(names, size, strict=True))
        check_sizes(op, self.sizes, self.capacity, bound, f"({', '.join(names)})")
        padded = pixels.to_padded(self.data, self.sizes, bound)
        padded = padded.reshape(*padded.shape[:-1], *self.channel_shape)
        return pixels.nan_unless(pixels.sizes_fit(self.sizes, self.capacity, bound), padded)

    @classmethod
    def from_paddle(cls, flat: ArrayLike, lod: Sequence[SizesLike], channels: int) -> Self:
        """Reads Paddle's layout.

        Args:
          flat: `(n,)` or `(n, 1)`, each image `(C, H, W)`.
          lod: three offset arrays of length `B + 1`: elements, heights and widths.
          channels: `C`.
        """
        op = "LoDTensor.from_paddle"
        channels = checks.integer(op, "channels", channels)
        values = np.asarray(flat) if concrete(flat) else jnp.asarray(flat)
        if values.ndim == 0 or values.shape[1:] not in ((), (1,)):
            raise ValueError(f"{op}: flat has shape {values.shape}; it must be (n,) or (n, 1).")
        levels = [size_array(op, "lod", level) for level in lod]
        if len(levels) != 3 or any(
            not len(level) or len(level) != len(levels[0]) or level[0] != 0 for level in levels
        ):
            raise ValueError(
                f"{op}: lod={lod!r} must be three offset arrays of one length that start at 0: "
                "elements, heights and widths."
            )
        starts = np.asarray(levels[0], np.int64)
        heights, widths = np.diff(np.stack(levels[1:]).astype(np.int64))
        check_sizes(op, (heights, widths), checks.MAX_EXTENT, None)
        needed = np.cumsum([0, *(heights * widths * channels)])
        if np.any(starts != needed) or starts[-1] != len(values):
            raise ValueError(
                f"{op}: lod[0]={starts.tolist()} and flat has {len(values)} elements, but the "
                f"sizes with channels={channels} need offsets {needed.tolist()}."
            )
        if not len(heights):
            return cls(values.reshape(0, channels), heights, widths, (0, 0))
        return cls.from_list(
            [
                values[start:end].reshape(channels, height, width).transpose(1, 2, 0)
                for start, end, height, width in zip(
                    starts[:-1], starts[1:], heights, widths, strict=True
                )
            ]
        )

    def to_paddle(self) -> tuple[jax.Array, list[list[int]]]:
        """Paddle's flat `(n,)` layout and its three offset lists. See `from_paddle`."""
        op = "LoDTensor.to_paddle"
        if self.rank != 2:
            raise ValueError(f"{op}: the images are {LAYOUTS[self.rank]}; Paddle's have 2 axes.")
        sizes = self._concrete_sizes(op)
        areas = sizes.prod(axis=1)
        xp: ModuleType = np if concrete(self.data) else jnp
        *images, spare = xp.split(xp.asarray(self.data), np.cumsum(areas))
        flat = xp.concatenate([image.T.reshape(-1) for image in (*images, spare[:0])])
        lod = [np.cumsum([0, *level]).tolist() for level in (areas * self.channels, *sizes.T)]
        return jnp.asarray(flat), lod

    def __repr__(self) -> str:
        leaves = {name: getattr(self, name) for name in ("data", *NAMES[self.rank])}
        if [getattr(leaf, "ndim", None) for leaf in leaves.values()] != [2] + [1] * self.rank:
            fields = [f"{name}={leaf!r}" for name, leaf in leaves.items()]
            return f"LoDTensor({', '.join(fields)}, max_size={self.max_size})"
        images = f"{self.batch_size} images"
        if all(map(_holds_sizes, self.sizes)):
            sizes = list(zip(*(size.tolist() for size in self.sizes), strict=False))
            shown = ["x".join(map(str, size)) for size in sizes[:6]] + ["..."] * (len(sizes) > 6)
            images += f" [{', '.join(shown)}], {sum(map(math.prod, sizes))} pixels"
        return (
            f"LoDTensor({images}, capacity={self.capacity}, channels={self.channels}, "
            f"dtype={self.dtype}, max_size={self.max_size})"
        )


@jax.tree_util.register_pytree_with_keys_class
class LoDSequences(LoDTensor):
    """A `LoDTensor` whose samples are `(L,)`, as token ids are. Its data is `(capacity, 1)`."""

    __slots__ = ()


def _holds_sizes(leaf: object) -> bool:
    if not isinstance(leaf, jax.Array | np.ndarray):
        return False
    return concrete(leaf) and jnp.issubdtype(leaf.dtype, jnp.integer)
