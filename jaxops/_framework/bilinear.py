"""Derivatives of a convolution, as three bilinear primitives that transpose into each other.

Each is the derivative of T(x, w, dy) = <conv(x, w), dy> with respect to one variable, its `wrt`:

    forward(x, w) = dT/d(dy)    input_grad(dy, w) = dT/dx    kernel_grad(x, dy) = dT/dw

So transposing any of them in an operand gives the primitive whose `wrt` is that operand. After its
two operands each takes the batch's sizes, if it is ragged; then forward takes its epilogue's
bias and residual.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxops._core.activations import Activation
from jaxops._core.parameters import Epilogue
from jaxops._framework import remat
from jaxops._framework.derivatives import define_jvp, is_zero, total
from jaxops._jax.core import Primitive, ad

OPERANDS = {"dy": ("x", "w"), "x": ("dy", "w"), "w": ("x", "dy")}


@dataclasses.dataclass(frozen=True)
class Convolution:
    """A convolution's three primitives, and what their derivatives need.

    Attributes:
      activation: the activation as a primitive of its own.
      epilogue_tangent: takes the tangent of the sums through the bias and the activation.
      output_rows: counts a ragged output's real rows, from `(sizes, geometry)`.
    """

    forward: Primitive
    input_grad: Primitive
    kernel_grad: Primitive
    activation: Primitive
    epilogue_tangent: Callable[..., jax.Array]
    output_rows: Callable[..., jax.Array] | None = None

    def define_derivatives(self) -> None:
        for wrt, primitive in self._primitives.items():
            if wrt == "dy":
                ad.primitive_jvps[primitive] = self._forward_jvp
            else:
                define_jvp(primitive, functools.partial(self._product_rule, wrt))
            ad.primitive_transposes[primitive] = functools.partial(self._transpose, wrt)
            remat.count_as_convolution(primitive)

    @property
    def _primitives(self) -> dict[str, Primitive]:
        return {"dy": self.forward, "x": self.input_grad, "w": self.kernel_grad}

    def _sizes(self, operands: Sequence[Any], params: dict[str, Any]) -> Sequence[Any]:
        return operands[2 : 2 + params["geometry"].rank] if self.output_rows else ()

    def bind(self, wrt: str, *operands: Any, **params: Any) -> Any:
        plain = {"epilogue": Epilogue()} if wrt == "dy" else {}
        return self._primitives[wrt].bind(*operands, **params, **plain)[0]

    def _product_rule(
        self,
        wrt: str,
        result: Any,
        operands: Sequence[Any],
        tangents: Sequence[Any],
        **params: Any,
    ) -> Any:
        (a, b), (da, db) = operands[:2], tangents[:2]
        pairs = [(da, b)] * (not is_zero(da)) + [(a, db)] * (not is_zero(db))
        terms = [self.bind(wrt, *pair, *self._sizes(operands, params), **params) for pair in pairs]
        return total(terms) if terms else jnp.zeros_like(result)

    def _forward_jvp(
        self, operands: Sequence[Any], tangents: Sequence[Any], *, epilogue: Epilogue, **params: Any
    ) -> tuple[list[Any], list[Any]]:
        activation = epilogue.activation
        if activation.slope_from_output:
            y = saved = self.forward.bind(*operands, epilogue=epilogue, **params)[0]
        else:
            # Recomputing the activation's input would take a second convolution, so it is kept.
            # These activations all keep 0, and so a ragged batch's spare rows.
            affine = dataclasses.replace(epilogue, activation=Activation())
            (saved,) = self.forward.bind(*operands, epilogue=affine, **params)
            (y,) = self.activation.bind(
                saved, activation=activation, implementation=params["implementation"]
            )
        return [y], [self._forward_tangent(saved, operands, tangents, epilogue=epilogue, **params)]

    def _forward_tangent(
        self,
        saved: Any,
        operands: Sequence[Any],
        tangents: Sequence[Any],
        *,
        epilogue: Epilogue,
        **params: Any,
    ) -> Any:
        sizes = self._sizes(operands, params)
        rows = self.output_rows(sizes, params["geometry"]) if self.output_rows else None
        dz = self._product_rule("dy", saved, operands, tangents, **params)
        if epilogue.residual and not is_zero(tangents[-1]):
            dz += tangents[-1] if rows is None else _zero_spare_rows(tangents[-1], rows)
        dbias = tangents[2 + len(sizes)] if epilogue.bias else None
        return self.epilogue_tangent(
            saved,
            dz,
            None if is_zero(dbias) else dbias,
            rows,
            params["geometry"].channels_first,
            activation=epilogue.activation,
            implementation=params["implementation"],
        )

    def _transpose(
        self,
        wrt: str,
        cotangents: Sequence[Any],
        *operands: Any,
        epilogue: Epilogue | None = None,
        **params: Any,
    ) -> list[Any]:
        found: list[Any] = [None] * len(operands)
        unknown = [i for i, operand in enumerate(operands) if ad.is_undefined_primal(operand)]
        if unknown not in ([0], [1]) or not (epilogue or Epilogue()).activation.is_identity:
            raise TypeError(
                "A convolution is linear in x or in the kernel, one at a time and with no "
                "activation; use jax.vjp to transpose anything else."
            )
        if not is_zero(cotangents[0]):
            values = {wrt: cotangents[0], **dict(zip(OPERANDS[wrt], operands, strict=False))}
            wanted = OPERANDS[wrt][unknown[0]]
            pair = (values[name] for name in OPERANDS[wanted])
            found[unknown[0]] = self.bind(wanted, *pair, *self._sizes(operands, params), **params)
        return found


def _zero_spare_rows(data: Any, rows: Any) -> Any:
    return jnp.where(jnp.arange(data.shape[1])[None, :, None] < rows[:, None, None], data, 0)
