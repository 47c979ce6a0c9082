"""Looks up JAX's private names when they are first needed, so that a JAX which has moved one breaks
only the feature that needs it, and says so.
"""

import importlib
from typing import Any, NamedTuple

import jax


def moved(what: str, needed_by: str) -> str:
    return (
        f"{needed_by} needs {what}, which JAX {jax.__version__} has moved or changed. Upgrade "
        "jaxops, or go back to a JAX that its docs/install.md names."
    )


class MovedError(RuntimeError):
    """This JAX lacks something private that jaxops relies on."""


class Private(NamedTuple):
    module: str
    name: str
    needed_by: str

    def error(self) -> MovedError:
        return MovedError(moved(f"{self.module}.{self.name}", self.needed_by))

    def get(self) -> Any:
        try:
            return getattr(importlib.import_module(self.module), self.name)
        except (ImportError, AttributeError) as error:
            raise self.error() from error

    def set(self, value: Any) -> None:
        setattr(importlib.import_module(self.module), self.name, value)
