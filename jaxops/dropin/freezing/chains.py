"""Depth-first fusion: a depthwise convolution and its neighbours run a few lines at a time.

The arrays between them then stay in the cache. A squeeze-and-excite block's two passes over the
images join too: its sums the convolution before them, and its gate the one after.
"""

import math

import jax
import numpy as np

from jaxops._core.programs import Operation
from jaxops._graph import moves, views
from jaxops._graph.function import Function
from jaxops._graph.patterns import Op
from jaxops._graph.rewriting import Match, Replacement, rule
from jaxops._graph.views import View
from jaxops._jax.core import Atom, JaxprEqn, Var, type_of
from jaxops.dropin import cost_model
from jaxops.dropin.fusion.expressions import Expressions
from jaxops.primitives.packed_conv import Stage, conv_chain_p, packed_conv_p

# Values. Each band of lines reads a kernel again, so it must stay in the second-level cache. So
# would an array under the second limit, even without bands.
_LARGEST_KERNEL, _MIN_LINK = 1 << 16, 1 << 16


def _algorithm(equation: JaxprEqn | None) -> str | None:
    """If the equation can be a stage."""
    if equation is None or equation.primitive is not packed_conv_p:
        return None
    packing, is_rounded = equation.params["packing"], equation.params["geometry"].casts.rounded
    if type_of(equation.outvars[0]).dtype != np.float32 or packing.keeps_plain:
        return None
    fits = len(packing.strides) == 2 and math.prod(packing.shape) <= _LARGEST_KERNEL
    by_lines = ("pairs",) if is_rounded else ("direct", "depthwise")
    return packing.algorithm if fits and packing.algorithm in by_lines else None


def _stage_before(function: Function, stage: JaxprEqn) -> JaxprEqn | None:
    """The one whose result is this one's x, and nothing else."""
    x, (first, in_order) = type_of(stage.invars[0]), moves.sole_source(function, stage.invars[0])
    if not first or not in_order or not _algorithm(first) or first.params["epilogue"].residual:
        return None
    return first if type_of(first.outvars[0]).shape == x.shape and x.size >= _MIN_LINK else None


def _groups(function: Function) -> dict[JaxprEqn, list[JaxprEqn]]:
    """Each chain's stages, by the first."""
    free = dict.fromkeys(filter(_algorithm, function.equations))
    before = {stage: first for stage in free if (first := _stage_before(function, stage))}
    after, groups = {first: second for second, first in before.items()}, {}
    for middle in list(free):
        if _algorithm(middle) == "depthwise" and middle in free:
            group = [e for e in (before.get(middle), middle, after.get(middle)) if e and e in free]
            free = {stage: None for stage in free if stage not in group}
            groups[group[0]] = group
    return groups | {stage: [stage] for stage in free}


def _by_image(images: Atom) -> View:
    _, count, *size, channels = type_of(images).shape
    return views.merged([(count, channels), (math.prod(size), 0), (channels, 1)])


def _gated(x: Atom, function: Function, expressions: Expressions) -> list[Var] | None:
    """The images and the gate that `x` is the product of, if it is needed nowhere else."""
    whole = views.identity(type_of(x).size)
    if not isinstance(x, Var) or x not in expressions.values or expressions.order_of(x) != whole:
        return None
    node = expressions.values[x].node
    sources = {read.view: read.source for read in node.inputs if read.source}
    if node.operation is not Operation.MULTIPLY or node.users or len(sources) != 2:
        return None
    images, gate = sources.get(whole), sources.get(_by_image(x))
    if not images or not gate or any(type_of(v).dtype != np.float32 for v in (images, gate)):
        return None
    alone = sum(buffer.node is node for buffer in expressions.buffers.values()) == 1
    return [images, gate] if alone and function.is_used_once(x) else None


def _sums(y: Var, expressions: Expressions) -> Var | None:
    wanted = y, views.identity(type_of(y).size), _by_image(y)
    sums = (buffer for buffer in expressions.buffers.values() if buffer.is_sum)
    return next((b.variable for b in sums if (b.node.source, b.node.view, b.view) == wanted), None)


def _run(
    x: jax.Array,
    *others: jax.Array,
    stages: tuple[Stage, ...],
    gate: bool,
    x_shape: tuple[int, ...],
    sums_shape: tuple[int, ...] | None,
) -> list[jax.Array]:
    gates = [others[0].reshape(*x_shape[:2], -1)] if gate else []
    y, *sums = conv_chain_p.bind(
        x.reshape(x_shape),
        *gates,
        *others[gate:],
        stages=stages,
        gate=gate,
        sums=sums_shape is not None,
        implementation=None,
    )
    return [y, *(total.reshape(sums_shape) for total in sums)]


@rule(Op(packed_conv_p, "x"))
def chain(match: Match, x: Atom) -> Replacement | None:
    function = match.function
    if not (group := function.analysis(_groups).get(match.equation)):
        return None
    expressions, (y,) = function.analysis(Expressions, cost_model.MIN_LOOP), group[-1].outvars
    gated, sums = _gated(x, function, expressions), _sums(y, expressions)
    if len(group) == 1 and not gated and not sums:
        return None
    inputs: list[Atom] = [*gated] if gated else [x]
    for stage in group:
        kernel, *addends = stage.invars[1:]
        if not stage.params["epilogue"].bias:
            channels = type_of(stage.outvars[0]).shape[-1]
            addends.insert(0, function.add_weight(np.zeros((1, channels), np.float32)))
        inputs += kernel, *addends
    return match.replace(
        _run,
        *inputs,
        results=[y, sums] if sums else [y],
        stages=tuple(
            Stage(*(e.params[n] for n in ("geometry", "epilogue", "packing"))) for e in group
        ),
        gate=bool(gated),
        x_shape=type_of(x).shape,
        sums_shape=type_of(sums).shape if sums else None,
    )
