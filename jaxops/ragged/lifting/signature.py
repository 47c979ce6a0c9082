"""Sorts a call's arguments into those that are mapped and those that all samples share."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxops._calling.ragged_batch import check_tensor
from jaxops._core import checks
from jaxops.lod import LoDTensor
from jaxops.ragged.lifting import module_state
from jaxops.ragged.lifting.module_state import ModuleState, Shared, is_module
from jaxops.ragged.lifting.refusal import OP


def _is_leaf(value: object) -> bool:
    return isinstance(value, LoDTensor) or is_module(value)


def _is_none(value: object) -> bool:
    return value is None


def _is_scalar(value: object) -> bool:
    return isinstance(value, int | float | str) or getattr(value, "shape", None) == ()


def check_in_axes(in_axes: Any) -> None:
    if not all(map(checks.is_integer, jax.tree.leaves(in_axes))):
        raise TypeError(
            f"{OP}: in_axes={in_axes!r} must be an int, None, or a tuple with one of those for "
            "each argument."
        )


def _along(axis: int | None, leaf: Any) -> Any:
    """The leaf with its samples first, or marked as shared."""
    if is_module(leaf) or axis == 0:
        return leaf
    if axis is None:
        return Shared(leaf)
    if isinstance(leaf, LoDTensor) or not -jnp.ndim(leaf) <= axis < jnp.ndim(leaf):
        what = "a LoDTensor" if isinstance(leaf, LoDTensor) else f"shape {jnp.shape(leaf)}"
        raise ValueError(f"{OP}: in_axes has {axis} for an argument of {what}; give 0 or None.")
    return jnp.moveaxis(leaf, axis, 0)


def _marked(in_axes: Any, args: tuple[Any, ...]) -> Any:
    axes = tuple(in_axes) if isinstance(in_axes, list) else in_axes
    structure: Any = jax.tree.structure(axes, _is_none)
    try:
        parts = structure.flatten_up_to(args)
    except ValueError as error:
        raise ValueError(
            f"{OP}: in_axes={in_axes!r} does not match the {len(args)} positional arguments "
            f"({str(error).partition(';')[0][:200]}). Give an entry for each."
        ) from None
    return structure.unflatten(
        jax.tree.map(lambda leaf, axis=axis: _along(axis, leaf), part, is_leaf=_is_leaf)
        for axis, part in zip(jax.tree.leaves(axes, _is_none), parts, strict=True)
    )


def _name(path: Any) -> str:
    group, key, *rest = path
    if group.idx == 1:
        return key.key + jax.tree_util.keystr(rest)
    return (f"others[{key.idx - 1}]" if key.idx else "x") + jax.tree_util.keystr(rest)


@dataclasses.dataclass
class FlatCall:
    """`f` as a function of the mapped arrays, and then of the random streams' counts.

    `mapped` has their names and values by their place among the `leaves`, with a LoDTensor first.
    """

    structure: Any
    leaves: list[Any]
    mapped: dict[int, tuple[str, Any]]
    state: ModuleState

    @staticmethod
    def of(f: Callable[..., Any], in_axes: Any, args: Any, kwargs: dict[str, Any]) -> "FlatCall":
        if not args and "x" in kwargs:
            args = (kwargs.pop("x"),)
        keywords = {
            name: Shared(value) if _is_scalar(value) else value for name, value in kwargs.items()
        }
        given = _marked(in_axes, args), keywords, module_state.as_argument(f)
        keyed, structure = jax.tree.flatten_with_path(given, _is_leaf)
        mapped = {i: (_name(path), x) for i, (path, x) in enumerate(keyed) if not is_module(x)}
        if not mapped:
            raise TypeError(f"{OP}: no argument is mapped; pass a LoDTensor, with an in_axes of 0.")
        first = min(mapped, key=lambda i: not isinstance(mapped[i][1], LoDTensor))
        check_tensor(OP, *mapped[first])
        leaves = [leaf for _, leaf in keyed]
        state = ModuleState(list(filter(is_module, leaves)))
        return FlatCall(structure, leaves, {first: mapped[first]} | mapped, state)

    def __call__(self, *arrays: jax.Array) -> tuple[Any, list[Any]]:
        def with_modules(modules: list[Any]) -> Any:
            own = dict(zip(self.mapped, arrays, strict=False))
            shared = (each.value if isinstance(each, Shared) else each for each in modules)
            leaves = [own[i] if i in own else next(shared) for i in range(len(self.leaves))]
            args, kwargs, (f, _) = jax.tree.unflatten(self.structure, leaves)
            return f(*args, **kwargs)

        return self.state.call(with_modules, arrays[len(self.mapped) :])
