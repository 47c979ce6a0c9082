"""`accelerate` through JAX's transformations, and on unmodified models."""

import collections
import copy
import pickle
import re

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.extend.core import Primitive
from jax.interpreters import mlir

import jaxops
from jaxops._jax.lowering import wrap_lowering
from tests.dropin.compare import assert_accelerated
from tests.support import assert_close, kernel_runs, normal, on_cpu, targets

CONVOLUTION = {"jaxops_conv", "jaxops_conv_input_grad", "jaxops_conv_kernel_grad"}
POOLING = {"jaxops_max_pool", "jaxops_max_pool_grad"}


def layer(x, kernel):
    return jnp.tanh(jax.lax.conv(x, kernel, (1,), "SAME"))


@jax.custom_vjp
def with_custom_vjp(x, kernel):
    return layer(x, kernel)


with_custom_vjp.defvjp(
    lambda *args: (layer(*args), args), lambda args, dy: jax.vjp(layer, *args)[1](2 * dy)
)
with_custom_jvp = jax.custom_jvp(layer)
with_custom_jvp.defjvp(lambda primals, tangents: jax.jvp(layer, primals, tangents))

WRAPPED = {
    "jit": jax.jit(layer),
    "scan": lambda x, k: jax.lax.scan(lambda x, _: (layer(x, k), None), x, length=2)[0],
    "cond": lambda x, k: jax.lax.cond(k[0, 0, 0] < 9, layer, lambda x, k: x, x, k),
    "checkpoint": jax.checkpoint(layer),
    "vmap": lambda x, k: jax.vmap(layer, (0, None))(x[:, None], k),
    "custom_vjp": with_custom_vjp,
    "custom_jvp": with_custom_jvp,
}


@pytest.fixture
def operands(rng):
    return normal(rng, 2, 3, 6), normal(rng, 3, 3, 3) / 3


def gradient(function):
    return jax.value_and_grad(lambda *args: jnp.sum(function(*args) ** 2), (0, 1))


@pytest.mark.parametrize("name", WRAPPED)
def test_with_grad_inside_or_outside(operands, name):
    function = WRAPPED[name]
    expected = jax.jit(gradient(function))(*operands)
    for ours in jaxops.accelerate(gradient(function)), gradient(jaxops.accelerate(function)):
        assert_close(jax.jit(ours)(*operands), expected)
        assert_accelerated(CONVOLUTION, ours, *operands)


def test_while_loop(operands):
    def loop(x, kernel):
        def step(state):
            return state[0] + 1, layer(state[1], kernel)

        return jax.lax.while_loop(lambda state: state[0] < 2, step, (0, x))[1]

    assert_close(jaxops.accelerate(loop)(*operands), loop(*operands))
    assert_accelerated({"jaxops_conv": 1}, jaxops.accelerate(loop), *operands)


@pytest.mark.parametrize("function", [layer, jax.jit(layer)], ids=["eager", "compiled"])
def test_compiled_code_is_not_shared_with_plain_calls(operands, function):
    ours = jaxops.accelerate(function)
    for candidate, expected in (function, set()), (ours, CONVOLUTION), (function, set()):
        with kernel_runs(on_gpu_too=True) as runs:
            jax.block_until_ready(gradient(candidate)(*operands))
        assert {target for target, _ in runs} == (expected if on_cpu() else set())


def test_only_the_function_is_affected(operands):
    def both(x, kernel):
        return layer(jaxops.accelerate(jaxops.accelerate(layer))(x, kernel), kernel)

    assert_accelerated({"jaxops_conv": 1, "convolution": 1}, both, *operands)


def test_an_exception_removes_the_tag(operands):
    with pytest.raises(ZeroDivisionError):
        jaxops.accelerate(lambda: 1 / 0)()
    assert targets(lambda *args: layer(*args), *operands) == {"convolution": 1}


