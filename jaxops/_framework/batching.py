"""The `vmap` rule of all primitives: the mapped axis joins the batch, or else the ensemble axis."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxops._framework import placement
from jaxops._framework.declaration import BATCH, WHOLE, Declaration
from jaxops._framework.placement import MeshAxes, mesh_axes
from jaxops._jax.core import Primitive, batching


def _reshape(array: jax.Array, shape: Sequence[int], split: Sequence[MeshAxes]) -> jax.Array:
    """With the explicit sharding `split`, which JAX cannot always infer."""
    aval = jax.typeof(array)
    if not any(mesh_axes(aval)) and not any(split):
        return array.reshape(shape)
    sharding = placement.sharding_over(aval.sharding.mesh, split)
    return jax.lax.reshape(array, shape, out_sharding=sharding)


def _fold(operand: jax.Array, mapped: int | None, size: int, axis: int) -> jax.Array:
    """Merges the mapped axis into `axis`, as its major part."""
    moved = jnp.moveaxis(batching.bdim_at_front(operand, mapped, size), 0, axis)
    shape, split = list(moved.shape), mesh_axes(jax.typeof(moved))
    shape[axis : axis + 2] = [size * shape[axis + 1]]
    split[axis : axis + 2] = [split[axis] + split[axis + 1]]
    return _reshape(moved, shape, split)


def _unfold(result: jax.Array, axis: int, sizes: Sequence[int], major: MeshAxes) -> jax.Array:
    """Undoes `_fold`. The mapped axis was split over the mesh axes `major`."""
    shape, split = list(result.shape), mesh_axes(jax.typeof(result))
    shape[axis : axis + 1] = sizes
    split[axis : axis + 1] = [major, tuple(name for name in split[axis] if name not in major)]
    return _reshape(result, shape, split)


def _batch(
    primitive: Primitive,
    declaration: Declaration,
    operands: Sequence[jax.Array],
    mapped: Sequence[int | None],
    *,
    implementation: str | None,
    **params: Any,
) -> tuple[list[jax.Array], list[int]]:
    operand_roles, result_roles = declaration.roles_for(params)
    described = list(zip(operands, mapped, operand_roles, strict=True))
    first, dim = next((a, dim) for a, dim, _ in described if dim is not None)
    shape, split = list(first.shape), mesh_axes(jax.typeof(first))
    size, major = shape.pop(dim), split.pop(dim)
    into_batch = (
        WHOLE not in result_roles
        and all(dim is None for _, dim, role in described if role is WHOLE)
        and not split[1]  # merging into a sharded batch would move samples between devices
    )
    axis = 1 if into_batch else 0
    folded = [
        _fold(a, dim, size, axis) if role is BATCH or not into_batch else a
        for a, dim, role in described
    ]
    results = primitive.bind(*folded, implementation=implementation, **params)
    return [_unfold(r, axis, (size, shape[axis]), major) for r in results], [axis] * len(results)


def register(primitive: Primitive, declaration: Declaration) -> None:
    batching.primitive_batchers[primitive] = functools.partial(_batch, primitive, declaration)
