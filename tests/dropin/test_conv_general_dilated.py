"""The drop-in, and `accelerate` on the same equations, against `jax.lax`."""

import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxops
from jaxops._graph.rewriting import Declined
from jaxops.dropin.rules import convolution
from tests.dropin.compare import assert_accelerated, with_gradients
from tests.support import assert_close, normal, on_cpu, targets

THREE_DIRECTIONS = {"jaxops_conv": 1, "jaxops_conv_input_grad": 1, "jaxops_conv_kernel_grad": 1}
SEEDS = int(os.environ.get("JAXOPS_DROPIN_SEEDS", "16"))


def random_equation(rng):
    """Operands, and arguments with any dimension numbers, steps, padding and groups."""
    rank = int(rng.choice([1, 1, 2, 2, 3]))

    def ints(*choices):
        return tuple(rng.choice(choices, rank).tolist())

    feature_groups, batch_groups = [(1, 1), (1, 1), (2, 1), (1, 3)][rng.integers(4)]
    inputs, outputs = rng.integers(1, 4, 2).tolist()
    specs = [tuple(rng.permutation(rank + 2).tolist()) for _ in range(3)]
    lhs = (2 * batch_groups, inputs * feature_groups, *ints(4, 5, 6))
    rhs = (outputs * feature_groups * batch_groups, inputs, *ints(1, 2, 3))
    operands = [
        normal(rng, *np.take(shape, np.argsort(spec)))
        for shape, spec in zip((lhs, rhs), specs, strict=False)
    ]
    return operands, {
        "window_strides": ints(1, 1, 2, 3),
        "padding": list(zip(ints(-1, 0, 1, 4), ints(-1, 0, 2, 3), strict=True)),
        "lhs_dilation": ints(1, 1, 2, 3),
        "rhs_dilation": ints(1, 1, 2),
        "dimension_numbers": jax.lax.ConvDimensionNumbers(*specs),
        "feature_group_count": feature_groups,
        "batch_group_count": batch_groups,
    }


def padded_beforehand(lhs, rhs, *, padding, lhs_dilation, **arguments):
    """In jaxlib 0.10, XLA's CPU convolution reads out of bounds when its padding is negative."""
    amounts = [(0, 0, 0)] * lhs.ndim
    axes = arguments["dimension_numbers"].lhs_spec[2:]
    for axis, pair, step in zip(axes, padding, lhs_dilation, strict=True):
        amounts[axis] = (*pair, step - 1)
    lhs = jax.lax.pad(lhs, 0.0, amounts)
    return jax.lax.conv_general_dilated(lhs, rhs, padding="VALID", **arguments)


@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_equations(seed):
    operands, arguments = random_equation(np.random.default_rng(seed))
    theirs = functools.partial(jax.lax.conv_general_dilated, **arguments)
    ours = functools.partial(jaxops.lax.conv_general_dilated, **arguments)
    expected = with_gradients(functools.partial(padded_beforehand, **arguments))(*operands)
    for function in map(with_gradients, [ours, *[jaxops.accelerate(theirs)] * on_cpu()]):
        assert_close(function(*operands), expected)
        assert expected[0].size == 0 or "convolution" not in targets(function, *operands)


@pytest.mark.parametrize("layout", [("NHWC", "HWIO", "NHWC"), ("NCHW", "OIHW", "NCHW")])
@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"window_strides": (2, 1), "rhs_dilation": (1, 2)},
        {"feature_group_count": 2},
        {"lhs_dilation": (2, 2), "feature_group_count": 2},
    ],
)
def test_gradients_run_as_gradient_kernels(rng, layout, arguments):
    arguments = {"window_strides": (1, 1), "padding": [(1, 1)] * 2, **arguments}
    inputs = 4 // arguments.get("feature_group_count", 1)
    image, window = {"N": 2, "H": 5, "W": 6, "C": 4}, {"H": 3, "W": 3, "I": inputs, "O": 6}
    x, w = normal(rng, *map(image.get, layout[0])), normal(rng, *map(window.get, layout[1]))
    theirs = functools.partial(jax.lax.conv_general_dilated, dimension_numbers=layout, **arguments)
    ours = with_gradients(jaxops.accelerate(theirs))
    assert_close(ours(x, w), with_gradients(theirs)(x, w))
    assert_accelerated(THREE_DIRECTIONS, ours, x, w)


