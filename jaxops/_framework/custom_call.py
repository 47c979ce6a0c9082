"""The FFI call, in a form that XLA's partitioner splits across devices.

The partitioner cuts the leading axes of every operand alike, so a kernel that the samples share
would be cut too. On several devices the batch therefore becomes `(E, D, N/D)`, shared operands
are repeated along D, and results that sum over samples are summed along D afterwards.
"""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._framework import placement
from jaxops._framework.declaration import BATCH, WHOLE, Declaration, Role
from jaxops._jax.core import Primitive, Shaped, ShapedArray, ir, mlir, of_arrays

# Exported functions store the attributes. Raise this when their meaning changes, and keep
# the handlers reading every earlier version.
ATTRIBUTES_VERSION = 2
Attribute = str | np.ndarray | np.generic


def ffi_attributes(declaration: Declaration, params: Mapping[str, Any]) -> dict[str, Attribute]:
    """The attributes in the four kinds that handlers decode."""

    def encode(value: str | float | Sequence[int]) -> Attribute:
        if isinstance(value, str):
            return value
        if isinstance(value, Sequence):
            return np.array(value, np.int64)
        return np.float64(value) if isinstance(value, float) else np.int64(value)

    assert declaration.attributes is not None
    attributes = {"version": ATTRIBUTES_VERSION, **declaration.attributes(**params)}
    return {name: encode(value) for name, value in attributes.items()}


def _sharding_rule(operands: Sequence[Shaped], results: Sequence[Shaped], shared: int) -> str:
    """Shardy's rule for arrays that share their first axes and are whole along the others."""
    names = itertools.chain("ijklmnopqrstuvwxyz", (f"z_{n}" for n in itertools.count(1)))
    sizes: dict[str, int] = {}

    def factors(shape: Sequence[int]) -> list[str]:
        fresh = dict(zip(itertools.islice(names, len(shape)), shape, strict=True))
        sizes.update(fresh)
        return list(fresh)

    common = factors(operands[0].shape[:shared])
    before, after = (
        ", ".join(f"[{', '.join(common + factors(aval.shape[shared:]))}]" for aval in avals)
        for avals in (operands, results)
    )
    listed = ", ".join(f"{name}={size}" for name, size in sizes.items())
    whole = ", ".join(list(sizes)[shared:])
    replicated = f" need_replication={{{whole}}}" if whole else ""
    return f"#sdy.op_sharding_rule<({before})->({after}) {{{listed}}}{replicated}, custom>"


def is_static(aval: Shaped) -> bool:
    return all(isinstance(size, int) and size > 0 for size in aval.shape)


def _lower(
    ctx: mlir.LoweringRuleContext,
    *operands: ir.Value,
    target: str,
    shared: int,
    aliases: Sequence[tuple[int, int]],
    attributes: Callable[[], dict[str, Attribute]],
    **_: object,
) -> Sequence[ir.Value | Sequence[ir.Value]]:
    partitioning = {}
    before, after = of_arrays(ctx.avals_in), of_arrays(ctx.avals_out)
    if shared and all(map(is_static, (*before, *after))):
        # Shardy propagates by the rule and XLA cuts by the count. Without either, it gathers.
        count: dict[str, Any] = {"num_batch_dims": ir.StringAttr.get(str(shared))}
        rule = _sharding_rule(before, after, shared)
        partitioning = {
            "mhlo.frontend_attributes": ir.DictAttr.get(count),
            "sdy.sharding_rule": ir.Attribute.parse(rule),
        }
    lowering = jax.ffi.ffi_lowering(
        target,
        operand_output_aliases=dict(aliases),
        extra_attributes=partitioning,
    )
    return lowering(ctx, *operands, **attributes())


def _result_types(
    *operands: ShapedArray, results: Sequence[tuple[tuple[int, ...], np.dtype]], **_: object
) -> list[ShapedArray]:
    first = operands[0]
    whole = placement.sharding_over(first.sharding.mesh, ())
    return [
        ShapedArray(shape, dtype, sharding=whole, manual_axis_type=first.manual_axis_type)
        for shape, dtype in results
    ]


@functools.cache
def _call_primitive(target: str) -> Primitive:
    """`jax.ffi.ffi_call` cannot carry a sharding rule. Only lowering rules bind these.

    There is one for each target, since JAX's profiler shows a call by its primitive's name.
    """
    primitive = Primitive(target)
    primitive.multiple_results = True
    primitive.def_abstract_eval(_result_types)
    mlir.register_lowering(primitive, functools.partial(_lower, target=target))
    return primitive


def count_devices(module_context: mlir.ModuleContext) -> int:
    """The devices among which XLA partitions the code being lowered."""
    context: Any = module_context.axis_context  # its classes are private
    if not hasattr(context, "mesh"):
        return getattr(context, "num_devices", 1)
    return math.prod(n for name, n in context.mesh.shape.items() if name not in context.manual_axes)


def count_parts(batch: ShapedArray, devices: int) -> int:
    """D: the most equal parts into which the devices may have cut `batch`."""
    mesh = batch.sharding.mesh
    elsewhere = set(mesh.explicit_axes) - set(placement.mesh_axes(batch)[1])
    devices //= math.prod(mesh.shape[name] for name in elsewhere)
    return math.gcd(devices, batch.shape[1]) if is_static(batch) else 1


def run(
    declaration: Declaration,
    params: Mapping[str, Any],
    operands: Sequence[jax.Array],
    results: Sequence[Shaped],
    *,
    types: Sequence[ShapedArray],
    devices: int,
) -> list[jax.Array]:
    """Calls the target. `types` are the primitive's operands', with their explicit shardings."""
    operand_roles, result_roles = declaration.roles_for(params)
    roles = {*operand_roles, *result_roles}

    def call(
        arrays: Sequence[jax.Array], shapes: Sequence[tuple[int, ...]], shared: int
    ) -> list[jax.Array]:
        return _call_primitive(declaration.target).bind(
            *arrays,
            results=tuple(zip(shapes, (result.dtype for result in results), strict=True)),
            shared=shared if devices > 1 else 0,
            aliases=tuple(declaration.aliases(**params).items()),
            attributes=functools.partial(ffi_attributes, declaration, params),
        )

    shapes = [result.shape for result in results]
    if WHOLE not in roles:
        shared = declaration.independent_axes(operands[0].ndim, params)
        if shared < operands[0].ndim or devices == 1:
            return call(operands, shapes, shared)
        # XLA gathers unless some axis is left whole.
        padded = call([a[..., None] for a in operands], [(*s, 1) for s in shapes], shared)
        return [y[..., 0] for y in padded]
    parts = count_parts(types[operand_roles.index(BATCH)], devices) if BATCH in roles else 1
    if parts == 1:
        return call(operands, shapes, 1)

    def cut(shape: Sequence[int], role: Role) -> tuple[int, ...]:
        rest = (shape[1] // parts, *shape[2:]) if role is BATCH else shape[1:]
        return (shape[0], parts, *rest)

    spread = [
        a.reshape(cut(a.shape, role))
        if role is BATCH
        else jnp.broadcast_to(a[:, None], cut(a.shape, role))
        for a, role in zip(operands, operand_roles, strict=True)
    ]
    outputs = call(spread, list(map(cut, shapes, result_roles)), 2)
    return [
        y.reshape(shape) if role is BATCH else jnp.sum(y, 1, dtype=y.dtype)
        for y, shape, role in zip(outputs, shapes, result_roles, strict=True)
    ]
