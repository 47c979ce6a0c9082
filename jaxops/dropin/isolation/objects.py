"""Takes a Python object apart, and builds a copy of it from other parts.

`copy.deepcopy` alone cannot copy a model. It stops at functions, copies each NNX module apart from
whatever else refers to its layers, and sends a Keras model through a saved file.
"""

import collections
import contextlib
import dis
import enum
import functools
import gc
import operator
import sys
import sysconfig
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from jaxops._jax import jitted

_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
# The standard library's other objects are services, such as loggers and queues.
_SERVICES = sys.stdlib_module_names - {"argparse", "builtins", "collections", "functools", "types"}
_NOT_WRITTEN_IN_PYTHON = 1 << 8  # a class's flag
_MAPPINGS = dict, collections.OrderedDict, collections.defaultdict
CONTAINERS = *_MAPPINGS, list, set, collections.deque
_FILLABLE = *CONTAINERS, object, types.SimpleNamespace, functools.partial, types.FunctionType
_DESCRIPTORS = {
    types.FunctionType: ("__defaults__", "__kwdefaults__"),
    types.CellType: ("cell_contents",),
    collections.defaultdict: ("default_factory",),
}


class Opaque:
    """An instance is never looked into or copied."""


class Contents(NamedTuple):
    """What an object refers to: its attributes, and a container's `keys` and `items`.

    `fields` are keyed by name, or by a slot's descriptor. A function's `keys` name its globals.
    """

    fields: dict[Any, Any]
    keys: tuple[Any, ...] = ()
    items: tuple[Any, ...] = ()
    fixed: tuple[Any, ...] = ()  # what it needs to be constructed, such as a tuple's elements

    def parts(self) -> tuple[Any, ...]:
        return *self.fields.values(), *self.keys, *self.items, *self.fixed

    def labelled(self) -> dict[Any, Any]:
        names = self.keys or range(len(self.items))
        return self.fields | {(name,): item for name, item in zip(names, self.items, strict=True)}

    def mapped(self, new: Callable[[Any], Any]) -> "Contents":
        fields = {name: new(part) for name, part in self.fields.items()}
        return Contents(fields, *(tuple(map(new, parts)) for parts in self[1:]))

    def is_same(self, other: "Contents") -> bool:
        ours, theirs = self.parts(), other.parts()
        alike = self.fields.keys() == other.fields.keys() and self.keys == other.keys
        return len(ours) == len(theirs) and all(map(operator.is_, ours, theirs)) and alike


class _Globals(dict[str, Any]):
    """A copied function's globals. Any that it does not name fall back to its module's."""

    def __missing__(self, name: str) -> Any:
        return getattr(sys.modules.get(self.get("__name__", "")), "__dict__", {})[name]


def package_of(value: Any) -> str:
    """The top-level package that defines a class or a function."""
    return str(value.__module__).partition(".")[0]


def is_user_file(path: str) -> bool:
    return not path.startswith((*_INSTALLED, "<frozen"))


def is_instance(value: Any, module: str, name: str) -> bool:
    """`isinstance` for an optional library's class, without importing the library."""
    return issubclass(type(value), getattr(sys.modules.get(module), name, ()))


def _builtin_base(value: Any) -> Any:
    return next(kind for kind in type(value).__mro__ if kind.__flags__ & _NOT_WRITTEN_IN_PYTHON)


@functools.lru_cache(4096)
def _global_names(code: types.CodeType) -> tuple[str, ...]:
    used = "LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL"
    names = [step.argval for step in dis.get_instructions(code) if step.opname in used]
    for inner in code.co_consts:
        names += _global_names(inner) if isinstance(inner, types.CodeType) else ()
    return tuple(dict.fromkeys(names))


def _has_own_globals(f: types.FunctionType) -> bool:
    """Whether its globals are copied. A library's are not, since they hold no weights."""
    ours = str(f.__globals__.get("__name__")).partition(".")[0] == "jaxops"
    return not ours and is_user_file(f.__code__.co_filename)


def _descriptors(value: Any) -> Iterator[Any]:
    for kind in type(value).__mro__:
        members = vars(kind)
        yield from (members[name] for name in _DESCRIPTORS.get(kind, ()))
        if members.get("__slots__"):
            yield from (m for m in members.values() if isinstance(m, types.MemberDescriptorType))


def _attributes(value: Any) -> dict[str, Any]:
    """Its `__dict__`, bypassing any `__getattribute__` of its class."""
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}


