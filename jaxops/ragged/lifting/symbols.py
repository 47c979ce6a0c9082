"""Helpers for symbolic sizes: formulas in a sample's sides, as `jax.export` makes them."""

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax

from jaxops._core.formulas import Size
from jaxops._graph.atoms import equations_in
from jaxops._jax.core import Jaxpr

Shape = tuple[Size, ...]

is_symbolic = jax.export.is_symbolic_dim


def spatial_axes(shape: Shape) -> list[int]:
    return [axis for axis, size in enumerate(shape) if is_symbolic(size)]


def spatial_sizes(shape: Shape) -> Shape:
    return tuple(filter(is_symbolic, shape))


def pixel_shape(shape: Shape) -> tuple[int, ...]:
    """The shape of one pixel's part of an array: each symbolic size becomes 1."""
    return tuple(1 if is_symbolic(size) else size for size in shape)


def fixed_runs(shape: Shape) -> list[int]:
    """The number of values before, between and after the symbolic axes."""
    cuts = [-1, *spatial_axes(shape), len(shape)]
    return [math.prod(shape[start + 1 : stop]) for start, stop in itertools.pairwise(cuts)]


def substituted(value: Any, number_for: Callable[[Size], Any]) -> Any:
    """An equation's parameter, with its symbolic sizes replaced."""
    if is_symbolic(value):
        return int(number_for(value))
    if isinstance(value, tuple | list):
        entries = [substituted(entry, number_for) for entry in value]
        return type(value)(*entries) if hasattr(value, "_fields") else tuple(entries)
    if dataclasses.is_dataclass(value) and type(value).__module__.startswith("jaxops."):
        fields = {
            f.name: substituted(getattr(value, f.name), number_for)
            for f in dataclasses.fields(value)
        }
        return dataclasses.replace(value, **fields)  # type: ignore[type-var]
    return value


def flattens(old: Shape, new: Shape) -> bool:
    """Whether a reshape puts a sample's pixels and channels all on one axis."""
    return len(spatial_axes(new)) == math.prod(pixel_shape(new)) == 1 < math.prod(pixel_shape(old))


def sizes_in(jaxpr: Jaxpr) -> set[Size]:
    """The symbolic sizes of its arguments, and of all that it computes."""
    variables = (*jaxpr.invars, *(v for equation in equations_in(jaxpr) for v in equation.outvars))
    return {size for v in variables for size in spatial_sizes(getattr(v.aval, "shape", ()))}
