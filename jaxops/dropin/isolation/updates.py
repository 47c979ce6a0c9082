"""Finds out whether a call really updates a model's state, as a layer in training mode does.

Assigning is not enough: an NNX transform writes every variable back as it was, and recurrent
layers draw keys that they never use.
"""

import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._jax.core import (
    Atom,
    ClosedJaxpr,
    DebugInfo,
    Jaxpr,
    Var,
    dce_jaxpr,
    eval_context,
    jaxpr_as_fun,
)
from jaxops.dropin.isolation.graph import is_tracer
from jaxops.dropin.isolation.objects import is_instance
from jaxops.dropin.isolation.snapshot import Change, Copy, Snapshot

_NAMES = DebugInfo("jaxops", "model", None, None)


class Traced(NamedTuple):
    """A call's jaxpr, and its effects on the model, in words for an error message.

    Attributes:
      update: how it changes state that the next call would read, if it does.
      store: where it keeps a traced value that no call reads, if it does.
    """

    jaxpr: ClosedJaxpr
    structure: Any
    update: str | None
    store: str | None


class _Write(NamedTuple):
    """A `Change` without its tracers."""

    layer: str
    replaces: bool
    is_draw: bool
    in_numpy: bool  # so the trace does not show whether the old value is read


def _write(change: Change) -> _Write:
    layer, holder = change.layer, change.holder
    is_seed = is_instance(holder, "keras", "Variable") and holder.name == "seed_generator_state"
    is_draw = is_seed or is_instance(holder, "flax.nnx", "RngCount")
    name = "a closure" if inspect.isroutine(layer) else f"a {type(layer).__name__}"
    return _Write(name, change.old is not None, is_draw, isinstance(change.old, np.ndarray))


def _instances(copy: Copy, module: str, name: str) -> list[Any]:
    return [value for value in copy.objects() if is_instance(value, module, name)]


def changes_in(copy: Copy) -> list[Change]:
    """The traced values written to the copy, except the losses that Keras gathers in every call."""
    losses = {id(vars(layer).get("_losses")) for layer in _instances(copy, "keras", "Layer")}
    return [c for c in copy.changes() if id(c.holder) not in losses and is_tracer(c.new)]


class _Dependencies:
    """Finds what a jaxpr's variables depend on, and whether two of them have the same value."""

    def __init__(self, traced: ClosedJaxpr) -> None:
        self._jaxpr = jaxpr = traced.jaxpr
        self._inputs = [*jaxpr.constvars, *jaxpr.invars]
        pairs = zip(jaxpr.constvars, traced.consts, strict=True)
        self.known = {variable: value for variable, value in pairs if not is_tracer(value)}

    def sliced(self, results: Sequence[Atom]) -> tuple[Jaxpr, list[Var]]:
        """The jaxpr that computes only these results, and the inputs that it needs."""
        whole = Jaxpr((), self._inputs, results, self._jaxpr.eqns, self._jaxpr.effects, _NAMES)
        jaxpr, used = dce_jaxpr(whole, [True] * len(results))
        return jaxpr, list(itertools.compress(self._inputs, used))

    def _value(self, variable: Var) -> Any:
        """A value for an input. An unknown one is random, as a constant has no variance."""
        if variable in self.known:
            return self.known[variable]
        aval: Any = variable.aval
        if jnp.issubdtype(aval.dtype, jax.dtypes.prng_key):
            return jnp.broadcast_to(jax.random.key(0), aval.shape)
        return np.random.default_rng(0).uniform(0.5, 2, aval.shape).astype(aval.dtype)

    def differ(self, olds: Sequence[Atom], news: Sequence[Atom]) -> Sequence[bool]:
        if not olds:
            return []
        jaxpr, inputs = self.sliced([*olds, *news])

        def compare(*arrays: Any) -> list[Any]:
            values = jaxpr_as_fun(ClosedJaxpr(jaxpr, ()))(*arrays)
            return [
                a.shape != b.shape or a.dtype != b.dtype or ((a != b) & (a == a)).any()
                for a, b in zip(values[: len(olds)], values[len(olds) :], strict=True)
            ]

        try:
            with eval_context():
                return jax.device_get(jax.jit(compare)(*map(self._value, inputs)))
        except Exception:  # it needs a symbolic size or a named axis, which no copy does
            return [True] * len(olds)


def trace(
    snapshot: Snapshot,
    call: Callable[..., Any],
    avals: Sequence[Any] = (),
    changes: Callable[[Copy], list[Change]] = changes_in,
) -> Traced:
    """Traces `call(root, *arrays)`, where `root` is a copy of the snapshot's model."""
    writes: list[_Write] = []
    built: list[str] = []

    def with_state(*arrays: Any) -> Any:
        with snapshot.copy() as copy:
            keys = [key.get_raw_value() for key in _instances(copy, "flax.nnx", "RngKey")]
            layers = _instances(copy, "keras", "Layer")
            unbuilt = [(layer, len(layer.weights)) for layer in layers if not layer.built]
            results, found = call(copy.root, *arrays), changes(copy)
        built.extend(type(layer).__name__ for layer, n in unbuilt if len(layer.weights) > n)
        writes.extend(map(_write, found))
        olds = [change.new if change.old is None else change.old for change in found]
        return results, keys if found else [], olds, [change.new for change in found]

    traced, shapes = jax.make_jaxpr(with_state, return_shape=True)(*avals)
    whole, structure = traced.jaxpr, jax.tree.structure(shapes[0])
    outputs = iter(whole.outvars)
    results, keys, olds, news = ([next(outputs) for _ in jax.tree.leaves(s)] for s in shapes)
    jaxpr = Jaxpr(whole.constvars, whole.invars, results, whole.eqns, whole.effects, _NAMES)
    closed = ClosedJaxpr(jaxpr, traced.consts)
    if built or not writes:
        update = f"makes the weights of a {built[0]} that is not built yet" if built else None
        return Traced(closed, structure, update, None)

    analysis = _Dependencies(traced)
    read = set(analysis.sliced([*results, *news])[1])
    needed = set(analysis.sliced(results)[1])
    seeds = *keys, *(old for old, write in zip(olds, writes, strict=True) if write.is_draw)
    is_random = any(type(seed) is Var and seed in needed for seed in seeds)
    suspects, others = [], []
    for i, write in enumerate(writes):
        is_read = write.in_numpy or type(olds[i]) is not Var or olds[i] in read
        if is_random if write.is_draw else write.replaces and is_read:
            suspects.append(i)
        elif not write.is_draw:
            others.append(i)
    update = store = None
    differ = analysis.differ(*([atoms[i] for i in suspects] for atoms in (olds, news)))
    for i in itertools.islice(itertools.compress(suspects, differ), 1):
        verb = "draws random numbers in" if writes[i].is_draw else "updates the state of"
        update = f"{verb} {writes[i].layer}"
    sources = analysis.sliced([news[i] for i in others])[1] if others else []
    if any(source not in analysis.known for source in sources):
        store = f"stores a value in {writes[others[0]].layer}"
    return Traced(closed, structure, update, store)
