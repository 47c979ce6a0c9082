"""Eager PyTorch. A variant names its memory layout, "channels_first" or "channels_last"."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from benchmarks import cases, networks, stock
from benchmarks.engines import Program, training_results
from benchmarks.networks import Window
from benchmarks.stock import torch_models, torch_serving


def describe() -> dict[str, Any]:
    return {"torch": torch.__version__, "torch_threads": torch.get_num_threads()}


def _in_layout(array: np.ndarray, variant: str) -> torch.Tensor:
    formats = {4: torch.channels_last, 5: torch.channels_last_3d} if "last" in variant else {}
    layout = formats.get(array.ndim, torch.contiguous_format)
    tensor = torch.empty(array.shape, memory_format=layout)
    return tensor.copy_(torch.from_numpy(array.copy()))


def _image(array: np.ndarray, variant: str) -> torch.Tensor:
    return _in_layout(np.moveaxis(array, -1, 1), variant)


def _kernel(array: np.ndarray, variant: str) -> torch.Tensor:
    return _in_layout(np.moveaxis(array, (-1, -2), (0, 1)), variant)


def _from_image(tensor: torch.Tensor) -> np.ndarray:
    return np.moveaxis(tensor.detach().numpy(), 1, -1)


def _from_kernel(tensor: torch.Tensor, first: int = 0) -> np.ndarray:
    return np.moveaxis(tensor.detach().numpy(), (first, first + 1), (-1, -2))


def _with_gradients(
    function: Callable[..., Any], inputs: list[Any], dy: Any, canonical: Callable[..., Any]
) -> Program:
    """`canonical(y, gradients)`. With no `dy`, there are no gradients."""
    for tensor in inputs:
        tensor.requires_grad_(dy is not None)

    def step() -> Any:
        y = function(*inputs)
        return y, () if dy is None else torch.autograd.grad(y, inputs, dy)

    return Program(step, lambda results: canonical(*results), sum(t.nbytes for t in inputs))


def _conv(case: cases.Conv, variant: str) -> Program:
    x, kernel, dy = case.arrays()
    transposed, rank = isinstance(case, cases.ConvTranspose), len(case.size)
    stride, pad, dilation = ([n] * rank for n in (case.stride, case.pad, case.dilation))
    if rank == 1:  # only two dimensions have both layouts, and PyTorch adds this axis anyway
        x, kernel, dy = x[:, None], kernel[None], dy[:, None]
        stride, pad, dilation = [1, *stride], [0, *pad], [1, *dilation]

    def as_torch_has_it(kernel: np.ndarray) -> np.ndarray:
        return kernel[:, ::-1].swapaxes(-1, -2) if transposed else kernel

    op: Any = functional.conv3d if rank == 3 else functional.conv2d
    op = functional.conv_transpose2d if transposed else op
    once = functools.partial(op, stride=stride, padding=pad, dilation=dilation, groups=case.groups)

    def repeatedly(x: Any, kernel: Any) -> Any:
        y = x
        for _ in range(case.repeat):
            y = once(y, kernel) + x
        return y

    def canonical(y: Any, gradients: Any) -> list[np.ndarray]:
        if not gradients:
            return [_from_image(y)]
        dx, dkernel = gradients
        return [_from_image(y), _from_image(dx), as_torch_has_it(_from_kernel(dkernel))]

    inputs = [_image(x, variant), _kernel(as_torch_has_it(kernel), variant)]
    cotangent = None if case.computes == "forward" else _image(dy, variant)
    return _with_gradients(repeatedly if case.repeat else once, inputs, cotangent, canonical)


def _ragged(case: cases.RaggedConv, variant: str) -> Program:
    """One padded batch, or in a loop, a batch for each image."""
    images, kernel, cotangents = case.arrays()

    def batches(images: list[np.ndarray]) -> list[torch.Tensor]:
        arrays = [a[None] for a in images] if "loop" in variant else [cases.pad_to_largest(images)]
        return [_image(array, variant) for array in arrays]

    def convolve(kernel: Any, *inputs: Any) -> Any:
        return [functional.conv2d(x, kernel, None, case.stride, case.kernel // 2) for x in inputs]

    def rows(tensors: Any, sizes: np.ndarray) -> np.ndarray:
        return cases.real_pixels([image for t in tensors for image in _from_image(t)], sizes)

    def canonical(y: Any, gradients: Any) -> list[np.ndarray]:
        dkernel, *dx = gradients
        return [rows(y, case.output_sizes), rows(dx, case.sizes), _from_kernel(dkernel)]

    inputs = [_kernel(kernel, variant), *batches(images)]
    return _with_gradients(convolve, inputs, batches(cotangents), canonical)


def _pointwise(case: cases.Pointwise, variant: str) -> Program:
    def softmax(x: Any) -> Any:
        # Along the last axis of a view, which spares channels last a copy.
        return x.movedim(1, -1).softmax(-1).movedim(-1, 1) if "last" in variant else x.softmax(1)

    ops: dict[str, Any] = {
        "lrn": lambda x: functional.local_response_norm(x, case.size, beta=case.beta),
        "softmax": softmax,
        "relu": functional.relu,
        "elu": functional.elu,
        "tanh": torch.tanh,
    }
    # PyTorch mirrors LRN's even windows, so it is given the channels in reverse.
    x, dy = (_image(array[..., ::-1], variant) for array in case.arrays())
    return _with_gradients(
        ops[case.op], [x], dy, lambda y, dx: [_from_image(t)[..., ::-1] for t in (y, *dx)]
    )


def _attention(case: cases.Attention, variant: str) -> Program:
    """With "channels_first", each head's tokens lie together."""
    views = (torch.from_numpy(array).transpose(1, 2) for array in case.arrays())
    *inputs, dy = (view if "last" in variant else view.contiguous() for view in views)
    return _with_gradients(
        functools.partial(functional.scaled_dot_product_attention, is_causal=case.is_causal),
        inputs,
        dy,
        lambda y, gradients: [t.detach().transpose(1, 2).numpy() for t in (y, *gradients)],
    )


