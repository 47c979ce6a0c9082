"""Functions of weights and one `(length, 16)` sample, which relate its positions to each other."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

import jaxops

WIDTH, LONGEST = 16, 80


def weights(rng):
    shapes = dict.fromkeys("qkv", (WIDTH, WIDTH))
    shapes |= {"table": (LONGEST, WIDTH), "buckets": (9, 4), "slopes": (4,), "vector": (WIDTH,)}
    return {name: np.float32(rng.normal(0, 0.25, shape)) for name, shape in shapes.items()}


def clips(rng, lengths=(67, 1, 21)):
    return [rng.standard_normal((n, WIDTH), np.float32) for n in lengths]


def heads(w, x, count=4):
    return [(x @ w[name]).reshape(x.shape[0], count, -1) for name in "qkv"]


def attending(weigh):
    """`weigh(w, scores, i, j)` gets `(heads, n, n)` scores, and each one's row and column."""

    def f(w, x):
        q, k, v = heads(w, x)
        at = jnp.arange(x.shape[0])
        weights = weigh(w, jnp.einsum("qhd,khd->hqk", q, k), at[:, None], at[None])
        return jnp.einsum("hqk,khd->qhd", weights, v).reshape(x.shape)

    return f


def joined(attend):
    return lambda w, x: attend(*heads(w, x)).reshape(x.shape)


def grouped(w, x):
    q, k, v = heads(w, x)
    return jax.nn.dot_product_attention(q, k[:, :2], v[:, 2:], is_causal=True).reshape(x.shape)


def sliced_mask(w, scores, i, j):
    n = scores.shape[-1]
    mask = np.tril(np.ones((LONGEST, LONGEST), bool))
    return nn.softmax(jnp.where(jnp.asarray(mask)[:n, :n], scores, -1e9))


def dropped(w, scores, i, j):
    return nn.softmax(scores) * jax.random.bernoulli(jax.random.key(0), 0.8, scores.shape)


def to_fewer_keys(w, x):
    q, k, v = heads(w, x)
    return nn.dot_product_attention(q, k[::2], v[::2]).reshape(x.shape)


def stacked(w, x):
    def layer(x, scale):
        return x + scale * joined(nn.dot_product_attention)(w, x), None

    return lax.scan(layer, x, w["slopes"][:2])[0]


def shifted(w, scores, i, j):
    """Transformer-XL's, which turns scores by distance into scores by position."""
    count, n, _ = scores.shape
    moved = jnp.pad(scores, ((0, 0), (0, 0), (1, 0))).reshape(count, n + 1, n)[:, 1:]
    return nn.softmax(scores + moved)


def to_a_fixed_memory(w, x):
    q, *_ = heads(w, x)
    memory = (w["table"][:24] * x.mean(0)).reshape(24, 4, -1)
    return nn.dot_product_attention(q, memory, memory).reshape(x.shape)


# A score loop takes these.
ATTENTION = {
    "flax": joined(nn.dot_product_attention),
    "jax_grouped_causal": grouped,
    "own_op": joined(lambda *qkv: jaxops.attention(*qkv, local_window_size=(9, 2))),
    "tril": attending(lambda w, s, i, j: nn.softmax(s, where=jnp.tril(jnp.ones(s.shape, bool)))),
    "sliced_mask": attending(sliced_mask),
    "alibi": attending(lambda w, s, i, j: nn.softmax(s - w["slopes"][:, None, None] * abs(i - j))),
    "buckets": attending(
        lambda w, s, i, j: nn.softmax(s + w["buckets"][jnp.clip(i - j, -4, 4)].transpose(2, 0, 1))
    ),
    "capped_mean": attending(lambda w, s, i, j: nn.sigmoid(5 * jnp.tanh(s / 5)) / s.shape[-1]),
    "dropout": attending(dropped),
    "fewer_keys": to_fewer_keys,
    "stacked": stacked,
    "checkpoint": jax.checkpoint(joined(nn.dot_product_attention)),
}


def recurrent(w, x, reverse=False):
    def step(h, frame):
        h = jnp.tanh(frame @ w["q"] + h @ w["k"] + w["vector"])
        return h, h * frame

    last, ys = lax.scan(step, w["vector"], x, reverse=reverse)
    return ys + last


def dividing(w, x):
    """Its step is NaN on zeros, which a finished sample must not be given."""
    total, ys = lax.scan(lambda c, row: (c + jnp.log(row**2) * w["vector"] / 9, c / row), x[0], x)
    return jnp.tanh(ys) + total


def counting(w, x):
    def step(i, state):
        return jnp.tanh(state[0] + x[i] * w["vector"]), state[1].at[i].set(state[0])

    return lax.fori_loop(1, x.shape[0], step, (x[0], x))[1]


