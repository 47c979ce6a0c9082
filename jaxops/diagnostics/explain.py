"""`explain`: which kernel runs each op of a function, or why XLA does."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxops._framework import custom_call, planning
from jaxops._framework.declaration import BATCH, Declaration, Role
from jaxops._framework.factory import DECLARATIONS
from jaxops._framework.lowering import (
    decomposition,
    why_not_native,
    why_xla_is_preferred,
)
from jaxops._graph.function import Decline, Function
from jaxops._graph.tagging import is_accelerated, tagged
from jaxops._jax.core import Jaxpr, JaxprEqn, ShapedArray, Var, dce_jaxpr, jaxprs_in_params, type_of
from jaxops._jax.tracing import axes_of
from jaxops.diagnostics import layers, norms, opaque
from jaxops.diagnostics.flat_call import over_arrays
from jaxops.diagnostics.report import DeclinedRule, Explanation, Step
from jaxops.dropin import lowering
from jaxops.dropin.freezing.program import frozen_p
from jaxops.dropin.fusion.fuse import FUSION
from jaxops.primitives.conv import conv_p
from jaxops.primitives.fused_loop import fused_loop_p
from jaxops.primitives.matmul import matmul_p
from jaxops.primitives.resample import resample_p
from jaxops.primitives.score_loop import score_loop_p

# They are listed even if XLA runs them.
_LAYERS = (
    *("conv_general_dilated", "dot_general", "ragged_dot_general"),
    *("reduce_window_max", "reduce_window_sum", "select_and_scatter_add"),
)
# These have no direction of their own.
_MADE_BY_RULES = fused_loop_p, matmul_p, resample_p, score_loop_p
_OUTSIDE = "it is called outside jaxops.accelerate"
_TRANSPOSED = {"forward": "input gradient", "input gradient": "forward"}


def _types(avals: Sequence[Any], ensemble: bool = False) -> tuple[str, ...]:
    """An ensemble of one is left out, as it is not the caller's."""
    avals = [aval for aval in avals if hasattr(aval, "shape")]  # which a token has not
    shapes = (aval.shape[1:] if ensemble and aval.shape[0] == 1 else aval.shape for aval in avals)
    return tuple(
        ShapedArray(shape, aval.dtype).str_short(short_dtypes=True)
        for shape, aval in zip(shapes, avals, strict=True)
    )


def _avals(equation: Any) -> tuple[list[Any], list[Any]]:
    return [v.aval for v in equation.invars], [v.aval for v in equation.outvars]


