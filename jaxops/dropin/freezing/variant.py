"""The passes of `freeze`, and the two variants of a frozen function that they make.

The folded variant runs anywhere. The packed one also has its weights prepacked for this CPU.
"""

import warnings
from collections.abc import Callable
from typing import Any

import jax

from jaxops._graph.canonical import canonical
from jaxops._graph.constants import fold_constants
from jaxops._graph.function import Function
from jaxops._graph.rewriting import Pass, Rule
from jaxops.dropin.freezing import affine, chains, loops, narrowing, own_layers, packing, to_conv
from jaxops.dropin.freezing.store import Store, UnreadableWeight
from jaxops.dropin.passes import can_inline
from jaxops.dropin.rules import casts, epilogue, padding

_Passes = list[Callable[[Function], Function]]


def _inline(function: Function) -> Function:
    """With no gradient to come, checkpoints are inlined too."""
    return canonical(function, can_inline)


def _everywhere(*rules: Rule) -> Pass:
    return Pass(*rules, only_accelerated=False)


def _passes(store: Store, packs: bool, narrows: bool) -> _Passes:
    """`accelerate`'s own follow when the result is lowered."""
    unrolling: _Passes = [_everywhere(loops.unroll_layers), _inline]
    opening: _Passes = [
        *unrolling * 2,  # a stack of layers may be in another
        _everywhere(loops.freezing_bodies(lambda body: _frozen(body, store, packs, narrows))),
    ]
    folding: _Passes = [
        _inline,
        *(opening if packs else ()),
        _everywhere(own_layers.decompose, own_layers.folding_ragged_with(store)),
        _inline,
        _everywhere(affine.folding_with(store)),
    ]
    prepacking: _Passes = [
        Pass(padding.pad_before_conv, padding.crop_after_conv),
        Pass(casts.bfloat16_products),
        _everywhere(to_conv.constant_convolution, to_conv.constant_dense),
        _everywhere(to_conv.channels_last),
        _everywhere(packing.prepacking_into(store, narrows)),
        fold_constants,
        _everywhere(epilogue.packed_epilogue),
        _everywhere(chains.chain),
        *[narrowing.narrow_activations] * narrows,
    ]
    return [*folding, *(prepacking if packs else ()), fold_constants]


def _try_pass(apply: Callable[[Function], Function], function: Function) -> Function:
    """No pass is needed for a right result, so one that fails must not stop the program."""
    try:
        return apply(function)
    except UnreadableWeight:
        raise
    except Exception as error:
        warnings.warn(
            f"jaxops is running plain JAX for part of a frozen function, because folding it failed "
            f"with {error!r}. The results are the same; please report this.",
            stacklevel=2,
        )
        return function


def _frozen(function: Function, store: Store, packs: bool, narrows: bool) -> Function:
    for apply in _passes(store, packs, narrows):
        function = _try_pass(apply, function)
    return function


def _with_weak_types(run: Callable[..., list[jax.Array]], avals: Any) -> Callable[..., Any]:
    """A folded constant, or a kernel's result, is never weakly typed as its equation's may be."""

    def retyped(y: jax.Array, aval: Any) -> jax.Array:
        if jax.typeof(y).weak_type == aval.weak_type:
            return y
        convert = jax.lax.convert_element_type_p
        return convert.bind(y, new_dtype=aval.dtype, weak_type=aval.weak_type, sharding=None)

    return lambda *operands: list(map(retyped, run(*operands), avals))


class Variant:
    """Called with the inputs. The weights are arguments too: XLA compiles constants slowly."""

    def __init__(self, given: Function, store: Store, packs: bool, narrows: bool) -> None:
        with store.working():
            function = _frozen(given, store, packs, narrows)
            used = list(filter(function.users_of, function.weights))
            self.weights = [store.on_device(function.weights[variable]) for variable in used]
        self.declined = function.declined
        self._run = _with_weak_types(function.as_callable(used), [y.aval for y in given.results])
        self.jitted = jax.jit(self._run)

    def __call__(self, *inputs: Any) -> list[jax.Array]:
        return self.jitted(*self.weights, *inputs)

    def inline(self, *inputs: Any) -> list[jax.Array]:
        """For a caller that is being traced."""
        return self._run(*self.weights, *inputs)
