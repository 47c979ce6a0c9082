"""The toolkit in jaxops/_graph, on rules and functions of its own."""

import gc
import importlib
import itertools
import pkgutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops._graph import moves, views
from jaxops._graph.atoms import scalar
from jaxops._graph.canonical import canonical
from jaxops._graph.function import Function
from jaxops._graph.patterns import Op, Reshaped
from jaxops._graph.rewriting import Pass, Rule, require, rule
from jaxops._jax.core import Primitive
from jaxops.dropin import passes, rules
from jaxops.dropin.freezing import variant
from jaxops.ragged.lifting import matching
from tests.support import assert_close, normal

X = np.arange(6, dtype=np.float32).reshape(2, 3)


def function_of(f, *arguments):
    traced = jax.make_jaxpr(f)(*arguments)
    return canonical(Function.of(traced.jaxpr, traced.consts), lambda _: True)


def names(function):
    return [equation.primitive.name for equation in function.equations]


@pytest.mark.parametrize(
    ("f", "matches"),
    [
        (lambda x, y: jnp.exp(x) * 2 + x, True),
        (lambda x, y: x + 2 * jnp.exp(x), True),
        (lambda x, y: (jnp.exp(x) * 2).reshape(6).reshape(2, 3) + x, True),
        (lambda x, y: (jnp.exp(x) * 2).T.reshape(2, 3) + x, False),
        (lambda x, y: jnp.exp(x) * 2 + y, False),
        (lambda x, y: jnp.exp(x) * 3 + x, False),
        (lambda x, y: jnp.exp(x) * 2 - x, False),
    ],
)
def test_a_pattern(f, matches):
    pattern = Op("add", Reshaped(Op("mul", Op("exp", "x", name="exp"), 2)), "x")
    function = function_of(f, X, X)
    found = pattern.match_result(function, function.results[0])
    assert found == ({"x": function.inputs[0], "exp": function.equations[0]} if matches else None)


def test_of_two_rules_for_one_result_the_first_is_taken():
    @rule(Op("sin", "x"))
    def from_the_start(match, x):
        return match.replace(
            jnp.zeros_like, x, results=next(match.function.sole_users(match.result)).outvars
        )

    @rule(Op("cos", "x"))
    def from_the_end(match, x):
        return match.replace(jnp.ones_like, x)

    function = function_of(lambda x: jnp.cos(jnp.sin(x)), X)
    rewritten = Pass(from_the_start, from_the_end, only_accelerated=False)(function)
    assert_close(rewritten.as_callable()(X), [0 * X])


def test_a_rule_may_give_its_input_back_or_decline():
    @rule(Op("neg", Op("neg", "x")))
    def twice(match, x):
        require(match.result.aval.ndim == 2, "it is no matrix")
        return match.replace(lambda x: x, x)

    function = function_of(lambda x: (jnp.negative(-x), jnp.negative(-x[0])), X)
    rewritten = Pass(twice, only_accelerated=False)(function)
    assert names(rewritten).count("neg") == 2
    assert_close(rewritten.as_callable()(X), [X, X[0]])
    assert [(d.rule, d.reason) for (d,) in rewritten.declined.values()] == [
        ("twice", "it is no matrix")
    ]


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("number", [0, -0.0, 0.1, 2**24 + 1, 1e5, 1e-6, 1e-40, -np.inf, np.nan])
def test_a_cast_of_a_number_gives_what_xla_gives(number, dtype):
    def f():
        return jax.jit(lambda a: a.astype(dtype))(number)

    function = function_of(f)
    (found,), expected = jax.jit(function.as_callable())(), jax.jit(f)()
    assert np.asarray(found).tobytes() == np.asarray(expected).tobytes()
    is_subnormal = number == 1e-40 or (number, dtype) == (1e-6, "float16")
    assert (scalar(function.results[0]) is None) == is_subnormal


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_the_view_of_a_reshape_that_transposes(order):
    x = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    (equation,) = function_of(lambda x: jax.lax.reshape(x, (4, 6), order), x).equations
    found = views.gather(jnp.asarray(x), moves.view_of(equation), (4, 6))
    np.testing.assert_array_equal(found, x.transpose(order).reshape(4, 6))