def _activate(x: Any, activation: str | None) -> Any:
    return getattr(functional, activation)(x, inplace=True) if activation else x


class Layers(networks.Layers):
    def convolve(
        self, x: Any, kernel: Any, bias: Any, window: Window, groups: int, activation: str | None
    ) -> Any:
        y = functional.conv2d(x, kernel, bias, window.stride, window.pad, 1, groups)
        return _activate(y, activation)

    def normalise(
        self, x: Any, scale: Any, bias: Any, activation: str | None, residual: Any
    ) -> Any:
        mean, var = (None, None) if self.training else (0 * scale, 0 * scale + 1)
        y = functional.batch_norm(x, mean, var, scale, bias, self.training, eps=networks.EPSILON)
        return _activate(y if residual is None else y.add_(residual), activation)

    def max_pool(self, x: Any, window: Window) -> Any:
        return functional.max_pool2d(x, *window)

    def lrn(self, x: Any) -> Any:
        return functional.local_response_norm(x, 5)

    def global_mean(self, x: Any) -> Any:
        return functional.adaptive_avg_pool2d(x, 1).flatten(1)


def _model(case: cases.Model, variant: str) -> Program:
    initial, wanted = networks.Plan(case).arrays()
    parameters = [_kernel(a, variant) if a.ndim > 1 else torch.tensor(a) for a in initial]
    x, target = _image(np.stack(case.images()), variant), torch.tensor(wanted)
    input_bytes = sum(tensor.nbytes for tensor in (x, target, *parameters))

    def loss(parameters: Any, x: Any, target: Any) -> Any:
        return functional.mse_loss(Layers(case, parameters)(x), target)

    def as_jax_has_them(tensors: Any, first: int) -> list[np.ndarray]:
        return [_from_kernel(t, first) if t.ndim > 2 else t.detach().numpy() for t in tensors]

    if case.computes == "per_example":
        each = torch.func.vmap(torch.func.grad(loss), in_dims=(None, 0, 0))
        return Program(
            lambda: each(parameters, x[:, None], target[:, None]),
            lambda gradients: as_jax_has_them(gradients, 1),
            input_bytes,
        )
    for tensor in parameters:
        tensor.requires_grad_()

    def train() -> Any:
        value = loss(parameters, x, target)
        pairs = zip(parameters, torch.autograd.grad(value, parameters), strict=True)
        return value.detach(), [p.detach().add(g, alpha=-networks.LEARNING_RATE) for p, g in pairs]

    return Program(
        train,
        lambda r: training_results(r[0].numpy(), initial, as_jax_has_them(r[1], 0)),
        input_bytes,
    )


