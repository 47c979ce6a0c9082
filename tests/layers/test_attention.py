"""`jaxops.attention` against float64 NumPy, whose gradients are written out by hand."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import jaxops
from jaxops import LoDTensor, _cpu
from jaxops import linen as our_linen
from jaxops import nnx as our_nnx
from tests.support import (
    assert_close,
    assert_sizes_refused,
    cpu_settings,
    kernel_runs,
    pair_settings,
    targets_of,
)

HIDDEN = -0.7 * float(np.finfo(np.float32).max)
SETTINGS = (
    *({"instruction_set": name} for name in _cpu.info()["instruction_sets"]),
    {"workers": 7},
    {"workers": 64},
)
RAN = {("jaxops_attention", "gemm"): 1, ("jaxops_attention_grad", "gemm"): 1}


def expected(dy, q, k, v, bias=None, *, mask=True, scale=None, is_causal=False, **options):
    """The result, and the gradients of q, k, v and any bias."""
    group, scale = q.shape[2] // k.shape[2], q.shape[3] ** -0.5 if scale is None else scale
    dy, q, k, v = (np.float64(a).swapaxes(1, 2) for a in (dy, q, k, v))
    k, v = (np.repeat(a, group, 1) for a in (k, v))
    i, j = np.ogrid[: q.shape[2], : k.shape[2]]
    left, right = np.broadcast_to(options.get("local_window_size", np.inf), 2)
    queries, keys = (
        np.reshape(options.get(f"{name}_seq_lengths", np.inf), (-1, 1, 1, 1))
        for name in ("query", "key_value")
    )
    seen = mask & (i - j <= left) & (j - i <= (min(right, 0) if is_causal else right)) & (j < keys)
    scores = np.where(seen, scale * q @ k.mT + (0 if bias is None else bias), HIDDEN)
    weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-np.inf))
    weights = weights / weights.sum(-1, keepdims=True) * (i < queries)
    slopes = dy @ v.mT
    dscores = seen * weights * (slopes - (weights * slopes).sum(-1, keepdims=True))
    grouped = (
        a.reshape(len(a), a.shape[1] // group, group, *a.shape[2:]).sum(2)
        for a in (scale * dscores.mT @ q, weights.mT @ dy)
    )
    found = [a.swapaxes(1, 2) for a in (weights @ v, scale * dscores @ k, *grouped)]
    if bias is not None:
        shared = tuple(axis for axis, size in enumerate(bias.shape) if size == 1)
        found.append(dscores.sum(shared, keepdims=True))
    return found


def arrays(rng, queries, keys, batch=2, heads=4, key_heads=2, width=24, wide=40, dtype=np.float32):
    """The cotangent, the query, the key and the value."""
    shapes = (queries, heads, wide), (queries, heads, width)
    shapes += (keys, key_heads, width), (keys, key_heads, wide)
    return [rng.standard_normal((batch, *shape)).astype(dtype) for shape in shapes]


def with_gradients(function):
    def run(dy, *inputs):
        y, pullback = jax.vjp(function, *inputs)
        return [y, *pullback(dy)]

    return jax.jit(run)


def check(*given, **options):
    """The twin, and the kernels on each instruction set and for many workers."""
    wanted = expected(*given, **options)
    native, twin = (
        with_gradients(functools.partial(jaxops.attention, implementation=way, **options))
        for way in ("native", "xla")
    )
    for settings in (*SETTINGS, *(pair_settings() if given[0].dtype == jnp.bfloat16 else ())):
        with cpu_settings(**settings), kernel_runs() as runs:
            found = jax.device_get(native(*given))
        assert_close(found, wanted)
        assert {a.dtype for a in found} == {given[0].dtype} and targets_of(runs) == targets_of(RAN)
        assert "kernel" not in settings or {kernel for _, kernel in runs} == {"pairs"}
    assert_close(twin(*given), wanted)


@pytest.mark.parametrize(
    ("queries", "keys", "options"),
    [
        (1, 37, {}),
        (3, 700, {"key_value_seq_lengths": [613, 2]}),
        (197, 1100, {"scale": -0.3}),
        (600, 530, {"is_causal": True}),
        (70, 300, {"is_causal": True, "local_window_size": 20}),
        # The last queries see no key at all.
        (400, 290, {"local_window_size": (33, 5)}),
        (130, 600, {"query_seq_lengths": [0, 101], "key_value_seq_lengths": [9999, 259]}),
        (110, 300, {"key_value_seq_lengths": [0, 3], "is_causal": True}),
    ],
)
def test_lengths_and_windows(queries, keys, options, rng):
    check(*arrays(rng, queries, keys), **options)


@pytest.mark.parametrize("shape", [(2, 4, 50, 601), (1, 4, 50, 601), (2, 1, 1, 601)])
def test_a_bias_and_a_mask(shape, rng):
    """In some rows the whole first tile of keys is -inf, and one row is wholly masked."""
    bias, mask = rng.standard_normal(shape, np.float32), rng.random(shape) < 0.8
    bias[0, 0, :3, :550], mask[-1, -1, -1] = -np.inf, False
    check(*arrays(rng, 50, 601), bias, mask=mask)


def test_one_head_is_shared_among_the_workers(rng):
    check(*arrays(rng, 700, 900, batch=1, heads=1, key_heads=1, width=3, wide=1), is_causal=True)


def test_float64(rng):
    with jax.enable_x64():
        given = arrays(rng, 101, 530, dtype=np.float64)
        check(*given, rng.standard_normal((1, 1, 101, 530)), mask=rng.random(530) < 0.7)


@pytest.mark.parametrize(
    ("queries", "keys", "dtype"),
    [(21, 301, "bfloat16"), (2, 35, "bfloat16"), (101, 270, "float16")],
)
def test_16_bit_types_are_summed_in_float32(queries, keys, dtype, rng):
    given = arrays(rng, queries, keys, width=23, dtype=dtype)
    check(*given, rng.standard_normal((1, 4, queries, keys)).astype(dtype))


def test_huge_scores(rng):
    """One key has all of a row's weight, so nothing moves it."""
    dy, q, k, v = arrays(rng, 60, 600)
    check(dy, 3e4 * q, 3e4 * k, v)
    # These round every score to the same number, in JAX too.
    found = with_gradients(jaxops.attention)(dy, q, k, v, np.full((1, 1, 1, 600), -1e9, np.float32))
    assert_close([found[0], found[3]], [expected(dy, 0 * q, k, v)[i] for i in (0, 3)])


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 3, 3), (2, 0, 3), (2, 3, 0)])
def test_empty_arrays(batch, queries, keys, rng, implementation):
    given = arrays(rng, queries, keys, batch)
    attend = functools.partial(jaxops.attention, implementation=implementation)
    assert_close(with_gradients(attend)(*given), expected(*given))


