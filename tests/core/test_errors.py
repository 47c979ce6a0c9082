"""Bad input raises an error that names the op and the argument, and the process goes on."""

import re

import jax
import numpy as np
import pytest

import jaxops
from jaxops import LoDTensor
from tests.support import on_cpu


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def ragged(heights=(2, 3), widths=(3, 1), capacity=12, channels=4):
    return LoDTensor(ones(capacity, channels), heights, widths)


def clips():
    return LoDTensor.from_sizes(ones(12, 4), [[6, 3]])


def raises(error, op, words):
    return pytest.raises(error, match=f"^{re.escape(op)}.*{re.escape(words)}")


def table(*rows):
    return pytest.mark.parametrize(("bad", "error", "words"), rows, ids=[row[2] for row in rows])


@pytest.mark.parametrize("op", ["conv", "var_conv2d"])
@table(
    ({"kernel": ones(3, 4, 6)}, ValueError, "(3, 4, 6)"),
    ({"kernel": ones(3, 3, 5, 6)}, ValueError, "x has 4 channels"),
    ({"kernel": ones(0, 3, 4, 6)}, ValueError, "window must not be empty"),
    ({"kernel": None}, TypeError, "kernel is a NoneType"),
    (
        {"kernel": ones(3, 3, 4, 6, dtype=np.complex64), "activation": "relu"},
        TypeError,
        "complex64",
    ),
    ({"kernel": ones(3, 3, 1, 6), "groups": 4}, ValueError, "groups=4 must divide"),
    ({"groups": 2}, ValueError, "groups=2 takes 8"),
    ({"groups": 0}, ValueError, "groups=0"),
    ({"bias": ones(5)}, ValueError, "bias has shape (5,)"),
    ({"bias": [0.0] * 6}, TypeError, "bias is a list"),
    ({"residual": ones(7)}, ValueError, "residual has shape (7,)"),
    ({"residual": ones(1, 1, 1, 1, 6)}, ValueError, "residual has shape (1, 1, 1, 1, 6)"),
    ({"strides": 0}, ValueError, "strides=0"),
    ({"strides": 2**31}, ValueError, "strides=2147483648"),
    ({"strides": 1.5}, TypeError, "strides=1.5"),
    ({"strides": True}, TypeError, "strides=True"),
    ({"strides": (1, 1, 1)}, ValueError, "3 entries for 2 spatial axes"),
    ({"dilation": (1, -1)}, ValueError, "dilation[1]=-1"),
    ({"dilation": 2**30}, ValueError, "use a smaller dilation"),
    ({"padding": "FULL"}, ValueError, "padding='FULL'"),
    ({"padding": (1, 1, 1, 1)}, ValueError, "padding=(1, 1, 1, 1)"),
    ({"padding": ((1, 1, 1), 1)}, ValueError, "does not fit 2 spatial axes"),
    ({"padding": None}, TypeError, "padding=None"),
    ({"activation": "mish"}, ValueError, "activation='mish'"),
    ({"activation": ("tanh", 2.0)}, ValueError, "with no parameter"),
    ({"activation": ("relu", "a")}, TypeError, "parameter='a'"),
    ({"precision": "best"}, ValueError, "precision='best'"),
    ({"implementation": "cudnn"}, ValueError, "implementation='cudnn'"),
)
def test_convolution_arguments(op, bad, error, words):
    x = ones(2, 5, 5, 4) if op == "conv" else ragged()
    with raises(error, op, words):
        jax.eval_shape(lambda x: getattr(jaxops, op)(x, **{"kernel": ones(3, 3, 4, 6)} | bad), x)


KERNEL = ones(3, 3, 4, 4)


def stack():
    return jaxops.ragged.shard(ragged(), 2)[0]


