"""What a saved model takes and gives. JAX stores the trees and the types, and solves for the sizes,
through an export of a function that computes nothing.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxops._core import formulas
from jaxops._jax import symbolic
from jaxops.dropin.freezing.arguments import inputs_among, is_static, statics_among
from jaxops.dropin.saving import values
from jaxops.dropin.saving.sizes import size_at


def symbols_among(kinds: Sequence[Any]) -> dict[str, Any]:
    """By name."""
    found = [n for kind in inputs_among(kinds) for n in kind.shape if jax.export.is_symbolic_dim(n)]
    names = sorted({name for size in found for name in formulas.names_in(size)})
    return {name: jax.export.symbolic_shape(name, scope=found[0].scope)[0] for name in names}


def _specs(structure: Any, kinds: Sequence[Any]) -> Any:
    """A bool stands for each static leaf."""
    types = (((), bool) if is_static(kind) else (kind.shape, kind.dtype) for kind in kinds)
    return structure.unflatten([jax.ShapeDtypeStruct(*pair) for pair in types])


def _encoded_statics(kinds: Sequence[Any]) -> list[Any]:
    try:
        return values.encode(tuple(statics_among(kinds).items()))
    except values.NoEncoding as error:
        raise TypeError(
            f"save: a static argument holds a {error}, but a file takes only None, bools, numbers, "
            "strings, dtypes and tuples of them; bind it with functools.partial before freeze."
        ) from None


def _described(structure: Any, kinds: Sequence[Any], statics: dict[int, Any]) -> str:
    def describe(path: Any, i: int) -> str:
        name = ("args", "kwargs")[path[0].idx] + jax.tree_util.keystr(path[1:])
        return (
            f"{name}={statics[i]!r}"
            if i in statics
            else f"{name}: {kinds[i].dtype}{list(kinds[i].shape)}"
        )

    leaves = jax.tree.leaves_with_path(structure.unflatten(range(len(kinds))))
    return ", ".join(describe(*leaf) for leaf in leaves) or "no array"


@dataclasses.dataclass(frozen=True)
class Signature:
    """`facts` has what the export does not, as JSON."""

    exported: jax.export.Exported
    facts: dict[str, Any]

    @staticmethod
    def of(structure: Any, kinds: Sequence[Any], result_structure: Any) -> "Signature":
        symbols = symbols_among(kinds)

        def nothing(*_: Any, **__: Any) -> Any:
            results = result_structure.unflatten([False] * result_structure.num_leaves)
            return results, jnp.zeros((0, *symbols.values()), bool)

        args, kwargs = _specs(structure, kinds)
        try:
            exported = jax.export.export(jax.jit(nothing), platforms=["cpu"])(*args, **kwargs)
            exported.serialize()
        except (TypeError, ValueError) as error:
            raise TypeError(
                f"save: the arguments or the results cannot be described in a file ({error}). Use "
                "arrays and LoDTensors in tuples, lists and dicts, and let each symbolic size be "
                "that of an argument's axis, or a multiple of it."
            ) from error
        constraints = symbolic.constraints_of(next(iter(symbols.values()))) if symbols else []
        facts = {
            "symbols": list(symbols),
            "constraints": [c for c in constraints if symbols.keys() >= {*formulas.names_in(c)}],
            "statics": _encoded_statics(kinds),
        }
        return Signature(exported, facts)

    @property
    def result_structure(self) -> Any:
        return jax.tree_util.treedef_children(self.exported.out_tree)[0]

    def sizes_for(self, structure: Any, kinds: Sequence[Any]) -> dict[str, Any]:
        """Each symbol's size in a call, whose arguments must be such as the model was saved for."""
        wanted, statics = self.exported, dict(values.decode(self.facts["statics"], int))
        constraints = self.facts["constraints"]

        def refusal(detail: str = "") -> ValueError:
            takes = _described(wanted.in_tree, wanted.in_avals, statics)
            where = f", where {' and '.join(constraints)}" * bool(constraints)
            return ValueError(
                f"load: the model takes {takes}{where}. It was given "
                f"{_described(structure, kinds, statics_among(kinds))}.{detail} Pass such "
                "arguments, or save it again for these."
            )

        if structure != wanted.in_tree:
            raise refusal(f" They must be nested as {wanted.in_tree}, not as {structure}.")
        if _encoded_statics(kinds) != self.facts["statics"]:
            raise refusal()
        args, kwargs = _specs(structure, kinds)
        try:
            _, empty = jax.eval_shape(wanted.call, *args, **kwargs)
        except ValueError as error:
            raise refusal() from error
        found = dict(zip(self.facts["symbols"], empty.shape[1:], strict=True))
        if not all(size_at(constraint, found) for constraint in constraints):
            raise refusal()
        return found
