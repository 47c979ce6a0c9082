"""`Declaration`: the description of a primitive, from which its JAX rules are generated."""

import dataclasses
import enum
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import jax

from jaxops._jax.core import Shaped


class Role(enum.Enum):
    """How an operand or a result relates to the samples of a batch."""

    BATCH = enum.auto()  # (E, N, ...): sample n of a result depends on sample n alone
    WHOLE = enum.auto()  # (E, ...): an operand that all samples share, or a sum over them


BATCH, WHOLE = Role.BATCH, Role.WHOLE
Roles = tuple[Sequence[Role], Sequence[Role]]
Results = Sequence[tuple[int, ...] | jax.ShapeDtypeStruct]
Direction = Literal["forward", "gradient", "input gradient", "kernel gradient", "tangent"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Declaration:
    """The callables all take the primitive's parameters, less `implementation`, as keywords.

    Attributes:
      name: the primitive and its FFI target are both `jaxops_<name>`. Exports store it.
      op, direction: what the primitive computes, as `explain` shows it.
      results: from the operands' abstract values, each result's shape, or its
        `jax.ShapeDtypeStruct` if its type is not the first operand's.
      roles: the operands' and the results' roles, or a function that gives them.
      twin: the same computation in plain JAX, on one member of the ensemble.
      attributes: the FFI call's attributes, which exported functions store; see
        `ffi/common/call.h`. None means that the twin always runs, by design.
      types: by platform, the types that the handler takes, if it refuses some that the op takes.
      aliases: operand index to the index of the result that may overwrite it.
      mixes: for a primitive whose operands and results all have one shape, the one axis,
        counted from the end, along which it mixes values, or 0 if it is elementwise. Devices
        may then split the axes before that one, and not only the ensemble and the batch.
      channels_last: for a call whose `BATCH` arrays have their channels right after the batch,
        the parameters that differ in the same call with them last. Otherwise None.
      gpu_prefers_xla: whether a GPU runs the twin unless `implementation="native"`. That is for
        calls that XLA would fuse with their neighbours, as it cannot fuse a kernel of ours.
      has_ensemble: False for a primitive that only rules make, whose arrays keep their own shapes.
      off_cpu: the same computation in other primitives, for the platforms but the CPU. It takes
        the whole ensemble, and `implementation` too.
    """

    name: str
    op: str
    direction: Direction = "forward"
    results: Callable[..., Results]
    roles: Roles | Callable[..., Roles]
    twin: Callable[..., jax.Array | Sequence[jax.Array]]
    attributes: Callable[..., Mapping[str, Any]] | None
    types: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)
    aliases: Callable[..., Mapping[int, int]] = lambda **_: {}
    mixes: Callable[..., int] | None = None
    channels_last: Callable[..., Mapping[str, Any] | None] = lambda **_: None
    gpu_prefers_xla: Callable[..., bool] = lambda **_: False
    has_ensemble: bool = True
    off_cpu: Callable[..., list[jax.Array]] | None = None

    @property
    def target(self) -> str:
        return f"jaxops_{self.name}"

    def roles_for(self, params: Mapping[str, Any]) -> Roles:
        return self.roles(**params) if callable(self.roles) else self.roles

    def independent_axes(self, ndim: int, params: Mapping[str, Any]) -> int:
        """How many leading axes of a `BATCH` operand of rank `ndim` devices may split."""
        return 2 if self.mixes is None else ndim + self.mixes(**params)


def always(**_: object) -> bool:
    return True


def like_first(first: Shaped, *_: Shaped, **__: object) -> Results:
    """The `results` of a primitive whose one result has its first operand's shape."""
    return [first.shape]
