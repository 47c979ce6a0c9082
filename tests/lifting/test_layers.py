"""Every operation, in random compositions. JAXOPS_LIFTING_ROUNDS runs more of them."""

import os

import jax
import numpy as np
import pytest

from tests.lifting.layers import CHANNELS, LAYERS, weights
from tests.lifting.looping import check

DEPTH = 4
SIZES = {1: [(9,), (2,)], 2: [(5, 8), (3, 1)], 3: [(2, 5, 3), (4, 1, 2)]}


def compositions():
    """Each round uses every layer once."""
    for seed in range(int(os.environ.get("JAXOPS_LIFTING_ROUNDS", 1))):
        names = np.random.default_rng(seed).permutation(list(LAYERS)).tolist()
        for i, start in enumerate(range(0, len(names), DEPTH)):
            part = names[start : start + DEPTH]
            yield pytest.param(part, (2, 1, 3, 2)[(i + seed) % 4], id="-".join(part))


@pytest.mark.sampled(7)
@pytest.mark.parametrize(("names", "rank"), list(compositions()))
def test_a_composition_equals_a_loop(names, rank, rng):
    def f(w, x):
        for name in names:
            x = LAYERS[name](w, x)
        return x

    samples = [rng.standard_normal((*size, CHANNELS), np.float32) for size in SIZES[rank]]
    check(f, weights(rng, rank), samples)


@pytest.mark.parametrize("method", ["nearest", "linear"])
def test_resizing_to_and_from_a_fixed_size_past_an_empty_sample(method, rng):
    def f(w, x):
        fixed = jax.image.resize(x * w["vector"], (3, 2, CHANNELS), method, antialias=False)
        return jax.image.resize(fixed, x.shape, method, antialias=False)

    samples = [rng.standard_normal((*size, CHANNELS), np.float32) for size in SIZES[2]]
    assert check(f, weights(rng, 2), samples)["resize"] == 2


@pytest.mark.parametrize("names", [("group_norm", "squeeze_excite"), ("gram", "extremes", "dense")])
def test_loops_take_in_the_sums_and_spreads_of_large_samples(names, rng, cpu_only):
    def f(w, x):
        for name in ("conv", *names):
            x = LAYERS[name](w, x)
        return x

    samples = [rng.standard_normal((*size, CHANNELS), np.float32) for size in [(70, 61), (1, 9)]]
    calls = check(f, weights(rng, 2), samples, in_float64=True)
    assert calls["fused_loop"]
    if "group_norm" in names:
        assert not calls["resize"] and not calls["resize_grad"]


def test_the_kernels_run(rng, cpu_only):
    def f(w, x):
        for name in ("conv", "max_pool", "dense", "linear", "squeeze_excite"):
            x = LAYERS[name](w, x)
        return x.max((0, 1))

    samples = [rng.standard_normal((*size, CHANNELS), np.float32) for size in [(70, 61), (1, 9)]]
    calls = check(f, weights(rng, 2), samples)
    assert calls["var_conv"] == calls["var_conv_kernel_grad"] == 2
    assert all(calls[name] for name in ("max_pool", "resize", "image_max", "fused_loop"))