def _fields(value: Any) -> dict[Any, Any]:
    fields = dict(_attributes(value))
    for slot in _descriptors(value):
        with contextlib.suppress(AttributeError, ValueError):  # it is empty
            fields[slot] = slot.__get__(value)
    return fields


def _constructor_arguments(value: Any) -> tuple[Any, ...] | None:
    """The parts of an immutable object, such as a tuple or a bound method. None for any other."""
    kind = type(value)
    if kind in (tuple, frozenset) or (issubclass(kind, tuple) and hasattr(kind, "_fields")):
        return tuple(value)
    if kind is types.MethodType:
        return value.__func__, value.__self__
    if kind in (types.BuiltinMethodType, types.MethodWrapperType):
        return (value.__self__,) if isinstance(value.__self__, CONTAINERS) else None
    if kind is types.MappingProxyType:
        return tuple(gc.get_referents(value))
    return (value(),) if kind is weakref.ref else None


def _is_copyable(value: Any) -> bool:
    kind = type(value)
    if hasattr(kind, "__del__") or issubclass(kind, Opaque | enum.Enum):
        return False
    if package_of(kind) in ("jax", "jaxlib"):
        # Of JAX's objects, only those that wrap a function hold anything of the user's.
        wraps = kind is jitted.JITTED or issubclass(kind, functools.partial)
        return wraps or (callable(value) and "fun" in _attributes(value))
    return package_of(kind) not in _SERVICES and _builtin_base(value) in (
        *_FILLABLE,
        types.CellType,
    )


def contents_of(value: Any) -> Contents | None:
    """None for what cannot be copied, such as a class, a Python module, a lock or a file."""
    if (fixed := _constructor_arguments(value)) is not None:
        return Contents({}, fixed=fixed)
    if not _is_copyable(value):
        return None
    fields, base = _fields(value), _builtin_base(value)
    if base is types.FunctionType:
        names = _global_names(value.__code__) if _has_own_globals(value) else ()
        found = {name: value.__globals__[name] for name in names if name in value.__globals__}
        return Contents(fields, tuple(found), tuple(found.values()), value.__closure__ or ())
    if type(value) is jitted.JITTED:
        return Contents(fields, fixed=jitted.parts_of(value))
    if base is functools.partial:
        state = _builtin_base(value).__reduce__(value)[2]
        return Contents(fields, items=state[:3])  # the function, its arguments and its keywords
    if base in _MAPPINGS:
        return Contents(fields, tuple(base.keys(value)), tuple(base.values(value)))
    return Contents(fields, items=tuple(base.__iter__(value)) if base in CONTAINERS else ())


def empty_like(value: Any, fixed: tuple[Any, ...], namespaces: dict[int, Any]) -> Any:
    """A new object for `fill` to complete. Functions share their globals through `namespaces`."""
    kind, base = type(value), _builtin_base(value)
    if kind is types.FunctionType:
        names = value.__globals__
        if _has_own_globals(value):
            special = {name: names[name] for name in list(names) if name.startswith("__")}
            names = namespaces.setdefault(id(names), _Globals(special))
        clone = types.FunctionType(value.__code__, names, value.__name__, None, fixed)
        return functools.update_wrapper(clone, value, updated=())
    if kind in (types.MethodType, types.MappingProxyType, weakref.ref):
        return kind(*fixed)
    if kind is jitted.JITTED:
        return jitted.with_parts(value, fixed)
    if fixed:
        return getattr(fixed[0], value.__name__)
    clone = base.__new__(kind, print) if base is functools.partial else base.__new__(kind)
    if base is collections.deque:
        base.__init__(clone, (), value.maxlen)
    return clone


def fill(value: Any, contents: Contents) -> None:
    """Replaces the object's contents, in place."""
    base, pairs = _builtin_base(value), zip(contents.keys, contents.items, strict=False)
    if base is types.FunctionType:
        value.__globals__.update(pairs)
    elif base is functools.partial:
        _builtin_base(value).__setstate__(value, (*contents.items, None))
    elif base in _MAPPINGS:
        base.clear(value)
        for key, item in pairs:
            base.__setitem__(value, key, item)
    elif base in CONTAINERS:
        base.clear(value)
        (base.update if base is set else base.extend)(value, contents.items)
    attributes = _attributes(value)
    attributes.clear()
    for name, part in contents.fields.items():
        if isinstance(name, str):
            attributes[name] = part
        else:
            name.__set__(value, part)
