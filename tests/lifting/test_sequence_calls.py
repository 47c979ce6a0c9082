"""Sequence models as they are called: their arguments, their memory, and other transformations."""

import functools
import pickle

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxops
from jaxops import LoDTensor, ragged
from tests.lifting import sequences
from tests.lifting.looping import check, pack, unpack
from tests.lifting.sequences import ATTENTION, OTHERS, WIDTH, clips
from tests.shipped.exactly import counted
from tests.support import assert_close
from tests.whole_model.checks import assert_same

pytestmark = pytest.mark.as_shipped


def attend_and_recur(w, x):
    return OTHERS["reversed"](w, ATTENTION["flax"](w, x))


def test_two_ragged_inputs_attend_and_align(rng):
    w, frames = sequences.weights(rng), clips(rng, (70, 9, 33))
    labels = [rng.integers(1, WIDTH, n, np.int32) for n in (5, 4, 25)]

    def loss(w, x, labels):
        q, *_ = sequences.heads(w, x)
        _, k, v = sequences.heads(w, w["table"][labels])
        logits = x + nn.dot_product_attention(q, k, v).reshape(x.shape)
        unpadded = jnp.zeros((1, x.shape[0])), jnp.zeros((1, labels.shape[0]))
        return optax.ctc_loss(logits[None], unpadded[0], labels[None], unpadded[1])[0]

    batch = pack(frames), LoDTensor.from_list([labels[0][:0], *labels], 40, (30,))
    lifted = jax.value_and_grad(lambda *a: ragged.vmap(loss, (None, 0, 0))(*a).sum())
    looped = jax.value_and_grad(lambda w: sum(map(loss, [w] * 3, frames, labels)))
    found, calls = counted(jax.jit(lifted), w, *batch)
    assert_same(found, jax.jit(looped)(w))
    assert calls["score_loop"] == 2


def test_a_class_token_a_position_grid_and_a_pyramid(rng):
    def f(w, image):
        circular = nn.Conv(WIDTH, (3, 3), 2, "CIRCULAR", use_bias=False)
        y = circular.apply({"params": {"kernel": w["table"][:27].reshape(3, 3, 3, WIDTH)}}, image)
        y += jax.image.resize(w["table"][:20].reshape(4, 5, WIDTH), y.shape, "cubic")
        levels = (level.reshape(-1, WIDTH) for level in (y, y[::2, ::2]))
        return ATTENTION["flax"](w, jnp.concatenate([w["vector"][None], *levels]))

    images = [rng.standard_normal((*size, 3), np.float32) for size in [(13, 20), (4, 7)]]
    assert check(f, sequences.weights(rng), images)["score_loop"] == 2


def test_attention_along_one_axis_of_an_image(rng):
    def f(w, image):
        q, k, v = ((image @ w[name]).reshape(*image.shape[:2], 4, -1) for name in "qkv")
        return nn.dot_product_attention(q, k, v).reshape(image.shape)

    images = [rng.standard_normal((*size, WIDTH), np.float32) for size in [(2, 40), (5, 3)]]
    assert check(f, sequences.weights(rng), images)["score_loop"] == 2


