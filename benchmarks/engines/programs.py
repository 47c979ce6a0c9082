"""The programs that plain JAX and jaxops share. They differ only in the ops passed in."""

import dataclasses
import importlib
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import cases, networks, odd_calls, stock
from benchmarks.engines import Program, training_results


def allow_types_of(case: cases.Case) -> None:
    jax.config.update("jax_enable_x64", getattr(case, "dtype", "") in ("float64", "complex128"))


def _as_arrays(results: Any) -> list[np.ndarray]:
    return [np.asarray(leaf) for leaf in jax.tree.leaves(results)]


def compile_program(
    function: Callable[..., Any], *inputs: Any, canonical: Callable[..., Any] = _as_arrays
) -> Program:
    inputs = jax.block_until_ready(jax.device_put(inputs))
    start = time.perf_counter()
    compiled = jax.jit(function).lower(*inputs).compile()
    facts = {"compile_seconds": time.perf_counter() - start}
    facts["temporary_bytes"] = getattr(compiled.memory_analysis(), "temp_size_in_bytes", 0)
    input_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(inputs))
    return Program(lambda: jax.block_until_ready(compiled(*inputs)), canonical, input_bytes, facts)


def with_gradients(function: Callable[..., Any]) -> Callable[..., Any]:
    """`(*inputs, dy) -> (y, *gradients)`."""

    def step(*arrays: Any) -> Any:
        y, pullback = jax.vjp(function, *arrays[:-1])
        return y, *pullback(arrays[-1])

    return step


def odd_call(case: cases.OddCall, wrap: Any = lambda f: f) -> Program:
    function, shapes = odd_calls.CALLS[case.name]
    return compile_program(wrap(function), *cases.normal(*shapes))


def conv(case: cases.Conv, convolve: Callable[..., Any]) -> Program:
    def once(x: Any, kernel: Any) -> Any:
        if case.vmap:
            return jax.vmap(lambda image: convolve(image[None], kernel)[0])(x)
        return convolve(x, kernel)

    def repeatedly(x: Any, kernel: Any) -> Any:
        return jax.lax.fori_loop(
            0, case.repeat, lambda _, y: once(y, kernel) + x, x, unroll=case.unroll
        )

    alone = {"forward": [0], "input_gradient": [1], "kernel_gradient": [2]}
    wanted = alone.get(case.computes, [0, 1, 2])

    def step(*arrays: Any) -> Any:
        results = with_gradients(repeatedly if case.repeat else once)(*arrays)
        return [results[i] for i in wanted]

    # The axes that channels first moves, and where to, in x, the kernel and dy; so also in
    # y, dx and dkernel, in another order.
    image, kernel = ([-1], [1]), ([-1, -2], [0, 1])
    if not case.channels_first:
        return compile_program(step, *case.arrays())
    inputs = (
        np.moveaxis(a, *m) for a, m in zip(case.arrays(), (image, kernel, image), strict=True)
    )

    def canonical(results: Any) -> list[np.ndarray]:
        moves = [(image, image, kernel)[i] for i in wanted]
        return [np.moveaxis(np.asarray(a), *m[::-1]) for a, m in zip(results, moves, strict=True)]

    return compile_program(step, *inputs, canonical=canonical)


def model(
    case: cases.Model, layers: type[networks.Layers], x: Any, wrap: Any = lambda f: f
) -> Program:
    """`wrap` transforms the whole step."""
    parameters, target = networks.Plan(case).arrays()

    def features(parameters: Any, x: Any) -> Any:
        return layers(case, parameters)(x)

    def loss(parameters: Any, x: Any, target: Any) -> Any:
        return jnp.mean((features(parameters, x) - target) ** 2)

    def train(parameters: Any, x: Any, target: Any) -> Any:
        value, gradients = jax.value_and_grad(loss)(parameters, x, target)
        return value, jax.tree.map(
            lambda p, g: p - networks.LEARNING_RATE * g, parameters, gradients
        )

    if case.computes == "forward":
        return compile_program(wrap(features), parameters, x)
    if case.computes == "per_example":
        each = jax.vmap(jax.grad(loss), in_axes=(None, 0, 0))
        return compile_program(wrap(each), parameters, x[:, None], target[:, None])
    return compile_program(
        wrap(train),
        *(parameters, x, target),
        canonical=lambda results: training_results(results[0], parameters, results[1]),
    )


def _start_compiler_afresh(wrap: Any) -> None:
    """Pays a process's one-time costs, and forgets what building a model has traced."""
    jax.config.update("jax_enable_compilation_cache", False)
    function = jax.grad(lambda x, k: jnp.tanh(jax.lax.conv(x, k, (1, 1), "SAME")).sum())
    compile_program(wrap(function), *cases.normal((2, 8, 32, 32), (8, 8, 3, 3)))
    jax.clear_caches()


def stock_model(case: cases.StockModel, wrap: Any = lambda f: f) -> Program:
    """`wrap` transforms the whole step."""
    # Only these suites need Optax.
    module = importlib.import_module(f"benchmarks.stock.{'lifted' if case.sides else 'training'}")
    if case.serves:
        predict, parameters, inputs = module.served(case)
        return compile_program(wrap(predict), parameters, *inputs)
    step, arguments = module.build(case)
    before = jax.tree.leaves(arguments[0])

    def canonical(results: Any) -> list[np.ndarray]:
        loss, after, state = results
        found = training_results(loss, before, jax.tree.leaves(after), stock.LEARNING_RATE)
        statistics = [a.ravel() for a in _as_arrays(state) if a.dtype == np.float32]
        return [*found, np.concatenate(statistics)] if statistics else found

    _start_compiler_afresh(wrap)
    program = compile_program(wrap(step), *arguments, canonical=canonical)
    count = sum(leaf.size for leaf in before)
    return dataclasses.replace(program, facts=program.facts | {"parameters": count})
