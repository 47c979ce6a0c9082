"""A model that is traced from its saved graph, and so needs none of its code."""

from collections.abc import Sequence
from typing import Any

import jax

from jaxops.dropin.freezing.arguments import inputs_among
from jaxops.dropin.freezing.program import ModelTrace
from jaxops.dropin.saving.archive import Archive, FileContents
from jaxops.dropin.saving.graph import Reader
from jaxops.dropin.saving.signature import Signature


class SavedModel:
    """The first export is the signature's. It has no archive while it is being saved."""

    def __init__(self, contents: FileContents, archive: Archive | None = None) -> None:
        self._contents, self._archive, manifest = contents, archive, contents.manifest
        self._graph, self._needs_x64 = manifest["graph"], manifest["needs_x64"]
        self._signature = Signature(contents.exports[0], manifest["signature"])

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self._archive,)

    def trace(self, structure: Any, kinds: Sequence[Any]) -> tuple[ModelTrace, Any]:
        if self._needs_x64 and not jax.config.values["jax_enable_x64"]:
            raise TypeError(
                "load: the model has 64-bit types, which JAX would narrow; call it under "
                "jax.enable_x64(), or set JAX_ENABLE_X64=1."
            )
        sizes, (_, weights, exports) = self._signature.sizes_for(structure, kinds), self._contents

        def run(*arrays: jax.Array) -> list[jax.Array]:
            reader = Reader(sizes, exports, arrays[: len(weights)])
            return reader.run(self._graph, *arrays[len(weights) :])

        return ModelTrace.of(run, weights, inputs_among(kinds)), self._signature.result_structure


def _unpickled(archive: Archive) -> SavedModel:
    return SavedModel(archive.contents(), archive)
