"""Convolution with a kernel that was packed beforehand, for this CPU alone.

`freeze` makes these after every transformation, and never for an export or another platform, so
they have no derivatives and no twins. `ffi/common/calls/` lists their operands.
"""

import dataclasses
from typing import Any, NoReturn

import jax

from jaxops._core.parameters import ConvGeometry, Epilogue
from jaxops._framework.declaration import BATCH, WHOLE, Roles
from jaxops._framework.factory import DECLARATIONS, declare
from jaxops._jax.core import Primitive, Shaped
from jaxops.primitives.conv import conv_p
from jaxops.primitives.var_conv import var_conv_p


@dataclasses.dataclass(frozen=True)
class Packing:
    """A plain kernel's shape, and the algorithm that it is packed for. "" asks the planner.

    Where the plain kernel is kept too, a call may run any other algorithm on that. It is kept for
    all but "direct" and "pairs", and for "pairs" with `keeps_plain`. Winograd can also run on what
    is packed for "direct".
    """

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    groups: int
    algorithm: str = ""
    keeps_plain: bool = False

    def attributes(self) -> dict[str, Any]:
        shared = {"strides": self.strides, "groups": self.groups, "keeps_plain": self.keeps_plain}
        return {"kernel_shape": self.shape, "algorithm": self.algorithm, **shared}


@dataclasses.dataclass(frozen=True)
class Stage:
    """One convolution of a chain. It has a bias."""

    geometry: ConvGeometry
    epilogue: Epilogue
    packing: Packing


def _no_twin(*_: Any, **__: Any) -> NoReturn:
    raise NotImplementedError("a packed kernel runs only on the CPU that packed it.")


pack_kernel_p = declare(
    name="pack_kernel",
    op="pack_kernel",
    results=lambda w, packing, size: [jax.ShapeDtypeStruct((1, size), "float32")],
    roles=([WHOLE], [WHOLE]),
    attributes=lambda packing, size: packing.attributes(),
    twin=_no_twin,
)


def _declare_packed(plain: Primitive) -> Primitive:
    """With `fills_spare_rows`, a ragged result's spare rows are the epilogue of zeros."""
    like: Any = DECLARATIONS[plain]

    def results(x: Shaped, *_: Shaped, packing: Packing, geometry: Any, **params: Any) -> Any:
        return like.results(x, packing, geometry=geometry, epilogue=params["epilogue"])

    def attributes(packing: Packing, fills_spare_rows: bool, **params: Any) -> dict[str, Any]:
        own = {"fills_spare_rows": fills_spare_rows, **packing.attributes()}
        return like.attributes(**params) | own

    return declare(
        name=f"packed_{like.name}",
        op=like.op,
        results=results,
        roles=lambda packing, fills_spare_rows, **params: like.roles(**params),
        attributes=attributes,
        twin=_no_twin,
    )


packed_conv_p, packed_var_conv_p = _declare_packed(conv_p), _declare_packed(var_conv_p)


def _chain_results(x: Shaped, *_: Shaped, stages: tuple[Stage, ...], sums: bool, gate: bool) -> Any:
    size, channels = stages[-1].geometry.output_size, stages[-1].packing.shape[-1]
    return [(*x.shape[:2], *size, channels)] + [(*x.shape[:2], channels)] * sums


def _chain_roles(stages: tuple[Stage, ...], gate: bool, sums: bool) -> Roles:
    residual = [BATCH] * stages[-1].epilogue.residual
    return [BATCH] * (1 + gate) + [WHOLE] * 2 * len(stages) + residual, [BATCH] * (1 + sums)


def _chain_attributes(stages: tuple[Stage, ...], gate: bool, sums: bool) -> dict[str, Any]:
    flags = {"gate": gate, "sums": sums, "residual": stages[-1].epilogue.residual}
    attributes: dict[str, Any] = {"stages": len(stages), **flags}
    of_conv: Any = DECLARATIONS[conv_p].attributes
    for i, stage in enumerate(stages):
        own = of_conv(stage.geometry, stage.epilogue) | stage.packing.attributes()
        own["output_size"] = stage.geometry.output_size
        unread = "bias", "residual", "channels_first", "rounded", "keeps_plain"
        attributes |= {f"{i}.{name}": value for name, value in own.items() if name not in unread}
    return attributes


conv_chain_p = declare(
    name="conv_chain",
    op="conv_chain",
    results=_chain_results,
    roles=_chain_roles,
    attributes=_chain_attributes,
    twin=_no_twin,
)
