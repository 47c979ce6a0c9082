"""Which layer of a model an equation belongs to."""

import pathlib
import re
from typing import Any

from jaxops._jax.core import JaxprEqn, source_info_util


def _scopes(name_stack: str) -> list[str]:
    """Without the transformations around them, and without our own."""
    names = re.sub(r"\w+\(|\)", "", re.sub(r"jit\([^()]*\)", "", name_stack)).split("/")
    return [name for name in names if name and not name.startswith("jaxops.") and "->" not in name]


def _classes(equation: JaxprEqn) -> list[str]:
    """The callable objects that it was traced in, outermost first."""
    traceback = equation.source_info.traceback
    frames: list[Any] = traceback.frames if traceback else []
    names = (
        re.fullmatch(r"(?:.*\.)?([A-Z]\w*)\.(?:__call__|call)", frame.function_name)
        for frame in reversed(frames)
        if not _FRAMEWORKS.search(pathlib.PurePath(frame.file_name).as_posix())
    )
    return [name[1] for name in names if name]


# Their callable objects are wrappers, not layers.
_FRAMEWORKS = re.compile(
    r"/(jax|jaxops/(?!nnx|linen)\w+|pluggy|_pytest|nnx/transforms|equinox(?!/nn))/|/(layer|operation).py"
)


def layer_of(equation: JaxprEqn) -> str:
    """Its named scopes, which Linen and Haiku make; else its modules' classes; else its line."""
    if path := _scopes(str(equation.source_info.name_stack)) or _classes(equation):
        return "/".join(path)
    return pathlib.PurePath(source_info_util.summarize(equation.source_info)).name.partition(" ")[0]