def test_per_example_gradients_are_one_kernel_gradient(rng):
    x, kernel = normal(rng, 3, 2, 4, 7), normal(rng, 5, 4, 3)

    def loss(kernel, x):
        return jnp.sin(jax.lax.conv(x, kernel, (2,), "SAME")).sum()

    theirs = jax.vmap(jax.grad(loss), (None, 0))
    ours = jaxops.accelerate(theirs)
    assert_close(jax.jit(ours)(kernel, x), jax.jit(theirs)(kernel, x))
    assert_accelerated({"jaxops_conv": 1, "jaxops_conv_kernel_grad": 1}, ours, kernel, x)


def test_second_derivatives(rng):
    x, kernel = normal(rng, 2, 2, 6), normal(rng, 2, 2, 3)

    def hessian(conv):
        return jax.jit(jax.hessian(lambda k, x: jnp.sin(conv(x, k, (2,), "SAME")).sum(), (0, 1)))

    expected = hessian(jax.lax.conv_general_dilated)(kernel, x)
    for conv in jaxops.lax.conv_general_dilated, jaxops.accelerate(jax.lax.conv_general_dilated):
        assert_close(hessian(conv)(kernel, x), expected)


@pytest.mark.parametrize(("dtype", "preferred"), [("float16", None), ("bfloat16", "float32")])
def test_16_bit_types(rng, dtype, preferred):
    x, kernel = (normal(rng, *shape, dtype=jnp.dtype(dtype)) for shape in [(2, 8, 9), (4, 8, 3)])
    y = jaxops.lax.conv_general_dilated(
        x, kernel, (1,), "SAME", preferred_element_type=preferred, implementation="native"
    )
    assert y.dtype == (preferred or dtype)
    assert_close(y, jax.lax.conv(np.float32(x), np.float32(kernel), (1,), "SAME"))


@pytest.mark.parametrize(
    ("dtype", "rank", "reason"),
    [
        ("int32", 1, "takes int32"),
        ("float32", 0, "0 spatial axes"),
        ("float32", 4, "4 spatial axes"),
    ],
)
def test_xla_runs_what_no_kernel_serves(rng, dtype, rank, reason):
    x, kernel = (rng.integers(-9, 9, (2, 2) + (n,) * rank).astype(dtype) for n in (3, 2))
    arguments = {"window_strides": (1,) * rank, "padding": "VALID"}
    theirs = functools.partial(jax.lax.conv_general_dilated, **arguments)
    ours = functools.partial(jaxops.lax.conv_general_dilated, **arguments)
    with jax.enable_x64():
        for function in ours, jaxops.accelerate(theirs):
            assert targets(function, x, kernel) == {"convolution": 1}
            # XLA itself cannot run all of these on a GPU.
            if on_cpu():
                np.testing.assert_array_equal(function(x, kernel), theirs(x, kernel), strict=True)
        with pytest.raises(NotImplementedError, match=reason):
            ours(x, kernel, implementation="native")
        (step,) = jaxops.explain(jaxops.accelerate(theirs), x, kernel)
        assert (reason if on_cpu() else "XLA tunes and fuses it") in step.reason
        (equation,) = jax.make_jaxpr(theirs)(x, kernel).eqns
        with pytest.raises(Declined, match=reason):
            convolution.planned(equation)


def test_errors_are_those_of_lax():
    x, kernel = np.ones((1, 3, 5), np.float32), np.ones((4, 2, 3), np.float32)
    with pytest.raises(ValueError, match="must equal the rhs input feature dimension"):
        jaxops.lax.conv_general_dilated(x, kernel, (1,), "SAME")


def test_as_the_hook_of_a_flax_module(rng):
    x = normal(rng, 2, 5, 3)
    ours, theirs = (
        nnx.Conv(3, 4, 3, conv_general_dilated=package.conv_general_dilated, rngs=nnx.Rngs(0))
        for package in (jaxops.lax, jax.lax)
    )
    assert_close(ours(x), theirs(x))
    assert targets(ours.__call__, x) == {"jaxops_conv": 1}


def test_a_symbolic_batch_is_exported(rng):
    x, kernel = normal(rng, 3, 2, 6), normal(rng, 4, 2, 3)
    theirs = jax.grad(lambda *args: jnp.sin(jax.lax.conv(*args, (2,), "SAME")).sum(), (0, 1))
    batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 2, 6"), x.dtype)
    export = jax.export.export(
        jax.jit(jaxops.accelerate(theirs)), disabled_checks=jaxops.export_checks()
    )
    exported = export(batch, kernel)
    assert ("stablehlo.convolution" not in exported.mlir_module()) == on_cpu()
    assert_close(exported.call(x, kernel), jax.jit(theirs)(x, kernel))
