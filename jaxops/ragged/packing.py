"""Packs a stream of examples into batches that share one compilation."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxops._core import checks
from jaxops._core.checks import PerAxis
from jaxops._core.sizes import LAYOUTS
from jaxops.lod import LoDTensor

_OP = "ragged.batches"

Tree = Any  # a pytree of arrays


@dataclasses.dataclass(frozen=True)
class _Field:
    """One leaf of every example. With a `max_size` it is packed, and otherwise stacked."""

    name: str
    max_size: tuple[int, ...] = ()
    capacity: int = 0
    is_label: bool = True

    def pixels(self, array: np.ndarray) -> int:
        return math.prod(array.shape[: len(self.max_size)]) if self.max_size else 0

    def checked(self, index: int, given: object) -> np.ndarray:
        array, rank = np.asarray(given), len(self.max_size)
        named = f"{_OP}: {self.name.replace('#', str(index), 1)}"
        if array.dtype.kind in "OSU":
            raise TypeError(f"{named} is {given!r}; it must hold numbers.")
        if not rank:
            return array
        named += f" has shape {array.shape}"
        if isinstance(given, list) and not given:  # an empty transcript, which has no type
            array = array.astype(int)
        if self.is_label and array.ndim == rank:
            array = array[..., None]
        if array.ndim != rank + 1 and (array.ndim, rank) != (1, 1):
            raise ValueError(f"{named}; for max_size={self.max_size} it must be {LAYOUTS[rank]}.")
        if any(n > limit for n, limit in zip(array.shape, self.max_size, strict=False)):
            bound = "ragged_labels" if self.is_label else "max_size"
            raise ValueError(f"{named}, over {bound}={self.max_size}; raise that or shrink it.")
        if self.pixels(array) > self.capacity:
            raise ValueError(
                f"{named}, more pixels than capacity={self.capacity}; raise that or shrink it."
            )
        return array

    def kind(self, array: np.ndarray) -> str:
        """What must not change from one example to the next."""
        what = "a label" if self.is_label else "pixels"
        dtype = jax.dtypes.canonicalize_dtype(array.dtype)
        return f"{what} of {dtype}{list(array.shape[len(self.max_size) :])}"

    def pack(self, arrays: Sequence[np.ndarray], count: int) -> LoDTensor | jax.Array:
        first, rank = arrays[0], len(self.max_size)
        filler = np.zeros((0,) * rank + first.shape[rank:], first.dtype)
        filled = [*arrays, *[filler] * (count - len(arrays))]
        if rank:
            return LoDTensor.from_list(filled, self.capacity, self.max_size)
        return jax.device_put(np.stack(filled))


def _is_array(value: object) -> bool:
    """A list of numbers is one array, not a tree of them."""
    return isinstance(value, list) and all(np.isscalar(entry) for entry in value)


def _is_image(value: object) -> bool:
    return isinstance(value, list) and all(np.isscalar(v) or _is_image(v) for v in value)


def _flatten(index: int, example: object) -> tuple[list[Any], list[Any], Any]:
    """The images and the labels, each with its path, and the example's structure."""
    if not isinstance(example, tuple | list) or len(example) != 2:
        raise TypeError(
            f"{_OP}: example {index} is a {type(example).__name__}; give (image, label) "
            "pairs, such as zip(images, labels). The label may be None."
        )
    images, first = jax.tree.flatten_with_path(example[0], is_leaf=_is_image)
    labels, second = jax.tree.flatten_with_path(example[1], is_leaf=_is_array)
    return images, labels, jax.tree_util.treedef_tuple([first, second])


def _bound(name: str, value: object, rank: int) -> tuple[int, ...]:
    """An int bounds each of `rank` axes."""
    rank = len(value) if checks.is_sequence(value) else rank
    if rank not in LAYOUTS:
        raise ValueError(f"{_OP}: {name}={value!r} is for {rank} spatial axes; images have 1 to 3.")
    return checks.per_axis(_OP, name, value, rank)


