"""Errors that name what cannot be lifted, and the user's line that asked for it.

Frames and file names only word a message. They have no say in what is refused.
"""

import os
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jaxops._jax.core import JaxprEqn, type_of
from jaxops.ragged.lifting.guards import Guard
from jaxops.ragged.lifting.symbols import Shape

OP = "ragged.vmap"
_UNKNOWN = "an unknown line"
_CORE_LIBRARIES = "jax", "jaxops", "numpy", "opt_einsum", "jaxtyping"
_LIBRARIES = *_CORE_LIBRARIES, "flax", "equinox", "haiku", "keras", "optax", "chex", "einops"
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib"))
_ANSWERERS = "refusal.py", "comparisons.py", "symbolic.py", "shape_poly.py"

Frames = list[tuple[str, int]]  # files and line numbers, innermost first


class Refusal(TypeError):
    """The error for a function that cannot be lifted."""


class LinelessRefusal(Refusal):
    """Inside a jitted function, a traceback ends at its call, which then has to give the line."""

    cause: tuple[JaxprEqn, str]


def _folders(libraries: Iterable[str]) -> tuple[str, ...]:
    modules = filter(None, map(sys.modules.get, libraries))
    return tuple(os.path.dirname(module.__file__ or "") + os.sep for module in modules)


def _is_in(file: str, libraries: Iterable[str]) -> bool:
    return file.startswith((*_folders(libraries), "<frozen")) or file.endswith("contextlib.py")


def _is_user_code(file: str) -> bool:
    return not _is_in(file, _LIBRARIES)


def _user_line(frames: Frames) -> str:
    """The innermost line of the user's. If a model's library got to the cause, its line too."""
    lines = [(file, f"{file}:{line}") for file, line in frames]
    others = [(file, line) for file, line in lines if _is_user_code(file)]
    own = next((line for file, line in others if not file.startswith(_INSTALLED)), None)
    inner = next((line for file, line in lines if not _is_in(file, _CORE_LIBRARIES)), None)
    own = own or next((line for _, line in others), _UNKNOWN)
    return own if inner in (None, own) or own == _UNKNOWN else f"{own} (in {inner})"


def _frames(origin: Any) -> Frames:
    """Of one of JAX's tracebacks or of an exception."""
    if isinstance(origin, BaseException):
        return [(f.f_code.co_filename, n) for f, n in traceback.walk_tb(origin.__traceback__)][::-1]
    return [(frame.file_name, frame.line_num) for frame in getattr(origin, "frames", ())]


def refusal_of(equation: JaxprEqn, reason: str, caller: JaxprEqn | None = None) -> Refusal:
    line = _user_line(_frames((caller or equation).source_info.traceback))
    before, after = (
        ", ".join(str(type_of(atom).shape) for atom in atoms)
        for atoms in (equation.invars, equation.outvars)
    )
    name = equation.primitive.name
    name = equation.params["name"].lstrip("_") if name == "jit" else name
    message = (
        f"{OP}: cannot lift `{name}` from {before or 'nothing'} to {after} at {line}: {reason}. "
        "Give the sample a fixed size first, with jax.image.resize or a mean over space, or run "
        "this part outside f, on the batch's to_padded()."
    )
    if line != _UNKNOWN:
        return Refusal(message)
    refusal = LinelessRefusal(message)
    refusal.cause = equation, reason
    return refusal


def line_of(error: Exception) -> str:
    """If f is a library's own module, the user's line is the one that called it."""
    return _user_line(_frames(error) + asking_frames())


def summary(error: Exception) -> str:
    return next(iter(str(error).splitlines()), type(error).__name__)


def of_sample(index: int, size: Shape, error: Exception) -> ValueError:
    return ValueError(
        f"{OP}: sample {index} of x has size {size}, on which f fails at "
        f"{line_of(error)}: {summary(error)}\nPad it, resize it or leave it out."
    )


def asking_frames() -> Frames:
    """The stack of the comparison that is being answered, from the code that made it outwards."""
    frames = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None))
    return [frame for frame in frames if not frame[0].endswith(_ANSWERERS)]


def _directness(frames: Frames) -> tuple[bool, bool]:
    """A sort key that puts the user's comparisons first, then a library's, and then JAX's."""
    asker, _ = frames[0]
    return not _is_user_code(asker), asker.startswith(_folders(["jax", "jaxops"]))


def of_branch(
    size: Shape, questions: Mapping[Guard, Sequence[Frames]], equations: Sequence[JaxprEqn]
) -> Refusal:
    """For a function that does something else at this size.

    `questions` have another answer there. If there are none, the `equations` give the line.
    """
    asked = [(guard, origin) for guard, origins in questions.items() for origin in origins]
    if asked:
        guard, frames = min(asked, key=lambda question: _directness(question[1]))
        cause = f"the comparison of {guard.left} with {guard.right} at {_user_line(frames)} changes"
    else:
        frames = [frame for e in equations for frame in _frames(e.source_info.traceback)]
        cause = (
            f"a size that is looked up, or tested for its type, near {_user_line(frames)} changes"
        )
    return Refusal(
        f"{OP}: {cause} what f does to a sample of size {size}, but f cannot branch on a size. Do "
        "the same at every size, as jnp.where can, or rule such sizes out with min_size, "
        "multiple_of or x's max_size."
    )
