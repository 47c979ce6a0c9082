"""What is timed. Each comparison is built only when its turn comes, to spare GPU memory."""

import dataclasses
import functools
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from benchmarks import stock
from benchmarks.stock import lifted, training
from jaxops._core import native


@dataclasses.dataclass(frozen=True)
class Timed:
    """`start` queues the work, and `wait` takes its result and waits for it."""

    start: Callable[[], Any]
    wait: Callable[[Any], Any] = jax.block_until_ready


@dataclasses.dataclass(frozen=True)
class Comparison:
    name: str
    ours: Timed
    baseline_name: str
    baseline: Timed
    target: float | None = None  # the least wanted ratio of speeds
    work: float = 1.0  # ours over the baseline's


def _normal(dtype: Any, *shape: int) -> jax.Array:
    return jax.random.normal(jax.random.key(sum(shape)), shape, dtype)


def _jitted(function: Callable[..., Any], *arguments: Any) -> Timed:
    return Timed(functools.partial(jax.jit(function), *arguments))


def _training_step(layer: Callable[..., Any], inputs: tuple[Any, ...], *fixed: Any) -> Timed:
    def step(inputs: tuple[Any, ...], dy: jax.Array, *fixed: Any) -> Any:
        y, pullback = jax.vjp(lambda *inputs: layer(*inputs, *fixed), *inputs)
        return y, pullback(dy)

    y = jax.eval_shape(layer, *inputs, *fixed)
    return _jitted(step, inputs, _normal(y.dtype, *y.shape), *fixed)


def _xla_conv(x: jax.Array, kernel: jax.Array, bias: jax.Array, stride: int = 1) -> jax.Array:
    layout = ("NHWC", "HWIO", "NHWC")
    y = jax.lax.conv_general_dilated(x, kernel, (stride,) * 2, "SAME", dimension_numbers=layout)
    return jax.nn.relu(y + bias)


def dense(dtype: Any, small: bool) -> Iterator[Comparison]:
    """ResNet-50's layers, forward and backward."""
    for size, channels, outputs, taps, stride in [
        (56, 64, 64, 3, 1),
        (224, 3, 64, 7, 2),
        (56, 64, 256, 1, 1),
        (56, 128, 128, 3, 2),
        (14, 256, 256, 3, 1),
        (7, 512, 512, 3, 1),
    ]:
        shapes = (
            (1 if small else 128, size, size, channels),
            (taps, taps, channels, outputs),
            (outputs,),
        )
        inputs = tuple(_normal(dtype, *shape) for shape in shapes)
        ours = functools.partial(
            jaxops.conv, strides=stride, activation="relu", implementation="native"
        )
        yield Comparison(
            f"conv {taps}x{taps}/{stride}, {size}x{size}, {channels} to {outputs}",
            _training_step(ours, inputs),
            "XLA",
            _training_step(functools.partial(_xla_conv, stride=stride), inputs),
            0.95,
        )
        if small:
            return


def _torch_loop(sizes: np.ndarray, channels: int, dtype: Any) -> Timed:
    import torch

    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    options: dict[str, Any] = {"device": device, "dtype": getattr(torch, jnp.dtype(dtype).name)}

    def draw(*shape: int) -> Any:
        return torch.randn(shape, **options).contiguous(memory_format=torch.channels_last)

    images = [draw(1, channels, *size).requires_grad_() for size in sizes.tolist()]
    dys = [draw(*image.shape) for image in images]
    kernel = draw(channels, channels, 3, 3).requires_grad_()
    bias = torch.randn(channels, requires_grad=True, **options)

    def step() -> Any:
        ys = [torch.nn.functional.conv2d(x, kernel, bias, padding=1).relu() for x in images]
        return torch.autograd.grad(ys, [*images, kernel, bias], dys)

    return Timed(step, lambda _: getattr(torch, device).synchronize())


