"""Runs a random program under its drop-in, and has the results judged."""

import collections
import contextlib
import functools
import tempfile
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from jaxops import LoDTensor
from jaxops._graph.tagging import tagged
from tests.shipped.programs import judge

DROPINS = "accelerate", "enable", "freeze", "ragged"


class Outcome(NamedTuple):
    verdict: str  # "refused", or what it took to accept the results
    calls: collections.Counter  # of native kernels


@contextlib.contextmanager
def switched_on(dropin):
    """To go around many programs, since switching `enable` empties JAX's caches."""
    if dropin == "enable":
        jaxops.enable()
    try:
        yield
    finally:
        if dropin == "enable":
            jaxops.disable()


def _looped(f, w, xs, masks, dys):
    """Each result for all the samples, then the gradients."""

    def loop(w, xs):
        results = [f(w, x, mask) for x, mask in zip(xs, masks, strict=True)]
        return [first for first, *_ in results], list(zip(*results, strict=True))

    if dys is None:
        return loop(w, xs)[1]
    _, pullback, results = jax.vjp(loop, w, xs, has_aux=True)
    return results, pullback(dys)


def _accelerate(f, p):
    if p.variant:
        return jax.jit(jaxops.accelerate(functools.partial(_looped, f)))(p.w, p.x, p.mask, p.dy)
    return _enable(jaxops.accelerate(f), p)


def _enable(f, p):
    return jax.jit(functools.partial(_looped, f))(p.w, p.x, p.mask, p.dy)


def _freeze(f, p):
    """Every other program is also saved and loaded."""
    frozen = jaxops.freeze(functools.partial(f, p.w))
    if p.seed % 2:
        with tempfile.NamedTemporaryFile() as file:
            jaxops.save(file.name, frozen, *p.x, *p.mask)
            frozen = jaxops.load(file.name)
    return (jax.jit(frozen) if p.variant else frozen)(*p.x, *p.mask)


def _packed(samples, spare):
    """The spare rows hold NaN, which must reach no result."""
    x = LoDTensor.from_list(samples)
    data = np.pad(x.data, ((0, spare), (0, 0)), constant_values=np.nan if spare else 0)
    return LoDTensor.from_sizes(data, x.sizes, x.max_size)


def _unpacked(y):
    if not isinstance(y, LoDTensor):
        return list(np.asarray(y))
    sizes = np.transpose(y.sizes)
    rows = np.split(np.asarray(y.data), sizes.prod(1).cumsum())[:-1]
    return [part.reshape(*size, y.channels) for part, size in zip(rows, sizes, strict=True)]


def _ragged(f, p):
    def run(x, w, data, mask, dy):
        def lifted(w, data):
            y = jaxops.ragged.vmap(functools.partial(f, w))(x.with_data(data), x.with_data(mask))
            return y[0].data, y

        if dy is None:
            return lifted(w, data)[1], ()
        y, pullback, results = jax.vjp(lifted, w, data, has_aux=True)
        dw, dx = pullback(jnp.pad(dy, ((0, len(y) - len(dy)), (0, 0))))
        return results, (dw, x.with_data(dx))

    def flat(samples):
        return np.concatenate([sample.reshape(-1, sample.shape[-1]) for sample in samples])

    spare = 5 * p.variant
    mask = np.pad(flat(p.mask), ((0, spare), (0, 0)))
    x = _packed(p.x, spare)
    run = jax.jit(functools.partial(run, x)) if p.concrete else functools.partial(jax.jit(run), x)
    results, gradients = run(p.w, x.data, mask, p.dy and flat(p.dy))
    return list(map(_unpacked, results)), gradients and (gradients[0], _unpacked(gradients[1]))


_RUNS = dict(zip(DROPINS, (_accelerate, _enable, _freeze, _ragged), strict=True))


def _check(p):
    given, before = (p.w, p.x, p.mask, p.dy), jaxops.native_calls()
    try:
        results = jax.device_get(jax.tree.leaves(_RUNS[p.dropin](p.function(plain=False), p)))
    except (TypeError, ValueError) as error:
        if p.liftable or not str(error).startswith("ragged.vmap"):
            raise
        return Outcome("refused", collections.Counter())
    after, (arguments, structure) = jaxops.native_calls(), jax.tree.flatten(given)
    f = p.function(plain=True)
    plain = jax.jit(lambda *flat: jax.tree.leaves(_looped(f, *structure.unflatten(flat))))
    floor = judge.WINOGRAD_FLOOR if "conv" in p.source else judge.FLOOR
    with tagged(False):  # even under `enable`
        verdict = judge.judge(results, plain.trace(*arguments).jaxpr, arguments, plain, floor)
    assert jaxops.native_calls() == after, "plain JAX ran a native kernel"
    return Outcome(verdict, after - before)


def check(program):
    """Any error carries the program, and the command that runs it alone."""
    try:
        return _check(program)
    except Exception as error:
        command = f"python -m tests.shipped.programs {program.dropin} {program.seed}"
        error.add_note(f"\n{program}\n# {command}")
        raise