@table(
    (lambda: jaxops.conv(ones(5, 5, 4), KERNEL), ValueError, "pass x[None]"),
    (lambda: jaxops.conv(ones(*[1] * 6), ones(*[1] * 6)), ValueError, "1 to 3 spatial axes"),
    (lambda: jaxops.conv(ragged(), KERNEL[0]), ValueError, "must have 2 spatial axes"),
    (lambda: jaxops.conv(ragged(), KERNEL, padding="CAUSAL"), ValueError, "needs one spatial axis"),
    (lambda: jaxops.conv(ragged(), KERNEL, channels_first=True), ValueError, "channels are last"),
    (lambda: jaxops.conv(ones(1, 5, 5, 4), KERNEL, capacity=9), ValueError, "is for a LoDTensor"),
    (lambda: jaxops.conv_transpose(clips(), KERNEL), ValueError, "must have 1 spatial axes"),
    (lambda: jaxops.conv_transpose(clips(), KERNEL[0], padding="CAUSAL"), ValueError, "for conv"),
    (lambda: jaxops.conv_transpose(ragged(), KERNEL, capacity=8), ValueError, "output: the images"),
    (lambda: jaxops.var_conv2d(clips(), KERNEL[0]), ValueError, "use conv"),
    (lambda: jaxops.ragged.upsample_like(clips(), ragged()), ValueError, "same spatial axes"),
    (lambda: jaxops.ragged.topk_avg_pool(clips(), 1), ValueError, "rows of a matrix"),
    (lambda: jaxops.ragged.broadcast(ones(3, 4), clips()), ValueError, "must be (2, channels)"),
    (lambda: LoDTensor.from_sizes(ones(9, 1), [2, 3]), ValueError, "one size per image"),
    (lambda: LoDTensor.from_sizes(ones(9, 1), [[1]] * 4), ValueError, "1 to 3 arrays"),
    (lambda: LoDTensor.from_sizes(ones(9, 1), [[5]], [4]), ValueError, "lengths[0]=5 exceeds"),
    (lambda: LoDTensor.from_sizes(ones(9, 1), [[2**22]] * 3), ValueError, "more than capacity=9"),
    (lambda: LoDTensor.from_list([ones(2, 1), ones(2, 1, 1)]), ValueError, "(length, channels)"),
    (lambda: LoDTensor.from_list([ones(2), ones(2, 1)]), ValueError, "images[0] has shape (2,)"),
    (lambda: clips().to_padded(6, 1), TypeError, "pass the length"),
    (lambda: clips().to_paddle(), ValueError, "Paddle's have 2 axes"),
    (lambda: clips() + ragged(), ValueError, "it must have lengths [6 3]"),
    (lambda: clips() * ones(2, 4), ValueError, "ragged.broadcast"),
    (lambda: clips() @ ones(3, 4), ValueError, "not (4, O)"),
    (lambda: clips()[2], IndexError, "out of range for 2 images"),
    (lambda: clips()[..., :2], TypeError, "must be an int"),
    (lambda: clips().ndim, AttributeError, "ragged.vmap"),
    (lambda: jax.numpy.asarray(clips()), TypeError, "use x.data"),
    (lambda: jaxops.conv(*[ones(1, 1, 1, dtype=np.int8)] * 2), TypeError, "x is int8"),
    (lambda: jaxops.var_conv2d(ones(1, 5, 5, 4), KERNEL), TypeError, "LoDTensor.from_list"),
    (lambda: jaxops.var_conv2d(ragged(), KERNEL, capacity=8), ValueError, "more than capacity=8"),
    (lambda: jaxops.var_conv2d(ragged(), KERNEL, padding=3), ValueError, "more than capacity=12"),
    (lambda: jaxops.var_conv2d(ragged(), KERNEL, capacity=-1), ValueError, "capacity=-1"),
    (
        lambda: jaxops.var_conv2d(ragged(), KERNEL, residual=ragged((3, 1), (2, 3))),
        ValueError,
        "residual has heights [3 1]",
    ),
    (
        lambda: jaxops.var_conv2d(jax.tree.map(lambda a: a[None], ragged()), KERNEL),
        ValueError,
        "jax.vmap",
    ),
    (
        lambda: jaxops.var_conv2d(jax.tree.map(np.float32, ragged()), KERNEL),
        TypeError,
        "must stay int32",
    ),
    (lambda: jaxops.relu(stack()), ValueError, "relu: x has data (2, 12, 4)"),
    (lambda: stack().to_list(), ValueError, "to_list: the batch has data (2, 12, 4)"),
    (lambda: stack().to_padded(3, 3), ValueError, "to_padded: the batch has data"),
    (lambda: stack().with_capacity(20), ValueError, "with_capacity: the batch has data"),
    (lambda: stack().segment_ids, ValueError, "segment_ids: the batch has data"),
    (lambda: jaxops.conv_transpose(ones(1, 5, 5, 4), None), TypeError, "kernel is a NoneType"),
    (lambda: jaxops.ragged.match_matrix(ragged(), ragged(), None), TypeError, "w is a NoneType"),
    (
        lambda: jaxops.var_conv2d(ragged(), KERNEL, activation=lambda y: y.sum(-1)),
        ValueError,
        "activation gave shape (12,)",
    ),
    (lambda: jaxops.var_im2col(ragged(), 1, padding=2**30), ValueError, "use less padding"),
    (lambda: jaxops.var_im2col(ragged(), 0), ValueError, "kernel_size=0"),
    (lambda: jaxops.lrn(ones(2, 3), size=0), ValueError, "size=0"),
    (lambda: jaxops.lrn(ones(2, 3), beta=np.nan), ValueError, "beta=nan"),
    (lambda: jaxops.lrn(ones(2, 3), axis=2), ValueError, "axis=2"),
    (lambda: jaxops.lrn(ragged(), axis=0), ValueError, "would mix a LoDTensor's images"),
    (lambda: jaxops.softmax(ones(2, 3), (0, 1)), TypeError, "axis=(0, 1)"),
    (lambda: jaxops.softmax(ones()), ValueError, "axis=-1 is not an axis"),
    (lambda: jaxops.relu(ones(2, dtype=np.int32)), TypeError, "x is int32"),
    (lambda: jaxops.tanh([1.0]), TypeError, "x is a list"),
    (lambda: jax.jit(jaxops.elu)(ones(2), 1.0), TypeError, "static under jit"),
    (lambda: LoDTensor(ones(4), [1], [1]), ValueError, "data has shape (4,)"),
    (lambda: ragged(heights=(2, -1)), ValueError, "heights[1]=-1"),
    (lambda: ragged(heights=(2.0, 1.0)), TypeError, "heights is float64"),
    (lambda: ragged(heights=(2,)), ValueError, "one of each per image"),
    (lambda: ragged(capacity=8), ValueError, "9 pixels"),
    (lambda: ragged((2**16, 0), (2**16, 0)), ValueError, "4294967296 pixels"),
    (lambda: ragged((2**32, 0), (0, 0)), ValueError, "heights[0]=4294967296"),
    (lambda: LoDTensor(ones(9, 1), [1], [5], (4, 4)), ValueError, "widths[0]=5 exceeds max_size"),
    (lambda: LoDTensor(ones(9, 1), [1], [1], 4), ValueError, "max_size=4"),
    (lambda: LoDTensor.from_list([]), ValueError, "images is empty"),
    (lambda: LoDTensor.from_list([ones(2, 2, 1), ones(2, 2, 3)]), ValueError, "images[1]"),
    (lambda: LoDTensor.from_list([ones(2, 2, 1)], 3), ValueError, "more than capacity=3"),
    (lambda: LoDTensor.from_padded(ones(1, 2, 2, 1), [3], [1]), ValueError, "batch.shape[1:3]"),
    (lambda: LoDTensor.from_padded(ones(2, 2, 2, 1), [1], [1]), ValueError, "with 1 sizes"),
    (lambda: LoDTensor.from_paddle(ones(4), [[0, 4], [0, 2]], 1), ValueError, "three offset"),
    (lambda: LoDTensor.from_paddle(ones(4), [[0, 4], [0, 2], [0, 2]], 2), ValueError, "[0, 8]"),
    (lambda: ragged().to_padded(2, 3), ValueError, "heights[1]=3 exceeds (height, width)"),
    (lambda: ragged().with_data(ones(11, 4)), ValueError, "use with_capacity"),
    (lambda: ragged().with_capacity(8), ValueError, "more than capacity=8"),
    (lambda: jax.jit(LoDTensor.to_list)(ragged()), TypeError, "sizes are traced"),
)
def test_other_arguments(bad, error, words):
    with raises(error, "", words):
        bad()


