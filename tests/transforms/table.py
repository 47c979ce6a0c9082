"""Each op beside the same function in plain JAX, for the tests of every transformation."""

import dataclasses
import functools
import re
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.support import assert_close

BATCH = 8
IMAGES = (BATCH, 5, 4, 4)
SIZES = ((3, 4), (0, 0), (5, 2))
CAPACITY = 24
# Second derivatives and sums across devices round more often than one kernel does.
TOLERANCE = 2e-5


@dataclasses.dataclass(frozen=True)
class Case:
    """`call(ops, *arrays, **keywords)` runs the op from `jaxops` or from `jaxops.lax`."""

    target: str
    shapes: tuple
    call: Callable
    plain: Callable
    batched: tuple = (0,)  # the arguments whose first axis is the batch
    linear: tuple = ()  # the arguments in which, one at a time, it is linear

    def ours(self, *arrays):
        return self.call(jaxops, *arrays, implementation="native")

    def bare(self, *arrays):
        return self.call(jaxops.lax, *arrays, implementation="native")

    def arrays(self, dtype=np.float32, seed=0):
        rng = np.random.default_rng(seed)
        return [(0.5 * rng.standard_normal(shape)).astype(dtype) for shape in self.shapes]


def plain_conv(x, kernel, strides=(1, 1), groups=1):
    numbers = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(
        x, kernel, strides, "SAME", dimension_numbers=numbers, feature_group_count=groups
    )