def test_twins_stay_with_xla(rng):
    def twin(x, kernel):
        y = jaxops.conv(x, kernel, implementation="xla")
        return jaxops.max_pool(y, 2, implementation="xla")

    found = targets(gradient(jaxops.accelerate(twin)), normal(rng, 2, 6, 3), normal(rng, 3, 3, 3))
    assert set(found) == {"convolution"}


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_other_platforms_lower_as_without_it(operands, platform):
    def block(x, kernel):
        y = jax.nn.relu(jax.nn.standardize(layer(x, kernel), (0, 2)))
        return jax.lax.reduce_window(y, -jnp.inf, jax.lax.max, (1, 1, 2), (1, 1, 2), "VALID")

    def operations(function):
        lowered = jax.jit(gradient(function)).trace(*operands).lower(lowering_platforms=(platform,))
        return collections.Counter(re.findall(r"stablehlo\.\w+", lowered.as_text()))

    assert operations(jaxops.accelerate(block)) == operations(block)


def test_not_a_function():
    with pytest.raises(TypeError, match="accelerate: f is a dict"):
        jaxops.accelerate({})


@pytest.mark.parametrize("registered_for", [None, "cpu"])
def test_the_hook_finds_the_present_rule(registered_for, cpu_only):
    primitive = Primitive("difference")
    primitive.def_abstract_eval(lambda x, y: x)
    subtract = mlir.lower_fun(lambda x, y: x - y, multiple_results=False)
    mlir.register_lowering(primitive, subtract, platform=registered_for)
    wrap_lowering(primitive, "cpu", lambda rule, ctx, x, y: rule(ctx, y, x))
    assert jax.jit(primitive.bind)(np.float32(3), np.float32(10)) == 7


def test_nnx_model_keeps_its_state(rng):
    x = normal(rng, 2, 6, 6, 3)

    def make():
        rngs = nnx.Rngs(0)
        return nnx.Sequential(
            nnx.Conv(3, 4, (3, 3), use_bias=False, rngs=rngs),
            nnx.BatchNorm(4, rngs=rngs),
            lambda x: nnx.max_pool(x, (2, 2), (2, 2)),
            nnx.Dropout(0.5, rngs=rngs),
            nnx.ConvTranspose(4, 3, (3, 3), (2, 2), rngs=rngs),
        )

    def step(model):
        return nnx.value_and_grad(lambda model: jnp.mean((model(x) - x) ** 2))(model)

    ours, theirs = make(), make()
    with kernel_runs(on_gpu_too=True) as runs:
        results = jax.block_until_ready(nnx.jit(jaxops.accelerate(step))(ours))
    assert_close(results, nnx.jit(step)(theirs))
    assert sum(runs.values()) == 7 * on_cpu()  # five convolutions, and pooling both ways
    kept = nnx.Any(nnx.BatchStat, nnx.RngCount)
    assert_close(nnx.state(ours, kept), nnx.state(theirs, kept))
    assert np.all(ours.layers[1].mean[...] != 0)


def test_linen_model_returns_its_state(rng):
    model = nn.Sequential(
        [
            nn.Conv(4, (3, 3), use_bias=False),
            nn.BatchNorm(use_running_average=False),
            lambda x: nn.max_pool(x, (3, 3), (2, 2), "SAME"),
            nn.Conv(4, (3, 3), 2, feature_group_count=2),
        ]
    )
    x = normal(rng, 2, 6, 6, 3)
    shapes = jax.eval_shape(model.init, jax.random.key(0), x)
    variables = jax.tree.map(lambda leaf: normal(rng, *leaf.shape), shapes)

    def step(apply):
        def loss(variables):
            y, state = apply(variables, x, mutable=["batch_stats"])
            return jnp.mean(y**2), state

        return jax.jit(jax.value_and_grad(loss, has_aux=True))

    ours = step(jaxops.accelerate(model.apply))
    assert_close(ours(variables), step(model.apply)(variables))
    assert_accelerated(CONVOLUTION | POOLING, ours, variables)


