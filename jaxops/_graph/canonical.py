"""The canonical form that rules see: calls are inlined, and a cast of a number is that number."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxops._graph.atoms import scalar
from jaxops._graph.function import Function, looked_up, renamed
from jaxops._jax.core import Atom, JaxprEqn, Literal, Var, type_of
from jaxops._jax.equations import CALLS, body_of


def _folded_cast(equation: JaxprEqn) -> Literal | None:
    """`jnp.pad(x, 1)` and `jnp.clip(x, 0, 6)` convert their numbers at run time."""
    if equation.primitive.name != "convert_element_type" or scalar(equation.invars[0]) is None:
        return None
    (number,), result = equation.invars, type_of(equation.outvars[0])
    if result.weak_type or equation.params["sharding"]:
        return None
    if not jnp.issubdtype(result.dtype, jnp.floating):
        return None
    with np.errstate(all="ignore"):
        value = np.asarray(scalar(number), type_of(number).dtype).astype(result.dtype)
    return literal if scalar(literal := Literal(value[()], result)) is not None else None


def _inside(caller: Any, source: Any) -> Any:
    """An equation's scopes and traceback end at the call around it, so the call's are added."""
    frames = [each for each in (source.traceback, caller.traceback) if each is not None]
    traceback = frames[0] + frames[1] if len(frames) == 2 else next(iter(frames), None)
    return source.replace(name_stack=caller.name_stack + source.name_stack, traceback=traceback)


def canonical(function: Function, inlines: Callable[[JaxprEqn], bool]) -> Function:
    """`inlines` says of a call whether to inline it. That call's constants become weights."""

    def flat(equations: Sequence[JaxprEqn], names: dict[Var, Atom], caller: Any) -> Iterator[Any]:
        for given in equations:
            source = _inside(caller, given.source_info) if caller else given.source_info
            equation = renamed(given, names, source_info=source)
            if literal := _folded_cast(equation):
                names[given.outvars[0]] = literal
            elif equation.primitive.name not in CALLS or not inlines(given):
                yield equation
            else:
                body, constants = body_of(equation)
                function.weights.update(zip(body.constvars, constants, strict=True))
                if equation.primitive.name == "jit":
                    scope = source.name_stack.extend(f"jit({equation.params['name']})")
                    source = source.replace(name_stack=scope)
                inner = dict(zip(body.invars, equation.invars, strict=True))
                yield from flat(body.eqns, inner, source)
                names.update(zip(given.outvars, looked_up(body.outvars, inner), strict=True))

    # The function's own variables stay, so that what is known of them still holds.
    names: dict[Var, Atom] = {variable: variable for variable in function.producers}
    equations = list(flat(function.equations, names, None))
    results = looked_up(function.results, names)
    return dataclasses.replace(function, equations=equations, results=results)
