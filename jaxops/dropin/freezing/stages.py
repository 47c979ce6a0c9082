"""A frozen function's `lower(...)` and its `compile()`: JAX's own, with the weights filled in."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax

from jaxops.dropin.freezing.arguments import Static, inputs_among, statics_among


@dataclasses.dataclass(frozen=True, repr=False)
class _WithWeights:
    """It has the attributes of JAX's stage, such as `as_text` and `memory_analysis`."""

    stage: Any
    weights: Sequence[jax.Array]
    structure: Any
    kinds: Sequence[Any]
    result_structure: Any

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "stage"), name)

    @property
    def out_info(self) -> Any:
        return self.result_structure.unflatten(self.stage.out_info)


class Compiled(_WithWeights):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Takes the arguments of `lower`. As with `jit`, it leaves out those named as static."""
        lowered_args, lowered_kwargs = self.structure.unflatten(self.kinds)
        wanted = (
            tuple(a for a in lowered_args if not isinstance(a, Static)),
            {name: a for name, a in lowered_kwargs.items() if not isinstance(a, Static)},
        )
        leaves, structure = jax.tree.flatten((args, kwargs))
        kinds, wanted_structure = jax.tree.flatten(wanted)
        if (structure, statics_among(leaves)) != (wanted_structure, statics_among(kinds)):
            raise TypeError(
                f"freeze: it was compiled for the arguments {wanted}; pass the same structure, "
                "bools and strings, or call the frozen function itself."
            )
        return self.result_structure.unflatten(self.stage(*self.weights, *inputs_among(leaves)))


class Lowered(_WithWeights):
    def compile(self, *args: Any, **kwargs: Any) -> Compiled:
        for kind in inputs_among(self.kinds):
            if any(map(jax.export.is_symbolic_dim, kind.shape)):
                raise ValueError(
                    f"freeze: an argument has the symbolic shape {kind.shape}, but each shape is "
                    "compiled on its own; call warm_up or lower with each one that you expect."
                )
        return Compiled(**vars(self) | {"stage": self.stage.compile(*args, **kwargs)})
