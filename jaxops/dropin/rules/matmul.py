"""Puts batched and few-row products on our kernel, which reads and writes each matrix where it
lies. So the transposes before and after one are dropped.
"""

import itertools
import math
from collections.abc import Sequence

import jax
import numpy as np

from jaxops._core.parameters import NO_CASTS, ProductLabels
from jaxops._framework.factory import call
from jaxops._graph.atoms import arrays_of, variables
from jaxops._graph.patterns import Op
from jaxops._graph.rewriting import Declined, Match, Replacement, require, rule
from jaxops._jax.core import Atom, type_of
from jaxops.dropin import cost_model
from jaxops.dropin.rules import products
from jaxops.primitives.matmul import matmul_p

# An array, and a name for each of its axes. The three arrays of a product share the names.
_Named = tuple[Atom, list[int]]


def _forms(match: Match) -> list[list[_Named]]:
    """Each array on the far side of its transpose, if it has one, and then as it is."""
    named = zip(arrays_of(match.equation), products.labels_of(match.equation), strict=True)
    forms = [[array] for array in named]
    for form in forms[:2]:
        atom, names = form[0]
        before = match.function.producer_of(atom, "transpose")
        # One that follows another product is that product's to drop.
        if before and not match.function.producer_of(before.invars[0], "dot_general"):
            order = before.params["permutation"]
            form.insert(0, (before.invars[0], [names[order.index(i)] for i in range(len(order))]))
    users = match.function.users_of(match.result)
    if len(users) == 1 and users[0] and users[0].primitive.name == "transpose":
        names = forms[2][0][1]
        forms[2].insert(
            0, (users[0].outvars[0], [names[i] for i in users[0].params["permutation"]])
        )
    return forms


def _merged(arrays: Sequence[_Named]) -> tuple[list[list[int]], dict[int, int]]:
    """Each array's names and their sizes, without axes of 1, and with neighbours that never part
    joined.
    """
    sizes = {
        n: s for atom, names in arrays for n, s in zip(names, type_of(atom).shape, strict=True)
    }
    orders = [[name for name in names if sizes[name] > 1] for _, names in arrays]

    def stay_together(a: int, b: int) -> bool:
        return all((a, b) in itertools.pairwise(o) for o in orders if a in o or b in o)

    while pair := next(
        (p for o in orders for p in itertools.pairwise(o) if stay_together(*p)), None
    ):
        sizes[pair[0]] *= sizes[pair[1]]
        orders = [[name for name in order if name != pair[1]] for order in orders]
    return orders, sizes


def _labelled(arrays: Sequence[_Named]) -> tuple[ProductLabels, list[int]]:
    """The kernel's labels, and each label's size."""
    orders, sizes = _merged(arrays)
    left, right, result = orders
    summed = [name for name in left if name not in result]
    require(len(summed) == 1, "its summed axes are not together, or there is nothing to sum")

    def free_axis(own: list[int], other: list[int], spare: int) -> int:
        """Any others become batch axes."""
        free = [name for name in own if name not in other]
        if not free:
            sizes[spare], own[:0], result[:0] = 1, [spare], [spare]
        return max(free or [spare], key=lambda n: (n in (own[-1], result[-1]), sizes[n]))

    names = [free_axis(left, right, -1), free_axis(right, left, -2), *summed]
    require(all(order[-1] in names for order in orders), "a batch axis comes last in memory")
    names += [name for name in reversed(result) if name not in names]
    labels = ProductLabels(*(tuple(map(names.index, order)) for order in orders))
    return labels, [sizes[name] for name in names]


def _product(
    left: jax.Array,
    right: jax.Array,
    labels: ProductLabels,
    sizes: tuple[int, ...],
    shape: tuple[int, ...],
    dtype: np.dtype,
) -> jax.Array:
    left, right = products.in_one_type(dtype, left, right)
    left = left.reshape([sizes[label] for label in labels.left])
    right = right.reshape([sizes[label] for label in labels.right])
    result = call(matmul_p, left, right, labels=labels, casts=NO_CASTS, implementation=None)
    return result.reshape(shape).astype(dtype)


@rule(Op("dot_general"))
def matmul(match: Match) -> Replacement:
    products.check_types(match.equation)
    products.check_precision(match.equation)
    is_narrow = all(type_of(a).dtype.itemsize == 2 for a in match.equation.invars)
    reason = Declined()
    for arrays in itertools.product(*_forms(match)):
        try:
            labels, sizes = _labelled(arrays)
        except Declined as declined:
            reason = declined
            continue
        cost_model.check_batched_product(math.prod(sizes[3:]), *sizes[:3], narrow=is_narrow)
        left, right, result = (atom for atom, _ in arrays)
        how = {"labels": labels, "sizes": tuple(sizes), "shape": type_of(result).shape}
        how["dtype"] = type_of(result).dtype
        return match.replace(_product, left, right, results=list(variables([result])), **how)
    raise reason
