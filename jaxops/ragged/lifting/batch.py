"""A lifted batch's run-time sizes, and the values that are laid out by them."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxops._core import pixels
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
    """One of the traced function's arrays, for all samples.

    Attributes:
      data: if it `varies`, `(rows, *pixel_shape(shape))`, with a row for each pixel of each sample, or for
        each sample if the shape has no symbolic size. Otherwise the array that all samples share.
      shape: as one sample has it.
    """

    data: Any
    shape: Shape = dataclasses.field(metadata=_STATIC)
    varies: bool = dataclasses.field(default=True, metadata=_STATIC)

    @classmethod
    def shared(cls, array: Any) -> Self:
        return cls(array, jnp.shape(array), False)

    @property
    def type(self) -> ShapedArray:
        return with_shape(jax.typeof(self.data), self.shape)

    @property
    def dtype(self) -> Any:
        return jax.typeof(self.data).dtype


@dataclasses.dataclass(frozen=True)
class Grid:
    """The rows of the values that have one tuple of symbolic sizes."""

    sizes: tuple[jax.Array, ...]
    bounds: Bounds
    present: jax.Array

    @functools.cached_property
    def real(self) -> jax.Array:
        return pixels.real_rows(self.sizes, self.bounds.capacity) if self.sizes else self.present

    @functools.cached_property
    def areas(self) -> jax.Array:
        """`(1, B)`. Sums and spreads that share this very array can share a loop."""
        return pixels.areas(self.sizes)[None]

    @functools.cached_property
    def pixels(self) -> pixels.Pixels:
        if self.sizes:
            return pixels.locate(self.sizes, self.bounds.capacity)
        return pixels.Pixels(jnp.arange(len(self.present), dtype=jnp.int32), (), self.present)

    @functools.cached_property
    def starts(self) -> jax.Array:
        return pixels.offsets(self.sizes) if self.sizes else self.pixels.image


def by_row(values: jax.Array, rank: int) -> jax.Array:
    """`(rows,)`, so that it broadcasts against the data of a value of this rank."""
    return jnp.expand_dims(values, range(1, rank + 1))


def zero_unless(real: jax.Array, data: jax.Array) -> jax.Array:
    real = jnp.broadcast_to(by_row(real, data.ndim - 1), data.shape)
    return jax.lax.select(real, data, jnp.zeros_like(data))


@jax.custom_jvp
def _with_real_gradient(data: jax.Array, real: jax.Array) -> jax.Array:
    return data


_with_real_gradient.defjvps(lambda tangent, _, __, real: zero_unless(real, tangent), None)


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass
class Batch:
    """Empty samples have no rows. Where each sample has an entry, they hold a copy of a present
    sample's, which keeps NaN out of the gradients. Spare rows may hold anything.

    Attributes:
      sides: `(B,)` for each symbol.
      present: `(B,)`, False for the empty samples.
      in_rule: whether a custom derivative is being lifted. JAX transposes what that computes.
    """

    capacities: Capacities
    sides: dict[str, jax.Array]
    present: jax.Array
    in_rule: bool = False
    _grids: dict[Shape, Grid] = dataclasses.field(default_factory=dict)

    def tree_flatten(self) -> tuple[Any, Any]:
        return (self.sides, self.present), (self.capacities, self.in_rule)

    @classmethod
    def tree_unflatten(cls, static: Any, arrays: Any) -> Self:
        return cls(static[0], arrays[0], arrays[1], static[1])

    def inner(self, in_rule: bool = False) -> "Batch":
        """For a function that JAX traces on its own, whose arrays must not be kept here."""
        return Batch(self.capacities, self.sides, self.present, self.in_rule or in_rule)

    def size(self, size: Size) -> jax.Array:
        """`(B,)`."""
        value = symbols.evaluate(size, self.sides, jnp)
        return jnp.broadcast_to(jnp.asarray(value, jnp.int32), self.present.shape)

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
        """For data that may not be right yet at the empty samples."""
        if not symbols.spatial_axes(shape) and self.capacities.count:
            data = data[self._nonempty_indices]
        return Value(data, shape)

    def at_rows(self, size: Size, shape: Shape) -> jax.Array | int:
        """A size, to broadcast against the data of a value of `shape`."""
        if not symbols.is_symbolic(size):
            return size
        return by_row(pixels.of_image(self.size(size), self.grid(shape).pixels.image), len(shape))

    def position(self, shape: Shape, axis: int) -> jax.Array:
        """The index along an axis, to broadcast against the data of a value of `shape`."""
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
        """A shared array. Its gradient leaves out the spare rows, where zero may meet NaN."""
        grid = self.grid(shape)
        data = jax.lax.broadcast(array, (grid.bounds.capacity,))
        is_constant = not isinstance(array, Tracer)
        if is_constant or not grid.sizes or not jnp.issubdtype(data.dtype, jnp.inexact):
            return data
        return (
            zero_unless(grid.real, data) if self.in_rule else _with_real_gradient(data, grid.real)
        )
