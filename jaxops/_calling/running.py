"""Runs an op under a `jax.custom_vjp`, or bare, which means without one, as `jaxops.lax` does."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Hashable
from typing import Any, Concatenate, ParamSpec, TypeVar

import jax
import jax.numpy as jnp

_Params = ParamSpec("_Params")
_Result = TypeVar("_Result")
_Static = tuple[tuple[str, Hashable], ...]


def _call_body(body: Callable[..., Any], static: _Static, *arrays: jax.Array | None) -> Any:
    return body(*arrays, **dict(static))


# Jitting caches the trace, and spares an eager call the copies that its reshapes would make.
_traced = jax.jit(_call_body, static_argnums=(0, 1), inline=True)


def _forward(
    body: Callable[..., Any], static: _Static, *arrays: jax.Array | None
) -> tuple[Any, Callable[..., Any]]:
    """The primitives' own rules give the backward pass.

    It covers every array, not just the perturbed ones that `symbolic_zeros` would name. JAX keeps
    one residual structure for each traced call, so a jitted function that was differentiated in x,
    then in the kernel, then in x again, would get the kernel's backward pass.
    """

    def of_floats(floats: list[jax.Array | None]) -> Any:
        merged = (a if b is None else b for a, b in zip(arrays, floats, strict=True))
        # Not jitted: under vmap, JAX 0.12 would transpose the call without the axis's name or mesh.
        return _call_body(body, static, *merged)

    return jax.vjp(of_floats, [a if _is_float(a) else None for a in arrays])


def _is_float(array: Any) -> bool:
    return not isinstance(array, tuple | None) and jnp.issubdtype(
        jnp.result_type(array), jnp.inexact
    )


def _backward(
    body: Callable[..., Any], static: _Static, pullback: Callable[..., Any], cotangents: object
) -> tuple[jax.Array | None, ...]:
    return tuple(pullback(cotangents)[0])


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _op(body: Callable[..., Any], static: _Static, *arrays: jax.Array | None) -> Any:
    return _traced(body, static, *arrays)


_op.defvjp(_forward, _backward)


# Not inlined, so that even an eager backward pass is compiled, which drops unwanted gradients.
@functools.partial(jax.jit, static_argnums=(0, 1))
def _differentiable(body: Callable[..., Any], static: _Static, *arrays: jax.Array | None) -> Any:
    return _op(body, static, *arrays)


@dataclasses.dataclass(frozen=True)
class Run:
    """`run(name, body, *arrays, **static)` is `body(*arrays, **static)`, under a named scope.

    An array may be None, or a tuple of a ragged batch's sizes. `static` must be hashable.
    """

    custom_vjp: bool

    def __call__(
        self,
        name: str,
        body: Callable[..., Any],
        *arrays: jax.Array | tuple[jax.Array, ...] | None,
        **static: Any,
    ) -> Any:
        with jax.named_scope(f"jaxops.{name}"):
            function = _differentiable if self.custom_vjp else _traced
            return function(body, tuple(static.items()), *arrays)

    def form_of(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """One of our own ops in this form. Any other callable stays as it is."""
        is_ours = inspect.isfunction(function) and function in _BARE_FORMS
        return bare(function) if is_ours and not self.custom_vjp else function


BARE = Run(custom_vjp=False)
_BARE_FORMS: dict[Callable[..., Any], Callable[..., Any]] = {}


def _given(
    run: Run, definition: Callable[Concatenate[Run, _Params], _Result]
) -> Callable[_Params, _Result]:
    @functools.wraps(definition)
    def op(*args: _Params.args, **kwargs: _Params.kwargs) -> _Result:
        return definition(run, *args, **kwargs)

    signature = inspect.signature(definition)
    public = signature.replace(parameters=list(signature.parameters.values())[1:])
    op.__signature__ = public  # type: ignore[attr-defined]
    return op


def operation(
    definition: Callable[Concatenate[Run, _Params], _Result],
) -> Callable[_Params, _Result]:
    """Makes a public function of one whose first argument says how to run bodies."""
    op, bare_op = _given(Run(custom_vjp=True), definition), _given(BARE, definition)
    bare_op.__module__ = "jaxops.lax"  # where pickle finds it
    _BARE_FORMS[op] = bare_op
    return op


def bare(op: Callable[_Params, _Result]) -> Callable[_Params, _Result]:
    """The same op on bare primitives, so that forward mode works too."""
    return _BARE_FORMS[op]