def plain_lrn(x, size=3, alpha=0.9):
    padded = jnp.pad(x * x, [(0, 0)] * (x.ndim - 1) + [(size // 2, size // 2)])
    total = sum(padded[..., i : i + x.shape[-1]] for i in range(size))
    return x * (1 + alpha / size * total) ** -0.75


def plain_pool(x, reduce, fill):
    """2x2 windows at stride 2, "SAME", as slices, which JAX differentiates to any order."""
    x = jnp.pad(x, ((0, 0), (0, 1), (0, 0), (0, 0)), constant_values=fill)
    return reduce(jnp.stack([x[:, i::2, j::2] for i in (0, 1) for j in (0, 1)]), 0)


def plain_batch_norm(x, scale, bias):
    mean, var = x.mean((0, 1, 2)), x.var((0, 1, 2))
    return (x - mean) * jax.lax.rsqrt(var + 1e-5) * scale + bias


def plain_norm(x, scale, bias, shape):
    """With statistics over axes 1 and 3 of `x` in `shape`."""
    grouped = x.reshape(shape)
    centred = grouped - grouped.mean((1, 3), keepdims=True)
    unit = centred * jax.lax.rsqrt((centred**2).mean((1, 3), keepdims=True) + 0.1)
    return unit.reshape(x.shape) * scale + bias


def plain_attention(query, key, value, bias):
    key, value = (jnp.repeat(x, 2, 2) for x in (key, value))
    scores = jnp.einsum("bthd,bshd->bhts", query, key) / 2 + bias[None]
    scores = jnp.where(np.tri(5, 3, dtype=bool)[None, None], scores, -jnp.inf)
    return jnp.einsum("bhts,bshd->bthd", jax.nn.softmax(scores), value)


def ragged(data):
    return jaxops.LoDTensor(data, *zip(*SIZES, strict=True))


def each_image(function, data):
    """`function` of each image as a batch of one, packed again. It keeps the image's size."""
    rows, start = [], 0
    for height, width in filter(all, SIZES):
        image = data[start : start + height * width].reshape(1, height, width, -1)
        rows.append(function(image).reshape(height * width, -1))
        start += height * width
    return jnp.pad(jnp.concatenate(rows), ((0, CAPACITY - start), (0, 0)))


def plain_columns(image):
    height, width = image.shape[1:3]
    padded = jnp.pad(image, ((0, 0), (1, 1), (1, 1), (0, 0)))
    taps = [padded[:, i : i + height, j : j + width] for i in range(3) for j in range(3)]
    return jnp.stack(taps, -1)


def ragged_layers(x, w, **keywords):
    """The results of the layers in `jaxops.ragged` that have kernels. `w` is (C, T, C)."""
    layers = jaxops.ragged
    matched = layers.match_matrix(x, x, w, **keywords)
    return [
        layers.topk_avg_pool(matched, (1, 2), **keywords).data,
        layers.global_mean(layers.upsample_like(x, matched, **keywords), **keywords),
        layers.global_max(layers.spatial_softmax(x, **keywords), **keywords),
    ]


def pointwise(name, target, plain, *parameters):
    def call(ops, x, **keywords):
        return getattr(ops, name)(x, *parameters, **keywords)

    return Case(target, (IMAGES,), call, plain)


CASES = {
    "conv": Case(
        "conv",
        (IMAGES, (3, 3, 2, 6), (6,), (BATCH, 3, 2, 6)),
        lambda ops, x, w, b, r, **k: ops.conv(
            x, w, b, residual=r, strides=2, groups=2, activation="tanh", **k
        ),
        lambda x, w, b, r: jnp.tanh(plain_conv(x, w, (2, 2), groups=2) + b + r),
        batched=(0, 3),
    ),
    "conv_channels_first": Case(
        "conv",
        ((BATCH, 3, 7), (3, 1, 3)),
        lambda ops, x, w, **k: ops.conv(x, w, groups=3, channels_first=True, **k),
        lambda x, w: jax.lax.conv_general_dilated(x, w, (1,), "SAME", feature_group_count=3),
        linear=(0, 1),
    ),
    "conv_planes": Case(
        "conv",
        ((BATCH, 2, 512), (2, 1, 3)),
        lambda ops, x, w, **k: ops.conv(x, w, groups=2, channels_first=True, **k),
        lambda x, w: jax.lax.conv_general_dilated(x, w, (1,), "SAME", feature_group_count=2),
        linear=(0, 1),
    ),
    "conv_1x1_channels_first": Case(
        "conv",
        ((BATCH, 2, 512), (3, 2, 1), (3,)),
        lambda ops, *arrays, **k: ops.conv(*arrays, channels_first=True, activation="tanh", **k),
        lambda x, w, b: jnp.tanh(jnp.einsum("ncp,oc->nop", x, w[..., 0]) + b[:, None]),
    ),
    "conv_transpose": Case(
        "conv",
        ((BATCH, 3, 2, 4), (3, 3, 4, 2), (2,)),
        lambda ops, *arrays, **k: ops.conv_transpose(*arrays, strides=2, activation="tanh", **k),
        lambda x, w, b: jnp.tanh(jax.lax.conv_transpose(x, w, (2, 2), "SAME") + b),
    ),
    "var_conv2d": Case(
        "var_conv",
        ((CAPACITY, 2), (3, 3, 2, 3), (3,)),
        lambda ops, x, w, b, **k: ops.var_conv2d(ragged(x), w, b, activation="silu", **k).data,
        lambda x, w, b: each_image(lambda image: jax.nn.silu(plain_conv(image, w) + b), x),
        batched=(),
    ),
    "var_im2col": Case(
        "var_im2col",
        ((CAPACITY, 2),),
        lambda ops, x, **k: ops.var_im2col(ragged(x), 3, **k).data,
        functools.partial(each_image, plain_columns),
        batched=(),
        linear=(0,),
    ),
    "resize": Case(
        "resize",
        (IMAGES,),
        lambda ops, x, **k: ops.resize(x, (3, 7), **k),
        lambda x: jax.image.resize(x, (len(x), 3, 7, 4), "linear", antialias=False),
        linear=(0,),
    ),
    "max_pool": Case(
        "max_pool",
        (IMAGES,),
        lambda ops, x, **k: ops.max_pool(x, 2, strides=2, padding="SAME", **k),
        lambda x: plain_pool(x, jnp.max, -jnp.inf),
    ),
    "avg_pool": Case(
        "avg_pool",
        (IMAGES,),
        lambda ops, x, **k: ops.avg_pool(x, 2, strides=2, padding="SAME", **k),
        lambda x: plain_pool(x, jnp.mean, 0),
        linear=(0,),
    ),
    "batch_norm": Case(
        "batch_norm",
        (IMAGES, (4,), (4,)),
        lambda ops, *arrays, **k: ops.batch_norm(*arrays, activation="tanh", **k)[0],
        lambda *arrays: jnp.tanh(plain_batch_norm(*arrays)),
    ),
    "group_norm": Case(
        "batch_norm_",
        (IMAGES, (4,), (4,)),
        lambda ops, *arrays, **k: ops.group_norm(*arrays, groups=2, epsilon=0.1, **k),
        lambda x, *rest: plain_norm(x, *rest, (len(x), -1, 2, 2)),
    ),
    "layer_norm": Case(
        "layer_norm",
        (IMAGES, (4,), (4,)),
        lambda ops, *arrays, **k: ops.layer_norm(*arrays, epsilon=0.1, activation="silu", **k),
        lambda *arrays: jax.nn.silu(plain_norm(*arrays, (-1, 1, 1, 4))),
    ),
    "attention": Case(
        "attention",
        (IMAGES, (BATCH, 3, 2, 4), (BATCH, 3, 2, 4), (4, 5, 3)),
        lambda ops, *arrays, **k: ops.attention(*arrays, is_causal=True, **k),
        plain_attention,
        batched=(0, 1, 2),
    ),
    "lrn": pointwise("lrn", "lrn", plain_lrn, 3, 0.9),
    "softmax": pointwise("softmax", "softmax", jax.nn.softmax),
    "relu": pointwise("relu", "activation", lambda x: jax.nn.leaky_relu(x, 0.1), 0.1),
    "elu": pointwise("elu", "activation", lambda x: jax.nn.elu(x, -0.5), -0.5),
    "tanh": pointwise("tanh", "activation", jnp.tanh),
}


def over(wanted=lambda case: True):
    """Runs a test on each case for which `wanted` is true."""
    chosen = {name: case for name, case in CASES.items() if wanted(case)}
    return pytest.mark.parametrize("case", chosen.values(), ids=chosen)


def distinct(case):
    """For the costly tests: leaves out ops whose primitives another case already runs."""
    repeats = "conv_channels_first", "conv_transpose", "relu", "tanh"
    return all(case is not CASES[name] for name in repeats)


def loss_of(function):
    """A scalar whose cotangent differs from element to element, and is not linear."""
    return lambda *arrays: jnp.sum(jnp.sin(function(*arrays) + 0.3))


def gradients(function):
    return lambda *arrays: jax.grad(loss_of(function), range(len(arrays)))(*arrays)


def calls(text):
    """Our targets in a lowered function, with no convolution left to XLA."""
    assert "stablehlo.convolution" not in text
    # An emulated CUDA kernel is a plain call, whose name may be numbered.
    return re.findall(r"call @jaxops_(\w+?)(?:_\d+)?\(", text)


def check(case, transform, *arrays, ours=None):
    """`transform(op)` runs natively and agrees with plain JAX. Gives its lowered text."""
    arrays = arrays or case.arrays()
    lowered = jax.jit(transform(ours or case.ours)).lower(*arrays)
    assert any(target.startswith(case.target) for target in calls(lowered.as_text()))
    assert_close(lowered.compile()(*arrays), jax.jit(transform(case.plain))(*arrays), TOLERANCE)
    return lowered.as_text()
