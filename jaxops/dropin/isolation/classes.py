"""Makes a copy's methods use copies of the layers that they close over or name globally."""

import contextlib
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import jax

from jaxops.dropin.isolation.graph import ObjectGraph
from jaxops.dropin.isolation.objects import is_user_file, package_of

Members = dict[type, dict[str, Any]]

_CONSTRUCTORS = "__new__", "__init__", "__post_init__"


def _is_user_class(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", "") or ""
    return package_of(kind) not in ("jaxops", *sys.stdlib_module_names) and is_user_file(file)


def members_with_layers(kind: type) -> dict[str, Any]:
    """The methods and attributes of the user's class, inherited too, that lead to a layer."""
    owners = {name: base for base in reversed(kind.__mro__) for name in vars(base)}
    users = set(filter(_is_user_class, kind.__mro__))
    members = {
        name: vars(owner)[name]
        for name, owner in owners.items()
        if owner in users and name not in _CONSTRUCTORS
    }
    graph = ObjectGraph(members)
    found = graph.leading_to(graph.layers())
    return {name: member for name, member in members.items() if id(member) in found}


def _subclass(kind: Any) -> type:
    return type(kind)(kind.__name__, (kind,), {"__module__": kind.__module__, "__slots__": ()})


@contextlib.contextmanager
def overriding(members: Members, copies: Iterable[Any]) -> Iterator[None]:
    """Changes each copy's class to a subclass that has these members, which last until exit."""
    subclasses: dict[type, type] = {}
    for value in copies:
        if (kind := type(value)) not in members:
            continue
        with contextlib.suppress(Exception):  # the class may forbid it, in any way
            if kind not in subclasses:
                subclasses[kind] = _subclass(kind)
                for name, member in members[kind].items():
                    type.__setattr__(subclasses[kind], name, member)
            if jax.tree_util.is_tree_node(subclasses[kind]) == jax.tree_util.is_tree_node(kind):
                object.__setattr__(value, "__class__", subclasses[kind])
    try:
        yield
    finally:
        # Libraries keep every subclass in a registry, which must not keep the weights too.
        for kind, subclass in subclasses.items():
            for name in members[kind]:
                type.__delattr__(subclass, name)
