"""A frozen function has `jit`'s static arguments and stages, pickles, and packs only once."""

import pickle

import jax
import numpy as np
import pytest
from jax._src import compiler

import jaxops
from jaxops.dropin.freezing import packing, scaling
from tests.freezing import test_libraries as libraries
from tests.freezing.support import counted, draw, normed
from tests.support import assert_close, normal
from tests.transforms.processes import python

pytestmark = pytest.mark.as_shipped


def scaled(x, times, axes=(0,)):
    return sum([x.sum(axes)] * int(times)) * type(times)(1.5)


@pytest.mark.parametrize(
    "options",
    [{"static_argnums": (1, 2)}, {"static_argnames": ["times", "axes"]}],
    ids=str,
)
def test_static_arguments(options, rng):
    x, frozen = normal(rng, 3, 4), jaxops.freeze(scaled, **options)
    for args, kwargs in (
        ((2,), {}),
        ((2.0,), {}),
        ((3, (0, 1)), {}),
        ((), {"times": 1, "axes": 1}),
    ):
        assert_close(frozen(x, *args, **kwargs), scaled(x, *args, **kwargs))
    with pytest.raises(ValueError, match="static argument 2 is a list"):
        frozen(x, 1, [0])


def test_ragged_vmap_keeps_them_static(rng):
    x, frozen = normal(rng, 3, 4), jaxops.freeze(scaled, static_argnums=1)
    found = jaxops.ragged.vmap(frozen, (0, None))(jaxops.LoDTensor.from_list([x]), 2)
    assert_close(found[0], scaled(x, 2))


def test_bad_options():
    for options, error, message in (
        ({"static_argnums": 3}, ValueError, "static_argnums=3, but f has 3"),
        ({"static_argnums": "x"}, TypeError, "static_argnums='x'"),
        ({"static_argnames": "time"}, ValueError, "static_argnames='time'"),
        ({"precision": "float16"}, ValueError, "precision='float16'"),
    ):
        with pytest.raises(error, match=message):
            jaxops.freeze(scaled, **options)


@pytest.mark.usefixtures("cpu_only")
def test_lower_and_warm_up(rng, monkeypatch):
    layer, x = normed(rng, 3, 3, 8, 16), normal(rng, 2, 6, 6, 8)
    frozen = jaxops.freeze(lambda x, n, mode: {mode: layer(x) * n}, static_argnums=1)
    shape, expected = jax.ShapeDtypeStruct(x.shape, x.dtype), layer(x) * 2
    lowered = frozen.lower(shape, 2, "y")
    assert (
        "jaxops_packed_conv" in lowered.as_text() and lowered.out_info["y"].shape == expected.shape
    )
    assert_close(lowered.compile()(x, "y")["y"], expected)
    with pytest.raises(TypeError, match="compiled for the arguments"):
        lowered.compile()(x, "z")
    frozen.warm_up(shape, 2, "z")
    monkeypatch.setattr(compiler, "compile_or_get_cached", None)
    for given in x, np.asarray(x):
        assert_close(frozen(given, 2, "z")["z"], expected)


def test_warm_up_refuses_symbolic_sizes():
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 4"), np.float32)
    with pytest.raises(ValueError, match=r"symbolic shape \(batch, 4\).*each one that you expect"):
        jaxops.freeze(jax.nn.relu).warm_up(shape)


@pytest.mark.usefixtures("cpu_only")
def test_it_pickles_for_another_process(rng, tmp_path):
    x, models = normal(rng, *libraries.SHAPE), []
    for library in libraries.linen, libraries.flax_nnx:
        f, change = library(x)
        frozen = jaxops.freeze(f)
        models.append((frozen, np.asarray(frozen(x))))
        change()
    (path := tmp_path / "pickled").write_bytes(pickle.dumps((np.asarray(x), models)))
    script = f"""
import pickle, numpy, jaxops
x, models = pickle.load(open({str(path)!r}, "rb"))
for frozen, expected in models:
    numpy.testing.assert_allclose(frozen(x), expected, atol=1e-5)
assert jaxops.native_calls()["packed_conv"] == 4
"""
    python("-c", script)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", ["ours", "equinox", "haiku", "keras_3"])
def test_each_library_pickles_as_it_was_frozen(name, rng):
    f, change = getattr(libraries, name)(x := normal(rng, *libraries.SHAPE))
    expected, frozen = jax.jit(lambda x: f(x))(x), jaxops.freeze(f)
    change()
    assert_close(pickle.loads(pickle.dumps(frozen))(x), expected)


def test_new_shapes_neither_fold_nor_pack_again(rng, monkeypatch):
    """The smallest and the largest would each choose another algorithm."""
    made = []
    for module, name in (packing, "_pack"), (scaling, "_survey"):
        usual = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *a, usual=usual: made.append(1) or usual(*a))

    def f(x):  # it draws its weights again in each trace
        own = np.random.default_rng(0)
        return normed(own, 1, 1, 32, 32)(normed(own, 3, 3, 32, 32)(x))

    frozen, ran = jaxops.freeze(f), []
    for shape in (3, 1, 2), (2, 30, 30), (1, 9, 7):
        found, calls = counted(frozen, x := normal(rng, *shape, 32))
        assert_close(found, jax.jit(f)(x))
        ran.append(calls["packed_conv: winograd4"])
    assert len(made) == 4 and ran[:2] == [0, 1]


def test_layers_that_differ_only_in_their_weights_or_their_steps_are_kept_apart(rng):
    first, second, x = draw(rng, 32, 32), draw(rng, 32, 32), normal(rng, 9, 32)

    def f(x):
        w = jax.numpy.asarray(first)
        return [x @ k for k in (first, first.T, second, w * 2, w * 3, w + 2, w.T, w[::-1], -w)]

    found, calls = counted(jaxops.freeze(f), x)
    assert_close(found, f(x))
    assert calls["packed_conv"] == 9
