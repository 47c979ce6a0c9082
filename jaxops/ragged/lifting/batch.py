"""How a lifted function's arrays are stored for a whole batch, and the samples' run-time sizes."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxops._core import formulas, pixels
from jaxops._core.parameters import Bounds
from jaxops._jax.core import ShapedArray, Tracer
from jaxops.ragged.lifting import symbols
from jaxops.ragged.lifting.capacities import Capacities
from jaxops.ragged.lifting.symbols import Shape, Size

_STATIC = {"static": True}


def with_shape(like: ShapedArray, shape: Shape) -> ShapedArray:
    """One sample's type. It keeps the axes of a `shard_map` over which the array varies."""
    whole = like.sharding.update(spec=jax.P())
    return like.update(shape=shape, sharding=whole)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Value:
    """One of the traced function's arrays, for all samples at once. Lifting rules take and give it.

    Attributes:
      data: if it `varies`, `(rows, *pixel_shape(shape))`. There is a row for each pixel of each
        sample, or one for each sample if the shape has no symbolic size. So a shape of `(h, w, 3)`
        has data of `(capacity, 1, 1, 3)`, and `(3,)` has `(B, 3)`.
      shape: its shape in one sample, where a size may be symbolic.
      varies: whether it differs between samples. If not, `data` is the array that they share.
      is_padded: whether `data` is instead `(B, *extents)`, with each sample in the first corner of
        an array of the largest size. If that does not vary, it has no B. See `padded.py`.
    """

    data: Any
    shape: Shape = dataclasses.field(metadata=_STATIC)
    varies: bool = dataclasses.field(default=True, metadata=_STATIC)
    is_padded: bool = dataclasses.field(default=False, metadata=_STATIC)
    has_zero_padding: bool = dataclasses.field(default=False, metadata=_STATIC)

    @classmethod
    def shared(cls, array: Any) -> Self:
        """An array that is the same for all samples, such as a weight."""
        return cls(array, jnp.shape(array), False)

    @property
    def type(self) -> ShapedArray:
        return with_shape(jax.typeof(self.data), self.shape)

    @property
    def dtype(self) -> Any:
        return jax.typeof(self.data).dtype


@dataclasses.dataclass(frozen=True)
class Grid:
    """Which sample and pixel each row belongs to, for all values of the same symbolic sizes."""

    sizes: tuple[jax.Array, ...]
    bounds: Bounds
    present: jax.Array

    @functools.cached_property
    def real(self) -> jax.Array:
        """`(rows,)`, False for the spare rows."""
        return pixels.real_rows(self.sizes, self.bounds.capacity) if self.sizes else self.present

    @functools.cached_property
    def areas(self) -> jax.Array:
        """Pixels in each sample, `(1, B)`. Ops can be fused only if they share this very array."""
        return pixels.areas(self.sizes)[None]

    @functools.cached_property
    def pixels(self) -> pixels.Pixels:
        if self.sizes:
            return pixels.locate(self.sizes, self.bounds.capacity)
        return pixels.Pixels(jnp.arange(len(self.present), dtype=jnp.int32), (), self.present)

    @functools.cached_property
    def starts(self) -> jax.Array:
        """Each sample's first row, `(B,)`."""
        return pixels.offsets(self.sizes) if self.sizes else self.pixels.image


def by_row(values: jax.Array, rank: int) -> jax.Array:
    """Reshapes `(rows,)` to broadcast against the data of a value of this rank."""
    return jnp.expand_dims(values, range(1, rank + 1))


def _masked(kept: jax.Array, data: jax.Array) -> jax.Array:
    return jax.lax.select(jnp.broadcast_to(kept, data.shape), data, jnp.zeros_like(data))


def zero_unless(real: jax.Array, data: jax.Array) -> jax.Array:
    return _masked(by_row(real, data.ndim - 1), data)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _with_masked_gradient(mask: Any, how: Any, data: jax.Array) -> jax.Array:
    return data


