"""Lowers a primitive to its FFI target where a native kernel serves, else to its twin."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxops._core import native
from jaxops._framework import channels_first, custom_call, placement
from jaxops._framework.declaration import Declaration
from jaxops._jax.core import Primitive, ir, mlir, of_arrays


def run_twin(declaration: Declaration, *operands: jax.Array, **params: Any) -> list[jax.Array]:
    """The twin over the whole ensemble."""

    def on_members(*operands: jax.Array, **params: Any) -> list[jax.Array]:
        twin = functools.partial(declaration.twin, **params)
        if not declaration.has_ensemble:
            return jax.tree.leaves(twin(*operands))
        if operands[0].shape[0] == 1:
            return [r[None] for r in jax.tree.leaves(twin(*(operand[0] for operand in operands)))]
        return jax.tree.leaves(jax.vmap(twin)(*operands))

    return channels_first.transposed(declaration, on_members, operands, params)


def why_not_native(declaration: Declaration, platform: str, dtype: np.dtype) -> str | None:
    backend = native.BACKENDS.get(platform)
    if backend is None:
        return f"there are no native kernels for {platform}"
    if backend.module is None:
        return backend.error
    if declaration.target not in backend.targets:
        return f"it has no {platform} kernel"
    if dtype.name not in declaration.types.get(platform, [dtype.name]):
        return f"its {platform} kernel does not take {dtype.name}"
    return None


def why_xla_is_preferred(
    declaration: Declaration, platform: str, implementation: str | None, params: Mapping[str, Any]
) -> str | None:
    if implementation == "xla":
        return "implementation='xla'"
    if implementation is None and platform != "cpu" and declaration.gpu_prefers_xla(**params):
        return f"XLA fuses it well on {platform}"
    return None


def decomposition(
    primitive: Primitive, declaration: Declaration, platform: str, params: Mapping[str, Any]
) -> Callable[..., list[jax.Array]] | None:
    """The equation as calls of our other primitives, if the platform cannot run it as it is."""
    if platform != "cpu" and declaration.off_cpu:
        return functools.partial(declaration.off_cpu, **params)
    own = {name: value for name, value in params.items() if name != "implementation"}
    if platform == "cpu" or declaration.channels_last(**own) is None:
        return None
    bind = functools.partial(primitive.bind, implementation=params["implementation"])
    return lambda *operands: channels_first.transposed(declaration, bind, operands, own)


def _run_native(
    declaration: Declaration,
    ctx: mlir.LoweringRuleContext,
    params: Mapping[str, Any],
    *operands: jax.Array,
) -> list[jax.Array]:
    before, after = of_arrays(ctx.avals_in), of_arrays(ctx.avals_out)
    devices = custom_call.count_devices(ctx.module_context)
    return custom_call.run(declaration, params, operands, after, types=before, devices=devices)


@functools.cache
def _warn_once(platform: str, error: str) -> None:
    warnings.warn(f"jaxops is running plain JAX on {platform}: {error}.", stacklevel=2)


def warn_if_unloaded(platform: str) -> None:
    backend = native.BACKENDS.get(platform)
    if backend is not None and backend.module is None:
        _warn_once(platform, backend.error)


def _lower(
    primitive: Primitive,
    declaration: Declaration,
    platform: str | None,
    ctx: mlir.LoweringRuleContext,
    *operands: ir.Value,
    implementation: str | None,
    **params: Any,
) -> Sequence[ir.Value]:
    function: Callable[..., list[jax.Array]] = functools.partial(run_twin, declaration, **params)
    if platform is None:
        platforms = ctx.platforms or ctx.module_context.platforms
        platform = " or ".join(p for p in platforms if p not in native.BACKENDS)
    if other := decomposition(
        primitive, declaration, platform, {**params, "implementation": implementation}
    ):
        function = other
    elif declaration.attributes is not None and not why_xla_is_preferred(
        declaration, platform, implementation, params
    ):
        reason = why_not_native(declaration, platform, of_arrays(ctx.avals_in)[0].dtype)
        if reason is None:
            function = functools.partial(_run_native, declaration, ctx, params)
        elif implementation == "native":
            raise NotImplementedError(
                f"{declaration.name}: implementation='native' cannot be met: {reason}. "
                "Pass implementation=None to use plain JAX there."
            )
        else:
            warn_if_unloaded(platform)
    placed = placement.automatically(function, ctx.avals_out)
    return mlir.lower_fun(placed, multiple_results=True)(ctx, *operands)


def register(primitive: Primitive, declaration: Declaration) -> None:
    if declaration.attributes is not None:
        jax.ffi.register_ffi_target_as_batch_partitionable(declaration.target)
    for platform in (None, *native.BACKENDS):
        rule: Any = functools.partial(_lower, primitive, declaration, platform)
        mlir.register_lowering(primitive, rule, platform=platform)
