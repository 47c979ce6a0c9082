"""Support for `jax.export`."""

import json

from jax.export import DisabledSafetyCheck, register_pytree_node_serialization

from jaxops._core.pixels import MaxSize
from jaxops._framework.factory import DECLARATIONS
from jaxops.lod import LoDSequences, LoDTensor


def _read_max_size(stored: bytes) -> MaxSize:
    bound = json.loads(stored)
    return None if bound is None else tuple(bound)


# The names and the JSON are a stored format.
for _kind in (LoDTensor, LoDSequences):
    register_pytree_node_serialization(
        _kind,
        serialized_name=f"jaxops.{_kind.__name__}",
        serialize_auxdata=lambda max_size: json.dumps(max_size).encode(),
        deserialize_auxdata=_read_max_size,
    )


def export_checks() -> tuple[DisabledSafetyCheck, ...]:
    """The `disabled_checks` with which `jax.export.export` accepts jaxops' custom calls.

    Import jaxops before calling a function that was exported with them.
    """
    targets = sorted(d.target for d in DECLARATIONS.values() if d.attributes is not None)
    return tuple(map(DisabledSafetyCheck.custom_call, targets))