def _dense_batch(case: cases.StockModel, variant: str) -> tuple[list[Any], Any]:
    """The model's inputs, and the loss of its output."""
    batch = stock.batch_of(case, channels_first=True)
    target = (
        torch.tensor(batch.target).long() if case.classifies else _in_layout(batch.target, variant)
    )

    def loss_of(output: Any) -> Any:
        batch.check(tuple(output.shape))
        if case.takes_tokens:  # its logits are a view, of which this would otherwise make a copy
            return functional.cross_entropy(output.transpose(1, 2).flatten(0, 1), target.flatten())
        return (functional.cross_entropy if case.classifies else functional.mse_loss)(
            output, target
        )

    if case.takes_tokens:
        return [torch.tensor(batch.inputs[0])], loss_of
    return [_in_layout(array, variant) for array in batch.inputs], loss_of


def _ragged_batches(case: cases.StockModel, variant: str) -> list[tuple[list[Any], Any]]:
    """One for each sample, or one for all. That is not masked, which only favours PyTorch."""

    def batch(samples: list[np.ndarray], labels: list[np.ndarray]) -> tuple[list[Any], Any]:
        x = _in_layout(np.moveaxis(cases.pad_to_largest(samples), -1, 1), variant)
        target = torch.tensor(cases.pad_to_largest(labels)[..., 0]).long()
        if case.aligns:
            steps, counts = (torch.tensor(list(map(len, each))) for each in (samples, labels))
            inputs = [x, steps // 4] if "packed" in variant else [x]
            return inputs, lambda y: functional.ctc_loss(
                y.log_softmax(-1), target, steps // 4, counts
            )
        if case.classifies:
            return [x], lambda output: functional.cross_entropy(output, target)
        return [x], lambda output: output.square().mean()

    samples, labels = stock.ragged_batch_of(case)
    if "loop" not in variant:
        return [batch(samples, labels)]
    return [batch([x], [y]) for x, y in zip(samples, labels, strict=True)]


def _stock_model(case: cases.StockModel, variant: str) -> Program:
    """With weights of its own, which each step updates in place."""
    torch.manual_seed(0)
    model: Any = torch_models.BUILDERS[case.name](case)
    if "last" in variant:
        model.to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), stock.LEARNING_RATE)
    batches = _ragged_batches(case, variant) if case.sides else [_dense_batch(case, variant)]

    def train() -> Any:
        for inputs, loss_of in batches:
            with torch.autocast("cpu", torch.bfloat16, enabled=case.dtype == "bfloat16"):
                loss = loss_of(model(*inputs))
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    tensors = *(x for inputs, _ in batches for x in inputs), *model.parameters()
    input_bytes = sum(tensor.nbytes for tensor in tensors)
    count = sum(tensor.numel() for tensor in model.parameters() if tensor.requires_grad)
    return Program(train, lambda loss: [loss.numpy()], input_bytes, {"parameters": count})


def prepare(case: cases.Case, variant: str) -> Program:
    match case:
        case cases.Conv():
            return _conv(case, variant)
        case cases.RaggedConv():
            return _ragged(case, variant)
        case cases.Pointwise():
            return _pointwise(case, variant)
        case cases.Model():
            return _model(case, variant)
        case cases.Attention():
            return _attention(case, variant)
        case cases.StockModel():
            return (torch_serving.program if case.serves else _stock_model)(case, variant)
    raise TypeError(f"{case.name} is written for JAX alone.")
