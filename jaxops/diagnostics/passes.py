"""For those who work on the rewrites: prints what each of `accelerate`'s passes does."""

import difflib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxops._graph.function import Function
from jaxops._jax.core import Atom, Literal, Var
from jaxops.dropin import passes
from jaxops.dropin.accelerate import accelerate


def show_passes(f: Callable[..., Any], *args: Any) -> None:
    """Prints `f`'s jaxpr without the equations' parameters, and then each pass's change to it."""
    names: dict[Var, str] = {}

    def name(atom: Atom) -> str:
        if isinstance(atom, Literal):
            return str(np.asarray(atom.val))
        return names.setdefault(atom, f"v{len(names)}")

    def typed(variable: Var) -> str:
        return f"{name(variable)}:{variable.aval.str_short(short_dtypes=True)}"

    def listing(function: Function) -> list[str]:
        lines = [f"inputs {' '.join(map(typed, function.inputs))}"]
        for e in function.equations:
            operands = " ".join(map(name, e.invars))
            lines.append(f"{' '.join(map(typed, e.outvars))} = {e.primitive.name} {operands}")
            if aliases := getattr(e.params.get("loop"), "aliases", ()):
                lines[-1] += f", overwriting {' '.join(name(e.invars[i]) for i, _ in aliases)}"
        return [*lines, f"results {' '.join(map(name, function.results))}"]

    function = Function.of(jax.make_jaxpr(accelerate(f))(*args).jaxpr)
    print(*listing(function), sep="\n")
    for title, apply in {"canonical": passes.inline, **passes.passes(devices=1)}.items():
        before, function = listing(function), apply(function)
        changes = list(difflib.unified_diff(before, listing(function), n=0))[2:]
        print(f"\n# {title}", *(line for line in changes if not line.startswith("@@")), sep="\n")
