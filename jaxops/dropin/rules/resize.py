"""Puts `jax.image.resize`, and its gradient, on our kernel, one axis at a time.

JAX writes that as a product with a matrix that is mostly zeros, a gather, or a gather's gradient.
Their matrix or indices follow from the shapes alone, which is how they are told from other layers.
The kernel is right for any values: it skips zero weights but keeps the NaN that they would make of
an infinity, a gather copies bits, and a scatter adds in XLA's order.
"""

import math

import jax
import numpy as np

from jaxops._core import checks
from jaxops._framework.factory import call
from jaxops._graph.atoms import scalar
from jaxops._graph.layouts import Layout, in_memory_order
from jaxops._graph.patterns import Op
from jaxops._graph.rewriting import Match, Replacement, require, rule
from jaxops._jax.core import Atom, type_of
from jaxops.dropin import cost_model
from jaxops.dropin.rules import products
from jaxops.dropin.rules.layout import layouts_of
from jaxops.primitives.resample import By, resample_p

_MODES = jax.lax.GatherScatterMode
_MIN_RANK = 3
# XLA never stores a gather's result if its user can take it value by value.
_MAX_GROWTH = 16


def _resample(
    x: jax.Array,
    table: jax.Array,
    layouts: tuple[Layout, Layout],
    axis: int,
    size: int,
    by: By,
    transposed: bool,
) -> jax.Array:
    """Takes x's `axis` to `size` positions. `layouts` are x's and the result's.

    `transposed` says that the weights are `(outputs, inputs)`.
    """
    x, axis = x.transpose(np.argsort(layouts[0]).tolist()), layouts[0][axis]
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    if by == "weights":
        table = table.astype(np.float32)
    else:
        table = table.reshape(-1).clip(-1, checks.MAX_EXTENT).astype(np.int32)
    lines = x.reshape(math.prod(before), x.shape[axis], -1)
    y = call(
        resample_p, lines, table.T if transposed else table, by=by, size=size, implementation=None
    )
    return y.reshape(*before, size, *after).transpose(layouts[1])


def _replace(
    match: Match, x: Atom, table: Atom, axis: int, to: int, by: By, transposed: bool = False
) -> Replacement:
    """x's `axis` becomes the result's axis `to`."""
    result = type_of(match.result)
    require(result.dtype in checks.WIDENING_TYPES, f"the kernel does not take {result.dtype}")
    require(type_of(x).dtype == result.dtype, "its result has another type than its image")
    cost_model.check_size(type_of(x), type_of(table), result)
    require(type_of(x).size and result.size, "an operand or the result is empty")
    own = layouts_of(match).of(x)
    others = [place for i, place in enumerate(own) if i != axis]
    layout = (*others[:to], own[axis], *others[to:])
    layouts_of(match).note([match.result], layout)
    how = {"axis": axis, "size": result.shape[to], "by": by, "transposed": transposed}
    return match.replace(_resample, x, table, layouts=(own, layout), results=None, **how)


def _image_side(match: Match) -> int:
    return int(type_of(match.equation.invars[0]).ndim == 2)


def _fixed_weights(match: Match) -> np.ndarray | None:
    """Roughly, if the product applies to one axis of an image a matrix that its shapes decide."""
    side, summed = _image_side(match), match.params["dimension_numbers"][0]
    x, weights = match.equation.invars[side], match.equation.invars[1 - side]
    if len(summed[0]) != 1 or type_of(x).ndim < _MIN_RANK or type_of(weights).ndim != 2:
        return None
    constants = match.constants
    return constants.estimate(weights) if constants.follows_from_shapes(weights) else None


def is_resampling(match: Match) -> bool:
    """Whether a product is better without its zeros, at least if its image has many channels."""
    weights = _fixed_weights(match)
    return weights is not None and cost_model.is_sparse(weights, channels=64)


@rule(Op("dot_general"))
def resize_by_weights(match: Match) -> Replacement | None:
    if (values := _fixed_weights(match)) is None:
        return None
    products.check_plain_product(match.equation)
    side, summed = _image_side(match), match.params["dimension_numbers"][0]
    x, weights, (axis,) = match.equation.invars[side], match.equation.invars[1 - side], summed[side]
    layout = layouts_of(match).of(x)
    channels = math.prod(in_memory_order(type_of(x).shape, layout)[layout[axis] + 1 :])
    require(
        cost_model.is_sparse(values, channels),
        "it resamples an image so small, or with so few channels, that XLA is as fast",
    )
    to = 0 if side else type_of(x).ndim - 1
    return _replace(match, x, weights, axis, to, "weights", transposed=summed[1 - side][0] == 1)


def _picked_axis(
    match: Match,
    whole: Atom,
    picked: Atom,
    indices: Atom,
    kept: tuple[int, ...],
    *axes: tuple[int, ...],
) -> int | None:
    """If `picked` has some positions of one of `whole`'s axes, and all of the others."""
    if len(set(axes)) != 1 or len(axes[0]) != 1 or type_of(indices).shape[1:] != (1,):
        return None
    (axis,), shape, count = axes[0], type_of(whole).shape, type_of(indices).shape[0]
    in_place = kept == tuple(i for i in range(len(shape)) if i != axis)
    if not in_place or type_of(picked).shape != (*shape[:axis], count, *shape[axis + 1 :]):
        return None
    if len(shape) < _MIN_RANK or not match.constants.follows_from_shapes(indices):
        return None
    cost_model.check_size(type_of(whole), type_of(picked), type_of(indices))
    require(type_of(indices).dtype in (np.int32, np.int64), "its indices are not int32 or int64")
    require(shape[axis] <= checks.MAX_EXTENT, "its axis is out of the kernel's range")
    require(count <= _MAX_GROWTH * shape[axis], "it enlarges so much that XLA need not store it")
    return axis


@rule(Op("gather", "x", "indices"))
def resize_by_gather(match: Match, x: Atom, indices: Atom) -> Replacement | None:
    numbers = match.params["dimension_numbers"]
    axes = numbers.offset_dims, numbers.collapsed_slice_dims, numbers.start_index_map
    if (axis := _picked_axis(match, x, match.result, indices, *axes)) is None:
        return None
    clamps = match.params["mode"] in (_MODES.PROMISE_IN_BOUNDS, _MODES.CLIP)
    require(clamps, "it fills in for indices that are out of bounds")
    return _replace(match, x, indices, axis, axis, "gather")


@rule(Op("scatter-add", Op("broadcast_in_dim", "zero"), "indices", "dy"))
def resize_by_scatter(match: Match, zero: Atom, indices: Atom, dy: Atom) -> Replacement | None:
    numbers = match.params["dimension_numbers"]
    axes = numbers.inserted_window_dims, numbers.scatter_dims_to_operand_dims
    axis = _picked_axis(match, match.result, dy, indices, numbers.update_window_dims, *axes)
    if axis is None or scalar(zero) != 0 or np.signbit(scalar(zero)):
        return None
    drops = match.params["mode"] in (_MODES.PROMISE_IN_BOUNDS, _MODES.FILL_OR_DROP)
    require(drops, "it clamps indices that are out of bounds")
    return _replace(match, dy, indices, axis, axis, "scatter")
