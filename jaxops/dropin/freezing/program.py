"""A frozen function on inputs of one shape, and the primitive that stands for it in a trace.

Only lowering knows whether packed kernels can serve, so until then the weights stay out of sight.
"""

import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import jax
import numpy as np

from jaxops._core import native
from jaxops._framework.custom_call import count_devices
from jaxops._graph.atoms import equations_in
from jaxops._graph.function import Function
from jaxops._graph.tagging import tagged
from jaxops._jax.core import (
    Jaxpr,
    Primitive,
    ShapedArray,
    Tracer,
    ad,
    batching,
    mlir,
    type_of,
)
from jaxops.dropin.freezing.store import LazyWeight, Store
from jaxops.dropin.freezing.variant import Variant

NO_GRADIENT = (
    "freeze: a frozen function has no gradient; differentiate the original function, or "
    "jaxops.accelerate of it."
)
_SYMBOLIC_EXPORT = (
    "freeze: an export with a symbolic height or width leaves its convolutions to XLA. Use "
    "jaxops.save, which keeps jaxops' kernels at every size."
)


class ModelTrace(NamedTuple):
    """A function's equations, and the values of its first variables, which may be in a file."""

    jaxpr: Jaxpr
    weights: Sequence[Any]

    @staticmethod
    def of(f: Callable[..., Any], weights: Sequence[Any], avals: Sequence[Any]) -> "ModelTrace":
        """Traces `f(*weights, *inputs)`, without reading the weights."""
        types = [
            ShapedArray(w.shape, w.dtype) if isinstance(w, LazyWeight) else jax.typeof(w)
            for w in weights
        ]
        with tagged(True):
            closed = jax.make_jaxpr(f)(*types, *avals)
        return ModelTrace(closed.jaxpr, [*closed.consts, *weights])

    def arrays(self) -> list[Any]:
        """The weights, all in memory."""
        return [np.asarray(w) if isinstance(w, LazyWeight) else w for w in self.weights]

    def as_function(self) -> Function:
        whole, count = Function.of(self.jaxpr), len(self.weights)
        weights = dict(zip(whole.inputs[:count], self.weights, strict=True))
        return Function(whole.inputs[count:], whole.equations, whole.results, weights)

    def as_callable(self) -> Callable[..., list[jax.Array]]:
        """It takes the weights, and then the inputs."""
        return Function.of(self.jaxpr).as_callable()


def _is_placed(x: Any) -> bool:
    if isinstance(x, jax.ShapeDtypeStruct):
        return x.sharding is not None and not isinstance(
            getattr(x.sharding, "mesh", None), jax.sharding.AbstractMesh
        )
    return isinstance(x, jax.Array) and x.committed


class FrozenProgram:
    def __init__(self, trace: ModelTrace, store: Store, narrows: bool) -> None:
        if any(isinstance(weight, Tracer) for weight in trace.weights):
            raise TypeError(
                "freeze: f closes over a value that is being traced. Weights must be concrete, and "
                "have no gradient; call freeze outside jit, vmap and grad."
            )
        self.trace = ModelTrace(trace.jaxpr, list(map(store.shared, trace.weights)))
        self._store, self._narrows, self._lock = store, narrows, threading.RLock()
        self._variants: dict[bool, Variant] = {}
        self._mapped: dict[Any, FrozenProgram] = {}

    def __repr__(self) -> str:
        return f"<{len(self.trace.jaxpr.eqns)} frozen equations>"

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
                    function = self.trace.as_function()
                    self._variants[packs] = Variant(function, self._store, packs, self._narrows)
        return self._variants[packs]

    def variant_for(self, inputs: Sequence[Any]) -> Variant:
        """For where `jit` would run on these arrays, or on such as these describe."""
        placed = [x.sharding.device_set for x in inputs if _is_placed(x)]
        default = jax.default_device.value or jax.default_backend()
        device = next(iter(placed[0])) if placed else default
        devices = max(1, jax.sharding.get_abstract_mesh().size, *map(len, placed))
        return self.variant([getattr(device, "platform", device)], devices)

    def run(self, *inputs: Any) -> list[jax.Array]:
        return self.variant_for(inputs)(*inputs)

    def mapped(
        self, avals: tuple[Any, ...], axes: tuple[int | None, ...], axis: Any
    ) -> "FrozenProgram":
        key = avals, axes, axis.name, axis.size, axis.spmd_name
        with self._lock:
            if key not in self._mapped:
                weights = self.trace.weights
                all_axes = (None,) * len(weights) + axes
                function = jax.vmap(self.trace.as_callable(), all_axes, 0, *key[2:])
                trace = ModelTrace.of(function, weights, avals)
                self._mapped[key] = FrozenProgram(trace, self._store, self._narrows)
            return self._mapped[key]

    def uses_axis(self, name: Any) -> bool:
        return any(getattr(effect, "name", None) == name for effect in self.trace.jaxpr.effects)


def _has_symbolic_images(program: FrozenProgram) -> bool:
    return any(
        jax.export.is_symbolic_dim(type_of(equation.invars[0]).shape[axis])
        for equation in equations_in(program.trace.jaxpr)
        if equation.primitive is jax.lax.conv_general_dilated_p
        for axis in equation.params["dimension_numbers"].lhs_spec[2:]
    )


def _lower(ctx: Any, *operands: Any, program: FrozenProgram) -> Any:
    module = ctx.module_context
    if module.lowering_parameters.for_export and _has_symbolic_images(program):
        warnings.warn(_SYMBOLIC_EXPORT, stacklevel=1)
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
    lambda *_, program: ([y.aval for y in program.trace.jaxpr.outvars], program.trace.jaxpr.effects)
)
mlir.register_lowering(frozen_p, _lower)
batching.fancy_primitive_batchers[frozen_p] = _batch
ad.primitive_jvps[frozen_p] = ad.primitive_transposes[frozen_p] = _refuse_gradient
