"""Arguments, results, state, bounds and refusals."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from jaxops import LoDTensor, ragged
from tests.lifting.layers import LAYERS, conv, weights
from tests.lifting.looping import check, pack, unpack
from tests.support import assert_close

SIZES = [(4, 6), (8, 2)]


@pytest.fixture
def samples(rng):
    return [rng.standard_normal((*size, 4), np.float32) for size in SIZES]


def test_labels_and_an_entry_for_each_sample(samples, rng):
    labels = [rng.integers(0, 4, (h // 2, w // 2, 1), np.int32) for h, w in SIZES]
    words = [rng.standard_normal((n, 2), np.float32) for n in (3, 11)]
    scales, keys = np.float32([np.nan, 2, 3]), jax.random.split(jax.random.key(0), 3)

    def f(x, given, key):
        logits = x[::2, ::2] * given["scale"] + jax.random.normal(key, given["mask"].shape)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, given["mask"][..., 0])
        return {"loss": losses.mean() + given["words"].mean(), "classes": logits.argmax(-1)}

    given = {"mask": pack(labels, 2), "words": pack(words), "scale": scales}
    lifted = jax.jit(ragged.vmap(f, multiple_of=2))
    found = lifted(pack(samples), given, keys)
    for i, sample in enumerate(samples):
        own = {"mask": labels[i], "words": words[i], "scale": scales[i + 1]}
        expected = jax.jit(f)(sample, own, keys[i + 1])
        assert_close(found["loss"][i + 1], expected["loss"])
        np.testing.assert_array_equal(unpack(found["classes"])[i][..., 0], expected["classes"])
    assert found["loss"][0] == 0

    given["mask"] = pack([mask.swapaxes(0, 1) for mask in labels], 2)
    assert np.isnan(
        jax.jit(ragged.vmap(f, multiple_of=2))(pack(samples), given, keys)["loss"]
    ).all()
    with pytest.raises(ValueError, match=r"sample 1 of others\[0\]\['mask'\] has size \(3, 2\)"):
        ragged.vmap(f, multiple_of=2)(pack(samples), given, keys)


def test_one_compilation_serves_all_sizes_and_memory_follows_the_capacity(rng):
    w = weights(rng, 2)

    def f(x):
        return LAYERS["squeeze_excite"](w, LAYERS["nearest"](w, conv(w, x, 2))).mean((0, 1))

    def batch(sizes):
        images = [rng.standard_normal((*size, 4), np.float32) for size in sizes]
        return images, LoDTensor.from_list(images, capacity=3000, max_size=(1000, 1000))

    images, x = batch([(1000, 1), (1, 1000), (9, 9)])
    compiled = jax.jit(ragged.vmap(f)).lower(batch([(3, 4), (0, 0), (50, 50)])[1]).compile()
    assert_close(compiled(x)[2], jax.jit(f)(images[2]))
    assert compiled.memory_analysis().temp_size_in_bytes < 20 * x.data.nbytes


def test_a_spectrogram_has_one_ragged_axis_and_one_fixed(rng):
    def f(w, x):
        y = LAYERS["max_pool"](w, conv(w, x.reshape(-1, 5, 4), 2))
        return y.reshape(y.shape[0], -1)

    check(f, weights(rng, 2), [rng.standard_normal((n, 20), np.float32) for n in (7, 2)])


class Net(nnx.Module):
    def __init__(self, axis_name):
        rngs = nnx.Rngs(0)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.norm = nnx.BatchNorm(4, momentum=0, axis_name=axis_name, rngs=rngs)

    def drop_twice(self, x):
        return self.dropout(self.dropout(x))

    def __call__(self, x):
        return self.norm(x)


def test_a_modules_dropout_draws_as_in_a_loop(samples):
    ours, theirs = Net(None), Net(None)
    found = nnx.jit(lambda net, x: ragged.vmap(net.drop_twice)(x))(ours, pack(samples))
    expected = nnx.jit(lambda net: [net.drop_twice(x) for x in samples])(theirs)
    assert_close(unpack(found), expected)
    assert ours.dropout.rngs.count[...] == theirs.dropout.rngs.count[...] == 4


def test_batch_norm_weighs_the_present_samples_equally(samples):
    net = Net("batch")
    lifted = ragged.vmap(lambda x, net: net(x), axis_name="batch")
    found = nnx.jit(lambda net, x: lifted(x, net))(net, pack(samples))
    mean, square = (np.mean([(x**n).mean((0, 1)) for x in samples], 0) for n in (1, 2))
    assert_close(unpack(found), [(x - mean) / np.sqrt(square - mean**2 + 1e-5) for x in samples])
    assert_close(net.norm.mean[...], mean)
    with pytest.raises(TypeError, match=r"at norm\.mean\. For batch norm, give it .* axis_name"):
        nnx.jit(lambda net, x: ragged.vmap(net)(x))(Net(None), pack(samples))


@pytest.mark.parametrize(
    ("f", "options", "message"),
    [
        (lambda x: x, {"multiple_of": (2, 3)}, r"sample 2 of x has size \(8, 2\), which multiple"),
        (lambda x: x, {"min_size": (1, 3)}, r"size \(8, 2\), which is under min_size=3"),
        (lambda x: nnx.max_pool(x, (5, 1)).sum(), {}, "needs at least 5 along axis 0"),
    ],
)
def test_a_broken_promise_is_a_broken_bound(f, options, message, samples):
    with pytest.raises(ValueError, match=message):
        ragged.vmap(f, **options)(pack(samples))
    y = jax.jit(ragged.vmap(f, **options))(pack(samples))
    assert np.isnan(getattr(y, "data", y)).all()


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda x: x.ravel() @ jnp.ones((96, 2)), "`reshape` from .* flattens a sample"),
        (lambda x: jnp.fft.fft(x, axis=0), "`fft` from .* along a ragged axis.* to_padded"),
        (lambda x: x / len(x), r"as len\(x\), .* Use x.shape\[0\]"),
        (lambda x: x[np.arange(x.shape[0])], r"inside np.arange\(n\), .* use jnp.arange"),
        (lambda x: x * np.ones(x.shape), r"and NumPy do\."),
        (lambda x: sum(row for row in x), "scan or fori_loop in place of a loop"),
        (lambda x: jnp.zeros(int(1.5 * x.shape[0])), r"Stay in integers, as with 3 \* n // 2"),
        (lambda x: x / math.sqrt(x.shape[0]), r"math and NumPy do.* jnp.sqrt\(n\)"),
        (lambda x: x + jnp.ones((5, 1, 1))[: x.shape[0]], "up to a height of 5; give x a max_size"),
        (lambda x: x + jnp.ones((8, 1, 1)), "needs height to be 8. Resize"),
        (lambda x: x if x.shape[0] > 5 else -x, "cannot branch on a size"),
        (lambda x: x if x.shape[0] % 2 else -x, r"comparison of mod\(height, 2\) with 0"),
        (lambda x: x if x.shape[0] == x.shape[1] else -x, "comparison of height with width"),
        (lambda x: x if x.shape != (4, 6, 4) else -x, "comparison of height with 4"),
        (lambda x: x + jnp.repeat(x[::2], 2, 0), "height divides by 2; pass that as multiple_of"),
    ],
)
def test_a_refusal_names_the_operation_and_the_line(f, message, samples):
    with pytest.raises(TypeError, match=message) as refusal:
        jax.eval_shape(ragged.vmap(f), pack(samples))
    assert f"{__file__}:{f.__code__.co_firstlineno}" in str(refusal.value)
    assert ("pass that as multiple_of" in str(refusal.value)) == ("multiple_of" in message)


def test_a_refusal_inside_a_library_names_the_line_that_called_it(samples):
    lifted = ragged.vmap(nnx.LinearGeneral((8, 4), 2, axis=(0, 2), rngs=nnx.Rngs(0)))
    with pytest.raises(TypeError, match=rf"{re.escape(__file__)}:\d+ \(in .*flax.*linear.py:\d+\)"):
        jax.eval_shape(lifted, pack(samples))


def test_bad_arguments(samples):
    x = pack(samples)
    for call, message in [
        (lambda: ragged.vmap(3), "f is a int"),
        (lambda: ragged.vmap(abs, multiple_of=0), "multiple_of=0"),
        (lambda: ragged.vmap(abs, min_size=(1, 0)), "min_size=0"),
        (lambda: ragged.vmap(abs)(samples[0]), "x is a ndarray"),
        (lambda: ragged.vmap(jnp.add)(x, np.ones(2)), "others[0] has 2 entries, but x has 3"),
        (lambda: ragged.vmap(lambda a: a.transpose(2, 0, 1))(x), "Move the channels last"),
    ]:
        with pytest.raises((TypeError, ValueError), match=re.escape(message)):
            call()
    with pytest.raises(ZeroDivisionError):
        ragged.vmap(lambda a: 1 / 0)(x)
