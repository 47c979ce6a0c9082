"""Refuses, at import, a JAX that is too old. Its FFI would otherwise fail at the first call."""

import re

import jax
import jaxlib

OLDEST = (0, 10, 2)


def check(package: str, version: str) -> None:
    if tuple(map(int, re.findall(r"\d+", version)[:3])) < OLDEST:
        oldest = ".".join(map(str, OLDEST))
        raise ImportError(
            f"jaxops needs {package} {oldest} or later, but {version} is installed; "
            f"run `pip install -U 'jax>={oldest}'`."
        )


check("jax", jax.__version__)
check("jaxlib", jaxlib.__version__)
