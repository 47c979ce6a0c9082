"""A frozen function on inputs of one shape, and the primitive that stands for it in a trace.

Only lowering knows whether packed kernels can serve, so until then the weights stay out of sight.
"""

import threading
from collections.abc import Sequence
from typing import Any, NoReturn

import jax

from jaxops._core import native
from jaxops._framework.custom_call import count_devices
from jaxops._graph.tagging import tagged
from jaxops._jax.core import ClosedJaxpr, Primitive, Tracer, ad, batching, jaxpr_as_fun, mlir
from jaxops.dropin.freezing.store import Store
from jaxops.dropin.freezing.variant import Variant

NO_GRADIENT = (
    "freeze: a frozen function has no gradient; differentiate the original function, or "
    "jaxops.accelerate of it."
)


class FrozenProgram:
    def __init__(self, traced: ClosedJaxpr, store: Store) -> None:
        self.traced = traced
        if any(isinstance(weight, Tracer) for weight in self.traced.consts):
            raise TypeError(
                "freeze: f closes over a value that is being traced. Weights must be concrete, and "
                "have no gradient; call freeze outside jit, vmap and grad."
            )
        self._store, self._lock = store, threading.RLock()
        self._variants: dict[bool, Variant] = {}
        self._mapped: dict[Any, FrozenProgram] = {}

    def __repr__(self) -> str:
        return f"<{len(self.traced.eqns)} frozen equations>"

    def variant(self, platforms: Sequence[str], devices: int) -> Variant:
        """Packed kernels serve a single CPU device."""
        packs = (
            tuple(platforms) == ("cpu",)
            and devices == 1
            and native.BACKENDS["cpu"].module is not None
        )
        if packs not in self._variants:
            with self._lock:
                if packs not in self._variants:
                    self._variants[packs] = Variant(self.traced, self._store, packs)
        return self._variants[packs]

    def run(self, *inputs: Any) -> list[jax.Array]:
        """On concrete inputs, where `jit` would."""
        placed = [x.devices() for x in inputs if isinstance(x, jax.Array) and x.committed]
        default = jax.default_device.value or jax.default_backend()
        device = next(iter(placed[0])) if placed else default
        devices = max(1, jax.sharding.get_abstract_mesh().size, *map(len, placed))
        return self.variant([getattr(device, "platform", device)], devices)(*inputs)

    def mapped(
        self, avals: tuple[Any, ...], axes: tuple[int | None, ...], axis: Any
    ) -> "FrozenProgram":
        """Planned anew, since the batch decides each layer's algorithm."""
        key = avals, axes, axis.name, axis.size, axis.spmd_name
        with self._lock:
            if key not in self._mapped:
                function = jax.vmap(jaxpr_as_fun(self.traced), axes, 0, *key[2:])
                with tagged(True):
                    self._mapped[key] = FrozenProgram(jax.make_jaxpr(function)(*avals), self._store)
            return self._mapped[key]

    def uses_axis(self, name: Any) -> bool:
        return any(getattr(effect, "name", None) == name for effect in self.traced.effects)


def _lower(ctx: Any, *operands: Any, program: FrozenProgram) -> Any:
    module = ctx.module_context
    portable = module.lowering_parameters.for_export or hasattr(module.axis_context, "mesh")
    variant = program.variant(() if portable else module.platforms, count_devices(module))
    return mlir.lower_fun(variant.inline, multiple_results=True)(ctx, *operands)


def _batch(
    axis: Any, operands: Sequence[Any], axes: Sequence[Any], *, program: FrozenProgram
) -> Any:
    if all(each is None for each in axes) and not program.uses_axis(axis.name):
        results = frozen_p.bind(*operands, program=program)
        return results, [None] * len(results)
    mapped = program.mapped(tuple(map(jax.typeof, operands)), tuple(axes), axis)
    results = frozen_p.bind(*operands, program=mapped)
    return results, [0] * len(results)


def _refuse_gradient(*_: Any, **__: Any) -> NoReturn:
    raise TypeError(NO_GRADIENT)


frozen_p = Primitive("jaxops_frozen")
frozen_p.multiple_results = True
frozen_p.def_impl(lambda *inputs, program: program.run(*inputs))
frozen_p.def_effectful_abstract_eval(
    lambda *_, program: (program.traced.out_avals, program.traced.effects)
)
mlir.register_lowering(frozen_p, _lower)
batching.fancy_primitive_batchers[frozen_p] = _batch
ad.primitive_jvps[frozen_p] = ad.primitive_transposes[frozen_p] = _refuse_gradient
