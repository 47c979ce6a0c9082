"""Opens the calls that only group equations, so that rules see across them."""

from collections.abc import Iterator
from typing import Any

from jaxops._core.hooks import CLOSED_CALLS, Atom, Jaxpr, JaxprEqn, Var, is_placed_apart
from jaxops.dropin.rewriting.function import Function, renamed
from jaxops.dropin.rewriting.gaussian import is_gaussian
from jaxops.dropin.tagging import is_accelerated

# Each one's parameter that holds its body. Custom derivatives have had their say by now.
_CALLS = {
    "jit": "jaxpr",
    **dict.fromkeys(CLOSED_CALLS, "call_jaxpr"),
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}
_CHECKPOINTS = "checkpoint", "remat2"

Weights = dict[Var, Any]


def _is_plain_jit(params: dict[str, Any]) -> bool:
    shardings = (*params["in_shardings"], *params["out_shardings"])
    return all(type(sharding).__name__ == "UnspecifiedValue" for sharding in shardings) and not any(
        (*params["in_layouts"], *params["out_layouts"], *params["compiler_options_kvs"])
    )


def _body(equation: JaxprEqn, weights: Weights | None = None) -> Jaxpr | None:
    name = equation.primitive.name
    if weights is not None and name in _CHECKPOINTS and not equation.effects:
        return equation.params["jaxpr"]
    if name not in _CALLS or equation.effects or is_placed_apart(equation):
        return None
    if is_gaussian(equation):  # a loop takes it whole, and not the bit masks inside it
        return None
    closed = equation.params[_CALLS[name]]
    if name == "jit" and not _is_plain_jit(equation.params):
        return None
    if weights is not None:
        weights.update(zip(closed.jaxpr.constvars, closed.consts, strict=True))
        return closed.jaxpr
    if closed.consts:
        return None
    # An identity with a custom derivative has no equation to carry the tag.
    is_identity = not closed.jaxpr.eqns and is_accelerated(equation.ctx)
    return closed.jaxpr if is_identity or has_accelerated_equations(closed.jaxpr) else None


def has_accelerated_equations(jaxpr: Jaxpr) -> bool:
    return any(is_accelerated(equation.ctx) or _body(equation) for equation in jaxpr.eqns)


def _looked_up(atoms: list[Atom], names: dict[Var, Atom]) -> list[Atom]:
    return [names.get(atom, atom) if isinstance(atom, Var) else atom for atom in atoms]


def _equations(
    jaxpr: Jaxpr, names: dict[Var, Atom], caller: Any, weights: Weights | None
) -> Iterator[JaxprEqn]:
    """`caller` is the call's source. A body is traced once for many calls, so its own may be
    another's.
    """
    for equation in jaxpr.eqns:
        source = equation.source_info
        if caller is not None:
            source = caller.replace(name_stack=caller.name_stack + source.name_stack)
            if len(jaxpr.eqns) > _SHORT:
                source = source.replace(traceback=equation.source_info.traceback)
        if (body := _body(equation, weights)) is None:
            yield renamed(equation, names, source_info=source)
            continue
        if equation.primitive.name == "jit":
            source = source.replace(
                name_stack=source.name_stack.extend(f"jit({equation.params['name']})")
            )
        inner = dict(zip(body.invars, _looked_up(equation.invars, names), strict=True))
        yield from _equations(body, inner, source, weights)
        names.update(zip(equation.outvars, _looked_up(body.outvars, inner), strict=True))


_SHORT = 64  # a body of more equations is a model, whose layers are known by their own sources


def inlined(jaxpr: Jaxpr, weights: Weights | None = None) -> Function:
    """With `weights`, for inference, it opens checkpoints too, and adds the calls' constants."""
    names: dict[Var, Atom] = {}
    equations = list(_equations(jaxpr, names, None, weights))
    return Function(equations, _looked_up(jaxpr.outvars, names))
