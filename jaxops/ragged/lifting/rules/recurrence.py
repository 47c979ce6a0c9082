"""Lifts a `scan` along a ragged axis: one scan, each step of which advances several samples.

The batch's rows are laid end to end in lanes as long as the longest sample can be, so no step is
spent on padding. A sample that runs over the end of a lane does its first steps at the start of the
next, and so is never in two lanes at once. This is McNaughton's wrap-around schedule:

    lane 0:  a0 a1 a2 b2 b3
    lane 1:  b0 b1 c0 c1 --
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxops._core import pixels
from jaxops._framework import placement
from jaxops._jax.core import type_of
from jaxops.ragged.lifting import gather, padded, symbols
from jaxops.ragged.lifting.batch import Batch, Value
from jaxops.ragged.lifting.hoisting import hoisted
from jaxops.ragged.lifting.interpreter import run_function
from jaxops.ragged.lifting.matching import RaggedMatch
from jaxops.ragged.lifting.symbols import Size


class _Schedule:
    """Its arrays are `(steps, lanes)`.

    An idle slot repeats the longest sample's first step. Other inputs might make a NaN, which
    would reach the weights' gradients.
    """

    def __init__(self, batch: Batch, size: Size, reverse: bool) -> None:
        self._batch, self._size, self._reverse = batch, size, reverse
        self._grid = grid = batch.grid((size,))
        self.steps = batch.capacities.most(size)
        self.lanes = -(-grid.bounds.capacity // self.steps)
        (self._lengths,) = grid.sizes
        self._wrapped = jnp.maximum(grid.starts % self.steps + self._lengths - self.steps, 0)
        self.longest = jnp.argmax(self._lengths).astype(jnp.int32)
        slots = pixels.locate(grid.sizes, self.lanes * self.steps)
        image, place, self.is_busy = (
            a.reshape(self.lanes, self.steps).T
            for a in (slots.image, *slots.coordinates, slots.real)
        )
        self.sample = jnp.where(self.is_busy, image, self.longest)
        length = jnp.maximum(self._lengths[self.sample], 1)
        done = jnp.where(self.is_busy, (place + self._wrapped[self.sample]) % length, 0)
        self._position = length - 1 - done if reverse else done

    def spread(self, x: Value) -> jax.Array:
        """For each slot, its slice of x. Any ragged axes of that are padded."""
        if x.is_padded or len(symbols.spatial_axes(x.shape)) > 1:
            x = _held(self._batch, x)
            return x.data.at[self.sample, self._position].get(mode="clip")
        return x.data[:, 0].at[self._grid.starts[self.sample] + self._position].get(mode="clip")

    def _read(self, ys: jax.Array, sample: jax.Array, position: jax.Array) -> jax.Array:
        length, start, wrapped = (
            pixels.of_image(a, sample) for a in (self._lengths, self._grid.starts, self._wrapped)
        )
        done = length - 1 - position if self._reverse else position
        lane, step = jnp.divmod(start + (done - wrapped) % jnp.maximum(length, 1), self.steps)
        slots = jax.lax.collapse(ys, 0, 2)
        return pixels.take_rows(slots, step * self.lanes + lane, position < length)

    def collect(self, ys: Value) -> Value:
        """The reverse of `spread`."""
        shape = self._size, *ys.shape
        if not ys.is_padded:
            rows = self._grid.pixels
            return Value(self._read(ys.data, rows.image, *rows.coordinates)[:, None], shape)
        at = jnp.indices((len(self._lengths), self.steps), jnp.int32)
        y = Value(self._read(ys.data, *at), shape, is_padded=True)
        return padded.settled(self._batch, y, "scan")


def _held(batch: Batch, x: Value) -> Value:
    """With a padded entry for each sample, which a lane can pick out."""
    x = padded.in_form(batch, padded.varying(batch, x), True, "scan")
    axes = jax.typeof(batch.present).manual_axis_type.varying
    return dataclasses.replace(x, data=placement.vary(x.data, axes), has_zero_padding=False)


def _picked(x: Value, samples: jax.Array) -> Value:
    return dataclasses.replace(x, data=x.data.at[samples].get(mode="clip")) if x.varies else x


def scan_along_space(match: RaggedMatch) -> list[Value]:
    batch, count = match.batch, match.batch.capacities.count
    if not count:
        return [gather.zeros(batch, type_of(variable)) for variable in match.equation.outvars]
    schedule = _Schedule(batch, match.params["length"], match.params["reverse"])
    body, fixed, start, sequences = hoisted(match)
    # With no step to repeat, idle slots work on what is not there.
    gated = functools.partial(batch.masking_gradient, schedule.is_busy[0, 0])
    fixed = jax.tree.map(gated, [padded.in_form(batch, x, True, "scan") for x in fixed])
    capacities = batch.capacities.of_lanes(schedule.lanes)

    def with_idle_entry(x: Value) -> Value:
        idle = gated(x.data[schedule.longest])
        return dataclasses.replace(x, data=jnp.concatenate([x.data, idle[None]]))

    def step(states: list[Value], slot: Any) -> tuple[list[Value], list[Value]]:
        sample, is_busy, slices = slot
        sides = {name: each[sample] for name, each in batch.sides.items()}
        lanes = Batch(capacities, sides, is_busy | True, batch.in_rule)
        # Idle lanes read the last entry, and write past it.
        read = jnp.where(is_busy, sample, count)
        written = jnp.where(is_busy, sample, count + 1 + jnp.arange(len(sample), dtype=jnp.int32))
        inputs = [
            *(_picked(x, sample) for x in fixed),
            *(_picked(x, read) for x in states),
            *slices,
        ]
        results = [_held(lanes, y) for y in run_function(lanes, body, inputs)]

        def updated(old: jax.Array, new: jax.Array) -> jax.Array:
            return old.at[written].set(new, mode="drop", unique_indices=True)

        return jax.tree.map(updated, states, results[: len(states)]), results[len(states) :]

    slices = [
        Value(gated(data), x.shape[1:], is_padded=bool(symbols.spatial_axes(x.shape[1:])))
        for x, data in zip(sequences, map(schedule.spread, sequences), strict=True)
    ]
    states, ys = jax.lax.scan(
        step,
        [with_idle_entry(_held(batch, x)) for x in start],
        (schedule.sample, schedule.is_busy, slices),
        unroll=match.params["unroll"],
    )
    ends = (padded.value(batch, x.data[:count], x.shape) for x in states)
    return [*(padded.settled(batch, x, "scan") for x in ends), *map(schedule.collect, ys)]
