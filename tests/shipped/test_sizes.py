"""Whatever a lifted function asks or assumes about a size, it equals a loop or is refused."""

import itertools
import operator

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxops import LoDTensor, ragged
from tests.support import assert_close


def images(*sizes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal((*size, 3), np.float32) for size in sizes]


def equals_a_loop(f, samples, bounds=(), **options):
    found = jax.jit(ragged.vmap(f, **options))(LoDTensor.from_list(samples, *bounds))
    assert_close(list(found), [jax.jit(f)(x) for x in samples])


def length_or_one(x):
    try:
        return len(x)
    except TypeError:
        return 1


def longer_gradient(x):
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, g: (g * (2 if g.shape[0] > 6 else 1),))
    return identity(x)


ONE, OTHER = images((2,), (2,))
BRANCHES = {
    "library": lambda x: eqx.nn.MaxPool2d(2, 2, use_ceil=True)(jnp.moveaxis(x, -1, 0)).mean(),
    "call": lambda x: x * (2 if operator.eq(x.shape[0], 5) else 1),
    "one": lambda x: x[::2] * (2 if x.shape[1] == 1 else 1),
    "cropped": lambda x: (-x if x.shape[0] == 8 else x)[:, 1:-1],
    "ratio": lambda x: x * (2 if x.shape[0] == 2 * x.shape[1] else 1),
    "area": lambda x: x * (2 if x.size == 96 else 1),
    "both": lambda x: x * (2 if x.shape[0] % 2 == 0 and x.shape[1] < 5 else 1),
    "float": lambda x: x * (2 if x.shape[0] == 5.0 else 1),
    "builtin": lambda x: x * max(x.shape[0], 6),
    "in_jit": lambda x: jax.jit(lambda x: -x if x.shape[0] in range(4, 6) else x)(x),
    "in_scan": lambda x: jax.lax.fori_loop(0, 2, lambda _, x: x + (x.shape[0] == 5), x),
    "weights": lambda x: x.sum() * (ONE if x.shape[0] == 5 else OTHER),
    "move": lambda x: x[::-1] if x.shape[0] == 5 else x,
    "slight": lambda x: x * (1.001 if x.shape[0] == 5 else 1.0),
    "hash": lambda x: x * {5: 2.0}.get(x.shape[0], 1.0),
    "hashed_pair": lambda x: x * (2 if x.shape[:2] in {(5, 5)} else 1),
    "type": lambda x: x * (2 if isinstance(x.shape[0], int) else 1),
    "text": lambda x: x * len(str(x.shape[0])),
    "caught": lambda x: x * length_or_one(x),
    "in_jax": lambda x: jnp.convolve(x[:, 0, 0], jnp.ones(7), "valid").sum(),
    "len": lambda x: x * len(x),
}


@pytest.mark.parametrize("name", BRANCHES)
def test_a_branch_is_refused_with_its_line(name):
    f, x = BRANCHES[name], LoDTensor.from_list(images((8, 4), (5, 5), (9, 1)))
    for lifted in (ragged.vmap(f), jax.jit(ragged.vmap(f))):
        with pytest.raises(TypeError, match=r"^ragged\.vmap") as refusal:
            lifted(x)
        assert f"{__file__}:{f.__code__.co_firstlineno}" in str(refusal.value)


def test_a_branch_in_a_custom_derivative_is_refused():
    with pytest.raises(TypeError, match="comparison of length with 6"):
        jax.jit(ragged.vmap(longer_gradient))(LoDTensor.from_list(images((3,), (9,))))


def test_a_far_branch_is_found_only_if_a_sample_can_reach_it():
    def f(x):
        return x.sum() * (2 if x.shape[:2] == (1000, 900) else 1)

    samples = images((8, 4), (5, 5))
    equals_a_loop(f, samples, (100, (2000, 2000)))
    roomy = jax.eval_shape(lambda: LoDTensor.from_list(samples, 10**6, (2000, 2000)))
    with pytest.raises(TypeError, match=r"sample of size \(1000, 900\)"):
        jax.eval_shape(ragged.vmap(f), roomy)


@pytest.mark.parametrize(
    ("f", "options"),
    [
        (lambda x: x.sum() * (2 if x.shape[0] < 100 else 1), {}),
        (lambda x: x.sum() * (2 if x.shape[1] > 3 else 1), {"min_size": (1, 4)}),
        (BRANCHES["library"], {"multiple_of": 2}),
    ],
)
def test_the_bounds_can_settle_a_branch(f, options):
    equals_a_loop(f, images((8, 4), (6, 6)), **options)


def test_concrete_sizes_can_settle_a_branch():
    def f(x):
        return x.sum() * {5: 2.0}.get(x.shape[0], 1.0) * (3 if x.shape[1] > 3 else 1)

    samples = images((8, 4), (6, 6))
    x = LoDTensor.from_list(samples)
    assert_close(list(jax.jit(lambda: ragged.vmap(f)(x))()), list(map(f, samples)))


