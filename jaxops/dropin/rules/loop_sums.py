"""Makes a recurrent layer's weight gradient with one product after its loop.

`grad` adds a product of a few rows to the whole matrix in every step. That reads and writes the
matrix each time, for little arithmetic.
"""

from typing import Any

import jax

from jaxops._graph import moves, views
from jaxops._graph.atoms import arrays_of, is_static, variables
from jaxops._graph.canonical import canonical
from jaxops._graph.function import Function
from jaxops._graph.patterns import Op
from jaxops._graph.rewriting import Match, Replacement, rule
from jaxops._graph.scans import Scan
from jaxops._graph.tagging import is_accelerated
from jaxops._graph.views import View
from jaxops._jax.core import Atom, JaxprEqn, Var, type_of
from jaxops._jax.equations import PLAIN_CALLS, has_own_placement


def _inlined(body: Function) -> Function:
    return canonical(body, lambda c: c.primitive.name in PLAIN_CALLS and not has_own_placement(c))


def _term(body: Function, total: Var, end: Atom) -> tuple[JaxprEqn, View] | None:
    """The product that each step adds to `total`, with the view from that to the product."""
    add = body.producer_of(end, "add", "add_any")
    if not (add and body.is_used_once(end) and body.users_of(total) == [add]):
        return None
    (term,) = (atom for atom in add.invars if atom is not total)
    view: View | None = views.identity(type_of(total).size)
    while view is not None and body.is_used_once(term) and (maker := body.producer_of(term)):
        if maker.primitive.name == "dot_general":
            return (maker, view) if type_of(term).size == type_of(total).size else None
        move = moves.permutation_of(maker)
        term, view = maker.invars[0], None if move is None else views.compose(view, move)
    return None


def _is_thin(product: JaxprEqn) -> bool:
    """Whether it is cheaper to keep its factors than to add its result."""
    if not is_static(*arrays_of(product)) or not is_accelerated(product.ctx):
        return False
    left, right, result = map(type_of, arrays_of(product))
    return result.dtype.itemsize > 1 and 0 < left.size + right.size <= result.size


def _sum(start: jax.Array, left: jax.Array, right: jax.Array, view: View, params: Any) -> jax.Array:
    """The factors have an axis for the steps first."""
    how = dict(params)
    summed, paired = jax.tree.map(lambda axis: int(axis) + 1, how.pop("dimension_numbers"))
    total = jax.lax.dot_general(left, right, (((0, *summed[0]), (0, *summed[1])), paired), **how)
    return start + views.gather(total, view, start.shape)


@rule(Op("scan"))
def sum_after_loop(match: Match) -> Replacement | None:
    length = match.params["length"]
    scan = Scan.of(match.equation, _inlined) if is_static(*arrays_of(match.equation)) else None
    if not scan or not isinstance(length, int) or length < 2:
        return None
    body, after = scan.body, list[JaxprEqn]()
    # It keeps no more than the loop does already, so a scan over microbatches stays small.
    room = sum(type_of(variable).size for variable in scan.sliced)

    for (total, start), (result, end) in zip(
        [*scan.carried.items()], [*scan.final.items()], strict=True
    ):
        product, view = _term(body, total, end) or (None, ())
        if not product or not _is_thin(product) or len([*variables(product.invars)]) < 2:
            continue
        if (kept := sum(type_of(factor).size for factor in product.invars)) > room:
            continue
        room -= kept
        del scan.carried[total], scan.final[result]
        names = "dimension_numbers", "precision", "preferred_element_type"
        params = tuple((name, product.params[name]) for name in names)
        stacks = map(scan.stack_of, variables(product.invars))
        after += match.replace(_sum, start, *stacks, results=[result], view=view, params=params)
    if not after:
        return None
    used = set(variables(atom for equation in after for atom in equation.invars))
    return [*scan.replacement(match.function, also=used), *after]