def test_memory_follows_the_capacity_and_explain_says_where_it_does_not(rng):
    w, samples = sequences.weights(rng), clips(rng, [1000] + [9] * 63)
    x = LoDTensor.from_list(samples, 2000, (1000,))

    def step_of(f):
        return jax.grad(lambda w, x: ragged.vmap(f, (None, 0))(w, x).data.sum())

    def padded_for(f):
        steps = jaxops.explain(step_of(f), w, x)
        return {step.reason for step in steps if step.op.endswith("_padded")}

    compiled = jax.jit(step_of(attend_and_recur)).lower(w, x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 30 * x.data.nbytes
    assert not padded_for(attend_and_recur)
    assert padded_for(lambda w, x: jnp.cumsum(x @ w["q"], 0)) == {
        "`cumsum` sees each sample padded to (1000,)"
    }


def test_off_the_cpu_it_is_plain_jax(rng, cpu_only):
    f = jax.jit(functools.partial(ragged.vmap(attend_and_recur, (None, 0)), sequences.weights(rng)))
    module = jax.export.export(f, platforms=["tpu"])(pack(clips(rng))).mlir_module()
    assert "custom_call" not in module and "x4x67x67xf32" in module


def test_under_jvp_vmap_and_a_second_derivative(rng):
    w, samples = sequences.weights(rng), clips(rng, (60, 2))

    def transformed(loss):
        def curvature(scale):
            return jax.jvp(jax.grad(lambda s: loss(w | {"k": w["k"] * s})), (scale,), (1.0,))

        return jax.jit(jax.vmap(curvature))(np.float32([0.5, 1]))

    def of_one(w, x):
        return jnp.sin(attend_and_recur(w, x)).mean()

    batch = pack(samples)
    found = transformed(lambda w: ragged.vmap(of_one, (None, 0))(w, batch).sum())
    assert_same(found, transformed(lambda w: sum(of_one(w, x) for x in samples)), 1e-4)


def test_under_shard_map(rng):
    def f(w, x):
        return OTHERS["switch"](w, attend_and_recur(w, x)).sum()

    def of_shard(w, stack):
        w, x = jax.lax.pcast(w, "data", to="varying"), jax.tree.map(lambda a: a[0], stack)
        return jax.lax.psum(ragged.vmap(f, (None, 0))(w, x).sum(), "data")

    w, samples = sequences.weights(rng), clips(rng, (60, 2))
    mesh = jax.make_mesh((1,), ("data",), (jax.sharding.AxisType.Auto,))
    whole = jax.shard_map(of_shard, mesh=mesh, in_specs=(jax.P(), jax.P("data")), out_specs=jax.P())
    found = jax.jit(jax.grad(whole))(w, ragged.shard(pack(samples), 1)[0])
    assert_same(found, jax.jit(jax.grad(lambda w: sum(f(w, x) for x in samples)))(w))


def test_in_axes_and_keywords(rng):
    samples, scales = clips(rng, (3, 5)), np.float32([[0, 1, 2]])

    def f(shared, batch, scale, *, shift, negate):
        y = batch["x"] * shared["w"] * scale[0] + shift
        return -y if negate else y

    lifted = ragged.vmap(f, in_axes=(None, 0, 1))
    found = lifted({"w": 3.0}, {"x": pack(samples)}, scales, shift=scales[0], negate=True)
    assert_close(unpack(found), [-(3 * x + 1) * n for n, x in enumerate(samples, 1)])
    assert_close(unpack(ragged.vmap(jnp.negative)(x=pack(samples))), [-x for x in samples])
    for in_axes, message in [
        ("0", "in_axes='0' must be an int, None"),
        ((0, 0), "does not match the 1 positional arguments"),
        (1, "in_axes has 1 for an argument of a LoDTensor"),
        (None, "no argument is mapped"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            ragged.vmap(jnp.negative, in_axes)(pack(samples))


def test_a_frozen_function(rng):
    w, samples = sequences.weights(rng), clips(rng)
    frozen = jaxops.freeze(functools.partial(ATTENTION["flax"], w))
    expected = jax.jit(lambda: [ATTENTION["flax"](w, x) for x in samples])()
    found, calls = counted(ragged.vmap(frozen), pack(samples))
    assert_close(unpack(found), expected)
    assert (calls["packed_var_conv"], calls["score_loop"]) == (3, 1)
    assert_close(unpack(jax.jit(ragged.vmap(lambda x: frozen(x)))(pack(samples))), expected)


def test_token_ids_have_no_channels():
    texts = [np.int32([4, 1, 2]), np.int32([7])]
    x = LoDTensor.from_list(texts, 6, (4,))
    (batched, *_), *_ = ragged.batches([(t, 0) for t in texts], 6, 2, 4)
    sums = jax.jit(ragged.vmap(jnp.cumsum))
    exported = jax.export.deserialize(jax.export.export(sums)(x).serialize())
    assert x.to_padded().tolist() == [[4, 1, 2, 0], [7, 0, 0, 0]]
    for same in (
        x,
        batched,
        pickle.loads(pickle.dumps(x)),
        LoDTensor.from_padded(x.to_padded(), [3, 1], 6),
    ):
        assert [y.tolist() for y in exported.call(same)] == [[4, 5, 7], [7]]
    assert ragged.vmap(lambda ids: jnp.eye(8)[ids])(x)[1].shape == (1, 8)
    assert ragged.vmap(lambda ids: ids[:, None])(x)[1].shape == (1, 1)


def decaying(w, x):
    """Past the real lengths, the powers overflow."""
    at = jnp.arange(x.shape[0], dtype=float)
    return jnp.tril((0.5 + w["slopes"][0] / 9) ** (at[:, None] - at)) * (x @ x.T) @ x / 16


def by_differences(w, x):
    """It takes no step on a single frame, and a step on zeros is NaN."""
    return jax.lax.scan(lambda c, d: (c + w["vector"] / d, None), x[0], jnp.diff(x, axis=0))[0]


@jax.custom_jvp
def running_sum(x):
    return jax.lax.scan(lambda total, row: (total + row,) * 2, 0 * x[0], x)[1]


running_sum.defjvps(lambda t, _, x: jax.lax.scan(lambda c, row: (c + row,) * 2, t[0], t)[1])


@pytest.mark.parametrize(
    ("f", "lengths"),
    [
        (decaying, (5, 1)),
        (by_differences, (1, 1)),
        (lambda w, x: running_sum(x * w["vector"]), (4, 1)),
    ],
)
def test_positions_and_steps_that_no_sample_has_give_no_gradient(f, lengths, rng):
    w, samples = sequences.weights(rng), clips(rng, lengths)
    x = LoDTensor.from_list(samples, 200, (200,))
    found = jax.jit(jax.grad(lambda w, x: ragged.vmap(lambda s: f(w, s).sum())(x).sum()))(w, x)
    expected = jax.jit(jax.grad(lambda w: sum(f(w, s).sum() for s in samples)))(w)
    assert_same(found, expected)


def test_no_samples_and_a_type_without_infinity(rng):
    nothing = LoDTensor.from_sizes(np.zeros((4, WIDTH), np.float32), [np.int32([])], (4,))
    y = jax.jit(ragged.vmap(attend_and_recur, (None, 0)))(sequences.weights(rng), nothing)
    assert y.to_list() == []
    x = LoDTensor.from_list([np.array(a, jnp.float8_e4m3fn) for a in ([-2], [1, 3, 2])])
    assert jax.jit(ragged.vmap(jnp.argmax))(x).tolist() == [0, 1]