def checked(x):
    if x.shape[0] < 4:
        raise ValueError("too short")
    return x.sum()


def projected(x):
    y = x[::2, ::2]
    return y.sum() + (x.sum() if y.shape == x.shape else 0)


@pytest.mark.parametrize(
    ("f", "small", "error"), [(checked, (3, 9), ValueError), (projected, (1, 1), TypeError)]
)
def test_a_size_that_is_too_small_is_a_broken_bound(f, small, error):
    lifted, bounds = jax.jit(ragged.vmap(f)), (100, (9, 9))
    good, bad = images((8, 4), (4, 1)), images((8, 4), small)
    assert_close(list(lifted(LoDTensor.from_list(good, *bounds))), list(map(f, good)))
    assert np.isnan(lifted(LoDTensor.from_list(bad, *bounds))).all()
    with pytest.raises(error, match=rf"^ragged\.vmap: .*size \({small[0]}, {small[1]}\)"):
        ragged.vmap(f)(LoDTensor.from_list(bad))


def by_clip(f, clips, x):
    """Pairs of a lifted result and a loop's, for an `f` that gives a list and takes NumPy too."""
    results = jax.jit(ragged.vmap(lambda x: f(jnp, x)))(x)
    parts = [y.to_list() if isinstance(y, LoDTensor) else y for y in results]
    for i, clip in enumerate(clips):
        yield from zip((part[i] for part in parts), f(np, clip), strict=True)


def test_a_sample_that_is_shorter_than_a_slice():
    def f(xp, x):
        joined = xp.concatenate([x[5:], x[:5]]) + x
        last, steps = x[-5:], x[2:] - x[:-2]
        middle, size = x[x.shape[0] // 2 - 2 : x.shape[0] // 2 + 2], x.shape[0]
        others = [middle, x[size - 5 :], x[: 4 - size], x * xp.linspace(1, 2, size)[:, None]]
        return [
            *others,
            last,
            last.mean(0),
            x[:5].max(0),
            x[4:].sum(0),
            steps,
            joined,
            x[-6:-2:2],
            x[99:],
        ]

    clips = images((3,), (12,), (1,), (5,))
    for found, expected in by_clip(f, clips, LoDTensor.from_list(clips)):
        assert_close(found, expected)


def test_a_sample_that_is_shorter_than_a_padding():
    def f(xp, x):
        ways = [{"mode": mode} for mode in ("reflect", "symmetric", "wrap", "edge")]
        ways += [way | {"reflect_type": "odd"} for way in ways[:2]]
        padded = [xp.pad(x, ((5, 3), (0, 0)), **way) for way in ways]
        return [*padded, xp.pad(x, ((0, -x.shape[0] % 4), (1, 1)), "reflect")]

    clips = images((3,), (12,), (1,), (2,))
    for found, expected in by_clip(f, clips, LoDTensor.from_list(clips)):
        assert_close(found, expected)


def test_a_slice_that_must_have_its_whole_size_still_lifts():
    def f(x):
        return jnp.fft.fft(x[-5:], axis=0).real.sum(1)[0]

    equals_a_loop(f, images((6,), (12,)))
    with pytest.raises(ValueError, match="needs at least 5"):
        ragged.vmap(f)(LoDTensor.from_list(images((3,), (12,))))


@pytest.mark.parametrize("then", [jnp.ravel, lambda x: jnp.sort(x, 0)])
def test_a_slice_that_is_flattened_or_sorted_is_stacked(then):
    samples = images((6,), (12,))
    found = jax.jit(ragged.vmap(lambda x: then(x[-5:])))(LoDTensor.from_list(samples))
    assert_close(found, np.stack([then(x[-5:]) for x in samples]))


def test_a_function_that_draws_new_constants_is_no_branch():
    counter, samples = itertools.count(2), images((3,), (5,))
    found = ragged.vmap(lambda x: x.sum() * next(counter))(LoDTensor.from_list(samples))
    assert_close(list(found), [x.sum() * 2 for x in samples])


def test_arithmetic_on_sizes_does_not_wrap():
    x = LoDTensor.from_list(images((300,), (5,)))
    with pytest.raises(TypeError, match=r"length\^4 can pass 32 bits"):
        ragged.vmap(lambda x: x.sum() / x.shape[0] ** 4)(x)


def test_a_window_over_nothing_is_a_broken_bound():
    def f(x):
        return jax.lax.reduce_window(x[: x.shape[0] % 4], 0.0, jax.lax.add, (2, 1), (1, 1), "SAME")

    with pytest.raises(ValueError, match=r"size \(8,\), for which a layer comes out empty"):
        ragged.vmap(f)(LoDTensor.from_list(images((3,), (8,))))


def test_a_branch_that_matters_only_for_long_samples_is_refused():
    x = LoDTensor.from_list(images((3,), (8,)), 400, (400,))
    with pytest.raises(TypeError, match=r"comparison of mod\(length, 2\) with 0"):
        jax.eval_shape(ragged.vmap(lambda x: (x[:300] if x.shape[0] % 2 else x).sum()), x)
