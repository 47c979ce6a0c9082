"""The call that JAX names `closed_call`, or from 0.11 on `eval_jaxpr`, is opened as either."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.lifting import looping
from tests.support import assert_close, normal


def _in_a_closed_call(f):
    def called(*arrays):
        body = jax.make_jaxpr(f)(*arrays)
        if jax.__version_info__ < (0, 11):
            from jax._src.lax.eval_jaxpr import eval_jaxpr_p

            return eval_jaxpr_p.bind(*arrays, jaxpr=body)[0]
        return jax._src.core.eval_jaxpr_p.bind(*arrays, call_jaxpr=body)[0]

    return called


def _conv(kernel, x):
    return jax.lax.conv_general_dilated(
        x, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


def _layer(kernel, x):
    return jax.nn.relu(_in_a_closed_call(_conv)(kernel, x) + kernel[0, 0, 0])


@pytest.mark.parametrize(
    ("drop_in", "calls"), [("accelerate", {"conv"}), ("freeze", {"packed_conv"})]
)
def test_a_convolution_inside_joins_the_bias_outside(rng, drop_in, calls):
    kernel, x = normal(rng, 3, 3, 16, 32), normal(rng, 2, 48, 48, 16)
    assert {"closed_call", "eval_jaxpr"} & {
        e.primitive.name for e in jax.make_jaxpr(_layer)(kernel, x).eqns
    }
    f, before = getattr(jaxops, drop_in)(lambda x: _layer(kernel, x)), jaxops.native_calls()
    assert_close(jax.jit(f)(x), _layer(kernel, x))
    assert set(jaxops.native_calls() - before) == calls


def test_it_lifts_and_its_branches_on_sizes_are_compared(rng):
    def body(kernel, x):
        # Either way gives the same, which only a look inside the call can tell.
        y = _conv(kernel, x[None])[0]
        return y * 2 if x.shape[0] > 5 else y + y

    samples = [rng.standard_normal((*size, 4), np.float32) for size in ((9, 6), (3, 7))]
    f = lambda kernel, x: jnp.tanh(_in_a_closed_call(body)(kernel, x))  # noqa: E731
    assert looping.check(f, normal(rng, 3, 3, 4, 4) / 9, samples)["var_conv"]
