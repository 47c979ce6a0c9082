"""Decides whether two traces of a function compute the same thing at one size.

JAX emits different equations for slices and the like at different sizes, so the jaxprs need not be
equal. We pair the equations that both have, as a diff does, and then check that each pair gets
equal inputs, by running the unpaired equations between them on random data.
"""

import difflib
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import dot_general_p

from jaxops._graph.tagging import tagged
from jaxops._jax.core import JaxprEqn, Tracer, eval_context
from jaxops.ragged.lifting.flattening import FlatArray, FlatGraph, FlatNode

# These are never paired, since two that look alike are often different steps of the function.
_MOVES = (
    *("broadcast_in_dim", "reshape", "transpose", "rev", "pad", "concatenate"),
    *("slice", "dynamic_slice", "gather", "convert_element_type"),
)
_MAX_VALUES = 1 << 26


class Comparison(NamedTuple):
    """`is_same` is None if the arrays are too large to run. `where` is an equation that differs."""

    is_same: bool | None
    has_run: bool = False
    where: JaxprEqn | None = None


def _needed(arrays: Iterable[FlatArray], ends: Any = ()) -> set[FlatNode]:
    """The nodes that the arrays come from, back to any of the `ends`."""
    found, waiting = set(), list(arrays)
    while waiting:
        if (node := waiting.pop().node) not in found:
            found.add(node)
            waiting += () if node in ends else node.inputs
    return found


def _paired(first: list[FlatNode], second: list[FlatNode]) -> dict[FlatNode, FlatNode]:
    """Maps nodes of the second graph to their counterparts in the first."""
    first, second = (
        [
            n
            for n in nodes
            if n.equation and n.equation.primitive.name not in _MOVES and not n.is_fixed
        ]
        for nodes in (first, second)
    )
    keys = [[node.key for node in nodes] for nodes in (first, second)]
    if keys[0] == keys[1]:
        return dict(zip(second, first, strict=True))
    blocks = difflib.SequenceMatcher(None, keys[0], keys[1], autojunk=False).get_matching_blocks()
    return {second[j + k]: first[i + k] for i, j, count in blocks for k in range(count)}


class _Numbering:
    """Value numbering: arrays with equal numbers are equal, provided that the `pairs` are."""

    def __init__(
        self, nodes: Sequence[FlatNode], pairs: dict[FlatNode, FlatNode], by_shape: bool
    ) -> None:
        self._table: dict[Hashable, int] = {}
        self._by_shape = by_shape
        self._numbers = {node: self._new(a) for b, a in pairs.items() for node in (b, a)}
        for node in nodes:
            if node not in self._numbers:
                self._numbers[node] = self._new((node.key, *map(self, node.inputs)))

    def _new(self, key: Hashable) -> int:
        return self._table.setdefault(key, len(self._table))

    def __call__(self, array: FlatArray) -> tuple[int, int]:
        node = array.node
        if node in self._numbers:
            return self._numbers[node], array.place
        if self._by_shape and node.value is not None:
            return self._new((math.prod(array.shape), array.dtype)), 0
        return self._new(node.key), 0


def _random(rng: np.random.Generator, size: int, dtype: Any) -> Any:
    if jnp.issubdtype(dtype, jax.dtypes.prng_key):
        return jax.random.split(jax.random.key(rng.integers(1 << 30), dtype=dtype), size)
    if not jnp.issubdtype(dtype, jnp.inexact):
        return rng.integers(0, 2 if dtype == np.bool_ else 4, size).astype(dtype)
    values = rng.standard_normal(size, np.float32) + 1
    return (abs(values) if size == 1 else values).astype(dtype)


def _run(
    pairs: list[tuple[FlatArray, FlatArray]], nodes: list[FlatNode], number: _Numbering
) -> list[Any]:
    """Runs the `nodes` to find the pairs' values. Inputs with no known value are random."""
    rng, inner, given = np.random.default_rng(0), set(nodes), {}
    wanted = [array for pair in pairs for array in pair]
    for array in (*wanted, *(array for node in nodes for array in node.inputs)):
        if array.node not in inner and number(array) not in given:
            value = array.node.value
            if value is None or isinstance(value, Tracer):
                value = _random(rng, math.prod(array.shape), array.dtype)
            given[number(array)] = (
                np.asarray(value).astype(array.dtype) if array.node.is_fixed else value
            )

    def compute(given: dict[tuple[int, int], Any]) -> list[Any]:
        def read(array: FlatArray) -> Any:
            return jax.lax.reshape(given[number(array)], array.shape)

        for node in nodes:
            assert node.equation and node.params is not None
            primitive = node.equation.primitive
            results = primitive.bind(
                *map(read, node.inputs), **primitive.get_bind_params(node.params)
            )
            for place, result in enumerate(results if primitive.multiple_results else [results]):
                given[number(FlatArray(node, place, (), None))] = result
        return [_as_numbers(read(array)) for array in wanted]

    options = {"xla_backend_optimization_level": 0}
    return jax.device_get(jax.jit(compute, compiler_options=options)(given))


