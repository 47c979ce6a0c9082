"""jaxops. Every op insists on its native kernel, so that a fallback cannot be timed."""

import dataclasses
import functools
import tempfile
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from benchmarks import cases, networks
from benchmarks.engines import Program, jax_engine, programs
from benchmarks.inference import in_jax
from benchmarks.networks import Window
from jaxops import LoDTensor, _cpu  # type: ignore[attr-defined]

NATIVE: dict[str, Any] = {"implementation": "native"}

kernel_runs = _cpu.runs


def describe() -> dict[str, Any]:
    facts = jaxops.backends()["cpu"]
    return {"jaxops": jaxops.__version__} | {
        key: facts[key] for key in ("instruction_set", "kernel", "onednn")
    }


class Layers(networks.Layers):
    """Fused, on arrays or LoDTensors."""

    def convolve(
        self, x: Any, kernel: Any, bias: Any, window: Window, groups: int, activation: str | None
    ) -> Any:
        conv: Any = jaxops.var_conv2d if isinstance(x, LoDTensor) else jaxops.conv
        options = {"strides": window.stride, "padding": window.pad, "groups": groups}
        return conv(x, kernel, bias, activation=activation, **options, **NATIVE)

    def normalise(
        self, x: Any, scale: Any, bias: Any, activation: str | None, residual: Any
    ) -> Any:
        options = {"epsilon": networks.EPSILON, "activation": activation, "residual": residual}
        if not self.training:
            options |= {"mean": jnp.zeros_like(scale), "var": jnp.ones_like(scale)}
        return jaxops.batch_norm(x, scale, bias, **options, **NATIVE)[0]

    def max_pool(self, x: Any, window: Window) -> Any:
        return jaxops.max_pool(x, window.taps, strides=window.stride, padding=window.pad, **NATIVE)

    def lrn(self, x: Any) -> Any:
        return jaxops.lrn(x, **NATIVE)

    def global_mean(self, x: Any) -> Any:
        return jaxops.ragged.global_mean(x) if isinstance(x, LoDTensor) else x.mean((1, 2))


class UnfusedLayers(jax_engine.Layers):
    """What `accelerate` should amount to: our convolution and pooling, and the rest plain."""

    def convolve(
        self, x: Any, kernel: Any, bias: Any, window: Window, groups: int, activation: str | None
    ) -> Any:
        y = Layers(self.case).convolve(x, kernel, None, window, groups, None)
        return jax_engine.activate(y, activation, bias)

    def max_pool(self, x: Any, window: Window) -> Any:
        return Layers(self.case).max_pool(x, window)


class Padded(NamedTuple):
    data: Any
    sizes: Any

    @property
    def mask(self) -> Any:
        rows, columns = (
            jnp.arange(self.data.shape[i + 1]) < self.sizes[:, i, None] for i in (0, 1)
        )
        return (rows[:, :, None] & columns[:, None])[..., None]

    def masked(self) -> "Padded":
        return Padded(jnp.where(self.mask, self.data, 0), self.sizes)


class MaskedLayers(Layers):
    """ResNet's layers on a padded batch, with the results of a ragged one."""

    def convolve(
        self, x: Any, kernel: Any, bias: Any, window: Window, groups: int, activation: str | None
    ) -> Any:
        y = super().convolve(x.data, kernel, bias, window, groups, activation)
        return Padded(y, window.output_size(x.sizes))  # the norm that follows masks it

    def normalise(
        self, x: Any, scale: Any, bias: Any, activation: str | None, residual: Any
    ) -> Any:
        data, pixels = x.masked().data, x.sizes.prod(axis=1).sum()
        mean = data.sum((0, 1, 2)) / pixels
        var = (data * data).sum((0, 1, 2)) / pixels - mean * mean
        y = (data - mean) * (scale * jax.lax.rsqrt(var + networks.EPSILON)) + bias
        y = jax_engine.activate(y, activation, residual and residual.data)
        return Padded(y, x.sizes).masked()

    def max_pool(self, x: Any, window: Window) -> Any:
        """Zeros serve as padding, since this follows a relu."""
        return Padded(super().max_pool(x.data, window), window.output_size(x.sizes)).masked()

    def global_mean(self, x: Any) -> Any:
        return x.data.sum((1, 2)) / x.sizes.prod(axis=1, keepdims=True)


def _model(case: cases.Model, variant: str) -> Program:
    images = case.images()
    padded = cases.pad_to_largest(images)
    match variant:
        case "accelerate":
            return programs.model(case, jax_engine.Layers, padded, jaxops.accelerate)
        case "unfused":
            return programs.model(case, UnfusedLayers, padded)
        case "masked":
            return programs.model(case, MaskedLayers, Padded(padded, case.sizes))
        case "ragged":
            assert case.heights and case.widths
            capacity = round(case.sizes.prod(axis=1).sum() * (1 + cases.SPARE_SHARE))
            x = LoDTensor.from_list(images, capacity, (case.heights[1], case.widths[1]))
            return programs.model(case, Layers, x)
    return programs.model(case, Layers, padded)


