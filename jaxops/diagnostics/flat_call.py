"""A user's call as a function of arrays alone, which can be traced without harm to any model."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxops.dropin.isolation.framework_state import FrameworkState
from jaxops.dropin.isolation.objects import is_instance
from jaxops.dropin.isolation.snapshot import Snapshot
from jaxops.dropin.isolation.updates import changes_in


def _is_array(leaf: Any) -> bool:
    is_array = isinstance(leaf, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct)
    return is_array and not isinstance(leaf, jax.Ref)


def _is_spent(value: Any) -> bool:
    """An Equinox `State` cannot be flattened once a call has used it."""
    return is_instance(value, "equinox.nn", "State")


def over_arrays(
    op: str, f: Callable[..., Any], args: Any, kwargs: Any
) -> tuple[Callable[..., list[Any]], list[Any]]:
    """`f` as a function of only the arrays among its arguments, and those."""
    if not callable(f):
        raise TypeError(f"{op}: f is a {type(f).__name__}; pass the function, then its inputs.")
    ambient = FrameworkState()
    snapshot = Snapshot((f, args, kwargs), ambient.objects, once=True)

    def of_arrays(*arrays: Any) -> list[Any]:
        with ambient.undone(), snapshot.copy() as copy:
            f, *arguments = copy.root
            (leaves, structure), traced = jax.tree.flatten(arguments), iter(arrays)
            merged = [next(traced) if _is_array(leaf) else leaf for leaf in leaves]
            args, kwargs = jax.tree.unflatten(structure, merged)
            results = jax.tree.leaves(f(*args, **kwargs))
            # What it changes counts as a result, since `f` may update a module's state.
            results += jax.tree.leaves((args, kwargs), _is_spent)
            results += (change.new for change in changes_in(copy))
        given = set(map(id, arrays))
        return [leaf for leaf in results if _is_array(leaf) and id(leaf) not in given]

    return of_arrays, list(filter(_is_array, jax.tree.leaves((args, kwargs))))
