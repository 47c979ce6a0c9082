"""Saves memory by computing a convolution's input again for its kernel gradient.

That input is usually an activation of the previous layer's result, and both would be kept until
the backward pass. But the loop that differentiates the activation reads the same result, and has
most of the activation at hand, so it writes the input again just before it is needed.
"""

from collections.abc import Sequence

from jaxops._graph.atoms import variables
from jaxops._graph.function import Function
from jaxops._jax.core import JaxprEqn, Var
from jaxops.dropin.fusion.expressions import Buffer
from jaxops.dropin.fusion.schedule import Body, Loop, body_of
from jaxops.primitives.conv import conv_kernel_grad_p
from jaxops.primitives.var_conv import var_conv_kernel_grad_p

_MOST_CYCLES = 8  # more arithmetic for each vector than this is not cheap
_LEAST_SIZE = 1 << 16  # values; a smaller array takes too little memory to matter


def _needed_by_loops(function: Function, loops: Sequence[Loop]) -> set[JaxprEqn]:
    needed: set[JaxprEqn] = set()
    waiting: list[Var] = [buffer.variable for loop in loops for buffer in loop.buffers]
    while waiting:
        if (equation := function.producers.get(waiting.pop())) and equation not in needed:
            needed.add(equation)
            waiting += variables(equation.invars)
    return needed


def _with(body: Body, buffer: Buffer) -> Body | None:
    """The body that also computes the buffer, if that is cheap and reads no other whole array."""
    own = body_of([buffer.node], body.inputs)
    joined = Body(body.steps | own.steps, body.inputs | own.inputs)
    is_cheap = joined.whole_inputs == body.whole_inputs and joined.cost - body.cost <= _MOST_CYCLES
    if buffer.node in body.inputs or not own.whole_inputs or joined.widths != body.widths:
        return None
    return joined if is_cheap else None


def move_to_backward_pass(function: Function, loops: list[Loop]) -> None:
    """Moves each such input's buffer from the loop that first makes it to a later one."""
    # A gradient that some loop needs cannot in turn wait for a loop.
    needed = _needed_by_loops(function, loops)

    def is_late(user: JaxprEqn | None) -> bool:
        kernel_gradients = conv_kernel_grad_p, var_conv_kernel_grad_p
        return bool(user and user.primitive in kernel_gradients and user not in needed)

    for index, loop in enumerate(loops):
        for buffer in list(loop.buffers):
            users, node = function.users_of(buffer.variable), buffer.node
            if buffer.size < _LEAST_SIZE or not all(map(is_late, users)):
                continue
            others = [b for b in loop.buffers if b is not buffer and not b.is_sum]
            if buffer.is_sum or all(other.node is not node for other in others):
                continue
            # The last loop that reads the stored array, if there is one, decides how long it lives.
            for later in reversed(loops[index + 1 :]):
                if node in later.body.inputs:
                    break
                if body := _with(later.body, buffer):
                    loop.buffers.remove(buffer)
                    later.buffers.append(buffer)
                    later.body = body
                    break
