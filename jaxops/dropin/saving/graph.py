"""A function as JSON, and back.

Its values are numbered: the inputs, and then each step's results. A step is `[operation, operands,
parameters]`. An equation that `operations.py` cannot express is kept as a `jax.export` of its own.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._framework.export import export_checks
from jaxops._graph.atoms import arrays_of, variables
from jaxops._graph.canonical import canonical
from jaxops._graph.constants import fold_constants
from jaxops._graph.function import Function
from jaxops._graph.tagging import untagged
from jaxops._jax.core import Atom, ClosedJaxpr, JaxprEqn, Literal, Var, type_of
from jaxops.dropin.saving import values
from jaxops.dropin.saving.operations import as_index, operation_named, parameters_of
from jaxops.dropin.saving.sizes import size_at
from jaxops.dropin.saving.values import NoEncoding

Graph = dict[str, Any]


def _is_key(atom: Atom) -> bool:
    return jnp.issubdtype(type_of(atom).dtype, jax.dtypes.prng_key)


def _simplified(function: Function) -> Function:
    """Vectors are folded now, which leaves each new shape less to do. Kernels keep their type."""

    def is_vector(atom: Atom) -> bool:
        return sum(size > 1 for size in type_of(atom).shape) <= 1

    def is_of_vectors(variable: Var) -> bool:
        read = (atom for equation in flat.needed_for(variable) for atom in arrays_of(equation))
        return all(map(is_vector, read))

    flat = canonical(function, lambda call: not call.effects)
    return fold_constants(flat, is_of_vectors)


@dataclasses.dataclass
class Writer:
    """Gathers the weights and the exports that a graph refers to by number.

    Attributes:
      symbols: the symbolic sizes that all others are formulas of.
      needs_x64: whether any array has a type that JAX would otherwise narrow.
    """

    symbols: Sequence[Any]
    exports: list[jax.export.Exported]
    weights: list[Any] = dataclasses.field(default_factory=list)
    needs_x64: bool = False
    _numbers: dict[int, int] = dataclasses.field(default_factory=dict)

    def _weight(self, weight: Any, dtype: np.dtype) -> dict[str, int]:
        if getattr(weight, "dtype", None) != dtype:
            weight = np.asarray(weight, dtype)
        if id(weight) not in self._numbers:
            self._numbers[id(weight)] = len(self.weights)
            self.weights.append(weight)
        return {"weight": self._numbers[id(weight)]}

    def _constant(self, atom: Atom, value: Any) -> dict[str, Any]:
        dtype = type_of(atom).dtype
        if _is_key(atom):
            words = self._weight(jax.random.key_data(value), np.dtype(np.uint32))
            return words | {"key": str(jax.random.key_impl(value))}
        if type_of(atom).shape:
            return self._weight(value, dtype)
        return values.encode_number(np.asarray(value, dtype))

    def _parameter(self, value: Any) -> Any:
        if isinstance(value, ClosedJaxpr):
            return {"function": self.graph(Function.of(value.jaxpr, value.consts))}
        if isinstance(value, tuple) and value and isinstance(value[0], ClosedJaxpr):
            return {"functions": [self._parameter(each)["function"] for each in value]}
        return values.encode(value)

    def _export(self, equation: JaxprEqn) -> int:
        """An empty first argument has the symbols as its sizes, so that JAX can find them."""

        def run(_: jax.Array, *operands: jax.Array) -> list[jax.Array]:
            # XLA cannot resolve the sizes of some tagged ops.
            with equation.ctx.manager, untagged():
                return jax.tree.leaves(equation.primitive.bind(*operands, **equation.params))

        shapes = [((0, *self.symbols), np.dtype(bool))]
        shapes += ((aval.shape, aval.dtype) for aval in map(type_of, equation.invars))
        exporter = jax.export.export(
            jax.jit(run), platforms=["cpu"], disabled_checks=export_checks()
        )
        try:
            self.exports.append(exporter(*(jax.ShapeDtypeStruct(*pair) for pair in shapes)))
        except (RuntimeError, ValueError) as error:
            raise TypeError(
                f"save: the function uses {equation.primitive.name}, which JAX cannot export "
                f"({error}); move it out of the frozen function."
            ) from error
        return len(self.exports) - 1

    def _step(self, equation: JaxprEqn) -> tuple[str, list[Any]]:
        if equation.effects:
            raise TypeError(
                f"save: the function has a side effect in {equation.primitive.name}, such as a "
                "print or a Ref, which no file can hold; move it out of the frozen function."
            )
        try:
            return equation.primitive.name, list(map(self._parameter, parameters_of(equation)))
        except NoEncoding:
            return "export", [self._export(equation)]

    def graph(self, given: Function) -> Graph:
        function = _simplified(given)
        numbers = {variable: i for i, variable in enumerate(function.inputs)}
        count, steps = len(function.inputs), []

        def operand(atom: Atom) -> Any:
            if isinstance(atom, Literal):
                return self._constant(atom, atom.val)
            if atom in numbers:
                return numbers[atom]
            return self._constant(atom, function.weights[atom])

        for equation in function.equations:
            name, parameters = self._step(equation)
            steps.append([name, list(map(operand, equation.invars)), parameters])
            numbers |= {result: count + i for i, result in enumerate(equation.outvars)}
            count += len(equation.outvars)
        arrays = (*numbers, *filter(function.users_of, variables(function.weights)))
        self.needs_x64 |= any(type_of(a).dtype.name.endswith(("t64", "x128")) for a in arrays)
        return {"steps": steps, "results": list(map(operand, function.results))}


@dataclasses.dataclass(frozen=True)
class Reader:
    """Runs graphs under a trace, with a size for each symbol."""

    sizes: Mapping[str, Any]
    exports: Sequence[jax.export.Exported]
    weights: Sequence[jax.Array]

    @functools.cached_property
    def _size_of(self) -> Callable[[str], Any]:
        return functools.cache(functools.partial(size_at, sizes=self.sizes))

    def _decoded(self, stored: Any) -> Any:
        match stored:
            case {"weight": number, "key": kind}:
                return jax.random.wrap_key_data(self.weights[number], impl=kind)
            case {"weight": number}:
                return self.weights[number]
            case {"function": graph}:
                return functools.partial(self.run, graph)
            case {"functions": graphs}:
                return [functools.partial(self.run, graph) for graph in graphs]
        return values.decode(stored, self._size_of)

    def _run_export(self, *given: Any) -> Any:
        *operands, number = given
        symbols = jnp.zeros((0, *self.sizes.values()), bool)
        # JAX cannot map an export, so vmap loops over it.
        return jax.custom_batching.sequential_vmap(self.exports[number].call)(symbols, *operands)

    def run(self, graph: Graph, *inputs: Any) -> list[jax.Array]:
        known = list(inputs)

        def read(operands: Sequence[Any]) -> list[Any]:
            return [known[each] if type(each) is int else self._decoded(each) for each in operands]

        for name, operands, parameters in graph["steps"]:
            run = operation.run if (operation := operation_named(name)) else self._run_export
            arrays, given = read(operands), list(map(self._decoded, parameters))
            index = as_index(name, arrays, given)
            known += jax.tree.leaves(run(*arrays, *given) if index is None else index)
        return list(map(jnp.asarray, read(graph["results"])))
