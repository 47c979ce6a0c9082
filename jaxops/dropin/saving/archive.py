"""The saved file: an `.npz` archive of the weights, with a JSON manifest and some exports.

Each member has a checksum, so damage is an error and never a wrong result.
"""

import contextlib
import io
import json
import os
import pathlib
import shutil
import threading
import uuid
import weakref
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from typing import IO, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.dropin.freezing.store import LazyWeight, UnreadableWeight

# Raise this when a file gains anything that earlier releases cannot read, and go on reading theirs.
VERSION = 1
_MANIFEST = "jaxops.json"
_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, EOFError, OSError, NotImplementedError, RuntimeError),
    *(LookupError, TypeError, ValueError),
)


class FileContents(NamedTuple):
    manifest: dict[str, Any]
    weights: Sequence[Any]
    exports: Sequence[jax.export.Exported]


def _write_members(file: IO[bytes], contents: FileContents) -> None:
    manifest = {"version": VERSION, "exports": len(contents.exports), **contents.manifest}
    manifest["weights"] = [[np.dtype(w.dtype).name, w.shape] for w in contents.weights]
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(_MANIFEST, json.dumps(manifest), zipfile.ZIP_DEFLATED)
        for i, exported in enumerate(contents.exports):
            archive.writestr(f"exports/{i}", bytes(exported.serialize()))
        for i, weight in enumerate(map(np.asarray, contents.weights)):
            # NumPy's format has no name for types such as bfloat16, so it gets their bits.
            stored = weight if weight.dtype.isbuiltin == 1 else weight.view(f"u{weight.itemsize}")
            with archive.open(f"weights/{i}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, np.asarray(stored, order="C"), allow_pickle=False)


def write(path: str | os.PathLike[str], contents: FileContents) -> None:
    """A reader finds the earlier file or the whole new one, even after a crash."""
    target = pathlib.Path(os.path.realpath(path))
    if not target.parent.is_dir() or (target.exists() and not target.is_file()):
        raise OSError(f"save: path={os.fspath(path)!r} must name a file in a folder that exists.")
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            if target.exists():
                shutil.copymode(target, partial)
            _write_members(file, contents)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


class Archive:
    """It keeps the file open, since a weight that has been packed leaves memory."""

    def __init__(self, file: IO[bytes], name: str) -> None:
        self.name, self._lock = name, threading.Lock()
        weakref.finalize(self, file.close)
        with self.reading():
            self._zip = zipfile.ZipFile(file)
            manifest = json.loads(self._zip.read(_MANIFEST))
            is_newer = manifest["version"] > VERSION
        if is_newer:
            raise ValueError(
                f"load: {name!r} has format version {manifest['version']}, and this jaxops reads "
                f"up to {VERSION}; upgrade jaxops."
            )
        self._manifest = manifest

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, member by member, so that their checksums are compared."""
        with self._lock, self.reading(), zipfile.ZipFile(copy := io.BytesIO(), "w") as archive:
            for name in self._zip.namelist():
                archive.writestr(name, self._zip.read(name))
        return Archive, (copy, self.name)

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        try:
            yield
        except _DAMAGE as error:
            raise ValueError(
                f"load: {self.name!r} is damaged, cut short, or no file of jaxops.save's "
                f"({error}); copy or save it again."
            ) from error

    def contents(self) -> FileContents:
        """Reads and checks all of it."""
        with self.reading():
            count, types = self._manifest["exports"], self._manifest["weights"]
            blobs = (bytearray(self._zip.read(f"exports/{i}")) for i in range(count))
            exports = list(map(jax.export.deserialize, blobs))
            weights = [
                _Weight(self, i, jnp.dtype(dtype), tuple(shape))
                for i, (dtype, shape) in enumerate(types)
            ]
        return FileContents(self._manifest, weights, exports)

    def read_weight(self, number: int) -> np.ndarray:
        with self._lock, self._zip.open(f"weights/{number}.npy") as member:
            array = np.lib.format.read_array(member, allow_pickle=False)
            if member.read(1):  # only a member that is read to its end is checked
                raise ValueError(f"weight {number} is longer than its header says")
            return array


class _Weight(LazyWeight):
    def __init__(
        self, archive: Archive, number: int, dtype: np.dtype, shape: tuple[int, ...]
    ) -> None:
        self._archive, self._number, self.dtype, self.shape = archive, number, dtype, shape
        self._held: np.ndarray | None = self._read()

    def _read(self) -> np.ndarray:
        return self._archive.read_weight(self._number).view(self.dtype).reshape(self.shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if (array := self._held) is None:
            try:
                array = self._held = self._read()
            except _DAMAGE as error:
                raise UnreadableWeight(
                    f"load: {self._archive.name!r} was overwritten after it was loaded ({error}); "
                    "load it again. Replace a file in use by renaming, as jaxops.save does."
                ) from error
        return np.array(array, dtype, copy=copy)

    def release(self) -> None:
        """Vectors stay, since they are small and each new shape reads them."""
        if sum(size > 1 for size in self.shape) > 1:
            self._held = None