def test_it_means_what_jax_means(rng):
    _, q, k, v = arrays(rng, 40, 50, wide=24)
    bias, mask = rng.standard_normal((4, 1, 50), np.float32), rng.random((40, 1)) < 0.9
    options = {"is_causal": True, "local_window_size": (9, 2), "scale": jnp.float32(0.4)}
    options |= {"query_seq_lengths": np.int32([33, 40]), "key_value_seq_lengths": np.int32([20, 0])}
    for given, named in (((q, k, v, bias, mask), options), ((q[0], k[0], v[0]), {})):
        found = jaxops.attention(*given, **named, implementation="native")
        assert_close(found, jax.nn.dot_product_attention(*given, **named))


def test_nan_stays_in_its_row_and_what_is_skipped_is_not_read(rng):
    dy, q, k, v = arrays(rng, 30, 200)
    lengths = {"key_value_seq_lengths": [77, 200]}
    wanted = expected(dy, q, k, v, **lengths)
    k[0, 77:] = v[0, 77:] = np.nan
    run = with_gradients(functools.partial(jaxops.attention, **lengths, implementation="native"))
    with kernel_runs():
        assert_close(run(dy, q, k, v), wanted)
    q[1, 5, 2, 0] = wanted[0][1, 5, 2] = np.nan
    assert_close(run(dy, q, k, v)[0], wanted[0])


def test_memory_is_linear_in_the_length(cpu_only):
    x = jax.ShapeDtypeStruct((1, 16384, 1, 64), np.float32)
    step = with_gradients(functools.partial(jaxops.attention, is_causal=True))
    by_xla = step.lower(x, x, x, x).compile().memory_analysis().temp_size_in_bytes
    with cpu_settings(workers=2):  # each has its own scratch
        own = max(each.workspace_bytes for each in jaxops.explain(step, x, x, x, x))
    assert 0 < by_xla + own < 4 * 16384**2 / 20


def test_a_constant_bias_gets_no_gradient(rng, cpu_only):
    _, q, k, v = arrays(rng, 5, 6)
    gradient = jax.grad(lambda q, bias: jaxops.attention(q, k, v, bias).sum())
    steps = jaxops.explain(gradient, q, np.ones((5, 6), np.float32))
    assert [len(step.results) for step in steps] == [2, 3]


def packed(rng, lengths, channels, capacity):
    """With NaN in the spare rows."""
    data = rng.standard_normal((capacity, channels), np.float32)
    data[sum(lengths) :] = np.nan
    return LoDTensor.from_sizes(data, [lengths])


