"""Mutation testing: the random programs must notice a small fault in any one pass.

Each fault has a seed whose program passes without it. If the generator changes, so may the seeds.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxops._graph import constants
from jaxops._graph.rewriting import Match, Rule
from jaxops._jax.core import Var
from jaxops.dropin import passes
from jaxops.dropin.freezing import variant
from jaxops.dropin.fusion import fuse
from jaxops.dropin.rules import centred_sum
from jaxops.ragged.lifting import matching, verification
from tests.shipped.programs.check import check
from tests.shipped.programs.generate import generate


def spoiled(y):
    """Floats are off by 3 parts in 100,000. Of booleans, a single one is flipped."""
    if y.dtype == bool:
        return y.at[(0,) * y.ndim].set(~y[(0,) * y.ndim])
    return y * (1 + 3e-5) if jnp.issubdtype(y.dtype, jnp.floating) else y


def wrapping(owner, name, change):
    """The fault by which `change(result, *arguments)` takes the place of a function's result."""

    def plant(patch):
        usual = getattr(owner, name)
        patch.setattr(owner, name, lambda *a, **k: change(usual(*a, **k), *a))

    return plant


def with_spoiled_results(equations, function):
    """The equations write to new variables, which are then spoiled into the function's own."""
    own = [v for e in equations for v in e.outvars if v in function.producers]
    new = {variable: Var(variable.aval) for variable in own}

    def looked_up(atoms):
        return [new.get(atom, atom) if isinstance(atom, Var) else atom for atom in atoms]

    renamed = [
        e.replace(invars=looked_up(e.invars), outvars=looked_up(e.outvars)) for e in equations
    ]
    match = Match(function, function.producers[own[0]])
    return renamed + match.replace(lambda *ys: list(map(spoiled, ys)), *new.values(), results=own)


def in_rules(*names):
    def change(found, rule, function, _):
        return with_spoiled_results(found, function) if found and rule.name in names else found

    return wrapping(Rule, "apply", change)


def in_fused_loops(patch):
    class Spoiling(Match):
        def replace(self, *arguments, **options):
            return with_spoiled_results(super().replace(*arguments, **options), self.function)

    patch.setattr(fuse, "Match", Spoiling)


def summing_sizes(patch):
    """For a sum that is zero but for rounding, which no factor can spoil."""
    usual = centred_sum._scaled_sum
    patch.setattr(centred_sum, "_scaled_sum", lambda x, *rest, **how: usual(abs(x), *rest, **how))


def with_one_branch(equation, *_):
    if equation.primitive.name != "select_n":
        return equation
    return equation.replace(invars=[equation.invars[0], *[equation.invars[1]] * 2])


def with_branches_lost(function, *_):
    return dataclasses.replace(function, equations=list(map(with_one_branch, function.equations)))


def reading_before_the_overwrite(function):
    """What a loop writes in place is read too early, when the memory still holds the operand."""
    stale, changed = {}, []
    for equation in function.equations:
        changed.append(equation.replace(invars=[stale.get(id(a), a) for a in equation.invars]))
        if loop := equation.params.get("loop"):
            stale |= {id(equation.outvars[j]): equation.invars[i] for i, j in loop.aliases}
    return dataclasses.replace(function, equations=changed)


def with_spoiled_constants(patch):
    def fold(function):
        given, folded = set(function.weights), constants.fold_constants(function)
        for variable in set(function.weights) - given:
            function.weights[variable] = spoiled(np.asarray(function.weights[variable]))
        return folded

    patch.setattr(variant, "fold_constants", fold)


def in_lifting_of(primitive):
    def plant(patch):
        usual = matching.RULES[primitive, False]
        patch.setitem(matching.RULES, (primitive, False), lambda s: jax.tree.map(spoiled, usual(s)))

    return plant


def with_sizes_unverified(patch):
    patch.setattr(verification, "verify", lambda *_: [])


FAULTS = {
    "inlining": ("accelerate", 463, wrapping(passes, "inline", with_branches_lost)),
    "padding": ("accelerate", 185, in_rules("pad_before_conv", "crop_after_conv")),
    "convolution": ("accelerate", 185, in_rules("convolution")),
    "dense": ("accelerate", 168, in_rules("dense")),
    "centred_sum": ("accelerate", 935, summing_sizes),
    "clamp_mask": ("accelerate", 1278, in_rules("clamp_mask")),
    "keep_layout": ("accelerate", 756, in_rules("keep_layout")),
    "sum_pool": ("accelerate", 1285, in_rules("sum_pool")),
    "resize": (
        "accelerate",
        810,
        in_rules("resize_by_weights", "resize_by_gather", "resize_by_scatter"),
    ),
    "epilogue": ("accelerate", 1278, in_rules("epilogue")),
    "fusion": ("accelerate", 935, in_fused_loops),
    "in_place": (
        "accelerate",
        463,
        wrapping(passes, "passes", lambda usual, _: usual | {"last": reading_before_the_overwrite}),
    ),
    "own_layers": ("freeze", 802, in_rules("decompose")),
    "frozen_inlining": ("freeze", 568, wrapping(variant, "_inline", with_branches_lost)),
    "affine": ("freeze", 859, in_rules("fold_scale_and_shift")),
    "frozen_padding": ("freeze", 755, in_rules("pad_before_conv", "crop_after_conv")),
    "products": ("freeze", 568, in_rules("constant_convolution", "constant_dense")),
    "channels_last": ("freeze", 793, in_rules("channels_last")),
    "packing": ("freeze", 802, in_rules("prepack")),
    "constants": ("freeze", 687, with_spoiled_constants),
    "packed_epilogue": ("freeze", 463, in_rules("packed_epilogue")),
    "chains": ("freeze", 1148, in_rules("chain")),
    "lifted_convolution": ("ragged", 52, in_lifting_of("conv_general_dilated")),
    "lifted_sum": ("ragged", 18, in_lifting_of("reduce_sum")),
    "size_guards": ("ragged", 3, with_sizes_unverified),
}


@functools.cache
def sound_program(dropin, seed):
    check(program := generate(dropin, seed))
    return program


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_caught(name, monkeypatch):
    dropin, seed, plant = FAULTS[name]
    program = sound_program(dropin, seed)
    plant(monkeypatch)
    with pytest.raises(AssertionError, match="values are wrong"):
        check(program)
