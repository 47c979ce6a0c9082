"""Constant analysis and constant folding: what a function computes without its inputs."""

import collections
import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from jaxops._graph import evaluation
from jaxops._graph.atoms import variables
from jaxops._graph.function import Function
from jaxops._jax.core import Atom, JaxprEqn, Literal, Var, type_of

_SMALL = 1 << 14  # larger values are computed again rather than kept
_MAX_ESTIMATED = 1 << 22


class Constants:
    """`atom in constants` says whether it follows from weights and literals alone."""

    def __init__(self, function: Function) -> None:
        self._function = function
        self._constant = set(filter(evaluation.fits_numpy, function.weights))
        self._from_shapes: set[Var] = set()
        self._kept: dict[Var, np.ndarray] = {}
        for equation in function.equations:
            if not equation.effects and self._from_shapes.issuperset(variables(equation.invars)):
                self._from_shapes.update(equation.outvars)
            if all(map(self.__contains__, equation.invars)) and evaluation.can_evaluate(equation):
                self._constant.update(equation.outvars)

    @property
    def from_weights(self) -> set[Var]:
        return self._constant - self._from_shapes

    def __contains__(self, atom: Atom) -> bool:
        return isinstance(atom, Literal) or atom in self._constant

    def follows_from_shapes(self, atom: Atom) -> bool:
        """Whether it is computed from no array, as a resize's indices are."""
        return isinstance(atom, Var) and atom in self._from_shapes

    def _computed(
        self, atom: Atom, evaluate: Callable[..., list[np.ndarray]], kept: dict[Var, np.ndarray]
    ) -> np.ndarray:
        equations, values = self._function.needed_for(atom, kept), dict[Var, np.ndarray]()
        uses = collections.Counter(v for equation in equations for v in variables(equation.invars))

        def read(atom: Atom) -> np.ndarray:
            if isinstance(atom, Literal):
                return np.asarray(atom.val, type_of(atom).dtype)
            if atom in self._function.weights:
                return np.asarray(self._function.weights[atom], type_of(atom).dtype)
            uses[atom] -= 1
            return kept[atom] if atom in kept else values[atom] if uses[atom] else values.pop(atom)

        for equation in equations:
            results = evaluate(equation, list(map(read, equation.invars)))
            for variable, result in zip(equation.outvars, results, strict=True):
                (kept if result.size <= _SMALL else values)[variable] = result
        return read(atom)

    def value(self, atom: Atom) -> np.ndarray:
        """As XLA would compute it."""
        return self._computed(atom, evaluation.exactly, self._kept)

    def as_weight(self, atom: Atom) -> Any:
        """Its value, or if it is a weight already, that very object."""
        weights = self._function.weights
        return weights[atom] if isinstance(atom, Var) and atom in weights else self.value(atom)

    def estimate(self, atom: Atom) -> np.ndarray | None:
        """Roughly its value, unless that would be slow to find."""

        def is_quick(equation: JaxprEqn) -> bool:
            is_known = equation.primitive.name in evaluation.ROUGH
            result = equation.outvars[0]
            return (
                is_known
                and evaluation.fits_numpy(result)
                and type_of(result).size <= _MAX_ESTIMATED
            )

        if not all(map(is_quick, self._function.needed_for(atom))):
            return None
        return self._computed(atom, evaluation.roughly, {})


def _worth_folding(function: Function) -> tuple[set[Var], set[Var]]:
    """The cheap scalars, and the arrays that follow from the weights.

    XLA keeps what needs no weight, and what repeats values, which would only take memory.
    """
    constants, scalars, repeating = function.analysis(Constants), set[Var](), set[Var]()
    for equation in function.equations:
        if not equation.outvars or equation.outvars[0] not in constants:
            continue
        name, result = equation.primitive.name, type_of(equation.outvars[0])
        inputs = set(variables(equation.invars))
        grows = name == "broadcast_in_dim" and result.size > type_of(equation.invars[0]).size
        if result.size > _SMALL and (grows or inputs & repeating):
            repeating.update(equation.outvars)
        if name in evaluation.EXACT and not result.shape and inputs <= scalars:
            scalars.update(equation.outvars)
    return scalars, constants.from_weights - repeating - set(function.weights)


def fold_constants(function: Function, only: Callable[[Var], bool] = bool) -> Function:
    """What follows from the weights becomes weights, and cheap scalars become literals.

    An array that fails `only` is still computed.
    """
    (scalars, arrays), value = _worth_folding(function), function.analysis(Constants).value
    names: dict[Var, Atom] = {}

    def new_name(variable: Var) -> Atom:
        if variable in scalars:
            return Literal(value(variable)[()], variable.aval)
        if variable in arrays and only(variable):
            function.weights[weight := Var(variable.aval)] = value(variable)
            return weight
        return variable

    def looked_up(atoms: Iterable[Atom]) -> list[Atom]:
        for variable in variables(atoms):
            names[variable] = names.get(variable) or new_name(variable)
        return [names[atom] if isinstance(atom, Var) else atom for atom in atoms]

    # From the results backwards, so that only what they still need is evaluated.
    results, equations = looked_up(function.results), []
    for equation in reversed(function.equations):
        if equation.effects or any(names.get(v) is v for v in equation.outvars):
            equations.append(equation.replace(invars=looked_up(equation.invars)))
    return dataclasses.replace(function, equations=equations[::-1], results=results)
