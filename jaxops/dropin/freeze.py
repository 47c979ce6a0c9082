"""`freeze`: a model for inference, traced once for each kind of input."""

import contextlib
import contextvars
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, Protocol

import cloudpickle
import jax

from jaxops._graph.tagging import tagged
from jaxops._jax.tracing import is_eager, jit_settings
from jaxops.dropin import lowering
from jaxops.dropin.freezing import arguments
from jaxops.dropin.freezing.arguments import StaticArguments, inputs_among, kind_of, signature_of
from jaxops.dropin.freezing.program import FrozenProgram, ModelTrace, frozen_p
from jaxops.dropin.freezing.stages import Lowered
from jaxops.dropin.freezing.store import Store
from jaxops.dropin.isolation import updates
from jaxops.dropin.isolation.objects import Opaque
from jaxops.dropin.isolation.snapshot import Snapshot, owned

PRECISIONS = "float32", "bfloat16"

_is_thawed = contextvars.ContextVar("is_thawed", default=False)


@contextlib.contextmanager
def thawed() -> Iterator[None]:
    """Frozen functions show their equations, for a transformation that has to see them."""
    token = _is_thawed.set(True)
    try:
        yield
    finally:
        _is_thawed.reset(token)


class Model(Protocol):
    def trace(self, structure: Any, kinds: Sequence[Any]) -> tuple[ModelTrace, Any]:
        """Also gives the results' structure. `kinds` has `kind_of` each argument's leaves."""


class _PythonModel:
    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot

    def __reduce__(self) -> tuple[Any, ...]:
        """pickle alone cannot take a lambda or a closure, and most models have some."""
        return _unpickled, (cloudpickle.dumps(self._snapshot),)

    def trace(self, structure: Any, kinds: Sequence[Any]) -> tuple[ModelTrace, Any]:
        def call(f: Callable[..., Any], *arrays: jax.Array) -> Any:
            args, kwargs = arguments.rebuilt(structure, kinds, arrays)
            return f(*args, **kwargs)

        with tagged(True):
            traced = updates.trace(self._snapshot, call, inputs_among(kinds))
        if traced.update:
            raise TypeError(
                f"freeze: f {traced.update}, but a frozen model cannot change. Build it and put it "
                "in evaluation mode before freeze: model.eval() in NNX, training=False in Keras. "
                "For state that must change, pass it as an argument and return its new value."
            )
        return ModelTrace(traced.jaxpr.jaxpr, traced.jaxpr.consts), traced.structure


def _unpickled(snapshot: bytes) -> _PythonModel:
    return _PythonModel(cloudpickle.loads(snapshot))


class Frozen(Opaque):
    """What `freeze` and `load` give."""

    def __init__(self, model: Model, precision: str, statics: StaticArguments) -> None:
        lowering.install()
        self.model, self.precision, self.statics = model, precision, statics
        self._store, self._lock = Store(), threading.RLock()
        self._programs: dict[Hashable, tuple[FrozenProgram, Any]] = {}
        self._by_signature: dict[Hashable, tuple[FrozenProgram, Any]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """Without what is packed or compiled, since another process may be on another CPU."""
        return Frozen, (self.model, self.precision, self.statics)

    def _program(self, structure: Any, leaves: list[Any]) -> tuple[FrozenProgram, Any]:
        key = structure, tuple(map(kind_of, leaves)), jit_settings()
        with self._lock:
            if key not in self._programs:
                trace, result_structure = self.model.trace(*key[:2])
                program = FrozenProgram(trace, self._store, self.precision == "bfloat16")
                self._programs[key] = program, result_structure
            return self._programs[key]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        leaves, structure = self.statics.flatten(args, kwargs)
        inputs = inputs_among(leaves)
        if _is_thawed.get():
            trace, result_structure = self.model.trace(structure, tuple(map(kind_of, leaves)))
            return result_structure.unflatten(trace.as_callable()(*trace.arrays(), *inputs))
        key = structure, tuple(map(signature_of, leaves)), jit_settings()
        if (found := self._by_signature.get(key)) is None:
            found = self._by_signature[key] = self._program(structure, leaves)
        program, result_structure = found
        results = program.run(*inputs) if is_eager() else frozen_p.bind(*inputs, program=program)
        return result_structure.unflatten(results)

    def lower(self, *args: Any, **kwargs: Any) -> Lowered:
        """As a jitted function's. A `jax.ShapeDtypeStruct` may stand for an array."""
        leaves, structure = self.statics.flatten(args, kwargs)
        (program, result_structure), inputs = self._program(structure, leaves), inputs_among(leaves)
        variant, kinds = program.variant_for(inputs), list(map(kind_of, leaves))
        lowered = variant.jitted.lower(*variant.weights, *inputs)
        return Lowered(lowered, variant.weights, structure, kinds, result_structure)

    def warm_up(self, *args: Any, **kwargs: Any) -> None:
        """Packs and compiles for such arguments, so that the first call with them is quick."""
        self.lower(*args, **kwargs).compile()


def freeze(
    f: Callable[..., Any],
    *,
    precision: str = "float32",
    static_argnums: int | Sequence[int] | None = None,
    static_argnames: str | Iterable[str] | None = None,
) -> Frozen:
    """`f` for inference, with the weights that it closes over folded and packed once.

    `f` is a function or a module in evaluation mode. It is copied now, so later changes
    do not reach the result. That compiles once for each shape of input, works under `jit` and
    `vmap` and from several threads, and has no gradient. Bools and strings are static arguments.

    >>> kernel = jax.numpy.ones((8, 4, 3))
    >>> serve = freeze(lambda x: jax.nn.relu(jax.lax.conv(x, kernel, (1,), "VALID") / 2 - 1))
    >>> serve(jax.numpy.ones((1, 4, 6)))[0, 0].tolist()
    [5.0, 5.0, 5.0, 5.0]

    Args:
      precision: "bfloat16" lets a CPU with that arithmetic round the weights and activations of
        dense and convolutional layers, wherever that is faster. Sums and results stay float32.
      static_argnums, static_argnames: further static arguments, as in `jax.jit`.
    """
    if not callable(f):
        raise TypeError(f"freeze: f is a {type(f).__name__}; pass a function or a module.")
    if not isinstance(precision, str) or precision not in PRECISIONS:
        raise ValueError(f"freeze: precision={precision!r} is unknown; use one of {PRECISIONS}.")
    statics = StaticArguments.of(f, static_argnums, static_argnames)
    return Frozen(_PythonModel(Snapshot(f).detached(owned)), precision, statics)
