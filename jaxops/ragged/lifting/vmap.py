"""`ragged.vmap` itself: traces the function, verifies the trace, runs it and packs the results."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence, Set
from typing import Any

import jax
import jax.numpy as jnp

from jaxops._core import checks, pixels
from jaxops._core.checks import PerAxis
from jaxops._jax.core import JaxprEqn
from jaxops.dropin.accelerate import accelerate
from jaxops.dropin.freeze import Frozen, freeze
from jaxops.lod import LoDSequences, LoDTensor
from jaxops.ragged.lifting import (
    envelope,
    interpreter,
    padded,
    pmean,
    symbols,
    tracing,
    verification,
)
from jaxops.ragged.lifting import rules as rules  # registers them
from jaxops.ragged.lifting.arguments import BatchArguments
from jaxops.ragged.lifting.batch import Batch, Value, zero_unless
from jaxops.ragged.lifting.canonical import canonical_form
from jaxops.ragged.lifting.gather import varying
from jaxops.ragged.lifting.guards import Region
from jaxops.ragged.lifting.refusal import OP, Refusal
from jaxops.ragged.lifting.signature import FlatCall, check_in_axes


def _poisoned_unless(valid: Any, data: jax.Array) -> jax.Array:
    """Marks the result of a batch with invalid sizes: NaN for floats, or else all bits set."""
    if valid is True or jnp.issubdtype(data.dtype, jax.dtypes.extended):
        return data
    if jnp.issubdtype(data.dtype, jnp.inexact):
        return pixels.nan_unless(valid, data)
    return jnp.where(valid, data, ~jnp.zeros((), data.dtype))


def _result(batch: Batch, y: Value, valid: Any, like: dict[symbols.Shape, LoDTensor]) -> Any:
    sizes, grid = symbols.spatial_sizes(y.shape), batch.grid(y.shape)
    data = varying(batch, padded.in_form(batch, y, False, "the result")).data
    if y.varies and not jnp.issubdtype(y.dtype, jax.dtypes.extended):
        data = zero_unless(grid.real, data)
    data = _poisoned_unless(valid, data)
    if not sizes:
        return data
    shape = y.shape[1:] if y.shape[0] == 1 else y.shape
    if shape[: len(sizes)] != sizes or len(shape) > len(sizes) + 1 or len(sizes) > 3:
        raise Refusal(
            f"{OP}: f returns an array of shape {y.shape}, but a LoDTensor holds 1 to 3 spatial "
            "axes and then the channels. Move the channels last, as one axis."
        )
    data = data.reshape(len(data), symbols.pixel_shape(shape)[-1])
    # A sequence of numbers gets an axis for channels only if all the arguments have one.
    is_bare = len(shape) == 1 and not all(x.channel_shape for x in like.values())
    kind = LoDSequences if is_bare else LoDTensor
    if sizes in like and like[sizes].capacity == len(data):
        return kind.tree_unflatten(like[sizes].max_size, (data, *like[sizes].sizes))
    # A batch with invalid sizes has no rows, so its first sample gets a pixel to show the NaN.
    lengths = tuple(jnp.where(valid, n, jnp.arange(len(n)) == 0) for n in grid.sizes)
    return kind.tree_unflatten(grid.bounds.max_size, (data, *lengths))


def _draws(
    batch: Batch, trace: tracing.Trace, call: FlatCall, inputs: Sequence[Value]
) -> list[Any]:
    """For each random stream, how much one sample advances its count, or None if it is unused."""
    state = call.state
    _, places = jax.tree.unflatten(trace.structure, range(len(trace.jaxpr.outvars)))
    place_of = dict(zip(state.changed, places, strict=True))
    drawn = [path for path in state.count_paths if path in place_of]
    ends = {}
    if drawn:
        function = canonical_form(trace.jaxpr, batch.capacities.axis_name)
        only = dataclasses.replace(function, results=[function.results[place_of[p]] for p in drawn])
        given = [*map(Value.shared, trace.closed.consts), *inputs, *map(Value.shared, state.counts)]
        ends = dict(zip(drawn, interpreter.run_function(batch, only, given), strict=True))
    pairs = zip(state.count_paths, state.counts, strict=True)
    return [ends[path].data - count if path in ends else None for path, count in pairs]


def _state_after(call: FlatCall, changed: Sequence[Any], counts: dict[Any, jax.Array]) -> list[Any]:
    def shared(path: Any, value: Value) -> Any:
        if value.varies or not call.state.has(path):
            raise Refusal(
                f"{OP}: f stores something of each sample's in the module, at "
                f"{'.'.join(map(str, path[1:]))}. For batch norm, give it and {OP} the same "
                "axis_name, or call eval() on the model. Otherwise return the value."
            )
        return value.data

    return [
        counts[path]
        if path in counts
        else jax.tree.map(
            functools.partial(shared, path), value, is_leaf=lambda v: isinstance(v, Value)
        )
        for path, value in zip(call.state.changed, changed, strict=True)
    ]


@accelerate
@interpreter.usual_promotion()
def _run(
    call: FlatCall,
    arguments: BatchArguments,
    trace: tracing.Trace,
    excluded: Sequence[Region],
    plain_divisions: Set[JaxprEqn],
) -> Any:
    batch, inputs, valid = arguments.lay_out(trace, excluded, plain_divisions)
    state, counts, last_counts = call.state, [], {}
    earlier = jnp.cumsum(batch.present) - batch.present
    for path, count, draws in zip(
        state.count_paths, state.counts, _draws(batch, trace, call, inputs), strict=True
    ):
        counts.append(Value.shared(count))
        if draws is not None:
            counts[-1] = Value(
                jax.vmap(lambda n, c=count, d=draws: c + n.astype(c.dtype) * d)(earlier),
                count.shape,
            )
            last_counts[path] = count + batch.present.sum(dtype=count.dtype) * draws
    values = interpreter.run(batch, trace.closed, [*inputs, *counts])
    results, changed = jax.tree.unflatten(trace.structure, values)
    state.update(_state_after(call, changed, last_counts))
    like = {trace.shapes[i][: x.rank]: x for i, x in reversed(arguments.tensors.items())}
    return jax.tree.map(
        lambda y: _result(batch, y, valid, like), results, is_leaf=lambda y: isinstance(y, Value)
    )


def _lift(call: FlatCall, arguments: BatchArguments, axis_name: Hashable | None) -> Any:
    counts = (tracing.SampleType(count.shape, jax.typeof(count)) for count in call.state.counts)
    types, domain = [*arguments.of_one_sample(), *counts], arguments.domain()
    most = functools.cache(lambda formula: envelope.most(formula, domain))
    function = tracing.SampleFunction(
        call, types, axis_name, arguments.count, lambda n: most(str(n))
    )
    others = set(domain.least) - set(arguments.symbols[0])
    traces = tracing.liftable(function, dict(domain.least), domain.example, others)
    for trace in traces:
        if trace.error:
            raise verification.failure(trace, domain)
        excluded = verification.verify(trace, domain)
        plain_divisions = pmean.plain_divisions(trace, domain.narrowed(trace.least).example)
        try:
            return _run(call, arguments, trace, excluded, plain_divisions)
        except Refusal:
            if trace is traces[-1]:
                raise


def vmap(
    f: Callable[..., Any],
    in_axes: Any = 0,
    *,
    multiple_of: PerAxis = 1,
    min_size: PerAxis = 1,
    axis_name: Hashable | None = None,
) -> Callable[..., Any]:
    """Lifts a function of one sample to a ragged batch, with no padding and no loop.

    `vmap(f)(x, *others)` equals `f` on each of `x.to_list()`. A result with spatial axes comes
    back as a LoDTensor, and any other is stacked, with zeros for an empty sample. What cannot be
    lifted raises a TypeError that names the operation and its line.

    >>> x = LoDTensor.from_list([jnp.ones((2, 3, 1)), jnp.ones((5, 1, 1))])
    >>> vmap(lambda image: image[1:].sum())(x).tolist()
    [3.0, 4.0]

    Args:
      f: takes a sample, `(*spatial, C)`, and its part of each of `others`. Those are pytrees of
        LoDTensors, and of arrays with an entry for each sample. An NNX module, as `f` or among
        `others`, is shared by all samples and has its state updated. If `f` is frozen, so is the
        result.
      in_axes: as in `jax.vmap`. None marks an argument that all samples share, and x is then the
        first LoDTensor. Keyword arguments are mapped, except for scalars and strings.
      multiple_of: a promise that every size of x's divides by it: an int, or one for each axis.
      min_size: a promise that no sample of x's, unless it is empty, is smaller; given likewise.
      axis_name: names the samples for `jax.lax.pmean` and its kin, as in `jax.vmap`.
    """
    if not callable(f):
        raise TypeError(f"{OP}: f is a {type(f).__name__}; pass a function or a module.")
    check_in_axes(in_axes)
    promises = {"multiple_of": multiple_of, "min_size": min_size}
    for name, promise in promises.items():
        for entry in promise if checks.is_sequence(promise) else [promise]:
            checks.integer(OP, name, entry)

    def lifted(*args: Any, **kwargs: Any) -> Any:
        call = FlatCall.of(f, in_axes, args, kwargs)
        (_, x), *_ = mapped = list(call.mapped.values())
        by_axis = (checks.per_axis(OP, *promise, x.rank) for promise in promises.items())
        return _lift(call, BatchArguments(mapped, *by_axis), axis_name)

    if not isinstance(f, Frozen):
        return lifted
    numbers, names = f.statics
    return freeze(lifted, precision=f.precision, static_argnums=numbers, static_argnames=names)
