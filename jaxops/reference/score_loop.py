"""The twin of a score loop. It stores every score."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxops._core import pixels
from jaxops._core.programs import ScoreLoop, Strided
from jaxops.reference.fused_loop import run_program


def _read(array: jax.Array, layout: Strided, loop: ScoreLoop) -> jax.Array:
    """`(*batch, rows, columns, width)`, with 1 where it is repeated."""
    sizes, strides = zip(*loop.axes_of(layout), strict=True)
    index = sum(i * stride for i, stride in zip(jnp.indices(sizes), strides, strict=True))
    return array.ravel()[layout.offset + index].astype(jnp.float32)


def _written(values: jax.Array, layout: Strided, loop: ScoreLoop) -> jax.Array:
    strides = [stride for _, stride in loop.axes_of(layout)]
    values = values.sum([axis for axis, stride in enumerate(strides) if not stride], keepdims=True)
    return values.transpose(sorted(range(len(strides)), key=lambda axis: -strides[axis])).ravel()


def _forward(operands: Sequence[jax.Array], loop: ScoreLoop, real: Any) -> list[jax.Array]:
    arrays = [_read(a, layout, loop) for a, layout in zip(operands, loop.operands, strict=True)]
    paired, first_factor = 2 * loop.products, len(arrays) - sum(map(bool, loop.multiplies))
    inputs = [
        jnp.einsum("...rxd,...xcd->...rc", *arrays[i : i + 2], precision="highest")
        for i in range(0, paired, 2)
    ]
    inputs += [array[..., 0] for array in arrays[paired:first_factor]]
    (rows, columns), factors = loop.size[-2:], iter(arrays[first_factor:])
    kept = [
        (rows, columns if multiplies or result.strides[-1] else 1)
        for result, multiplies in zip(loop.results, loop.multiplies, strict=True)
    ]

    def result(output: jax.Array, layout: Strided, multiplies: int) -> jax.Array:
        if not multiplies:
            return _written(output[..., None], layout, loop)
        subscripts = "...rc,...rxd->...xcd" if layout.strides[-1] else "...rc,...xcd->...rxd"
        is_used = jnp.broadcast_to(real, loop.size).any(
            -1 if layout.strides[-1] else -2, keepdims=True
        )
        factor = jnp.where(is_used[..., None], next(factors), 0)
        sums = jnp.einsum(subscripts, output, factor, precision="highest")
        return _written(sums, layout, loop)

    outputs = run_program(loop.program, inputs, loop.size, kept, real)
    results = map(result, outputs, loop.results, loop.multiplies)
    return [y.astype(dtype) for y, dtype in zip(results, loop.result_types, strict=True)]


def forward(*operands: jax.Array, loop: ScoreLoop) -> list[jax.Array]:
    if loop.samples is None:
        return _forward(operands, loop, True)
    *arrays, rows, columns = map(jnp.ravel, operands)
    *batch, row, column = jnp.indices(loop.size, sparse=True)
    sample = sum(i * stride for i, stride in zip(batch, loop.samples, strict=True))
    sides = {1: (rows, loop.size[-2]), 2: (columns, loop.size[-1])}

    def padded(array: jax.Array, layout: Strided) -> jax.Array:
        lengths, extent = sides[layout.packing]
        return pixels.to_padded(array.reshape(-1, layout.pitch), [lengths], [extent])

    def packed(array: jax.Array, layout: Strided) -> jax.Array:
        lengths, extent = sides[layout.packing]
        whole = array.reshape(-1, extent, layout.pitch)
        return pixels.from_padded(whole, [lengths], layout.capacity).ravel()

    arrays = [padded(a, s) if s.packing else a for a, s in zip(arrays, loop.operands, strict=True)]
    results = _forward(arrays, loop, (row < rows[sample]) & (column < columns[sample]))
    return [packed(a, s) if s.packing else a for a, s in zip(results, loop.results, strict=True)]