GOOD_SIZES = ([2, 3], [3, 1])
BAD_SIZES = [
    ([2, -1], [3, 1]),
    ([-2, 1], [-3, 1]),
    ([3, 2], [3, 2]),  # past the input's capacity
    ([2, 2], [3, 3]),  # past the output's
    ([1, 1], [7, 1]),  # past max_size
    ([2**16, 1], [2**16, 1]),
    ([2**31 - 1] * 2, [2**31 - 1] * 2),
]
RAGGED_OPS = {
    "var_conv": lambda x, kernel, **options: jaxops.var_conv2d(x, kernel, **options),
    "var_im2col": lambda x, kernel, **options: jaxops.var_im2col(x, 3, **options),
}


@pytest.mark.parametrize(
    ("op", "direction"),
    [
        ("var_conv", "forward"),
        ("var_conv", "input"),
        ("var_conv", "kernel"),
        ("var_im2col", "forward"),
        ("var_im2col", "input"),
    ],
)
def test_traced_sizes_that_break_a_bound(op, direction, implementation):
    """They raise from a CPU kernel, and give NaN elsewhere."""

    @jax.jit
    def run(data, kernel, heights, widths):
        def apply(data, kernel):
            x = LoDTensor(data, heights, widths, (6, 6))
            return RAGGED_OPS[op](x, kernel, capacity=10, implementation=implementation).data

        y, pullback = jax.vjp(apply, data, kernel)
        return (y, *pullback(ones(*y.shape)))[("forward", "input", "kernel").index(direction)]

    def result(sizes):
        return np.asarray(run(ones(12, 4), KERNEL, *np.array(sizes, np.int32)))

    for sizes in BAD_SIZES:
        if implementation == "native" and on_cpu():
            # JAX reports a failed call as either, depending on how it was dispatched.
            with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=f"jaxops_{op}"):
                result(sizes)
        else:
            assert np.isnan(result(sizes)).all(), sizes
        assert np.isfinite(result(GOOD_SIZES)).all()


@pytest.mark.parametrize("sizes", [([3, 2], [3, 2]), ([1, 1], [7, 1])])
def test_traced_sizes_that_break_a_bound_give_nan_in_an_activation(sizes):
    relu = jax.jit(lambda sizes: jaxops.relu(LoDTensor(ones(12, 4), *sizes, (6, 6))).data)
    assert np.isnan(relu(np.array(sizes))).all()


def test_a_traced_residual_of_other_sizes_gives_nan():
    convolve = jax.jit(lambda x, residual: jaxops.var_conv2d(x, KERNEL, residual=residual).data)
    assert np.isnan(convolve(ragged(), ragged((3, 1), (2, 3)))[:9]).all()