@_with_masked_gradient.defjvp
def _(mask: Any, operands: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return _with_masked_gradient(mask, *operands), mask(operands[0], tangents[1])


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass
class Batch:
    """The run-time sizes of the B samples, from which a rule computes indices.

    `position(shape, axis)` gives each row's coordinate, and `at_rows(size, shape)` the value of a
    symbolic size in each row's sample. Both broadcast against the data of a `Value` of that shape.

    The spare rows, after the last sample's pixels, may hold anything. An empty sample has no
    pixels. In a value with a row for each sample, its row is a copy of a present sample's, which
    keeps NaN out of the gradients.

    Attributes:
      capacities: what is known before the batch runs, such as the number of samples.
      sides: for each symbol, its value in each sample, `(B,)`.
      present: `(B,)`, False for the empty samples.
      in_rule: whether a custom derivative is being lifted. JAX transposes what that computes.
    """

    capacities: Capacities
    sides: dict[str, jax.Array]
    present: jax.Array
    in_rule: bool = False
    _grids: dict[Shape, Grid] = dataclasses.field(default_factory=dict)
    _lengths: dict[Size, jax.Array] = dataclasses.field(default_factory=dict)

    def tree_flatten(self) -> tuple[Any, Any]:
        return (self.sides, self.present), (self.capacities, self.in_rule)

    @classmethod
    def tree_unflatten(cls, static: Any, arrays: Any) -> Self:
        return cls(static[0], arrays[0], arrays[1], static[1])

    def inner(self, in_rule: bool = False) -> "Batch":
        """A copy for a function that JAX traces separately, whose tracers must not stay here."""
        return Batch(self.capacities, self.sides, self.present, self.in_rule or in_rule)

    def size(self, size: Size) -> jax.Array:
        """The value of a size in each sample, `(B,)`."""
        value = formulas.evaluate(size, self.sides, jnp)
        return jnp.broadcast_to(jnp.asarray(value, jnp.int32), self.present.shape)

    def lengths(self, size: Size) -> jax.Array:
        """As `size`, but `(1, B)`, and 0 in the empty samples."""
        if size not in self._lengths:
            self._lengths[size] = jnp.where(self.present, self.size(size), 0)[None]
        return self._lengths[size]

    def grid(self, shape: Shape) -> Grid:
        key = self.capacities.representative(symbols.spatial_sizes(shape))
        if key not in self._grids:
            sizes = tuple(jnp.where(self.present, self.size(n), 0) for n in key)
            self._grids[key] = Grid(sizes, self.capacities.bounds_of(key), self.present)
        return self._grids[key]

    @functools.cached_property
    def _nonempty_indices(self) -> jax.Array:
        return jnp.where(self.present, jnp.arange(self.capacities.count), jnp.argmax(self.present))

    def value(self, data: jax.Array, shape: Shape) -> Value:
        """Makes a `Value`. If it has a row for each sample, fills in those of the empty samples."""
        if not symbols.spatial_axes(shape) and self.capacities.count:
            data = data[self._nonempty_indices]
        return Value(data, shape)

    def at_rows(self, size: Size, shape: Shape) -> jax.Array | int:
        """A size's value in each row's sample, to broadcast against the data of a `shape` value."""
        if not symbols.is_symbolic(size):
            return size
        return by_row(pixels.of_image(self.size(size), self.grid(shape).pixels.image), len(shape))

    def position(self, shape: Shape, axis: int) -> jax.Array:
        """Each element's index along an axis, to broadcast against the data of a `shape` value."""
        if not symbols.is_symbolic(shape[axis]):
            others = [i for i in range(len(shape) + 1) if i != axis + 1]
            return jnp.expand_dims(jnp.arange(shape[axis], dtype=jnp.int32), others)
        coordinates = self.grid(shape).pixels.coordinates
        return by_row(coordinates[symbols.spatial_axes(shape).index(axis)], len(shape))

    def flat_index(self, shape: Shape, axes: Iterable[int]) -> jax.Array:
        """Like `position`, but the row-major index over several axes."""
        index = jnp.zeros((), jnp.int32)
        for axis in axes:
            index = index * self.at_rows(shape[axis], shape) + self.position(shape, axis)
        return index

    def at_every_row(self, array: Any, shape: Shape) -> jax.Array:
        """Repeats a shared array for each row. Its gradient skips any NaN in the spare rows."""
        grid = self.grid(shape)
        data = jax.lax.broadcast(array, (grid.bounds.capacity,))
        if not isinstance(array, Tracer) or not grid.sizes:
            return data
        return self.masking_gradient(grid.real, data, zero_unless)

    def masking_gradient(self, how: Any, data: Any, mask: Any = _masked) -> jax.Array:
        """`data`, with `mask(how, gradient)` for its gradient. By default it is kept where `how`.

        That keeps out a NaN from values that count for nothing. Those may become 0.
        """
        if not isinstance(data, Tracer) or not jnp.issubdtype(data.dtype, jnp.inexact):
            return data
        return mask(how, data) if self.in_rule else _with_masked_gradient(mask, how, data)
