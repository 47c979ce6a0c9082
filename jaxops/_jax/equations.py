"""The names and parameters of JAX's higher-order primitives, which differ between its releases."""

from collections.abc import Mapping, Sequence
from typing import Any

from jaxops._jax.core import Jaxpr, JaxprEqn
from jaxops._jax.private import MovedError, moved

# `closed_call` became `eval_jaxpr` in JAX 0.11.
PLAIN_CALLS = "jit", "closed_call", "eval_jaxpr"
CUSTOM_DERIVATIVES = "custom_jvp_call", "custom_vjp_call"
CHECKPOINTS = "checkpoint", "remat", "remat2"
CALLS = *PLAIN_CALLS, *CUSTOM_DERIVATIVES, *CHECKPOINTS


def _parameter(params: Mapping[str, Any], *names: str) -> Any:
    """The first of them that this JAX has."""
    for name in names:
        if name in params:
            return params[name]
    raise MovedError(moved(f"the parameter `{names[0]}` of an equation", "Rewriting a function"))


def body_of(call: JaxprEqn) -> tuple[Jaxpr, Sequence[Any]]:
    """The function that one of the `CALLS` runs, and the values of its constants."""
    body = _parameter(call.params, "call_jaxpr", "jaxpr")
    return getattr(body, "jaxpr", body), getattr(body, "consts", ())


def expanded(call: JaxprEqn, *operands: Any) -> Sequence[Any]:
    """Runs a `call_hi_primitive`, such as `searchsorted` in JAX 0.12, as ordinary primitives."""
    primitive: Any = call.primitive
    return primitive.to_lojax(*operands, **call.params)


def has_own_placement(call: JaxprEqn) -> bool:
    """Whether it asks for shardings, layouts, compiler options or `compute_on`."""
    if getattr(call.ctx, "compute_type", None) is not None:  # later versions have a primitive
        return True
    if call.primitive.name != "jit":
        return False
    shardings, others = (
        [entry for name in names for entry in _parameter(call.params, name)]
        for names in (
            ("in_shardings", "out_shardings"),
            ("in_layouts", "out_layouts", "compiler_options_kvs"),
        )
    )
    return any(others) or any(type(s).__name__ != "UnspecifiedValue" for s in shardings)


def scan_counts(params: Mapping[str, Any]) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many after them are carried."""
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    constants, carried, _ = _parameter(params, "ft_in").unpack()
    return len(constants), len(carried)
