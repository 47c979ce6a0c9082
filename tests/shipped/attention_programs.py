"""Random spellings of attention: layouts, masks, steps on the scores, and what else is returned.

`python -m tests.shipped.attention_programs FIRST COUNT` runs many.
"""

import random
import sys

import jax
import jax.numpy as jnp
import numpy as np

from jaxops import ragged
from tests.lifting.looping import pack, unpack
from tests.shipped.exactly import counted, fast, normal
from tests.whole_model.checks import in_float64


def _masks(draw, sizes, rows, columns):
    i, j = jnp.arange(rows)[:, None], jnp.arange(columns)
    lengths = np.array([draw.randint(1, sizes["s"]) for _ in range(sizes["b"])])
    return [
        j <= i,
        (j <= i + 5) & ((j >= i - 40) | (j == 0)),
        j < lengths[:, None, None, None],
        j >= jnp.asarray(columns) - lengths[:, None, None, None],
        (j // 32 == i // 32) | (j == columns - 1),
    ]


def generate(seed, is_ragged=False):
    """A function of float arrays, its arguments, and the axis of the first three's positions."""
    draw = random.Random(seed)
    sizes = {
        "b": draw.choice([1, 2, 3]),
        "h": draw.choice([1, 2, 4]),
        "d": draw.choice([4, 16, 19]),
    }
    sizes |= {"t": draw.choice([1, 2, 33, 128, 130]), "s": draw.choice([64, 128, 130, 300])}
    sizes["e"] = draw.choice([1, 16, 40, sizes["s"]])

    def shuffled(letters):
        return "".join(draw.sample(letters, len(letters)))

    shared = draw.choice(["bh", "bh", "b", "h"])
    q, k, v, y = map(shuffled, ("bhtd", f"{shared}sd", draw.choice([shared, "bh"]) + "se", "bhte"))
    bias = [sizes[axis] if draw.random() < 0.6 else 1 for axis in "bhts"]
    shapes = *([sizes[axis] for axis in axes] for axes in (q, k, v)), bias
    choices = draw.getstate()

    def f(query, key, value, bias):
        draw.setstate(choices)
        s = jnp.einsum(f"{q},{k}->bhts", query, key) / sizes["d"] ** 0.5
        if is_ragged:
            own = zip(bias.shape, s.shape, strict=True)
            bias = bias[tuple(slice(size if whole > 1 else None) for whole, size in own)]
        seen, also = draw.choice(_masks(draw, sizes, *s.shape[2:])), []
        steps = [
            lambda s: s + bias,
            lambda s: s * (1 + bias / 9),
            lambda s: 3 * jnp.tanh(s / 3),
            lambda s: jax.nn.leaky_relu(s),
            lambda s: s - s.mean(-1, keepdims=True),
            lambda s: s - s.mean(draw.choice([0, 1, 2]), keepdims=True) / 2,
            lambda s: jnp.einsum("bhts,h->bhts", s, jnp.arange(1.0, sizes["h"] + 1) / 2),
            lambda s: (s.reshape(-1, s.shape[3]) * 0.9).reshape(s.shape),
            lambda s: jnp.exp(s.mT / 4).mT,
            lambda s: s + s[..., ::-1] / 2,
        ]
        hide = [
            lambda s: s,
            lambda s: jnp.where(seen, s, -jnp.inf),
            lambda s: s + jnp.where(seen, 0, -1e4),
            lambda s: jnp.where(seen, s, -20),
        ]
        normalise = [
            jax.nn.softmax,
            lambda s: jax.nn.softmax(s, where=seen),
            lambda s: jnp.exp(jax.nn.log_softmax(s)),
            lambda s: jax.nn.sigmoid(s) * seen / 9,
            lambda s: jnp.exp(s) / (1 + jnp.exp(s).sum(-1, keepdims=True)),
        ]
        for step in (*draw.sample(steps, draw.randint(0, 3)), *map(draw.choice, (hide, normalise))):
            if draw.random() < 0.1:
                also.append(draw.choice([s, s.sum(0), s.sum((1, 2)), s.max(-1), s.mT]) / 9)
            s = step(s)
        return jnp.einsum(f"bhts,{v}->{y}", s, value), [jnp.tanh(each) for each in also]

    return (
        f,
        [normal(*shape, seed=seed + i) for i, shape in enumerate(shapes)],
        [q.index("t"), k.index("s"), v.index("s")],
    )


def _compare(found, step, args, seed):
    """An error may be 2e-5 of its result, or 4 times JAX's own."""
    leaves = map(jax.tree.leaves, (found, jax.jit(step)(*args), in_float64(step, *args)))
    for ours, plain, exact in zip(*leaves, strict=True):
        # Where float64 itself gives no number, JAX's float32 is the only answer.
        exact = np.where(np.isfinite(exact), exact, np.float64(plain))
        limit = max(
            2e-5 * max(np.abs(exact).max(), 0.1), 4 * np.abs(np.float64(plain) - exact).max()
        )
        np.testing.assert_allclose(np.float64(ours), exact, 0, limit, err_msg=f"seed {seed}")


def check(seed):
    """Gives the number of score loops."""
    f, args, _ = generate(seed)

    def loss(*args):
        results = f(*args)
        return sum(jnp.sin(y).sum() for y in jax.tree.leaves(results)), results

    step = jax.grad(loss, range(len(args)), has_aux=True)
    found, calls = counted(fast(step), *args)
    _compare(found, step, args, seed)
    return calls["score_loop"]


def check_lifted(seed):
    """As `check`, under `ragged.vmap` and against a loop."""
    f, (*arrays, bias), axes = generate(seed, is_ragged=True)
    arrays = [np.moveaxis(array, axis, 0) for array, axis in zip(arrays, axes, strict=True)]
    samples = [[a[:n].reshape(n, -1) for n in (len(a) // 3 + 1, len(a))] for a in arrays]

    def loss(bias, *flat):
        whole = (x.reshape(-1, *a.shape[1:]) for x, a in zip(flat, arrays, strict=True))
        results = f(*map(jnp.moveaxis, whole, [0] * 3, axes), bias)
        return sum(jnp.sin(y).sum() for y in jax.tree.leaves(results))

    def lifted(bias, data, batches):
        def of_one(query, pair):
            return loss(bias, query, *jnp.split(pair, [batches[1].channels], 1))

        query, pair = batches[0].with_data(data[0]), batches[1].with_data(jnp.hstack(data[1:]))
        return ragged.vmap(of_one)(query, pair).sum()

    def looped(bias, samples):
        return sum(map(loss, [bias] * 2, *samples))

    batches = list(map(pack, samples))
    step = jax.jit(jax.value_and_grad(lifted, (0, 1)))
    (total, (dbias, data)), calls = counted(step, bias, [x.data for x in batches], batches)
    found = total, dbias, [unpack(x.with_data(d)) for x, d in zip(batches, data, strict=True)]
    _compare(found, jax.value_and_grad(looped, (0, 1)), (bias, samples), seed)
    return calls["score_loop"]


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    for seed in range(first, first + count):
        print(f"{seed}: {check(seed)} loops, and {check_lifted(seed)} when lifted")