def aligned(w, x):
    n = x.shape[0]
    labels = jnp.arange((n + 2) // 3) % 5 + 1
    loss = optax.ctc_loss((x @ w["q"])[None], jnp.zeros((1, n)), labels[None], 0.0 * labels[None])
    return loss / n


def by_sample(w, x):
    """The first branch is NaN in the samples that do not take it."""
    branches = [
        lambda x: x * jnp.sqrt(3.5 - x.shape[0] * w["vector"] ** 0) * w["vector"],
        lambda x: jnp.tanh(x @ w["q"]) - x.mean(0),
        lambda x: x[::-1],
        lambda x: x / 0 * w["vector"],
    ]
    return lax.switch(jnp.searchsorted(np.array([3, 30]), jnp.asarray(x.shape[0])), branches, x)


def halving(w, x):
    y = lax.while_loop(lambda y: abs(y).sum() > 9, lambda y: y / 2, lax.stop_gradient(x))
    return x * y


def with_token(w, x):
    tokens = jnp.concatenate([w["vector"][None], x])
    return tokens + w["table"][: tokens.shape[0]]


def on_channels(w, x):
    knots = jnp.linspace(-2, 2, WIDTH)
    found = jnp.interp(x, knots, w["vector"]) + jnp.searchsorted(knots, x)
    return jnp.tile(found, 2)[:, 8:24] + jnp.tile(x, (2, 1))[1:][: x.shape[0]].sum(0)


def written(w, x):
    y = lax.dynamic_update_slice(x, w["q"][:1, :4], (x[:, 0].argmax(), 3))
    y = lax.dynamic_update_slice(jnp.pad(y, ((0, 4), (0, 0))), 2 * x, (3, 0))
    bins = jax.ops.segment_sum(x, jnp.arange(x.shape[0]) % 5, 4)
    return y.at[1:].multiply(y[:-1]).at[jnp.array([0, 30])].set(bins[:2]).at[-1].max(bins[2])


def odd_windows(w, x):
    y = lax.reduce_window(x, 0.0, lax.add, (2, 1), (2, 1), "SAME", window_dilation=(3, 1))
    kernel = (w["table"][:3] * x.mean(0))[:, None]
    numbers = "NWC", "WIO", "NWC"
    options = {"dimension_numbers": numbers, "feature_group_count": WIDTH}
    return y + lax.conv_general_dilated(x[None], kernel, (2,), "SAME", **options)[0]


def with_a_key_for_each_step(w, x):
    def step(state, given):
        (h, key), (frame, own) = state, given
        noise = jax.random.uniform(own, h.shape) - jax.random.uniform(key, h.shape)
        return (jnp.tanh(h * noise + frame), jax.random.fold_in(key, 1)), h

    keys = jax.random.split(jax.random.key(0), x.shape[0])
    kept = jax.vmap(lambda key: jax.random.bernoulli(key, 0.7, (WIDTH,)))(keys)
    x = lax.optimization_barrier(jax.device_put(x * kept))
    return lax.scan(step, (w["vector"], jax.random.key(1)), (x, keys))[1]


OTHERS = {
    "shifted": attending(shifted),
    "fixed_memory": to_a_fixed_memory,
    "linear_attention": lambda w, x: x @ (x.T @ jnp.tanh(x @ w["k"])) / x.size,
    "distances": lambda w, x: (
        x * jnp.log(((x[:, None] - 2 * x) ** 2 * w["vector"] ** 2).sum(-1)).mean()
    ),
    "weights": lambda w, x: nn.softmax(x @ w["q"] @ x[::2].T)[..., None],
    "recurrent": recurrent,
    "reversed": lambda w, x: recurrent(w, x, True),
    "dividing": dividing,
    "fori_loop": counting,
    "keys": with_a_key_for_each_step,
    "ctc": aligned,
    "switch": by_sample,
    "while": halving,
    "class_token": with_token,
    "on_channels": on_channels,
    "written": written,
    "odd_windows": odd_windows,
    "cumulative": lambda w, x: (
        jnp.cumsum(x * w["vector"], 0) / 4
        + lax.cumlogsumexp(x, 0, reverse=True)
        + lax.cummin(x, 0, reverse=True)
        + jnp.prod(1 + x / 9, 0)
    ),
    "ranked": lambda w, x: (
        jnp.sort(x * w["vector"], 0)
        + x[jnp.argsort(-x[:, 0])]
        + x[x[:, 1].argmin()]
        + jnp.median(x)
    ),
    "factorised": lambda w, x: jnp.linalg.cholesky(
        jnp.tanh(x * w["vector"]).reshape(-1, 4, 4) + 5 * jnp.eye(4)
    ).reshape(x.shape),
    "top_k": lambda w, x: sum(lax.top_k(jnp.concatenate([x, x * w["vector"]]).T, 2)),
    "reflected_to_a_multiple": lambda w, x: (
        jnp.pad(x, ((0, -x.shape[0] % 8), (0, 0)), "reflect").reshape(-1, 8, WIDTH).mean(1)
    ),
}
