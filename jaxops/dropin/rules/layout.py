"""Layout propagation: keeps a channels-first model's arrays channels last between convolutions.

An equation is rewritten to run in the layout that its operand already has, and XLA then cancels
the transposes on both sides of it. Fused loops do the same on their own.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from jaxops._graph import moves
from jaxops._graph.atoms import arrays_of, is_static, variables
from jaxops._graph.layouts import Layout, Layouts, in_memory_order, row_major
from jaxops._graph.patterns import Op
from jaxops._graph.rewriting import Match, Replacement, rule
from jaxops._jax.core import Atom, ShapedArray, Var, type_of
from jaxops.dropin import cost_model

_AXES = "dimension", "axis"
_BY_AXIS = (
    *("start_indices", "limit_indices", "strides", "padding_config", "padding"),
    *("window_dimensions", "window_strides", "base_dilation", "window_dilation"),
)


def layouts_of(match: Match) -> Layouts:
    return match.function.analysis(Layouts, cost_model.MIN_LOOP)


def type_in(layout: Layout, atom: Atom) -> ShapedArray:
    aval = type_of(atom)
    return (
        aval
        if layout == row_major(atom)
        else aval.update(shape=in_memory_order(aval.shape, layout))
    )


def params_in(layout: Layout, params: Mapping[str, Any]) -> dict[str, Any]:
    axes = {name: layout[params[name]] for name in _AXES if name in params}
    lists = {name: in_memory_order(params[name], layout) for name in _BY_AXIS if params.get(name)}
    return {**params, **axes, **lists}


def _transposed(*arrays: jax.Array, run: Callable[..., Any], layout: Layout, **params: Any) -> Any:
    axes = in_memory_order(range(len(layout)), layout)
    results = run(*(a.transpose(axes) if a.ndim else a for a in arrays), **params)
    return [result.transpose(layout) for result in jax.tree.leaves(results)]


def replace_in(
    layout: Layout,
    match: Match,
    compute: Callable[..., Any],
    /,
    *inputs: Atom,
    results: Sequence[Var] | None = None,
    **params: Any,
) -> Replacement:
    """As `match.replace`, for a `compute` whose arrays have their axes in memory order."""
    layouts_of(match).note(results or match.equation.outvars, layout)
    return match.replace(
        _transposed, *inputs, results=results, run=compute, layout=layout, **params
    )


@rule(Op("concatenate split slice pad"))
def keep_layout(match: Match) -> Replacement | None:
    equation, arrays = match.equation, arrays_of(match.equation)
    if moves.view_of(equation) is not None or not all(
        is_static(a) and type_of(a).size for a in arrays
    ):
        return None
    for operand in variables(equation.invars):
        if (layout := layouts_of(match).of(operand)) != row_major(operand):
            params = params_in(layout, match.params)
            return replace_in(layout, match, equation.primitive.bind, *equation.invars, **params)
    return None
