"""What is timed: the cases of the workload files, their data and their arithmetic."""

import dataclasses
import json
import math
import pathlib
from typing import Any

import numpy as np

# A ragged training batch does not fill its capacity.
SPARE_SHARE = 0.1


@dataclasses.dataclass(frozen=True)
class Conv:
    """A dense convolution. Its arrays are made channels last, whatever layout runs."""

    name: str
    batch: int
    size: list[int]
    cin: int
    cout: int
    kernel: int
    stride: int = 1
    pad: int = 0
    dilation: int = 1
    groups: int = 1
    tag: str = ""
    computes: str = "all"  # or "forward", "input_gradient" or "kernel_gradient" alone
    channels_first: bool = False
    vmap: bool = False  # over the images
    repeat: int = 0  # iterations of `y = conv(y) + x` in a loop
    unroll: bool = False
    dtype: str = "float32"

    @property
    def output_size(self) -> list[int]:
        extent = (self.kernel - 1) * self.dilation + 1
        return [(n + 2 * self.pad - extent) // self.stride + 1 for n in self.size]

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """Of x, the kernel and the cotangent."""
        kernel = (*[self.kernel] * len(self.size), self.cin // self.groups, self.cout)
        return [
            (self.batch, *self.size, self.cin),
            kernel,
            (self.batch, *self.output_size, self.cout),
        ]

    def arrays(self) -> list[np.ndarray]:
        x, kernel, dy = normal(*self.shapes)
        # A gain under 1 keeps a loop's values finite.
        arrays = [x, kernel * (0.5 / math.sqrt(math.prod(kernel.shape[:-1]))), dy]
        if "complex" in self.dtype:
            arrays = [array + 1j * np.flip(array) for array in arrays]
        return [array.astype(self.dtype, copy=False) for array in arrays]

    def work(self) -> tuple[float, float]:
        """The direct algorithm's operations, and the bytes that no algorithm can avoid moving."""
        x, kernel, y = map(math.prod, self.shapes)
        pixels = x // self.cin if isinstance(self, ConvTranspose) else y // self.cout
        flops, moved = _convolution_work(pixels, x, kernel, y, self.computes)
        return flops * (self.repeat or 1), moved

    def shrunk(self) -> "Conv":
        groups, kernel = min(self.groups, 2), min(self.kernel, 5)
        cin, cout = (groups * min(n // self.groups, 4) for n in (self.cin, self.cout))
        return dataclasses.replace(
            self,
            batch=min(self.batch, 2),
            size=[min(n, 9) for n in self.size],
            cin=cin,
            cout=cout,
            groups=groups,
            kernel=kernel,
            stride=min(self.stride, 3),
            repeat=min(self.repeat, 2),
        )


@dataclasses.dataclass(frozen=True)
class ConvTranspose(Conv):
    """In one dimension, with "VALID" padding."""

    @property
    def output_size(self) -> list[int]:
        return [(n - 1) * self.stride + self.kernel for n in self.size]


@dataclasses.dataclass(frozen=True)
class RaggedConv:
    """Sizes are uniform between the bounds, inclusive. The padding is half the window."""

    name: str
    batch: int
    heights: list[int]
    widths: list[int]
    cin: int
    cout: int
    kernel: int
    stride: int
    seed: int
    tag: str = ""

    @property
    def sizes(self) -> np.ndarray:
        return image_sizes(self)

    @property
    def output_sizes(self) -> np.ndarray:
        return -(-self.sizes // self.stride)

    def arrays(self) -> tuple[list[np.ndarray], np.ndarray, list[np.ndarray]]:
        """The images, the kernel and each image's cotangent."""
        kernel, *images = normal(
            (self.kernel, self.kernel, self.cin, self.cout),
            *[(*size, self.cin) for size in self.sizes],
            *[(*size, self.cout) for size in self.output_sizes],
        )
        return images[: self.batch], kernel, images[self.batch :]

    def work(self) -> tuple[float, float]:
        inputs, outputs = (int(s.prod(axis=1).sum()) for s in (self.sizes, self.output_sizes))
        kernel = self.kernel**2 * self.cin * self.cout
        return _convolution_work(outputs, inputs * self.cin, kernel, outputs * self.cout, "all")

    def shrunk(self) -> "RaggedConv":
        return dataclasses.replace(self, batch=3, heights=[1, 7], widths=[2, 9], cin=3, cout=4)


@dataclasses.dataclass(frozen=True)
class Pointwise:
    """An op along the last axis. `size` and `beta` are LRN's, with alpha 1e-4 and k 1."""

    name: str
    op: str
    shape: list[int]
    size: int = 5
    beta: float = 0.75
    tag: str = "lrn"

    def arrays(self) -> list[np.ndarray]:
        x, dy = normal(tuple(self.shape), tuple(self.shape))
        # Small inputs would leave LRN so near the identity that a wrong one would agree.
        return [x * 50 if self.op == "lrn" else x, dy]

    def work(self) -> tuple[float, float]:
        return 0, 4 * 5 * math.prod(self.shape)  # x to y; then dy, and x or y, to dx

    def shrunk(self) -> "Pointwise":
        return dataclasses.replace(self, shape=[min(n, 7) for n in self.shape])


@dataclasses.dataclass(frozen=True)
class Attention:
    """Self-attention and its gradients, on arrays of `(batch, tokens, heads, width)`."""

    name: str
    batch: int
    tokens: int
    heads: int
    is_causal: bool
    width: int = 64
    tag: str = ""

    def arrays(self) -> list[np.ndarray]:
        """The query, the key, the value and the cotangent."""
        return normal(*[(self.batch, self.tokens, self.heads, self.width)] * 4)

    def work(self) -> tuple[float, float]:
        """Seven products, as the backward pass makes the scores again."""
        values = self.batch * self.tokens * self.heads * self.width
        return 14 * values * self.tokens / (1 + self.is_causal), 4 * 12 * values

    def shrunk(self) -> "Attention":
        return dataclasses.replace(self, batch=1, tokens=20, heads=2)


@dataclasses.dataclass(frozen=True)
class Model:
    """A network of `networks.py`, on square images of `size` or on ragged ones."""

    name: str
    batch: int
    size: int = 0
    heights: list[int] | None = None
    widths: list[int] | None = None
    seed: int = 0
    network: str = ""  # by default, the name
    cin: int = 3
    computes: str = "all"  # an SGD step; or "forward" or "per_example"
    narrowing: int = 1  # divides the channels
    tag: str = ""

    @property
    def sizes(self) -> np.ndarray:
        return image_sizes(self) if self.heights else np.full((self.batch, 2), self.size)

    def images(self) -> list[np.ndarray]:
        return normal(*[(*size, self.cin) for size in self.sizes])

    def shrunk(self) -> "Model":
        sizes: Any = {"heights": [33, 70], "widths": [33, 70]} if self.heights else {}
        size = min(self.size, 67)  # the least that AlexNet takes
        return dataclasses.replace(self, batch=min(self.batch, 3), size=size, narrowing=8, **sizes)


@dataclasses.dataclass(frozen=True)
class StockModel:
    """A model of `stock/`. The shapes are one sample's, channels last."""

    name: str
    library: str
    batch: int
    sample: tuple[int, ...]
    output: tuple[int, ...]
    classifies: bool = True  # along the output's channels; or else the loss is the squared error
    takes_times: bool = False  # a second input, of a number for each sample
    takes_tokens: bool = False  # integers below the output's channels, in place of floats
    serves: bool = False  # runs inference, and no training step
    small: tuple[tuple[int, ...], tuple[int, ...]] | None = None  # the two shapes once shrunk
    shallow: bool = False  # fewer blocks
    sides: tuple[int, int] | None = None  # if ragged, each side is uniform between these
    positions: int = 0  # the rows of its table of positions, if not as many as it has tokens
    aligns: bool = False  # the loss is CTC's, on a label for every fourth output
    dtype: str = "float32"  # of the activations; the parameters are always float32
    tag: str = ""

    def work(self) -> tuple[float, float]:
        return 0, 0

    def shrunk(self) -> "StockModel":
        sample, output = self.small or (self.sample, self.output)
        batch = min(self.batch, 4)
        sides = self.sides and (sample[0], 2 * sample[0])
        shapes: Any = {"sample": sample, "output": output, "sides": sides}
        return dataclasses.replace(self, batch=batch, shallow=True, **shapes)


@dataclasses.dataclass(frozen=True)
class Served:
    """A network of `inference/`, on square images."""

    name: str
    network: str
    batch: int
    size: int
    tag: str = ""
    precision: str = "float32"

    def images(self) -> np.ndarray:
        return normal((self.batch, self.size, self.size, 3))[0]

    def work(self) -> tuple[float, float]:
        return 0, 0

    def shrunk(self) -> "Served":
        return dataclasses.replace(self, batch=min(self.batch, 2), size=32)


@dataclasses.dataclass(frozen=True)
class Texts:
    """A batch for MiniLM to embed, whose lengths are uniform between those given."""

    name: str
    batch: int
    lengths: tuple[int, int]
    tag: str = ""

    def tokens(self) -> list[np.ndarray]:
        rng = np.random.default_rng(0)
        lengths = rng.integers(*self.lengths, self.batch, endpoint=True)
        return [rng.integers(1000, 30000, length, np.int32) for length in lengths]

    def work(self) -> tuple[float, float]:
        return 0, 0

    def shrunk(self) -> "Texts":
        return dataclasses.replace(self, batch=3)


@dataclasses.dataclass(frozen=True)
class OddCall:
    """A function of `odd_calls.py`."""

    name: str
    tag: str = ""

    def work(self) -> tuple[float, float]:
        return 0, 0

    def shrunk(self) -> "OddCall":
        return self


Case = Conv | RaggedConv | Pointwise | Attention | Model | StockModel | Served | Texts | OddCall

_KINDS = {"conv": Conv, "conv_transpose": ConvTranspose, "model": Model}


def load(section: str, kind: Any = None) -> list[Any]:
    """A section of the workload files. Without a `kind`, each case names its own."""
    folder = pathlib.Path(__file__).parent
    sections: dict[str, list[dict[str, Any]]] = {}
    for file in ("workloads.json", "more_workloads.json"):
        sections |= json.loads((folder / file).read_text())
    return [(kind or _KINDS[fields.pop("kind")])(**fields) for fields in sections[section]]


def normal(*shapes: tuple[int, ...], seed: int = 0) -> list[np.ndarray]:
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def image_sizes(case: Any) -> np.ndarray:
    """`(batch, 2)` heights and widths."""
    rng = np.random.default_rng(case.seed)
    bounds = case.heights, case.widths
    return np.stack([rng.integers(low, high + 1, case.batch) for low, high in bounds], axis=1)


def pad_to_largest(images: list[np.ndarray]) -> np.ndarray:
    batch = np.zeros((len(images), *np.max([image.shape for image in images], axis=0)), np.float32)
    for padded, image in zip(batch, images, strict=True):
        padded[tuple(map(slice, image.shape))] = image
    return batch


def real_pixels(images: Any, sizes: np.ndarray) -> np.ndarray:
    """The rows that a LoDTensor would hold, from padded images."""
    cropped = (np.asarray(image)[:h, :w] for image, (h, w) in zip(images, sizes, strict=True))
    return np.concatenate([image.reshape(-1, image.shape[-1]) for image in cropped])


def _convolution_work(
    pixels: int, x: int, kernel: int, y: int, computes: str
) -> tuple[float, float]:
    if computes == "all":
        return 6 * pixels * kernel, 4 * (3 * x + 3 * kernel + 2 * y)
    return 2 * pixels * kernel, 4 * (x + kernel + y)
