"""Saves memory by computing a convolution's input again for its kernel gradient.

That input is usually an activation of the previous layer's result, and both would be kept until
the backward pass. But the loop that differentiates the activation reads the same result, and has
most of the activation at hand, so it writes the input again just before it is needed.
"""

from jaxops._graph.function import Function
from jaxops.dropin.fusion.expressions import Buffer, Expressions
from jaxops.dropin.fusion.schedule import Body, Loop, body_of
from jaxops.primitives.conv import conv_kernel_grad_p
from jaxops.primitives.var_conv import var_conv_kernel_grad_p

_KERNEL_GRADIENTS = conv_kernel_grad_p, var_conv_kernel_grad_p
_MOST_CYCLES = 8  # more arithmetic for each vector than this is not cheap
_LEAST_SIZE = 1 << 16  # values; a smaller array takes too little memory to matter


def _with(body: Body, buffer: Buffer) -> Body | None:
    """The body that also computes the buffer, if that is cheap and reads no other whole array."""
    own = body_of([buffer.node], body.inputs)
    joined = Body(body.steps | own.steps, body.inputs | own.inputs)
    is_cheap = joined.whole_inputs == body.whole_inputs and joined.cost - body.cost <= _MOST_CYCLES
    if not own.whole_inputs or joined.widths != body.widths:
        return None
    return joined if is_cheap else None


def move_to_backward_pass(function: Function, expressions: Expressions, loops: list[Loop]) -> None:
    """Moves each such input's buffer from the loop that first makes it to a later one."""
    # A gradient that some loop needs cannot in turn wait for a loop.
    needed = function.waited_for(buffer.variable for loop in loops for buffer in loop.buffers)

    def stage_needed(buffer: Buffer) -> int | None:
        """If kernel gradients alone use the buffer."""
        stages = []
        for user in function.users_of(buffer.variable):
            if not user or user.primitive not in _KERNEL_GRADIENTS or user in needed:
                return None
            stages.append(expressions.stage_of(user.outvars[0]))
        return min(stages, default=None)

    for index, loop in enumerate(loops):
        for buffer in list(loop.buffers):
            if (
                buffer.is_sum
                or buffer.size < _LEAST_SIZE
                or (stage := stage_needed(buffer)) is None
            ):
                continue
            is_stored_twice = sum(b.node is buffer.node and not b.is_sum for b in loop.buffers) > 1
            later = [other for other in loops[index + 1 :] if other.buffers[0].node.stage >= stage]
            # While a loop reads the stored array, that lives on anyway.
            if not is_stored_twice or any(buffer.node in other.body.inputs for other in later):
                continue
            for other in later:
                if body := _with(other.body, buffer):
                    loop.buffers.remove(buffer)
                    other.buffers.append(buffer)
                    other.body = body
                    break