@dataclasses.dataclass(frozen=True)
class _Explainer:
    platform: str
    devices: int
    declined: list[Decline] = dataclasses.field(default_factory=list)  # and not shown in a step

    def _on_one_device(
        self, declaration: Declaration, equation: JaxprEqn, params: dict[str, Any]
    ) -> list[list[Any]]:
        """The operands and results, with the batch cut as lowering cuts it."""
        avals, roles = _avals(equation), declaration.roles_for(params)
        batch = next((a for a, role in zip(avals[0], roles[0], strict=True) if role is BATCH), None)
        parts = 1 if batch is None else custom_call.count_parts(batch, self.devices)

        def cut(aval: ShapedArray, role: Role) -> ShapedArray:
            if role is not BATCH or parts == 1:
                return aval
            return ShapedArray((aval.shape[0], aval.shape[1] // parts, *aval.shape[2:]), aval.dtype)

        return [list(map(cut, *side)) for side in zip(avals, roles, strict=True)]

    def _plan(self, declaration: Declaration, equation: JaxprEqn) -> dict[str, Any]:
        """The fields of a `Step` that say what runs."""
        params, dtype = dict(equation.params), type_of(equation.invars[0]).dtype
        implementation = params.pop("implementation")
        if reason := why_xla_is_preferred(declaration, self.platform, implementation, params):
            return {"reason": reason}
        if view := params.get("view"):
            return {"reason": view.reason}
        if declaration.attributes is None:
            return {"reason": "XLA fuses this step, so it has no kernel"}
        if reason := why_not_native(declaration, self.platform, dtype):
            return {"reason": reason}
        operands, results = self._on_one_device(declaration, equation, params)
        plan = planning.plan(declaration, self.platform, operands, results, params)
        return {name: plan[name] for name in ("kernel", "reorders", "workspace_bytes")}

    def _ours(self, equation: JaxprEqn) -> Iterator[Step]:
        declaration = DECLARATIONS[equation.primitive]
        if other := decomposition(equation.primitive, declaration, self.platform, equation.params):
            yield from self._in_place_of(equation, other)
            return
        operands, results = (_types(avals, declaration.has_ensemble) for avals in _avals(equation))
        op, direction = declaration.op, str(declaration.direction)
        if getattr(equation.params.get("geometry"), "transposed", False):
            op, direction = "conv_transpose", _TRANSPOSED.get(direction, direction)
        is_backward = "transpose(" in str(equation.source_info.name_stack)
        if is_backward and equation.primitive in _MADE_BY_RULES:
            direction = "gradient"
        plan = self._plan(declaration, equation)
        layer = layers.layer_of(equation)
        yield Step(op, direction, operands, results, layer=layer, target=declaration.target, **plan)

    def _why_xla(self, equation: JaxprEqn, declined: dict[Var, list[Decline]]) -> str:
        """The last reason that a rule gave, which it takes out of `declined`, or why none ran."""
        if self.platform != "cpu":
            return f"XLA tunes and fuses it on {self.platform}"
        if not is_accelerated(equation.ctx):
            return _OUTSIDE
        if reasons := declined.pop(equation.outvars[0], None):
            return reasons[-1].reason
        unloaded = why_not_native(DECLARATIONS[conv_p], self.platform, np.dtype(np.float32))
        return unloaded or "no rule takes it"

    def _in_place_of(self, equation: JaxprEqn, function: Callable[..., Any]) -> Iterator[Step]:
        with equation.ctx.manager, tagged(False):
            steps = self.steps_of(function, _avals(equation)[0])
        for step in steps:
            reason = step.reason
            if reason == _OUTSIDE:
                reason = f"it is the part of {equation.primitive.name} that is left to XLA"
            yield dataclasses.replace(step, layer=layers.layer_of(equation), reason=reason)

    def _inside(self, equation: JaxprEqn) -> Iterator[Step]:
        inner = self
        if equation.primitive.name == "shard_map":
            mesh = equation.params["mesh"]
            inner = dataclasses.replace(self, devices=max(self.devices // mesh.size, 1))
        params = equation.params
        if equation.primitive.name == "custom_linear_solve":  # the others serve its derivatives
            params = {"solve": params["jaxprs"].solve}
        for jaxpr in jaxprs_in_params(params):
            with axes_of(equation):
                yield from list(inner._walk(jaxpr))

    def _note(self, declined: dict[Var, list[Decline]]) -> None:
        """Most elementwise equations are not worth a loop, so only a norm's are reported."""
        self.declined.extend(d for own in declined.values() for d in own if d.rule != FUSION)

    def _walk(self, jaxpr: Jaxpr) -> Iterator[Step]:
        jaxpr, declined = lowering.rewritten(jaxpr, (self.platform,), self.devices)
        function = Function.of(jaxpr)
        for equation in function.equations:
            name = equation.primitive.name
            if equation.primitive in DECLARATIONS:
                yield from self._ours(equation)
            elif equation.primitive is frozen_p:
                variant = equation.params["program"].variant((self.platform,), self.devices)
                self._note(variant.declined)
                yield from self.steps_of(variant.inline, _avals(equation)[0])
            elif name in _LAYERS:
                yield _left_to_xla(equation, self._why_xla(equation, declined))
            elif hidden := opaque.why_hidden(equation):
                yield dataclasses.replace(_left_to_xla(equation, hidden), op=name, opaque=True)
            elif scaling := norms.scaling_by(equation, function):
                types, reason = _types(_avals(scaling)[1]), self._why_xla(scaling, declined)
                yield Step("norm", "", types, types, reason=reason, layer=layers.layer_of(equation))
            else:
                yield from self._inside(equation)
        self._note(declined)

    def steps_of(self, function: Callable[..., Any], arrays: Sequence[Any]) -> tuple[Step, ...]:
        jaxpr = jax.make_jaxpr(function)(*arrays).jaxpr
        # As under jit, what no result needs does not run.
        used, _ = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
        return tuple(self._walk(used))


def _left_to_xla(equation: JaxprEqn, reason: str) -> Step:
    operands, results = map(_types, _avals(equation))
    name, layer = f"lax.{equation.primitive.name}", layers.layer_of(equation)
    return Step(name, "", operands, results, reason=reason, layer=layer)


def _default_platform() -> str:
    client = jax.devices()[0].client
    # JAX calls the platform of every vendor's GPU "gpu".
    return "cuda" if "cuda" in client.platform_version.lower() else client.platform


def _count_devices(arrays: Sequence[Any]) -> int:
    """Those that `jit` would run on: the arguments', or the mesh's."""
    shardings = (getattr(array, "sharding", None) for array in arrays)
    return max(1, jax.sharding.get_abstract_mesh().size, *(s.num_devices for s in shardings if s))


def explanation_of(function: Callable[..., Any], arrays: Sequence[Any]) -> Explanation:
    explainer = _Explainer(_default_platform(), _count_devices(arrays))
    steps = explainer.steps_of(function, arrays)
    declined = (
        DeclinedRule(rule, equation.primitive.name, layers.layer_of(equation), reason)
        for rule, equation, reason in explainer.declined
    )
    return Explanation(explainer.platform, steps, tuple(declined))


def explain(f: Callable[..., Any], *args: Any, **kwargs: Any) -> Explanation:
    """Says which kernel would run each op in `f(*args, **kwargs)`, or why XLA would.

    Nothing is compiled or run, so an array may be a `jax.ShapeDtypeStruct`. Pass
    `jax.grad(f)` to see the backward pass too. The answer is for the default backend.
    It traces a copy of `f` and its arguments, so no model is changed.

    >>> import jaxops, numpy as np
    >>> [(step.op, step.direction) for step in explain(jaxops.softmax, np.ones(3, "float32"))]
    [('softmax', 'forward')]

    Returns:
      The steps in program order, which print as a table. A long one is grouped. Under it
      come the other rewrites that were not made, and why.
    """
    return explanation_of(*over_arrays("explain", f, args, kwargs))