@dataclasses.dataclass(frozen=True)
class _Packer:
    capacity: int
    batch_size: int
    max_size: PerAxis
    ragged_labels: Tree

    def _label_settings(self, structure: Any) -> list[Any]:
        if isinstance(self.ragged_labels, int | None):
            return [self.ragged_labels] * structure.num_leaves
        try:
            return structure.flatten_up_to(self.ragged_labels)
        except (TypeError, ValueError):
            raise ValueError(
                f"{_OP}: ragged_labels={self.ragged_labels!r} must have an entry for each leaf of "
                f"the label, {structure}."
            ) from None

    def _fields(self, images: list[Any], labels: list[Any], structure: Any) -> list[_Field]:
        if not images:
            raise ValueError(f"{_OP}: example 0 has no image; put it before the label.")
        bound = _bound("max_size", self.max_size, np.ndim(images[0][1]) - 1 or 1)
        key = jax.tree_util.keystr
        fields = [_Field(f"image #{key(path)}", bound, self.capacity, False) for path, _ in images]
        settings = self._label_settings(structure.children()[1])
        for (path, _), setting in zip(labels, settings, strict=True):
            name = f"label #{key(path)}"
            if isinstance(setting, bool | None):
                fields.append(_Field(name, bound, self.capacity) if setting else _Field(name))
            else:
                own = _bound("ragged_labels", setting, 1)
                fields.append(_Field(name, own, self.batch_size * math.prod(own)))
        return fields

    def _pack(self, fields: list[_Field], structure: Any, group: list[Any]) -> tuple[Any, ...]:
        columns = zip(fields, zip(*group, strict=True), strict=True)
        packed = structure.unflatten([field.pack(each, self.batch_size) for field, each in columns])
        return *packed, jax.device_put(np.arange(self.batch_size) < len(group))

    def batches(self, examples: Iterable[object]) -> Iterator[Any]:
        group: list[list[np.ndarray]] = []
        for index, example in enumerate(examples):
            images, labels, found = _flatten(index, example)
            if index == 0:
                structure, fields = found, self._fields(images, labels, found)
                left = room = np.array([field.capacity for field in fields])
            elif found != structure:
                raise ValueError(
                    f"{_OP}: example {index} is a {found}, but example 0 is a {structure}; make "
                    "them agree."
                )
            leaves = (leaf for _, leaf in (*images, *labels))
            arrays = [f.checked(index, leaf) for f, leaf in zip(fields, leaves, strict=True)]
            kinds = " and ".join(map(_Field.kind, fields, arrays))
            if index == 0:
                first = kinds
            elif kinds != first:
                raise ValueError(
                    f"{_OP}: example {index} has {kinds}, but example 0 has {first}; make them "
                    "agree, or list the labels whose sizes differ in ragged_labels."
                )
            pixels = np.array(list(map(_Field.pixels, fields, arrays)))
            if (pixels > left).any():
                yield self._pack(fields, structure, group)
                group, left = [], room
            group.append(arrays)
            left = left - pixels
            if len(group) == self.batch_size:
                yield self._pack(fields, structure, group)
                group, left = [], room
        if group:
            yield self._pack(fields, structure, group)


def batches(
    examples: Iterable[tuple[Tree, Tree]],
    capacity: int,
    batch_size: int,
    max_size: PerAxis,
    *,
    ragged_labels: Tree = False,
) -> Iterator[tuple[Any, Any, jax.Array]]:
    """Packs `(image, label)` pairs, in order, into batches of one shape.

    A batch ends when it has `batch_size` images, or when the next would not fit its capacity.
    Empty images with labels of zero make up the number.

    >>> examples = [(np.ones((n, 2, 3)), n) for n in (1, 2, 4)]
    >>> [mask.tolist() for _, _, mask in batches(examples, 10, 3, (4, 4))]
    [[True, True, False], [True, False, False]]

    Args:
      examples: read lazily. An image is `(*spatial, C)`, or a pytree of those. A label is a
        number, an array, a pytree of those, or None.
      capacity: each batch's rows: a little over `batch_size` times the mean image's pixels.
      max_size: a bound on every image, for each spatial axis or for all.
      ragged_labels: which labels become LoDTensors, in a pytree like the label or one value for
        all. True packs one in the images' bounds, as for a mask. An int is the greatest length of
        a sequence, such as a transcript, and a tuple is a `max_size` of its own. False stacks it.
        A packed label keeps its type, and gets one channel if it has no axis for them.

    Yields:
      The images, the labels, and `(batch_size,)` booleans that mark the real examples.
    """
    capacity = checks.integer(_OP, "capacity", capacity)
    batch_size = checks.integer(_OP, "batch_size", batch_size)
    _bound("max_size", max_size, 1)
    return _Packer(capacity, batch_size, max_size, ragged_labels).batches(examples)
