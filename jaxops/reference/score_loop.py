"""The twin of a score loop. It stores every score."""

import jax
import jax.numpy as jnp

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


def forward(*operands: jax.Array, loop: ScoreLoop) -> list[jax.Array]:
    arrays = [_read(a, layout, loop) for a, layout in zip(operands, loop.operands, strict=True)]
    paired, first_factor = 2 * loop.products, len(arrays) - sum(loop.multiplies)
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

    def result(output: jax.Array, layout: Strided, multiplies: bool) -> jax.Array:
        if not multiplies:
            return _written(output[..., None], layout, loop)
        subscripts = "...rc,...rxd->...xcd" if layout.strides[-1] else "...rc,...xcd->...rxd"
        sums = jnp.einsum(subscripts, output, next(factors), precision="highest")
        return _written(sums, layout, loop)

    outputs = run_program(loop.program, inputs, loop.size, kept)
    return list(map(result, outputs, loop.results, loop.multiplies))
