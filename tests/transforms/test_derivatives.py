import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import jaxops
from tests.support import assert_close, kernel_runs
from tests.transforms.table import CASES, TOLERANCE, check, distinct, gradients, loss_of, over


def penalty(function):
    """The sum of the squared gradients."""
    return lambda *arrays: sum(jnp.mean(g * g) for g in gradients(function)(*arrays))


@over(distinct)
def test_gradient_penalty(case):
    everything = range(len(case.shapes))
    check(case, lambda f: jax.grad(penalty(f), everything))


@over(distinct)
@pytest.mark.sampled(5)
def test_third_derivative_in_reverse_mode(case):
    directions = case.arrays(seed=1)

    def third(function):
        def along(t, *arrays):
            return loss_of(function)(*(a + t * d for a, d in zip(arrays, directions, strict=True)))

        return jax.grad(jax.grad(jax.grad(along)))

    check(case, third, np.float32(0.1), *case.arrays())


@over(distinct)
@pytest.mark.sampled(6)
def test_hessian(case):
    """In two directions for each argument, so mixed second derivatives count."""
    directions = [np.stack(pair, -1) for pair in zip(*map(case.arrays, "ff", (1, 2)), strict=True)]

    def hessian(function):
        def near(steps, *arrays):
            moved = (a + d @ t for a, d, t in zip(arrays, directions, steps, strict=True))
            return loss_of(function)(*moved)

        return jax.hessian(near)

    check(case, hessian, np.zeros((len(case.shapes), 2), np.float32), *case.arrays())


@over()
def test_forward_mode_through_lax(case):
    tangents = tuple(case.arrays(seed=1))
    check(case, lambda f: lambda *arrays: jax.jvp(f, arrays, tangents), ours=case.bare)


@over(distinct)
@pytest.mark.sampled(7)
def test_lax_passes_check_grads(case):
    with jax.enable_x64(), kernel_runs() as runs:
        check_grads(jax.jit(case.bare), case.arrays(np.float64), order=2, eps=1e-6)
    assert any(target.startswith(f"jaxops_{case.target}") for target, _ in runs)


@over(lambda case: case.linear)
def test_linear_transpose(case):
    cotangent = np.random.default_rng(1).standard_normal(
        jax.eval_shape(case.plain, *case.arrays()).shape, np.float32
    )

    def of_one(function, arrays, i):
        return lambda a: function(*arrays[:i], a, *arrays[i + 1 :])

    def ours(*arrays):
        transposes = (
            jax.linear_transpose(of_one(case.bare, arrays, i), arrays[i]) for i in case.linear
        )
        return [transpose(cotangent) for transpose in transposes]

    def plain(*arrays):
        pullbacks = (jax.vjp(of_one(case.plain, arrays, i), arrays[i])[1] for i in case.linear)
        return [pullback(cotangent) for pullback in pullbacks]

    assert_close(jax.jit(ours)(*case.arrays()), jax.jit(plain)(*case.arrays()), TOLERANCE)


def test_forward_mode_outside_lax_is_refused():
    x = jnp.ones(3)
    with pytest.raises(TypeError, match="custom_vjp"):
        jax.jvp(jaxops.tanh, (x,), (x,))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("argument", "wanted"), [(0, "input"), (1, "kernel")])
def test_only_the_gradients_asked_for_are_computed(compiled, argument, wanted):
    case = CASES["conv"]
    step = jax.grad(loss_of(case.ours), argument)
    with kernel_runs() as runs:
        jax.block_until_ready((jax.jit(step) if compiled else step)(*case.arrays()))
    ran = [target for target, _ in runs.elements() if "conv" in target]
    assert sorted(ran) == ["jaxops_conv", f"jaxops_conv_{wanted}_grad"]


@over(lambda case: distinct(case) and len(case.shapes) > 1)
def test_one_trace_differentiated_in_each_argument_in_turn(case):
    def in_turn(function):
        traced = jax.jit(loss_of(function))
        steps = jax.grad(traced, 0), jax.grad(traced, 1), jax.grad(jax.checkpoint(traced), 0)
        return lambda *arrays: [step(*arrays) for step in steps]

    check(case, in_turn)
