"""`save` and `load`: a frozen function in one file."""

import functools
import os
from collections.abc import Callable
from typing import Any

from jaxops.dropin.freeze import Frozen, thawed
from jaxops.dropin.freezing.arguments import StaticArguments, kind_of
from jaxops.dropin.saving import archive, branches, sizes
from jaxops.dropin.saving.graph import Writer
from jaxops.dropin.saving.model import SavedModel
from jaxops.dropin.saving.signature import Signature, symbols_among


def _check_path(op: str, path: Any) -> None:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{op}: path is a {type(path).__name__}; pass a str or a Path first.")


def save(
    path: str | os.PathLike[str], frozen: Callable[..., Any], /, *arguments: Any, **keywords: Any
) -> None:
    """Writes a frozen function and its weights to one file, for `load`. That is atomic.

    Args:
      frozen: what `freeze` or `load` gave.
      arguments, keywords: those of a call. Only the arrays' shapes and types are kept, so a
        `jax.ShapeDtypeStruct` will do, and its sizes may come from `jax.export.symbolic_shape`.
        A LoDTensor fixes a capacity, a number of samples and a `max_size`.
    """
    _check_path("save", path)
    if not isinstance(frozen, Frozen):
        raise TypeError(f"save: frozen is a {type(frozen).__name__}; pass jaxops.freeze(model).")
    leaves, structure = frozen.statics.flatten(arguments, keywords)
    kinds = list(map(kind_of, leaves))
    symbols = symbols_among(kinds)

    def trace_model(kinds: Any) -> Any:
        with thawed():
            return frozen.model.trace(structure, kinds)

    with sizes.tracing_with(symbols) as questions:
        trace, result_structure = trace_model(kinds)
    signature = Signature.of(structure, kinds, result_structure)
    writer = Writer(list(symbols.values()), [signature.exported])
    manifest = {
        "graph": writer.graph(trace.as_function()),
        "needs_x64": writer.needs_x64,
        "signature": signature.facts,
        "precision": frozen.precision,
        "static_argnums": frozen.statics.numbers,
        "static_argnames": frozen.statics.names,
    }
    contents = archive.FileContents(manifest, writer.weights, writer.exports)
    trace_saved = functools.partial(SavedModel(contents).trace, structure)
    constraints = signature.facts["constraints"]
    branches.BranchCheck(trace_model, trace_saved, kinds, symbols, constraints).run(questions)
    archive.write(path, contents)


def load(path: str | os.PathLike[str]) -> Frozen:
    """The frozen function that `save` wrote. It needs none of the model's code or libraries.

    It packs its weights for this CPU at its first call, or in `warm_up`. Nothing is unpickled.
    """
    _check_path("load", path)
    # The archive closes the file.
    opened = archive.Archive(open(path, "rb"), os.fspath(path))  # noqa: SIM115
    contents = opened.contents()
    with opened.reading():
        manifest = contents.manifest
        numbers, names = tuple(manifest["static_argnums"]), tuple(manifest["static_argnames"])
        precision = manifest["precision"]
        model = SavedModel(contents, opened)
    return Frozen(model, precision, StaticArguments(numbers, names))
