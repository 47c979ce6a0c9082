"""Ownership of the weights, transformations, threads and errors."""

import concurrent.futures
import functools
import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.freezing.support import conv, counted, draw, normed
from tests.support import assert_close, normal, targets

pytestmark = pytest.mark.as_shipped


@pytest.fixture
def block(rng):
    layer = normed(rng, 3, 3, 16, 32)
    return lambda x: jax.nn.relu(layer(x))


@pytest.fixture
def x(rng):
    return normal(rng, 1, 12, 12, 16)


def test_changes_donation_and_deletion_do_not_reach_the_weights(x, rng):
    kernel, held = draw(rng, 3, 3, 16, 16), {"scale": normal(rng, 16), "bias": normal(rng, 16)}
    names = {"conv": conv, "kernel": kernel}
    f = functools.partial(
        eval("lambda p, x: conv(x, kernel) * p['scale'] + p['bias']", names), held
    )
    expected, frozen = np.array(f(x)), jaxops.freeze(f)
    kernel[...], names["kernel"] = 0, None
    jax.jit(lambda a: a + 1, donate_argnums=0)(held["scale"]).block_until_ready()
    held["bias"].delete()
    assert_close(frozen(x), expected)


def test_shapes_share_packed_kernels_which_go_with_the_function(rng, x):
    def held():
        gc.collect()
        return sum(array.nbytes for array in jax.live_arrays())

    earlier = jax.live_arrays()  # kept alive, since JAX's caches may drop some meanwhile
    kernel, before = draw(rng, 1, 1, 16, 4096), sum(array.nbytes for array in earlier)
    frozen = jaxops.freeze(lambda x: conv(x, kernel) * 2)
    for size in (12, 7, 5):
        frozen(np.asarray(x)[:, :size])
    jax.vmap(frozen)(np.asarray(x)[None])
    assert kernel.nbytes < held() - before < 1.5 * kernel.nbytes
    del frozen
    assert held() - before < kernel.nbytes / 100


def test_threads_share_one_trace_for_each_shape(block, x):
    traces, xs = [], [x * i for i in range(4)] + [x[:, :5]] * 4
    frozen = jaxops.freeze(lambda x: (traces.append(x.shape), block(x))[1])
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert_close(list(pool.map(frozen, xs)), list(map(jax.jit(block), xs)))
    assert len(traces) == 2


def test_under_jit_vmap_and_scan(block, x):
    frozen, xs = jaxops.freeze(block), jnp.stack([x, -x, 2 * x], 1)
    expected = jax.jit(jax.vmap(block, 1))(xs)
    for transformed, count in (
        (jax.vmap(frozen, 1), 1),
        (jax.jit(jax.vmap(frozen, 1)), 1),
        (lambda xs: jax.lax.map(frozen, xs.swapaxes(0, 1)), 3),
        (jaxops.freeze(jax.vmap(frozen, 1)), 1),
    ):
        found, calls = counted(transformed, xs)
        assert_close(found, expected)
        assert calls["packed_conv"] == count


def test_pytrees_keywords_and_static_arguments(block, x):
    def f(batch, *, mode, shift=0.0, negate=False):
        y = {"double": 2, "same": 1}[mode] * block(batch["x"]) + shift
        return {"y": -y if negate else y, "nothing": None}

    options = {"mode": "double", "shift": 1.5, "negate": True}
    assert_close(jaxops.freeze(f)({"x": x}, **options), f({"x": x}, **options))


def test_exports_and_other_platforms_only_fold(block, x):
    frozen = jaxops.freeze(block)
    frozen(x)
    exported = jax.export.export(jax.jit(frozen), disabled_checks=jaxops.export_checks())(x)
    assert not any(op in exported.mlir_module() for op in ("jaxops_pack", "stablehlo.rsqrt"))
    assert_close(jax.export.deserialize(exported.serialize()).call(x), block(x))
    for platform in "cuda", "tpu":
        assert targets(frozen, x, platform=platform) == {"convolution": 1}
    any_batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 12, 12, 16"), x.dtype)
    exported = jax.export.export(jax.jit(frozen), disabled_checks=jaxops.export_checks())(any_batch)
    assert_close(exported.call(x), block(x))
    any_size = jax.ShapeDtypeStruct(jax.export.symbolic_shape("1, h, w, 16"), x.dtype)
    with pytest.warns(UserWarning, match=r"leaves its convolutions to XLA\. Use jaxops\.save"):
        jax.export.export(jax.jit(frozen), disabled_checks=jaxops.export_checks())(any_size)


def test_errors(block, x):
    frozen = jaxops.freeze(block)
    for differentiated in (frozen, jax.jit(frozen), lambda w: jaxops.freeze(lambda x: x * w)(x)):
        with pytest.raises(TypeError, match="no gradient"):
            jax.grad(lambda x, f=differentiated: f(x).sum())(x)
    with pytest.raises(TypeError, match="f is a dict"):
        jaxops.freeze({})
    with pytest.raises(TypeError, match="an argument is not an array"):
        frozen(object())
