"""Converts between a `Value` and a LoDTensor, so that rules can call the ragged ops."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._core import checks
from jaxops._graph.rewriting import require
from jaxops.lod import LoDTensor, unchecked
from jaxops.ragged.lifting import symbols
from jaxops.ragged.lifting.batch import Batch, Value
from jaxops.ragged.lifting.symbols import Shape


class LoDView:
    """A view of the values of `shape`, in which some fixed axes count as space too.

    Attributes:
      axes: those of the images. The symbolic ones come first, so that no pixel has to move.
    """

    def __init__(self, batch: Batch, shape: Shape, fixed: Sequence[int]) -> None:
        self.shape, self.axes = shape, [*symbols.spatial_axes(shape), *fixed]
        require(len(self.axes) <= 3, f"it spans {len(self.axes)} axes, and the kernels take 1 to 3")
        grid, extents = batch.grid(shape), [shape[axis] for axis in fixed]
        # A value with no ragged axis has a row for every sample, the empty ones too.
        has_rows = batch.present if grid.sizes else jnp.ones_like(batch.present)
        self.sizes = (*grid.sizes, *(jnp.where(has_rows, np.int32(n), 0) for n in extents))
        self._rows, self.capacity = grid.bounds.capacity, grid.bounds.capacity * math.prod(extents)
        bound = grid.bounds.max_size if grid.sizes else ()
        self.max_size = None if bound is None else (*bound, *extents)
        self._order = [*self.axes, *(a for a in range(len(shape)) if a not in self.axes)]

    def of(self, x: Value) -> LoDTensor:
        require(
            x.dtype in checks.FLOAT_TYPES,
            f"no ragged kernel takes {x.dtype}; convert it to a float",
        )
        channels = math.prod(self.shape[axis] for axis in self._order[len(self.axes) :])
        data = x.data.transpose(0, *(axis + 1 for axis in self._order))
        return unchecked(data.reshape(self.capacity, channels), self.sizes, self.max_size)

    def value(self, data: jax.Array) -> Value:
        data = data.reshape(
            self._rows, *(symbols.pixel_shape(self.shape)[axis] for axis in self._order)
        )
        return Value(data.transpose(0, *(np.argsort(self._order) + 1)), self.shape)