def _var_conv(
    data: jax.Array, kernel: jax.Array, bias: jax.Array, *sizes: Any, **options: Any
) -> jax.Array:
    x = jaxops.LoDTensor(data, *sizes)
    return jaxops.var_conv2d(
        x, kernel, bias, activation="relu", implementation="native", **options
    ).data


def _padded_conv(x: jax.Array, kernel: jax.Array, bias: jax.Array, mask: jax.Array) -> jax.Array:
    return jnp.where(mask, _xla_conv(x, kernel, bias), 0)


def _draw_sizes(images: int, side: int, small: bool) -> np.ndarray:
    """Sides that are uniform from 8 to `side`."""
    return np.random.default_rng(0).integers(8, side + 1, (1 if small else images, 2), np.int32)


def _ragged_step(dtype: Any, sizes: np.ndarray, kernel: tuple[int, ...], stride: int = 1) -> Timed:
    shapes = (int(sizes.prod(1).sum()), kernel[2]), kernel, kernel[3:]
    rows = int((-(-sizes // stride)).prod(1).sum())
    layer = functools.partial(_var_conv, strides=stride, capacity=rows)
    return _training_step(layer, tuple(_normal(dtype, *s) for s in shapes), *jnp.asarray(sizes.T))


def _ragged_layers(small: bool) -> Iterator[tuple[str, np.ndarray, int, int]]:
    """Names, sizes, longest sides and channels."""
    for images, side, channels in [(256, 64, 32), (256, 64, 64), (64, 128, 128)][
        : 1 if small else None
    ]:
        sizes = _draw_sizes(images, side, small)
        name = f"var_conv2d, {len(sizes)} images to {side}x{side}, {channels} channels"
        yield name, sizes, side, channels


def ragged(dtype: Any, small: bool) -> Iterator[Comparison]:
    """3x3 layers, forward and backward."""
    for name, sizes, side, channels in _ragged_layers(small):
        kernel = 3, 3, channels, channels
        ours = _ragged_step(dtype, sizes, kernel)
        rows, columns = (jnp.arange(side) < size[:, None] for size in sizes.T)
        mask = rows[:, :, None, None] & columns[:, None, :, None]
        batch = _normal(dtype, len(sizes), side, side, channels) * mask
        inputs = batch, _normal(dtype, *kernel), _normal(dtype, channels)
        yield Comparison(name, ours, "padded XLA", _training_step(_padded_conv, inputs, mask), 4)


def loop(dtype: Any, small: bool) -> Iterator[Comparison]:
    """The same layers against PyTorch, which is slow to start: it plans for each image's size."""
    if not importlib.util.find_spec("torch"):
        print("PyTorch is not installed, so its loop is left out.")
        return
    for name, sizes, _, channels in _ragged_layers(small):
        ours = _ragged_step(dtype, sizes, (3, 3, channels, channels))
        yield Comparison(name, ours, "PyTorch loop", _torch_loop(sizes, channels, dtype), 5)


def _with_tile(timed: Timed, tile: int) -> Timed:
    module: Any = native.BACKENDS["cuda"].module

    def start() -> Any:
        module.force_ragged_tile(tile)
        return timed.start()

    def wait(result: Any) -> None:
        timed.wait(result)
        module.force_ragged_tile(-1)

    return Timed(start, wait)


def tiles(dtype: Any, small: bool) -> Iterator[Comparison]:
    """Each tile size of the ragged product. A ratio over 1 means that the planner chose badly."""
    for side, taps, channels, outputs, stride in [
        (128, 7, 3, 64, 2),
        (64, 3, 32, 32, 1),
        (64, 3, 64, 128, 2),
        (32, 3, 128, 128, 1),
        (32, 1, 256, 64, 1),
        (12, 3, 512, 512, 1),
    ][: 1 if small else None]:
        sizes = _draw_sizes(128, side, small)
        step = _ragged_step(dtype, sizes, (taps, taps, channels, outputs), stride)
        for tile in range(3):
            name = f"tile {tile}, {taps}x{taps}/{stride} to {side}x{side}, {channels} to {outputs}"
            yield Comparison(name, _with_tile(step, tile), "planner's tile", step)


def _of_images(layer: Any, data: jax.Array, *sizes: jax.Array, implementation: str) -> jax.Array:
    y = layer(jaxops.LoDTensor.from_sizes(data, sizes, (64, 64)), implementation=implementation)
    return y.data if isinstance(y, jaxops.LoDTensor) else y


def _against_twins(table: dict[str, Any], dtype: Any, small: bool) -> Iterator[Comparison]:
    """Forward and backward, against plain JAX on the same rows."""
    sizes = _draw_sizes(256, 64, small)
    data = _normal(dtype, int(sizes.prod(1).sum()), 64)
    for name, layer in table.items():
        ours, twin = (
            _training_step(
                functools.partial(_of_images, layer, implementation=how),
                (data,),
                *jnp.asarray(sizes.T),
            )
            for how in ("native", "xla")
        )
        yield Comparison(f"ragged {name}", ours, "XLA", twin, 1)


def layers(dtype: Any, small: bool) -> Iterator[Comparison]:
    """The other ragged kernels."""
    table: dict[str, Any] = {
        "max_pool": lambda x, **how: jaxops.max_pool(x, 3, 2, "SAME", **how),
        "group_norm": lambda x, **how: jaxops.group_norm(x, None, None, groups=8, **how),
        "global_mean": jaxops.ragged.global_mean,
        "linear resize": lambda x, **how: jaxops.ragged.upsample_like(x, x, "linear", **how),
    }
    return _against_twins(table, dtype, small)


def models(dtype: Any, small: bool) -> Iterator[Comparison]:
    """Stock models' training steps, in float32 alone."""
    if dtype != "float32":
        return
    case = stock.MODELS["quickstart_cnn"]
    step, arguments = training.build(case.shrunk() if small else case)
    accelerated = _jitted(jaxops.accelerate(step), *arguments)
    yield Comparison(
        f"accelerate, {case.name}", accelerated, "plain JAX", _jitted(step, *arguments), 0.95
    )

    case = stock.RAGGED_MODELS[0]
    case = case.shrunk() if small else dataclasses.replace(case, batch=128)
    side = max(case.sides or ())
    step, arguments = lifted.build(case)
    padded, dense_arguments = training.build(
        dataclasses.replace(case, sample=(side, side, 3), sides=None)
    )
    ours = _jitted(step, *arguments)
    yield Comparison(
        f"ragged.vmap, {case.name}", ours, "padded JAX", _jitted(padded, *dense_arguments), 1
    )


def im2col(dtype: Any, small: bool) -> Iterator[Comparison]:
    """3x3 patches, forward and backward."""
    table = {"var_im2col": lambda x, **how: jaxops.var_im2col(x, 3, **how)}
    return _against_twins(table, dtype, small)


def _against_a_copy(ops: list[Any], dtype: Any, small: bool) -> Iterator[Comparison]:
    """Bytes moved in a second. A gradient reads two arrays and writes one."""
    x = _normal(dtype, 1 if small else 1024, 56, 56, 96)
    dy = jnp.flip(x)
    copy = _jitted(jnp.negative, x)
    for op in ops:
        kernel = functools.partial(op, implementation="native")
        yield Comparison(op.__name__, _jitted(kernel, x), "copy", copy, 0.8)
        backward = _jitted(lambda pullback, dy: pullback(dy), jax.vjp(kernel, x)[1], dy)
        yield Comparison(f"{op.__name__} gradient", backward, "copy", copy, 0.8, work=1.5)


def pointwise(dtype: Any, small: bool) -> Iterator[Comparison]:
    return _against_a_copy([jaxops.tanh, jaxops.relu, jaxops.softmax], dtype, small)


def lrn(dtype: Any, small: bool) -> Iterator[Comparison]:
    return _against_a_copy([jaxops.lrn], dtype, small)


SUITES = {
    suite.__name__: suite
    for suite in (ragged, dense, pointwise, lrn, im2col, tiles, layers, models, loop)
}
