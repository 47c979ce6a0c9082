"""A short comparison of each op's kernels with its twin, values and gradients."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

import jaxops

TOLERANCE = 1e-4  # of the largest expected magnitude

_IMAGES, _ROWS, _KERNEL, _CHANNELS = (2, 9, 7, 8), (64, 8), (3, 3, 8, 8), (8,)


def _ragged(data: jax.Array) -> jaxops.LoDTensor:
    return jaxops.LoDTensor(data, (5, 0, 3), (7, 2, 8))


def _texts(data: jax.Array) -> jaxops.LoDTensor:
    return jaxops.LoDTensor(data, (20, 0, 9), (1, 1, 1))


def _on_ragged(op: Callable[..., Any], *arguments: Any, **options: Any) -> Callable[..., jax.Array]:
    return lambda x, **how: op(_ragged(x), *arguments, **options, **how).data


# Each op, and its arguments' shapes. "highest" keeps a GPU from rounding products to TF32.
_OPS: dict[str, tuple[Callable[..., jax.Array], tuple[tuple[int, ...], ...]]] = {
    "conv": (
        lambda *arrays, **how: jaxops.conv(*arrays, activation="elu", precision="highest", **how),
        (_IMAGES, _KERNEL, _CHANNELS),
    ),
    "var_conv2d": (
        lambda x, *rest, **how: (
            jaxops.var_conv2d(_ragged(x), *rest, strides=2, precision="highest", **how).data
        ),
        (_ROWS, _KERNEL, _CHANNELS),
    ),
    "var_im2col": (lambda x, **how: jaxops.var_im2col(_ragged(x), 3, **how).data, (_ROWS,)),
    "lrn": (lambda x, **how: jaxops.lrn(x, alpha=1.0, **how), (_IMAGES,)),
    "relu": (jaxops.relu, (_IMAGES,)),
    "elu": (jaxops.elu, (_IMAGES,)),
    "tanh": (jaxops.tanh, (_IMAGES,)),
    "sigmoid": (jaxops.sigmoid, (_IMAGES,)),
    "silu": (jaxops.silu, (_IMAGES,)),
    "gelu": (jaxops.gelu, (_IMAGES,)),
    "gelu_tanh": (jaxops.gelu_tanh, (_IMAGES,)),
    "hard_swish": (jaxops.hard_swish, (_IMAGES,)),
    "softmax": (jaxops.softmax, (_IMAGES,)),
    "resize": (lambda x, **how: jaxops.resize(x, (13, 4), **how), (_IMAGES,)),
    "max_pool": (lambda x, **how: jaxops.max_pool(x, 3, strides=2, **how), (_IMAGES,)),
    "avg_pool": (lambda x, **how: jaxops.avg_pool(x, 3, strides=2, **how), (_IMAGES,)),
    "batch_norm": (
        lambda *arrays, **how: jaxops.batch_norm(*arrays, **how)[0],
        (_IMAGES, _CHANNELS, _CHANNELS),
    ),
    "group_norm": (
        functools.partial(jaxops.group_norm, groups=2, activation="silu"),
        (_IMAGES, _CHANNELS, _CHANNELS),
    ),
    "layer_norm": (jaxops.layer_norm, (_IMAGES, _CHANNELS, _CHANNELS)),
    "attention": (functools.partial(jaxops.attention, is_causal=True), (_IMAGES,) * 3),
    "conv_transpose": (
        functools.partial(jaxops.conv_transpose, strides=2, precision="highest"),
        (_IMAGES, _KERNEL),
    ),
    "ragged relu": (_on_ragged(jaxops.relu), (_ROWS,)),
    "ragged softmax": (_on_ragged(jaxops.softmax), (_ROWS,)),
    "ragged lrn": (_on_ragged(jaxops.lrn, alpha=1.0), (_ROWS,)),
    "ragged max_pool": (_on_ragged(jaxops.max_pool, 2), (_ROWS,)),
    "topk_avg_pool": (_on_ragged(jaxops.ragged.topk_avg_pool, (1, 3)), (_ROWS,)),
    "global_max": (lambda x, **how: jaxops.ragged.global_max(_ragged(x), **how), (_ROWS,)),
    "global_mean": (lambda x, **how: jaxops.ragged.global_mean(_ragged(x), **how), (_ROWS,)),
    "match_matrix": (
        lambda x, y, w, **how: (
            jaxops.ragged.match_matrix(_texts(x), _texts(y), w, precision="highest", **how).data
        ),
        (_ROWS, _ROWS, (8, 2, 8)),
    ),
}


def _difference(found: Any, expected: Any) -> float:
    """The largest over two pytrees, which is NaN if a result is."""
    pairs = zip(*(jax.tree.leaves(jax.device_get(each)) for each in (found, expected)), strict=True)
    return float(np.max([np.abs(a - b).max() / np.abs(b).max() for a, b in pairs]))


def _with_gradients(f: Callable[..., jax.Array], *arrays: jax.Array) -> list[jax.Array]:
    y, pullback = jax.vjp(f, *arrays)
    return [y, *pullback(jax.numpy.cos(3 * y))]


def _op_error(op: Callable[..., jax.Array], *arrays: jax.Array) -> float:
    def both(*arrays: jax.Array) -> list[Any]:
        ways = (functools.partial(op, implementation=way) for way in ("native", "xla"))
        return [_with_gradients(way, *arrays) for way in ways]

    return _difference(*jax.jit(both)(*arrays))


def _tangent_error(x: jax.Array) -> float:
    def tangent(x: jax.Array, way: Any) -> jax.Array:
        pool = functools.partial(jaxops.lax.max_pool, window=2, implementation=way)
        return jax.jvp(pool, (x,), (x * x,))[1]

    return _difference(*jax.jit(lambda x: (tangent(x, "native"), tangent(x, "xla")))(x))


def _accelerated_error(x: jax.Array, kernel: jax.Array) -> float:
    def model(x: jax.Array, kernel: jax.Array) -> jax.Array:
        x = jaxops.conv(x, kernel, implementation="xla", precision="highest")
        x = jax.nn.silu(jax.nn.standardize(x, (1, 2)))
        x += jax.numpy.einsum("nhwc,nhvc,nhvd->nhwd", x, x, x, precision="highest") / 1000
        weights = jax.nn.softmax(jax.numpy.matmul(x, x.mT, precision="highest") / 16)
        x += jax.numpy.matmul(weights, x, precision="highest")
        return jax.image.resize(x, (1, 48, 40, 64), "cubic", precision="highest")

    ways = jaxops.accelerate(model), model
    return _difference(*(jax.jit(_with_gradients, static_argnums=0)(f, x, kernel) for f in ways))


def _frozen_error(x: jax.Array, *kernels: jax.Array, ragged: bool = False) -> float:
    """Of a block that packs its kernels and, on a dense batch, runs them in bands."""

    def block(x: Any, implementation: Any = None) -> Any:
        x = jaxops.LoDTensor(x.reshape(-1, 16), (20, 3), (30, 9)) if ragged else x
        for kernel in (*kernels, kernels[0]):
            groups = kernel.shape[3] if kernel.shape[2] == 1 else 1
            how = {"groups": groups, "precision": "highest", "implementation": implementation}
            x = jaxops.conv(x, kernel, activation="relu", **how)
        return x.data if ragged else x

    return _difference(jaxops.freeze(block)(x), jax.jit(block, static_argnums=1)(x, "xla"))


_BLOCK = (1, 32, 32, 16), (3, 3, 16, 64), (3, 3, 1, 64), (1, 1, 64, 16)

# What gives each check's error, and its arguments' shapes.
CHECKS: dict[str, tuple[Callable[..., float], tuple[tuple[int, ...], ...]]] = {
    **{name: (functools.partial(_op_error, op), shapes) for name, (op, shapes) in _OPS.items()},
    "max_pool's jvp": (_tangent_error, (_IMAGES,)),
    "accelerate": (_accelerated_error, _BLOCK[:2]),
    "freeze": (_frozen_error, _BLOCK),
    "ragged freeze": (functools.partial(_frozen_error, ragged=True), _BLOCK),
}


def check(device: Any) -> Iterator[tuple[str, str, str]]:
    """For each op: its name, then "ok", "XLA" if it has no kernel here, or "FAILED", and why."""
    rng = np.random.default_rng(0)
    for name, (error_of, shapes) in CHECKS.items():
        arrays = [rng.standard_normal(shape, np.float32) / 4 for shape in shapes]
        try:
            error = error_of(*jax.device_put(arrays, device))
        except NotImplementedError as refusal:
            yield name, "XLA", str(refusal).partition("cannot be met: ")[2].partition(". Pass")[0]
        except jax.errors.JaxRuntimeError as failure:
            yield name, "FAILED", str(failure)
        else:
            yield name, "ok" if error <= TOLERANCE else "FAILED", f"error {error:.1e}"
