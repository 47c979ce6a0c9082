"""Shardings in types: explicit meshes, and the axes over which values vary in `shard_map`.

A primitive's operands and results agree on how the ensemble is sharded, and those with a batch
agree on that too. They are whole along the other axes, and all vary over the same manual axes.
A cotangent then has its operand's type, and the casts' own transposes sum across devices.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence, Set
from typing import Any

import jax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jaxops._framework.declaration import BATCH, Declaration, Role
from jaxops._jax.core import AbstractValue, ShapedArray, of_arrays

MeshAxes = tuple[Hashable, ...]


def mesh_axes(aval: ShapedArray) -> list[MeshAxes]:
    """For each array axis, the explicit mesh axes that it is split over."""
    return [
        () if entry is None else entry if isinstance(entry, tuple) else (entry,)
        for entry in aval.sharding.spec.partitions
    ]


def mesh_of(avals: Sequence[ShapedArray]) -> AbstractMesh:
    meshes = (aval.sharding.mesh for aval in avals if not aval.sharding.mesh.empty)
    return next(meshes, jax.sharding.get_abstract_mesh())


def sharding_over(mesh: AbstractMesh, axes: Sequence[MeshAxes]) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(*(names or None for names in axes)))


def _leading_axes(
    declaration: Declaration, avals: Sequence[ShapedArray], params: Mapping[str, Any]
) -> list[MeshAxes]:
    """Each independent axis follows the first operand that splits it."""
    roles = declaration.roles_for(params)[0]
    agreed: list[MeshAxes] = []
    for axis in range(declaration.independent_axes(avals[0].ndim, params)):
        offers = (
            mesh_axes(aval)[axis]
            for aval, role in zip(avals, roles, strict=True)
            if axis == 0 or role is BATCH
        )
        taken = set().union(*agreed)
        agreed.append(next((names for names in offers if names and taken.isdisjoint(names)), ()))
    return agreed


def _for_role(leading: Sequence[MeshAxes], role: Role, ndim: int) -> list[MeshAxes]:
    kept = list(leading if role is BATCH else leading[:1])
    return kept + [()] * (ndim - len(kept))


def vary(array: jax.Array, axes: Set[Hashable]) -> jax.Array:
    missing = tuple(sorted(axes - jax.typeof(array).manual_axis_type.varying, key=str))
    return jax.lax.pcast(array, missing, to="varying") if missing else array


def align(
    declaration: Declaration, operands: Sequence[jax.Array], params: Mapping[str, Any]
) -> Sequence[jax.Array]:
    """Reshards and casts the operands until they agree."""
    avals = [jax.typeof(operand) for operand in operands]
    mesh = mesh_of(avals)
    if mesh.empty:
        return operands
    leading = _leading_axes(declaration, avals, params)
    varying = set().union(*(aval.manual_axis_type.varying for aval in avals))
    aligned = []
    for operand, aval, role in zip(operands, avals, declaration.roles_for(params)[0], strict=True):
        wanted, spec = _for_role(leading, role, aval.ndim), aval.sharding.spec
        if mesh_axes(aval) != wanted or spec.reduced or spec.unreduced:
            operand = jax.sharding.reshard(operand, sharding_over(mesh, wanted))
        aligned.append(vary(operand, varying))
    return aligned


def for_samples_of(
    x: jax.Array, shared: jax.Array, ndim: int
) -> tuple[jax.Array, NamedSharding | None]:
    """Readies `shared` for a broadcast along `x`'s batch. Also gives the sharding for that."""
    aval = jax.typeof(x)
    batch = mesh_axes(aval)[:1]
    split = any(batch) and not any(mesh_axes(jax.typeof(shared)))
    sharding = sharding_over(aval.sharding.mesh, batch + [()] * (ndim - 1)) if split else None
    return vary(shared, aval.manual_axis_type.varying), sharding


def result_types(
    declaration: Declaration, avals: Sequence[ShapedArray], params: Mapping[str, Any]
) -> list[ShapedArray]:
    """From the types of aligned operands."""
    mesh, leading = mesh_of(avals), _leading_axes(declaration, avals, params)
    types = []
    for result, role in zip(
        declaration.results(*avals, **params), declaration.roles_for(params)[1], strict=True
    ):
        if isinstance(result, jax.ShapeDtypeStruct):
            shape, dtype = result.shape, result.dtype
        else:
            shape, dtype = result, avals[0].dtype
        sharding = sharding_over(mesh, _for_role(leading, role, len(shape)))
        types.append(
            ShapedArray(shape, dtype, sharding=sharding, manual_axis_type=avals[0].manual_axis_type)
        )
    return types


def automatically(
    function: Callable[..., list[jax.Array]], results: Sequence[AbstractValue]
) -> Callable[..., list[jax.Array]]:
    """`function` with XLA choosing the shardings inside it. It gives a list like `results`."""
    types = of_arrays(results)
    mesh = mesh_of(types)
    if not mesh.explicit_axes:
        return function
    # An array that was made outside the mesh has none in its type.
    shardings = [sharding_over(mesh, ()) if r.sharding.mesh.empty else r.sharding for r in types]
    return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=shardings)


def sharded_like(value: jax.Array, model: jax.Array) -> jax.Array:
    """`value` with the explicit sharding of `model`, which has its rank."""
    wanted = jax.typeof(model)
    if mesh_axes(jax.typeof(value)) == mesh_axes(wanted):
        return value
    return jax.sharding.reshard(value, wanted.sharding)
