"""Reaches the weights inside loops and branches, so that they fold and pack as any others do."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxops._graph.atoms import is_static, variables
from jaxops._graph.canonical import canonical
from jaxops._graph.constants import Constants
from jaxops._graph.function import Function
from jaxops._graph.patterns import Op
from jaxops._graph.rewriting import Match, Replacement, Rule, require, rule
from jaxops._graph.scans import Scan, can_replay, replay_scan
from jaxops._jax.core import Atom, ClosedJaxpr, Var, type_of
from jaxops._jax.equations import scan_counts
from jaxops.dropin.passes import can_inline

# A longer scan is more likely to run over time than over layers.
_MOST_LAYERS = 128
_LEAST_MATRIX = 256
_LAYERS = "dot_general", "conv_general_dilated", "jaxops_conv", "jaxops_var_conv", "scan"

_Body = Callable[..., list[jax.Array]]


def _is_matrix(match: Match, atom: Atom) -> bool:
    """Whether it is constant, and could hold a layer's kernel."""
    if not is_static(atom) or atom not in match.constants or match.result in match.constants:
        return False
    return sum(size > 1 for size in type_of(atom).shape) > 1 and type_of(atom).size >= _LEAST_MATRIX


@rule(Op("scan"))
def unroll_layers(match: Match) -> Replacement | None:
    """A scan would also copy each layer's weights out of their stack, in every call."""
    sliced = match.equation.invars[sum(scan_counts(match.params)) :]
    if not match.equation.outvars or not any(_is_matrix(match, atom) for atom in sliced):
        return None
    if not (scan := Scan.of(match.equation, lambda body: canonical(body, can_inline))):
        return None
    # A sampler's noise is constant too, but is no layer's kernel.
    body = scan.body
    body.weights |= {v: None for v, atom in scan.sliced.items() if _is_matrix(match, atom)}
    kernels = Constants(body).from_weights
    layers = (equation for equation in body.equations if equation.primitive.name in _LAYERS)
    if not any(kernels.intersection(variables(layer.invars)) for layer in layers):
        return None
    require(match.params["length"] <= _MOST_LAYERS, f"it has more than {_MOST_LAYERS} layers")
    return scan.replacement(match.function, unrolled=True)


def _call(body: Function, weights: dict[Var, jax.Array], *inputs: jax.Array) -> list[jax.Array]:
    """It leaves out the inputs that became weights, so that their unpacked values can go."""
    read = {v: x for v, x in zip(body.inputs, inputs, strict=True) if body.users_of(v)} | weights
    return Function([*read], body.equations, body.results).as_callable()(*read.values())


def _scan(bodies: Sequence[_Body], operands: Sequence[Any], params: dict[str, Any]) -> Any:
    return replay_scan(bodies[0], operands, scan_counts(params), params)


def _while(bodies: Sequence[_Body], operands: Sequence[Any], params: dict[str, Any]) -> Any:
    first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    return jax.lax.while_loop(
        lambda carry: bodies[0](*operands[:first], *carry)[0],
        lambda carry: bodies[1](*operands[first:second], *carry),
        [*operands[second:]],
    )


def _cond(bodies: Sequence[_Body], operands: Sequence[Any], _: dict[str, Any]) -> Any:
    return jax.lax.switch(operands[0], [functools.partial(body, *operands[1:]) for body in bodies])


def _parts(match: Match) -> tuple[Callable[..., Any], list[tuple[ClosedJaxpr, Sequence[Atom]]]]:
    """How to call it again, and each body with those of its first operands that never change."""
    params, operands = match.params, match.equation.invars
    if match.equation.primitive.name == "scan":
        return _scan, [(params["jaxpr"], operands[: scan_counts(params)[0]])]
    if match.equation.primitive.name == "cond":
        return _cond, [(branch, operands[1:]) for branch in params["branches"]]
    fixed = operands[params["cond_nconsts"] :][: params["body_nconsts"]]
    return _while, [(params["cond_jaxpr"], ()), (params["body_jaxpr"], fixed)]


def freezing_bodies(freeze: Callable[[Function], Function]) -> Rule:
    def frozen(match: Match, jaxpr: ClosedJaxpr, fixed: Sequence[Atom]) -> Function:
        body = Function.of(jaxpr.jaxpr, jaxpr.consts)
        known = {v: a for v, a in zip(body.inputs, fixed, strict=False) if a in match.constants}
        body.weights |= {v: match.constants.as_weight(a) for v, a in known.items()}
        body.inputs = [Var(v.aval) if v in known else v for v in body.inputs]
        body.declined = match.function.declined
        return freeze(body)

    @rule(Op("scan while cond"))
    def freeze_body(match: Match) -> Replacement | None:
        equation, (call, parts) = match.equation, _parts(match)
        # JAX's functions cannot choose between platforms, or loop while each of a batch goes on.
        is_mapped = call is _while and match.params["cond_jaxpr"].out_avals[0].shape
        if is_mapped or match.params.get("branches_platforms") or not can_replay(equation):
            return None
        if not any(_is_matrix(match, atom) for _, fixed in parts for atom in fixed):
            return None
        bodies = [frozen(match, *part) for part in parts]
        weights = [list(filter(body.users_of, body.weights)) for body in bodies]
        added = [b.weights[v] for b, own in zip(bodies, weights, strict=True) for v in own]
        kept = [i for i, v in enumerate(equation.outvars) if match.function.users_of(v)]

        def run(*arrays: jax.Array) -> list[jax.Array]:
            given = iter(arrays)
            calls = [
                functools.partial(_call, body, {v: next(given) for v in own})
                for body, own in zip(bodies, weights, strict=True)
            ]
            results = jax.tree.leaves(call(calls, list(given), match.params))
            return [results[i] for i in kept]

        inputs = *map(match.function.add_weight, added), *equation.invars
        return match.replace(run, *inputs, results=[equation.outvars[i] for i in kept])

    return freeze_body
