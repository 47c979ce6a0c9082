"""Writes the random program of a seed, as Python source and the arrays that it takes."""

import dataclasses
import operator
import types

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxops
from jaxops.dropin.cost_model import MIN_LOOP
from tests.shipped.programs import hazards, layers
from tests.shipped.programs.draft import Draft

_STEPS = {
    **{layers.convolution: 10, layers.same_convolution: 9, layers.padded_convolution: 4},
    **{layers.transposed_convolution: 3, layers.inverted_bottleneck: 2, layers.own_convolution: 2},
    **{layers.dense: 6, layers.norm: 7, layers.softmax: 2, layers.gate: 2, layers.pool: 6},
    **{layers.resize: 3, layers.pad: 1, layers.crop: 2, layers.regroup_channels: 2},
    **{layers.transpose: 3, layers.activation: 4, layers.residual: 2, layers.summary: 4},
    **{layers.cumulative_sum: 1, hazards.masking: 4, hazards.count: 5, hazards.other_type: 3},
    **{hazards.signed_zeros: 2, hazards.extreme_scale: 2, hazards.missing_values: 2},
    **{hazards.control_flow: 3, hazards.custom_derivative: 2, hazards.while_loop: 0.5},
    **{hazards.almost_a_resize: 2, hazards.rearranged: 3},
}
_MORE_STEPS = {
    "freeze": {layers.inverted_bottleneck: 8, layers.own_convolution: 5},
    "ragged": {hazards.branch_on_size: 7, hazards.size_as_value: 3, layers.crop: 6, layers.pad: 4},
}
_MAX_VALUES = 16 * MIN_LOOP

straight_through = jax.custom_jvp(jnp.tanh)
straight_through.defjvps(lambda tangent, y, x: tangent * (abs(x) < 1))
reversed_gradient = jax.custom_vjp(lambda x: x * x / 2)
reversed_gradient.defvjp(lambda x: (x * x / 2, x), lambda x, g: (-g * jnp.tanh(x),))
scaled_shift = jax.custom_vjp(lambda x: x + 1)
scaled_shift.defvjp(lambda x: (x + 1, x), lambda x, g: (g + (g * x / 64).sum(-1, keepdims=True),))


def _conv(x, kernel, bias, channels_first):
    space = "DHW"[2 - x.ndim :]
    images, order = (f"NC{space}", f"OI{space}") if channels_first else (f"N{space}C", f"{space}IO")
    y = lax.conv_general_dilated(
        x, kernel, (1,) * len(space), "SAME", None, None, (images, order, images)
    )
    return y + bias.reshape(-1, *(1,) * len(space) * channels_first)


def _batch_norm(x, scale, bias, mean, var, axis):
    y = (jnp.moveaxis(x, axis, -1) - mean) / jnp.sqrt(var + 1e-5) * scale + bias
    return [jnp.moveaxis(y, -1, axis)]


# What a program calls `ops`, when jaxops is to have no part in it.
_PLAIN_OPS = types.SimpleNamespace(
    conv=_conv, batch_norm=_batch_norm, relu=jax.nn.relu, silu=jax.nn.silu
)
_NAMES = {"jax": jax, "jnp": jnp, "lax": lax, "nn": jax.nn, "np": np, "operator": operator}
_NAMES |= {"conv": lax.conv_general_dilated, "straight_through": straight_through}
_NAMES |= {"reversed_gradient": reversed_gradient, "scaled_shift": scaled_shift}


@dataclasses.dataclass
class Program:
    """`source` defines `f(w, x, mask)`, whose first result is the one to differentiate.

    Attributes:
      x, mask, dy: an array for each sample of a ragged batch, or else a single one. `dy` is the
        cotangent, and None if no gradient is taken.
      variant: chooses between two ways to apply the drop-in.
    """

    dropin: str
    seed: int
    source: str
    w: list
    x: list
    mask: list
    dy: list | None
    variant: bool
    liftable: bool
    concrete: bool

    def function(self, plain):
        names = _NAMES | {"ops": _PLAIN_OPS if plain else jaxops}
        exec(compile(self.source, f"<program {self.seed}>", "exec"), names)
        return names["f"]

    def __str__(self):
        return (
            f"{self.source}\n# x: {[x.shape for x in self.x]}, w: {[w.shape for w in self.w]}, "
            f"gradient: {self.dy is not None}, variant: {self.variant}"
            + ", concrete sizes"
            * self.concrete
        )


def _draft(dropin, seed, size):
    d, steps = Draft(dropin, seed, size), _STEPS | _MORE_STEPS.get(dropin, {})
    d.line("x, mask = x[None], mask[None]" if d.ragged else "")
    for _ in range(d.one_of(1, 2, 2, 2, 3, 3, 4)):
        if d.size < _MAX_VALUES and d.sizes[:2].min() > 1:
            d.random.choices(list(steps), list(steps.values()))[0](d)
            d.smallest = min(d.smallest, d.size)
    return d


def generate(dropin, seed):
    """The arrays grow, within reason, until the smallest of them is over the thresholds."""
    size = MIN_LOOP
    d = _draft(dropin, seed, size)
    if d.smallest < MIN_LOOP:
        d = _draft(dropin, seed, size := size * min(5, 1.05 * MIN_LOOP / max(d.smallest, 1)))
    while not d.nonempty[:2].all():
        d = _draft(dropin, seed, size := 2 * size)
    # The tiny sample is left out if a layer has nothing to give for it, which is a broken bound.
    count = len(d.sizes) - (d.ragged and not (d.nonempty[-1] and d.liftable and d.chance(0.5)))
    results = ", ".join([d.as_sample("x"), *d.results])
    lines = ["def f(w, x, mask):", *filter(None, d.lines), f"return [{results}]"]
    shapes, last = d.first_shapes[:count], d.shapes[:count]
    if d.ragged:
        shapes, last = [s[1:] for s in shapes], [(*n, d.channels) for n in d.sizes[:count]]
    mean = d.one_of(0, 0, 0, 0, 0.5, 3)
    x = [d.rng.standard_normal(shape, np.float32) + np.float32(mean) for shape in shapes]
    mask = [d.rng.random(shape, np.float32) < 0.7 for shape in shapes]
    differentiated = d.differentiable and d.chance(0.25)
    dy = [d.rng.standard_normal(shape, np.float32) for shape in last] if differentiated else None
    source = "\n    ".join(lines)
    return Program(
        dropin, seed, source, d.weights, x, mask, dy, d.chance(0.5), d.liftable, d.concrete
    )
