"""Epilogue fusion: the bias, residual and activation after a convolution move into its call.

Each step must be the only user of the one before, so that no value in between is missed.
"""

from typing import Any

import jax

from jaxops._core.activations import Activation
from jaxops._core.checks import WIDENING_TYPES
from jaxops._core.parameters import Epilogue
from jaxops._core.programs import Operation
from jaxops._graph import views
from jaxops._graph.function import Function
from jaxops._graph.patterns import Op
from jaxops._graph.rewriting import Match, Replacement, rule
from jaxops._graph.views import View
from jaxops._jax.core import Primitive, Shaped, Var, type_of
from jaxops.dropin import cost_model
from jaxops.dropin.fusion.expressions import Expressions
from jaxops.dropin.fusion.nodes import Node, ancestors
from jaxops.dropin.rules.activations import ANY_SIZE, activations_of
from jaxops.primitives.conv import conv_p
from jaxops.primitives.packed_conv import packed_conv_p, packed_var_conv_p

# An array, and the view and the shape with which it is read.
_Addend = tuple[Var, View, tuple[int, ...]]


class _Epilogues:
    """Follows convolutions' sums through a function's elementwise expressions.

    Attributes:
      stored: the nodes that must be in memory, which no epilogue may swallow.
      live: the nodes that some result needs.
    """

    def __init__(self, function: Function, min_size: int) -> None:
        self.expressions = Expressions(function, min_size, rounds=False)
        self.stored = {buffer.node for buffer in self.expressions.buffers.values()}
        self.live = set(ancestors(self.stored))

    def _added_to(self, node: Node) -> Node | None:
        """The other term of the addition that is the node's only user."""
        if len(node.users) != 1 or node in self.stored:
            return None
        (user,) = node.users
        if user.operation is not Operation.ADD or user not in self.expressions.names:
            return None
        return next((term for term in user.inputs if term is not node), None)

    def bias(self, node: Node, shape: tuple[int, ...]) -> _Addend | None:
        other, channels = self._added_to(node), shape[-1]
        by_channel = views.of_axes(shape, [channels], [len(shape) - 1])
        if other and other.source and other.view == by_channel:
            return other.source, views.identity(channels), (1, channels)
        return None

    def residual(self, node: Node, shape: tuple[int, ...]) -> _Addend | None:
        """One that is in memory anyway."""
        other, names = self._added_to(node), self.expressions.names
        if other and other.source and other.is_full_read:
            return other.source, other.view, shape
        if other and other.is_step and other in self.stored and other in names:
            return names[other], views.inverse(self.expressions.order_of(names[other])), shape
        return None

    def activation(self, node: Node, only_clamps: bool) -> tuple[Activation, Node]:
        """The one that alone uses the node, and its last step."""
        for activation, (*inner, last) in activations_of(node, self.expressions.nodes, only_clamps):
            users = {user for each in (node, *inner) for user in each.users if user in self.live}
            is_alone = users <= {*inner, last} and self.stored.isdisjoint((node, *inner))
            if is_alone and last in self.expressions.names and last in self.live:
                return activation, last
        return Activation(), node


def _if_like(sums: Shaped, addend: _Addend | None) -> _Addend | None:
    """To an expression, a boolean or a 16-bit float and its wider cast are the same values."""
    return addend if addend and type_of(addend[0]).dtype == sums.dtype else None


def _convolve(
    *operands: jax.Array, primitive: Primitive, reads: Any, write: Any, **params: Any
) -> jax.Array:
    """`reads` has a view and a shape for each of the last operands, and `write` the result's."""
    own = len(operands) - len(reads)
    addends = (views.gather(a, *read) for a, read in zip(operands[own:], reads, strict=True))
    return views.gather(primitive.bind(*operands[:own], *addends, **params)[0], *write)


def _fuse(match: Match, min_size: int, only_clamps: bool) -> Replacement | None:
    found, sums = match.function.analysis(_Epilogues, min_size), type_of(match.result)
    expressions = found.expressions
    reads, users = (
        expressions.nodes.reads.get(match.result, []),
        match.function.users_of(match.result),
    )
    if len(reads) != 1 or reads[0].view != views.identity(sums.size):
        return None
    if not all(user and user.outvars and user.outvars[0] in expressions.values for user in users):
        return None
    (node,) = reads
    if bias := _if_like(sums, found.bias(node, sums.shape)):
        (node,) = node.users
    if residual := _if_like(sums, found.residual(node, sums.shape)):
        (node,) = node.users
        # A convolution whose sums are now a residual must leave them as they are.
        found.stored.update(expressions.nodes.reads.get(residual[0], ()))
    activation, node = found.activation(node, only_clamps)
    if node is reads[0] or type_of(expressions.names[node]).dtype != sums.dtype:
        return None
    found.stored.add(node)
    result, addends = expressions.names[node], list(filter(None, (bias, residual)))
    return match.replace(
        _convolve,
        *match.equation.invars,
        *(addend[0] for addend in addends),
        results=[result],
        primitive=match.equation.primitive,
        reads=tuple(addend[1:] for addend in addends),
        write=(expressions.order_of(result), type_of(result).shape),
        **match.params | {"epilogue": Epilogue(bool(bias), bool(residual), activation)},
    )


@rule(Op(conv_p))
def epilogue(match: Match) -> Replacement | None:
    """Only relu and relu6, whose gradients do not need the sums. A fused loop takes the others."""
    params, sums = match.params, type_of(match.result)
    is_bare = params["epilogue"] == Epilogue() and params["implementation"] is None
    if (
        not is_bare
        or params["geometry"].channels_first
        or sums.dtype not in WIDENING_TYPES
        or sums.shape[0] != 1
    ):
        return None
    return _fuse(match, cost_model.MIN_LOOP, only_clamps=True)


@rule(Op((packed_conv_p, packed_var_conv_p)))
def packed_epilogue(match: Match) -> Replacement | None:
    """For `freeze`: at any size, and with any activation that the kernels have."""
    is_bare = match.params["epilogue"] == Epilogue()
    return _fuse(match, ANY_SIZE, only_clamps=False) if is_bare else None
