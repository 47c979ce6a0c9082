"""Well-known models, each written with one library's own layers, and again in PyTorch.

`benchmarks.stock.training.build(name)` gives a model's training step in JAX, and its arguments.
"""

import dataclasses

import numpy as np

from benchmarks.cases import StockModel

LEARNING_RATE = 0.01

# A small run of a model with a dense layer on its pixels keeps the size.
MODELS = {
    model.name: dataclasses.replace(model, tag="CNN")
    for model in (
        StockModel("resnet50", "linen", 4, (224, 224, 3), (1000,), small=((32, 32, 3), (1000,))),
        StockModel(
            "efficientnet_b0", "keras", 8, (224, 224, 3), (1000,), small=((32, 32, 3), (1000,))
        ),
        StockModel("convnext_t", "nnx", 4, (224, 224, 3), (1000,), small=((32, 32, 3), (1000,))),
        StockModel(
            "diffusion_unet",
            "linen",
            16,
            (32, 32, 3),
            (32, 32, 3),
            classifies=False,
            takes_times=True,
            small=((8, 8, 3), (8, 8, 3)),
        ),
        StockModel("quickstart_cnn", "nnx", 128, (28, 28, 1), (10,)),
        StockModel("impala", "haiku", 128, (64, 64, 3), (15,)),
        StockModel(
            "wav2vec2_encoder",
            "nnx",
            2,
            (32000, 1),
            (99, 512),
            classifies=False,
            small=((1000, 1), (2, 512)),
        ),
        StockModel(
            "unet", "equinox", 4, (128, 128, 3), (128, 128, 2), small=((16, 16, 3), (16, 16, 2))
        ),
    )
}

_TRANSFORMERS = (
    StockModel("vit_s", "linen", 4, (224, 224, 3), (1000,), small=((32, 32, 3), (1000,))),
    StockModel(
        "whisper_encoder", "linen", 1, (3000, 80), (1500, 384), False, small=((40, 80), (20, 384))
    ),
    StockModel("conformer", "linen", 4, (400, 80), (400, 256), False, small=((40, 80), (40, 256))),
    dataclasses.replace(MODELS["diffusion_unet"], name="attention_unet", batch=4),
    StockModel(
        "gpt", "linen", 2, (512,), (512, 2048), takes_tokens=True, small=((24,), (24, 2048))
    ),
)
MODELS |= {model.name: dataclasses.replace(model, tag="attention") for model in _TRANSFORMERS}
SERVED_MODELS = [dataclasses.replace(model, batch=1, serves=True) for model in _TRANSFORMERS]

_RESNET18 = StockModel(
    "resnet18", "linen", 32, (96, 96, 3), (1000,), small=((33, 33, 3), (1000,)), tag="CNN"
)
_CRNN = StockModel("crnn", "linen", 16, (176, 32), (44, 37), small=((16, 32), (4, 37)), aligns=True)
# Each convolution's width, whether a batch norm follows, and the pooling along and across the line.
CRNN_LAYERS = (
    *((64, False, (2, 2)), (128, False, (2, 2)), (256, False, None)),
    *((256, False, (1, 2)), (512, True, None), (512, True, (1, 2))),
)
CRNN_STATE = 256
RAGGED_MODELS = (
    dataclasses.replace(_RESNET18, sides=(32, 160)),
    dataclasses.replace(MODELS["unet"], batch=8, sides=(32, 160)),
    dataclasses.replace(MODELS["wav2vec2_encoder"], batch=4, sides=(16_000, 160_000)),
    dataclasses.replace(MODELS["vit_s"], batch=16, sides=(32, 240), positions=226, tag="sequence"),
    dataclasses.replace(
        MODELS["conformer"], batch=16, sides=(20, 300), positions=400, tag="sequence"
    ),
    dataclasses.replace(_CRNN, sides=(32, 320), tag="sequence"),
)


@dataclasses.dataclass(frozen=True)
class Batch:
    inputs: list[np.ndarray]
    target: np.ndarray
    output_shape: tuple[int, ...]

    def check(self, shape: tuple[int, ...]) -> None:
        """Every engine's model is held to the same shape."""
        if shape != self.output_shape:
            raise ValueError(f"the model's output has shape {shape}, not {self.output_shape}.")


def batch_of(case: StockModel, channels_first: bool) -> Batch:
    """Random data, which is the same in both layouts."""
    rng = np.random.default_rng(0)
    x, y = (rng.standard_normal((case.batch, *s), np.float32) for s in (case.sample, case.output))
    labels = y.argmax(-1).astype(np.int32)
    labels = np.maximum(labels[:, ::4], 1) if case.aligns else labels
    if channels_first:
        x, y = (np.ascontiguousarray(np.moveaxis(array, -1, 1)) for array in (x, y))
    if case.takes_tokens:
        x = rng.integers(0, case.output[-1], x.shape, np.int32)
    times = [rng.uniform(0, 1000, case.batch).astype(np.float32)] * case.takes_times
    return Batch([x, *times], labels if case.classifies else y, y.shape)


def ragged_batch_of(case: StockModel) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """The samples, and their labels as one channel, for each pixel if the output is an image.

    Label 0 is CTC's blank.
    """
    assert case.sides
    rng, (*space, channels) = np.random.default_rng(0), case.sample
    sizes = rng.integers(*case.sides, (case.batch, len(space)), endpoint=True)
    is_mask = case.output[:-1] == case.sample[:-1]
    samples = [rng.standard_normal((*size, channels), np.float32) for size in sizes]
    shapes = sizes // 16 if case.aligns else sizes[:, : 3 * is_mask]
    return samples, [rng.integers(case.aligns, case.output[-1], (*n, 1), np.int32) for n in shapes]


def dense_like(case: StockModel) -> StockModel:
    """The same model on as many samples, of one size and with as many pixels, to within 1%."""
    pixels = np.mean([sample[..., 0].size for sample in ragged_batch_of(case)[0]])
    rank = len(case.sample) - 1
    size = (round(pixels ** (1 / rank)),) * rank
    if case.name == "vit_s":  # it drops what does not fill a patch, so the patches are counted
        patches = np.mean([np.prod(np.array(x.shape[:2]) // 16) for x in ragged_batch_of(case)[0]])
        grids = ((h, round(patches / h)) for h in range(max(size[0] // 24, 1), size[0] // 16 + 2))
        size = tuple(16 * n for n in min(grids, key=lambda grid: abs(np.prod(grid) - patches)))
    output = case.output
    if len(output) > 1:  # wav2vec2 takes 400 samples at a time, 320 apart
        frames = {"wav2vec2_encoder": [(size[0] - 400) // 320 + 1], "crnn": [size[0] // 4]}
        output = (*frames.get(case.name, size), output[-1])
    return dataclasses.replace(case, sample=(*size, case.sample[-1]), output=output, sides=None)