def _as_numbers(x: jax.Array) -> jax.Array:
    return jax.random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x


def _is_close(a: np.ndarray, b: np.ndarray) -> bool:
    if not jnp.issubdtype(a.dtype, jnp.inexact):
        return np.array_equal(a, b)
    tolerance = max(4 * float(jnp.finfo(a.dtype).eps), 1e-5)
    a, b = (x.astype(np.result_type(x.dtype, np.float32)) for x in (a, b))
    scale = np.abs(a[np.isfinite(a)]).max(initial=0)
    return np.allclose(a, b, rtol=0, atol=tolerance * scale, equal_nan=True)


def _first_equation(
    pair: tuple[FlatArray, FlatArray], nodes: Sequence[FlatNode], ends: Any
) -> JaxprEqn | None:
    needed = _needed(pair, ends)
    unpaired = (node for node in nodes if node in needed and node not in ends)
    return next(unpaired, pair[0].node).equation


def _compare_between(
    paired: dict[FlatNode, FlatNode],
    first: FlatGraph,
    second: FlatGraph,
    live: list[FlatNode],
    by_shape: bool,
) -> tuple[Comparison, list[FlatNode | None]]:
    """Checks that paired nodes get equal inputs, and that the graphs' results are equal.

    It also lists the second graph's nodes whose inputs differ, with None for the results.
    """
    ends, number = {*paired, *paired.values()}, _Numbering(live, paired, by_shape)
    alike: list[Any] = [(a.inputs, b.inputs, b) for b, a in paired.items()]
    open_pairs: dict[Hashable, tuple[tuple[FlatArray, FlatArray], list[FlatNode | None]]] = {}
    for ours, theirs, user in [*alike, (first.results, second.results, None)]:
        for a, b in zip(ours, theirs, strict=True):
            if number(a) != number(b) and 0 not in a.shape:
                open_pairs.setdefault((number(a), number(b)), ((a, b), []))[1].append(user)
    if not open_pairs:
        return Comparison(True), []
    pairs = [pair for pair, _ in open_pairs.values()]
    between = _needed((array for pair in pairs for array in pair), ends) - ends
    nodes = [node for node in live if node in between]
    if any(math.prod(a.shape) > _MAX_VALUES for node in nodes for a in node.inputs):
        return Comparison(None), []
    try:
        with eval_context(), tagged(False), jax.debug_nans(False), jax.debug_infs(False):
            values = _run(pairs, nodes, number)
    except Exception:  # an equation that cannot run alone, or not at this size
        return Comparison(False, True, nodes[0].equation if nodes else None), []
    found = zip(open_pairs.values(), values[::2], values[1::2], strict=True)
    differing = [entry for entry, a, b in found if not _is_close(a, b)]
    if not differing:
        return Comparison(True, True), []
    pair, (user, *_) = differing[0]
    where = _first_equation(pair, nodes, ends) or (user.equation if user else None)
    return Comparison(False, True, where), [user for _, users in differing for user in users]


def compare(first: FlatGraph, second: FlatGraph, by_shape: bool = False) -> Comparison:
    """With `by_shape`, any two constants of one shape and type count as equal."""
    if [array[2:] for array in first.results] != [array[2:] for array in second.results]:
        return Comparison(False)
    live = _needed([*first.results, *second.results])
    one, other = ([node for node in flat.nodes if node in live] for flat in (first, second))
    paired = _paired(one, other)
    while True:
        found, users = _compare_between(paired, first, second, [*one, *other], by_shape)
        # An einsum orders its products by the sizes, so two that look alike may be different steps.
        # Being linear, they can be run along with their inputs and hide no difference.
        products = {n for n in users if n and n.equation and n.equation.primitive is dot_general_p}
        if not products:
            return found
        paired = {b: a for b, a in paired.items() if b not in products}
