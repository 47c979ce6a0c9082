"""Tells a frozen function's static arguments from its arrays."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import jax

from jaxops._jax.core import Tracer


@dataclasses.dataclass(frozen=True)
class Static:
    """A whole argument, as one leaf. With its type, 1 differs from 1.0, as it does for `jit`."""

    value: Hashable
    kind: type


def is_static(leaf: Any) -> bool:
    return isinstance(leaf, bool | str | Static)


def inputs_among(leaves: Iterable[Any]) -> list[Any]:
    return [leaf for leaf in leaves if not is_static(leaf)]


def statics_among(leaves: Iterable[Any]) -> dict[int, Any]:
    """By position."""
    return {
        i: leaf.value if isinstance(leaf, Static) else leaf
        for i, leaf in enumerate(leaves)
        if is_static(leaf)
    }


def kind_of(leaf: Any) -> Any:
    """An array's type, or a static leaf itself."""
    try:
        return leaf if is_static(leaf) else jax.typeof(leaf)
    except TypeError as error:
        raise TypeError(
            f"freeze: an argument is not an array, a number, a bool or a string ({error}); "
            "close over it, or name it in static_argnums or static_argnames."
        ) from None


def signature_of(leaf: Any) -> Hashable:
    """It decides an array's type, and is quicker to find. A decoder's cache has many arrays."""
    if isinstance(leaf, jax.Array) and not isinstance(leaf, Tracer):
        return leaf.shape, leaf.dtype, getattr(leaf, "weak_type", False), leaf.sharding
    return kind_of(leaf)


def rebuilt(structure: Any, kinds: Sequence[Any], arrays: Iterable[Any]) -> Any:
    """The `(args, kwargs)` of a call, with these arrays."""
    given, statics = iter(arrays), statics_among(kinds)
    return structure.unflatten(
        [statics[i] if i in statics else next(given) for i in range(len(kinds))]
    )


def _entries(name: str, given: Any, kind: type) -> tuple[Any, ...]:
    is_one = isinstance(given, str) or not isinstance(given, Iterable)
    entries = () if given is None else (given,) if is_one else tuple(given)
    if any(type(entry) is not kind for entry in entries):
        raise TypeError(
            f"freeze: {name}={given!r}; pass one {kind.__name__}, or a sequence of them."
        )
    return entries


def _wrapped(where: int | str, value: Any) -> Static:
    try:
        hash(value)
    except TypeError:
        raise ValueError(
            f"freeze: the static argument {where!r} is a {type(value).__name__}, which has no "
            "hash; pass a tuple or another immutable value, or do not make it static."
        ) from None
    return Static(value, type(value))


class StaticArguments(NamedTuple):
    numbers: tuple[int, ...] = ()
    names: tuple[str, ...] = ()

    @staticmethod
    def of(f: Callable[..., Any], given_numbers: Any, given_names: Any) -> "StaticArguments":
        """As in `jax.jit`, one that is not given follows from the other."""
        numbers = _entries("static_argnums", given_numbers, int)
        names = _entries("static_argnames", given_names, str)
        parameters: list[inspect.Parameter] | None = None
        if numbers or names:
            with contextlib.suppress(TypeError, ValueError):  # it has no signature
                parameters = list(inspect.signature(f).parameters.values())
        if parameters is None:
            return StaticArguments(numbers, names)
        kinds, known = {p.kind for p in parameters}, [p.name for p in parameters]
        count = sum(p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters)
        if inspect.Parameter.VAR_POSITIONAL not in kinds and any(
            not -count <= i < count for i in numbers
        ):
            raise ValueError(
                f"freeze: static_argnums={given_numbers!r}, but f has {count} positional "
                "parameters."
            )
        if inspect.Parameter.VAR_KEYWORD not in kinds and not set(names) <= set(known):
            raise ValueError(
                f"freeze: static_argnames={given_names!r}, but f's parameters are {known}."
            )
        either = {i: p.name for i, p in enumerate(parameters) if p.kind is p.POSITIONAL_OR_KEYWORD}
        if given_numbers is None:
            numbers = tuple(i for i, name in either.items() if name in names)
        if given_names is None:
            names = tuple(either[i] for i in numbers if i in either)
        return StaticArguments(numbers, names)

    def flatten(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[list[Any], Any]:
        if self.numbers or self.names:
            chosen = {i + len(args) if i < 0 else i for i in self.numbers}
            args = tuple(_wrapped(i, a) if i in chosen else a for i, a in enumerate(args))
            kwargs = {n: _wrapped(n, a) if n in self.names else a for n, a in kwargs.items()}
        return jax.tree.flatten((args, kwargs))