def test_equinox_model(rng):
    key = jax.random.key(0)
    model = eqx.nn.Sequential(
        [
            eqx.nn.Conv2d(3, 4, 3, padding=1, key=key),
            eqx.nn.MaxPool2d(2, 2),
            eqx.nn.ConvTranspose2d(4, 2, 3, 2, output_padding=1, key=key),
        ]
    )
    x = normal(rng, 2, 3, 6, 6)

    def step(model):
        return eqx.filter_value_and_grad(lambda model: jnp.mean(jax.vmap(model)(x) ** 2))(model)

    ours = jaxops.accelerate(step)
    assert_close(eqx.filter_jit(ours)(model), eqx.filter_jit(step)(model))
    assert_accelerated(CONVOLUTION | POOLING, lambda: ours(model))


@pytest.mark.parametrize("library", ["nnx", "equinox"])
def test_a_module_stays_a_module_with_its_parameters(rng, library):
    if library == "nnx":
        plain, x = nnx.Conv(3, 4, 3, rngs=nnx.Rngs(0)), normal(rng, 2, 6, 3)
        grad = nnx.grad
    else:
        plain, x = eqx.nn.Conv1d(3, 4, 3, key=jax.random.key(0)), normal(rng, 3, 6)
        grad = eqx.filter_grad
    ours, gradient = jaxops.accelerate(plain), grad(lambda module: jnp.sum(module(x) ** 2))
    assert isinstance(ours, type(plain))
    paths = ([path for path, _ in jax.tree.leaves_with_path(m)] for m in (ours, plain))
    assert next(paths) == next(paths)
    assert_close(jax.tree.leaves(gradient(ours)), jax.tree.leaves(gradient(plain)))
    assert targets(lambda: plain(x)) == {"convolution": 1}
    for same in ours, copy.deepcopy(ours), jax.tree.map(lambda leaf: leaf, ours):
        assert_accelerated({"jaxops_conv": 1}, lambda module=same: module(x))


def test_an_accelerated_module_pickles(rng):
    ours, x = jaxops.accelerate(eqx.nn.Conv1d(3, 4, 3, key=jax.random.key(0))), normal(rng, 3, 6)
    loaded = pickle.loads(pickle.dumps(ours))
    assert_close(loaded(x), ours(x))
    assert_accelerated({"jaxops_conv": 1}, lambda: loaded(x))


def test_an_accelerated_layer_updates_its_state_inside_a_model(rng):
    def make(wrap):
        rngs = nnx.Rngs(0)
        block = nnx.Sequential(nnx.Conv(3, 4, 3, rngs=rngs), nnx.BatchNorm(4, rngs=rngs))
        model = nnx.Sequential(wrap(block), nnx.Linear(4, 2, rngs=rngs))
        nnx.jit(lambda model: model(x))(model)
        return nnx.state(model)

    x = normal(rng, 2, 6, 3)
    assert_close(make(jaxops.accelerate), make(lambda block: block))


def test_an_accelerated_module_follows_later_changes_of_mode(rng):
    model, x = nnx.Dropout(0.5, rngs=nnx.Rngs(0)), normal(rng, 50)
    ours = jaxops.accelerate(model)
    model.eval()
    assert_close(ours(x), x)


def test_a_callable_pytree_keeps_its_leaves(operands):
    x, kernel = operands
    ours = jaxops.accelerate(jax.tree_util.Partial(layer, x))
    assert jax.tree.leaves(ours) == [x]
    assert_accelerated({"jaxops_conv": 1}, lambda f, kernel: f(kernel), ours, kernel)


def test_the_input_gradient_does_not_copy_the_kernel(rng, cpu_only):
    x, kernel = normal(rng, 2, 5, 5, 4), normal(rng, 3, 3, 4, 6)

    def loss(x, kernel):
        numbers = "NHWC", "HWIO", "NHWC"
        return jax.lax.conv_general_dilated(
            x, kernel, (1, 1), "SAME", (1, 1), (1, 1), numbers
        ).sum()

    text = jax.jit(jaxops.accelerate(jax.grad(loss))).lower(x, kernel).compile().as_text()
    assert "jaxops_conv_input_grad" in text and " reverse(" not in text