def _ragged(case: cases.RaggedConv) -> Program:
    images, kernel, cotangents = case.arrays()
    x, dy = LoDTensor.from_list(images), LoDTensor.from_list(cotangents)
    options = {"strides": case.stride, "padding": case.kernel // 2, **NATIVE}
    capacity = jax.eval_shape(functools.partial(jaxops.var_conv2d, **options), x, kernel).capacity

    def step(x: LoDTensor, kernel: Any, dy: Any) -> Any:
        convolve = programs.with_gradients(
            lambda data, kernel: jaxops.var_conv2d(x.with_data(data), kernel, **options).data
        )
        return convolve(x.data, kernel, dy)

    def canonical(results: Any) -> list[np.ndarray]:
        y, *gradients = map(np.asarray, results)
        return [y[: dy.capacity], *gradients]

    inputs = x, kernel, LoDTensor.from_list(cotangents, capacity).data
    return programs.compile_program(step, *inputs, canonical=canonical)


def _conv(case: cases.Conv) -> Program:
    options: dict[str, Any] = {
        "strides": case.stride,
        "padding": case.pad,
        "dilation": case.dilation,
    }
    options |= {"groups": case.groups, "channels_first": case.channels_first, **NATIVE}
    return programs.conv(case, functools.partial(jaxops.conv, **options))


_last_compiled: dict[str, Program] = {}


def _forcing(kernel: str, case: cases.Conv) -> Program:
    """The kernels read the setting as they run, so all of a case's entrants share one program."""
    if repr(case) not in _last_compiled:
        _last_compiled.clear()
        _last_compiled[repr(case)] = _conv(case)
    program, facts = _last_compiled[repr(case)], _cpu.info()
    configure = functools.partial(_cpu.configure, facts["instruction_set"])
    usual = facts["kernel"].removeprefix("automatic")

    def step() -> Any:
        configure(kernel.removeprefix("automatic"))
        try:
            return program.step()
        finally:
            configure(usual)

    return dataclasses.replace(program, step=step)


def _frozen(frozen: Callable[..., Any], *arrays: Any, **facts: float) -> Program:
    inputs, start = jax.device_put(arrays), time.perf_counter()
    jax.block_until_ready(frozen(*inputs))
    facts["compile_seconds"] = time.perf_counter() - start
    size = sum(x.nbytes for x in jax.tree.leaves(inputs))
    return Program(
        lambda: frozen(*inputs).block_until_ready(), lambda y: [np.asarray(y)], size, facts
    )


def _served(case: cases.Served, variant: str) -> Program:
    frozen = jaxops.freeze(in_jax.network(case), precision=case.precision)
    if variant == "loaded":
        with tempfile.NamedTemporaryFile() as file:
            jaxops.save(file.name, frozen, in_jax.any_images())
            frozen = jaxops.load(file.name)
    return _frozen(frozen, case.images())


def _frozen_stock_model(case: cases.StockModel) -> Program:
    from benchmarks.stock import training  # only these models need Optax

    predict, parameters, inputs = training.served(case)
    count = sum(leaf.size for leaf in jax.tree.leaves(parameters))
    return _frozen(jaxops.freeze(lambda *xs: predict(parameters, *xs)), *inputs, parameters=count)


def _texts(case: cases.Texts) -> Program:
    from examples import sentence_embeddings as model  # only this suite needs its packages

    tokens = case.tokens()
    capacity = round(sum(map(len, tokens)) * (1 + cases.SPARE_SHARE))
    embed = jaxops.ragged.vmap(functools.partial(model.embed, model.pretrained_weights()))
    return _frozen(
        jaxops.freeze(embed), jaxops.LoDTensor.from_list(tokens, capacity, case.lengths[1:])
    )


def prepare(case: cases.Case, variant: str) -> Program:
    programs.allow_types_of(case)
    match case:
        case cases.OddCall():
            return programs.odd_call(case, jaxops.accelerate)
        case cases.ConvTranspose():
            options = {"strides": case.stride, "padding": "VALID", **NATIVE}
            return programs.conv(case, functools.partial(jaxops.conv_transpose, **options))
        case cases.Conv():
            return _forcing(variant, case) if variant else _conv(case)
        case cases.RaggedConv():
            return _ragged(case)
        case cases.Pointwise():
            options = {"size": case.size, "beta": case.beta} if case.op == "lrn" else {}
            op = functools.partial(getattr(jaxops, case.op), **options, **NATIVE)
            return programs.compile_program(programs.with_gradients(op), *case.arrays())
        case cases.Model():
            return _model(case, variant)
        case cases.Served():
            return _served(case, variant)
        case cases.Attention():
            op = functools.partial(jaxops.attention, is_causal=case.is_causal, **NATIVE)
            return programs.compile_program(programs.with_gradients(op), *case.arrays())
        case cases.Texts():
            return _texts(case)
        case cases.StockModel(serves=True):
            return _frozen_stock_model(case)
        case cases.StockModel() if variant == "enable":
            jaxops.enable()
            return programs.stock_model(case)
        case cases.StockModel():
            return programs.stock_model(case, jaxops.accelerate)
