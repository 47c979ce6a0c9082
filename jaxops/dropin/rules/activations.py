"""Recognises an activation among elementwise expressions, by the steps that JAX writes it with."""

import functools
from collections.abc import Callable, Iterator

import jax
import numpy as np

from jaxops._core.activations import DEFINITIONS, Activation
from jaxops._core.programs import Operation
from jaxops._graph.canonical import canonical
from jaxops._graph.constants import fold_constants
from jaxops._graph.function import Function
from jaxops.dropin.fusion.expressions import Expressions
from jaxops.dropin.fusion.gaussian import is_gaussian
from jaxops.dropin.fusion.nodes import Node, Nodes, ancestors

ANY_SIZE = 2  # the values in the smallest array that is not a scalar
_Spelling = Callable[[jax.Array, float], jax.Array]

# Beside the definition's own.
_OTHER_SPELLINGS: dict[str, list[_Spelling]] = {
    "relu": [jax.nn.leaky_relu],
    "relu6": [lambda x, _: jax.numpy.clip(x, 0, 6)],
    "gelu_tanh": [lambda x, _: jax.nn.gelu(x, approximate=True)],
}


@functools.lru_cache(maxsize=64)
def _spellings(activation: Activation) -> list[list[Node]]:
    def nodes_of(spelling: _Spelling) -> list[Node]:
        x = jax.ShapeDtypeStruct((ANY_SIZE,), np.float32)
        with jax.enable_x64(False):
            jaxpr = jax.make_jaxpr(lambda x: spelling(x, activation.alpha))(x).jaxpr
        function = fold_constants(canonical(Function.of(jaxpr), lambda call: not is_gaussian(call)))
        return ancestors(buffer.node for buffer in Expressions(function, ANY_SIZE).buffers.values())

    # At 0, `leaky_relu` gives x and the kernels `alpha * x`.
    agree = activation.name != "relu" or 0 < activation.alpha < np.inf
    others = _OTHER_SPELLINGS.get(activation.name, []) if agree else []
    return list(map(nodes_of, [activation.definition.value, *others]))


def _replayed(spelling: list[Node], x: Node, nodes: Nodes) -> list[Node] | None:
    """The spelling's steps, if they are all there for `x`."""
    found: dict[Node, Node] = {}
    for node in spelling:
        if node.operation is None:
            found[node] = x if node.source else nodes.constant(node.value)
        elif step := nodes.find(node.operation, *(found[used] for used in node.inputs)):
            found[node] = step
        else:
            return None
    is_unary = sum(node.source is not None for node in spelling) == 1
    return [found[node] for node in spelling if node.is_step] if is_unary else None


def activations_of(
    x: Node, nodes: Nodes, only_clamps: bool
) -> Iterator[tuple[Activation, list[Node]]]:
    """Each that is applied to `x`, with its steps. One comes before those that it starts with."""
    names = ("relu6", "relu") if only_clamps else reversed(DEFINITIONS)
    candidates = [Activation(name, DEFINITIONS[name].default or 0.0) for name in names]
    if not only_clamps:
        factors = (
            n for user in x.users if user.operation is Operation.MULTIPLY for n in user.inputs
        )
        candidates += (Activation("relu", n.value) for n in factors if n.is_constant)
    for activation in candidates:
        for spelling in _spellings(activation):
            if steps := _replayed(spelling, x, nodes):
                yield activation, steps
