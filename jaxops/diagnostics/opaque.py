"""The calls that `explain` cannot look into, and so must not say anything against."""

import functools
import re
import sys

from jaxops._jax.core import JaxprEqn, Primitive, jaxprs_in_params

_CALLS = {
    "call_exported": "an exported function",
    "ffi_call": "a foreign function",
    "pure_callback": "a Python callback",
    "io_callback": "a Python callback",
    "buffer_callback": "a Python callback",
    "pallas_call": "a Pallas kernel",
    "call_tf": "a TensorFlow function",
}


@functools.lru_cache(1024)
def _is_known(primitive: Primitive) -> bool:
    """Another library's primitive may be lowered to anything, even to our kernels."""
    modules = (m for name, m in list(sys.modules.items()) if name.startswith(("jax.", "jaxops.")))
    return any(value is primitive for m in modules for value in list(vars(m).values()))


def why_hidden(equation: JaxprEqn) -> str | None:
    what = _CALLS.get(equation.primitive.name)
    if what is None:
        if _is_known(equation.primitive) or any(True for _ in jaxprs_in_params(equation.params)):
            return None
        what = "another library's primitive"
    reason = f"explain cannot see inside {what}"
    if exported := equation.params.get("exported"):
        calls = sorted(set(re.findall(r"custom_call @(jaxops_\w+)", exported.mlir_module())))
        reason += f", which calls {', '.join(calls)}" * bool(calls)
    return reason
