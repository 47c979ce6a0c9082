"""First and second derivatives of `vmap`, for every subset of mapped arguments.

The expected values come from a loop over the members, with no `vmap`. Each op's subsets take turns
between its two forms, and JAXOPS_TEST_SEED=1 swaps them.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops import LoDTensor, ragged
from tests.draw import FIRST_SEED
from tests.support import assert_close
from tests.transforms.table import calls, loss_of, over

NATIVE = {"implementation": "native"}
MEMBERS = 2
# For each member, the heights and the widths.
SIZES = np.array([[[2, 0, 3], [3, 0, 1]], [[1, 2, 2], [2, 2, 1]]], np.int32)
ROWS = (10, 2)


def derivatives(function, arrays, directions, fixed):
    """The gradient and the Hessian times `directions`. `fixed` holds the integer arguments."""
    gradient = jax.grad(lambda arrays: loss_of(function)(*arrays, *fixed))
    first, pullback = jax.vjp(gradient, arrays)
    return first, pullback(directions)[0]


def check_subsets(forms, plain, shapes, integers=()):
    rng = np.random.default_rng(0)
    arrays, directions = ([0.5 * rng.standard_normal((MEMBERS, *s)) for s in shapes] for _ in "ad")
    subsets = list(itertools.product((0, None), repeat=len(shapes) + len(integers)))[:-1]
    of_member = jax.jit(lambda *arguments: derivatives(plain, *arguments))

    def arguments(axes, member=slice(None)):
        """An argument that is not mapped is the first member's."""
        groups = (arrays, axes), (directions, axes), (integers, axes[len(shapes) :])
        return [
            [a[0 if axis is None else member] for a, axis in zip(*group, strict=False)]
            for group in groups
        ]

    def expected(axes):
        each = [of_member(*arguments(axes, member)) for member in range(MEMBERS)]
        stacked = jax.tree.map(lambda *parts: np.stack(parts), *each)
        return [
            [a.sum(0) if axis is None else a for a, axis in zip(order, axes, strict=False)]
            for order in stacked
        ]

    def ours(all_arguments):
        return [
            derivatives(jax.vmap(forms[(i + FIRST_SEED) % len(forms)], axes), *given)
            for i, (axes, given) in enumerate(zip(subsets, all_arguments, strict=True))
        ]

    with jax.enable_x64():  # second derivatives cancel too much for float32
        given = list(map(arguments, subsets))
        lowered = jax.jit(ours).lower(given)
        assert calls(lowered.as_text())
        assert_close(lowered.compile()(given), list(map(expected, subsets)), 1e-10)


@over()
@pytest.mark.sampled(6)
def test_dense_and_fixed_sizes(case):
    check_subsets((case.ours, case.bare), case.plain, case.shapes)


def pooled(ops, x):
    return ops.avg_pool(ops.max_pool(x, 2, padding="SAME", **NATIVE), 2, padding="SAME", **NATIVE)


def by_image(ops, x):
    shares = ragged.spatial_softmax(ragged.upsample_like(x, x, **NATIVE), **NATIVE)
    return ragged.global_max(shares, **NATIVE) + ragged.global_mean(x, **NATIVE)


def normalised(ops, x, scale):
    x = ops.group_norm(x, scale, None, groups=1, **NATIVE)
    return ops.layer_norm(x, None, scale, epsilon=0.5, **NATIVE)


def matched(ops, x, other):
    matrix = ragged.match_matrix(x, x.with_data(other), jnp.eye(2)[:, None], capacity=50, **NATIVE)
    return ragged.topk_avg_pool(matrix, (1, 2), capacity=10, **NATIVE)


RAGGED = {
    "var_conv2d": (lambda ops, x, w: ops.var_conv2d(x, w, **NATIVE), [(2, 2, 2, 1)]),
    "var_im2col": (lambda ops, x: ops.var_im2col(x, 2, **NATIVE), []),
    "pooling": (pooled, []),
    "batch_norm": (lambda ops, x, scale: ops.batch_norm(x, scale, None, **NATIVE)[0], [(2,)]),
    "other_norms": (normalised, [(2,)]),
    "by_image": (by_image, []),
    "matching": (matched, [ROWS]),
}


@pytest.mark.parametrize("name", RAGGED)
@pytest.mark.sampled(3)
def test_ragged_with_mapped_sizes(name):
    layer, other_shapes = RAGGED[name]

    def form(ops):
        def function(data, *others):
            y = layer(ops, LoDTensor(data, *others[-1]), *others[:-1])
            return y.data if isinstance(y, LoDTensor) else y

        return function

    forms = form(jaxops), form(jaxops.lax)
    check_subsets(forms, forms[1], [ROWS, *other_shapes], [SIZES])