@pytest.mark.parametrize("options", [{}, {"is_causal": True, "local_window_size": 40}])
def test_each_sample_of_a_ragged_batch_attends_within_itself(options, rng, implementation):
    queries, keys = (130, 0, 7, 1, 60), (300, 4, 0, 1, 9)
    dy, q = (packed(rng, queries, channels, 210) for channels in (20, 32))
    k, v = packed(rng, keys, 16, 320), packed(rng, keys, 10, 333)

    @jax.jit
    def run(dy, *tensors):
        def attend(*data):
            given = (x.with_data(own) for x, own in zip(tensors, data, strict=True))
            return jaxops.attention(*given, heads=4, implementation=implementation, **options).data

        return with_gradients(attend)(dy.data, *(x.data for x in tensors))

    alone = []
    for sample in zip(*(x.to_list() for x in (dy, q, k, v)), strict=True):
        pairs = zip(sample, (4, 4, 2, 2), strict=True)
        split = (a.reshape(1, len(a), heads, a.shape[1] // heads) for a, heads in pairs)
        alone.append([a.reshape(-1, np.prod(a.shape[2:])) for a in expected(*split, **options)])
    wanted = [
        LoDTensor.from_list(list(parts), like.capacity).data
        for parts, like in zip(zip(*alone, strict=True), (dy, q, k, v), strict=True)
    ]
    for settings in ({}, {"workers": 7}) if implementation == "native" else ({},):
        with cpu_settings(**settings):
            assert_close(jax.device_get(run(dy, q, k, v)), wanted)


def test_traced_lengths_past_the_capacity_are_refused():
    @jax.jit
    def attend(lengths):
        x = LoDTensor.from_sizes(jnp.ones((8, 4)), [lengths])
        return jaxops.attention(x, x, x, heads=2).data

    assert_sizes_refused(lambda: attend(np.int32([5, 4])), "lengths of query")


X, RAGGED = np.ones((2, 5, 4, 8), np.float32), LoDTensor.from_list([np.ones((3, 8), np.float32)])


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        ((X[0, 0], X, X), {}, r"query has shape \(4, 8\)"),
        ((X, X[None], X), {}, "key has shape .* at most 4 axes"),
        ((X, X[..., :7], X), {}, "key has shape .* share the batch and the width"),
        ((X, X, X[:, :4]), {}, "value has shape"),
        ((X, X[:, :, :3], X[:, :, :3]), {}, "4 heads, .* multiple of key's 3"),
        ((X, X, X, np.ones((5, 4))), {}, r"bias has shape \(5, 4\)"),
        ((X, X, X), {"mask": np.ones((5, 5))}, "mask is float32"),
        ((X, X, X), {"query_seq_lengths": [1]}, "query_seq_lengths is int32 of shape"),
        ((X, X, X), {"local_window_size": (1, 2, 3)}, "local_window_size="),
        ((X, X, X), {"is_causal": "yes"}, "is_causal='yes'"),
        ((X, X, X), {"heads": 2}, "heads=2, but query has 4"),
        ((RAGGED,) * 3, {}, "heads=None"),
        ((RAGGED,) * 3, {"heads": 3}, "heads=3 must divide"),
        ((RAGGED, X, X), {"heads": 2}, "key is a ndarray"),
        ((RAGGED,) * 3, {"heads": 2, "mask": True}, "mask is for arrays"),
    ],
)
def test_bad_arguments_are_named(given, options, message):
    with pytest.raises((TypeError, ValueError), match=f"attention: .*{message}"):
        jaxops.attention(*given, **options)


@pytest.mark.parametrize("dropout_rate", [0.0, 0.3])
def test_as_flaxs_attention_fn(dropout_rate, rng):
    x = rng.standard_normal((2, 3, 40, 16), np.float32)
    mask = linen.make_causal_mask(x[:1, :, :, 0])

    def in_linen(**function):
        layer = linen.MultiHeadAttention(2, dropout_rate=dropout_rate, **function)
        key = jax.random.key(0)
        return layer.init_with_output(key, x, mask=mask, deterministic=False, dropout_rng=key)[0]

    def in_nnx(**function):
        layer = nnx.MultiHeadAttention(
            2, 16, dropout_rate=dropout_rate, **function, rngs=nnx.Rngs(0)
        )
        return layer(x, mask=jnp.tile(mask, (2, 1, 1, 1, 1)), decode=False, deterministic=False)

    for run, library in ((in_linen, our_linen), (in_nnx, our_nnx)):
        function = pickle.loads(pickle.dumps(library.dot_product_attention))
        with kernel_runs() as runs:
            found = jax.jit(functools.partial(run, attention_fn=function))().block_until_ready()
        assert runs["jaxops_score_loop" if dropout_rate else "jaxops_attention", "gemm"] == 1
        assert_close(found, jax.jit(run)())
