"""`accelerate` leaves to XLA what a kernel would slow down, and takes the other odd calls."""

import jax
import pytest

import jaxops
from benchmarks.odd_calls import CALLS
from tests.support import assert_close, normal, targets

pytestmark = [pytest.mark.as_shipped, pytest.mark.usefixtures("cpu_only")]

# Where XLA takes half a minute over the benchmark's own sizes.
SMALLER = {"stft_gradient": [(2, 1, 1500), (66, 1, 256)]}


def arguments_of(name, rng):
    return [normal(rng, *shape) for shape in SMALLER.get(name, CALLS[name].shapes)]


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("short_filter_loop", "so small"),
        ("stencil_loop_16", "so small"),
        ("pool_tiny", "so small"),
        ("colour_matrix", "tiny matrix"),
        ("1x1_on_1x1_single", "matrix times a vector"),
    ],
)
def test_left_to_xla_with_the_reason(rng, name, reason):
    function, arguments = jaxops.accelerate(CALLS[name].function), arguments_of(name, rng)
    assert set(targets(function, *arguments)) <= {"convolution"}
    (step,) = jaxops.explain(function, *arguments)
    assert reason in step.reason


@pytest.mark.parametrize(
    "name",
    [
        "filter_gradient",
        "stencil_loop_128",
        "stencil_loop_3d",
        "vmapped_agents",
        "stft_gradient",
        "kernel_as_large_as_image",
        "pool_signal_gradient",
        "pool_one_channel_gradient",
    ],
)
def test_taken_with_the_same_results(rng, name):
    plain, arguments = CALLS[name].function, arguments_of(name, rng)
    ours = jax.jit(jaxops.accelerate(plain))
    assert all(step.kernel for step in jaxops.explain(ours, *arguments))
    assert_close(ours(*arguments), jax.jit(plain)(*arguments))


def test_a_stencils_update_stays_with_xla(rng):
    function = jaxops.accelerate(CALLS["stencil_loop_128"].function)
    assert set(targets(function, *arguments_of("stencil_loop_128", rng))) == {"jaxops_conv"}
