"""Random spellings of attention: layouts, masks, steps on the scores, and what else is returned.

`python -m tests.shipped.attention_programs FIRST COUNT` runs many.
"""

import random
import sys

import jax
import jax.numpy as jnp
import numpy as np

from tests.shipped.exactly import counted, fast, normal
from tests.whole_model.checks import in_float64


def _masks(draw, sizes):
    i, j = jnp.arange(sizes["t"])[:, None], jnp.arange(sizes["s"])
    lengths = np.array([draw.randint(1, sizes["s"]) for _ in range(sizes["b"])])
    return [
        j <= i,
        (j <= i + 5) & ((j >= i - 40) | (j == 0)),
        j < lengths[:, None, None, None],
        j >= sizes["s"] - lengths[:, None, None, None],
        (j // 32 == i // 32) | (j == sizes["s"] - 1),
    ]


def generate(seed):
    """A function of float arrays, and its arguments."""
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
        seen, also = draw.choice(_masks(draw, sizes)), []
        steps = [
            lambda s: s + bias,
            lambda s: s * (1 + bias / 9),
            lambda s: 3 * jnp.tanh(s / 3),
            lambda s: jax.nn.leaky_relu(s),
            lambda s: s - s.mean(-1, keepdims=True),
            lambda s: s - s.mean(draw.choice([0, 1, 2]), keepdims=True) / 2,
            lambda s: jnp.einsum("bhts,h->bhts", s, jnp.arange(1.0, sizes["h"] + 1) / 2),
            lambda s: (s.reshape(-1, sizes["s"]) * 0.9).reshape(s.shape),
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

    return f, [normal(*shape, seed=seed + i) for i, shape in enumerate(shapes)]


def check(seed):
    """Gives the number of score loops. An error may be 2e-5 of its result, or 4 times JAX's own."""
    f, args = generate(seed)

    def loss(*args):
        results = f(*args)
        return sum(jnp.sin(y).sum() for y in jax.tree.leaves(results)), results

    step = jax.grad(loss, range(len(args)), has_aux=True)
    found, calls = counted(fast(step), *args)
    leaves = map(jax.tree.leaves, (found, jax.jit(step)(*args), in_float64(step, *args)))
    for ours, plain, exact in zip(*leaves, strict=True):
        # Where float64 itself gives no number, JAX's float32 is the only answer.
        exact = np.where(np.isfinite(exact), exact, np.float64(plain))
        limit = max(
            2e-5 * max(np.abs(exact).max(), 0.1), 4 * np.abs(np.float64(plain) - exact).max()
        )
        np.testing.assert_allclose(np.float64(ours), exact, 0, limit, err_msg=f"seed {seed}")
    return calls["score_loop"]


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    print(*(f"{seed}: {check(seed)} loops" for seed in range(first, first + count)), sep="\n")