def conv(x, kernel):
    numbers = "NHWC", "HWIO", "NHWC"
    return jax.lax.conv_general_dilated(x, kernel, (1, 1), "VALID", dimension_numbers=numbers)


def test_explain_prints_why_a_rule_declined(rng):
    x, kernel = normal(rng, 4, 32, 32, 8), normal(rng, 3, 3, 8, 8)

    def padded(x):
        return conv(jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)), constant_values=1), kernel)

    found = jaxops.explain(jaxops.accelerate(padded), x)
    assert [(d.rule, d.reason) for d in found.declined] == [
        ("pad_before_conv", "it pads with another value")
    ]
    assert found[0].kernel and "it pads with another value" in str(found)

    found = jaxops.explain(jaxops.freeze(lambda x: conv(x, jnp.round(kernel)) / 9), x)
    assert [d.rule for d in found.declined] == ["fold_scale_and_shift"]
    assert "its weights count things" in str(found)


def test_an_export_for_several_platforms_has_the_kernel_on_the_cpu_alone(rng):
    x, kernel = normal(rng, 4, 32, 32, 8), normal(rng, 3, 3, 8, 8)
    options = {"platforms": ["cpu", "cuda"], "disabled_checks": jaxops.export_checks()}
    exported = jax.export.export(jax.jit(jaxops.accelerate(conv)), **options)(x, kernel)
    code, before = exported.mlir_module(), jaxops.native_calls()
    assert code.count("call @jaxops_conv(") == code.count("stablehlo.convolution") == 1
    assert_close(exported.call(x, kernel), conv(x, kernel))
    assert jaxops.native_calls() - before == {"conv": 1}


@pytest.mark.parametrize(
    ("rewrite", "message"),
    [
        (lambda match, y: None, r"must take the match and \['x'\]"),
        (lambda match, x: x, "a rule returns match.replace"),
        (lambda match, x: match.replace(jnp.add, x, 1.0), "1.0 is no variable"),
        (lambda match, x: match.replace(jnp.sum, x, axis=[0]), r"axis=\[0\] must be hashable"),
        (lambda match, x: match.replace(jnp.sum, x), "(?s)a replacement makes.*in the rule"),
        (lambda match, x: [match.equation.replace(invars=match.function.inputs[1:])], "makes"),
    ],
)
def test_a_mistake_in_a_rule_is_named(rewrite, message):
    function = function_of(lambda x, y: jnp.sin(x), X, X[0])
    with pytest.raises(AssertionError, match=message):
        Pass(rule(Op("sin", "x"))(rewrite), only_accelerated=False)(function)


def test_a_mistake_in_a_lifting_rule_is_named(monkeypatch):
    with pytest.raises(AssertionError, match=r"extend the rule for cumsum in .*pixelwise"):
        matching.rule("cumsum")(print)
    monkeypatch.setitem(matching.RULES, ("tile", False), lambda match: match.inputs[0])
    with pytest.raises(AssertionError, match="the rule for tile gives data of"):
        jaxops.ragged.vmap(lambda x: jnp.tile(x, (2, 1)))(jaxops.LoDTensor.from_list([X]))


def test_every_rule_is_in_a_pass_and_names_real_primitives():
    modules = [f"{rules.__name__}.{module.name}" for module in pkgutil.iter_modules(rules.__path__)]
    values = (value for name in modules for value in vars(importlib.import_module(name)).values())
    applied = [*passes.passes(1).values(), *variant._passes(None, True, False)]
    used = {each for one in applied for each in getattr(one, "rules", ())}
    assert {value for value in values if isinstance(value, Rule)} <= used
    known = {value.name for value in gc.get_objects() if issubclass(type(value), Primitive)}
    assert {name for each in used for name in each.pattern.primitives} <= known


def test_replacements_that_differ_in_the_sign_of_zero_are_traced_apart():
    def scaled(x, factor):
        return x * factor

    @rule(Op("mul", "x", "factor"))
    def again(match, x, factor):
        return match.replace(scaled, x, factor=scalar(factor))

    function = function_of(lambda x: (x * 0.0, x * -0.0), X)
    found = Pass(again, only_accelerated=False)(function).as_callable()(X)
    assert [np.signbit(y).all() for y in found] == [False, True]
