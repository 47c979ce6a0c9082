"""`jaxops.lax` is a second form of each op, and reaches no further than the op that is called."""

import inspect

import jax
import jax.numpy as jnp
import pytest

import jaxops
from tests.support import assert_close, normal


def convolution_tangent(ops, rng, activation):
    x, kernel = normal(rng, 1, 4, 2), normal(rng, 3, 2, 2)
    found = jax.jvp(lambda x: ops.conv(x, kernel, activation=activation), (x,), (x,))
    return found, jaxops.conv(x, kernel)


def test_the_ops_in_a_users_activation_keep_their_form(rng):
    with pytest.raises(TypeError, match="custom_vjp"):
        convolution_tangent(jaxops.lax, rng, lambda y: jaxops.relu(y))
    found, sums = convolution_tangent(jaxops.lax, rng, lambda y: jaxops.lax.relu(y))
    assert_close(found, (jnp.maximum(sums, 0),) * 2)


def test_one_of_our_ops_as_the_activation_allows_forward_mode(rng):
    found, sums = convolution_tangent(jaxops.lax, rng, jaxops.relu)
    assert_close(found, (jnp.maximum(sums, 0),) * 2)


@pytest.mark.parametrize("name", sorted(set(jaxops.lax.__all__) & set(jaxops.__all__)))
def test_both_forms_show_the_same_arguments(name):
    public, bare = (inspect.signature(getattr(ops, name)) for ops in (jaxops, jaxops.lax))
    assert public == bare
    assert next(iter(public.parameters)) == ("query" if name == "attention" else "x")
    assert "run" not in public.parameters
