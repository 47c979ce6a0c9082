"""Recognises a call of `jax.image.resize`, and its method.

Its equations make a matrix of every pair of positions, so they cannot be lifted one by one.
"""

import functools
import itertools
import weakref

import jax
import numpy as np

from jaxops._graph.atoms import arrays_of, equations_in
from jaxops._graph.patterns import is_call_in
from jaxops._jax.core import Jaxpr, JaxprEqn, type_of
from jaxops._jax.equations import body_of

_FILTERS = list(itertools.product(("linear", "cubic", "lanczos3", "lanczos5"), (False, True)))
_found: weakref.WeakKeyDictionary[Jaxpr, tuple[str, bool] | None] = weakref.WeakKeyDictionary()


def resizing_of(call: JaxprEqn) -> tuple[str, bool] | None:
    """The method, and whether it antialiases."""
    if call.primitive.name != "jit" or (len(call.invars), len(call.outvars)) != (1, 1):
        return None
    (x, y), (body, _) = map(type_of, arrays_of(call)), body_of(call)
    if x.ndim != y.ndim or x.shape == y.shape or not isinstance(y.dtype, np.dtype):
        return None

    def is_written_by(way: tuple[str, bool]) -> bool:
        resize = functools.partial(jax.image.resize, shape=y.shape, method=way[0], antialias=way[1])
        return is_call_in(call, resize)

    if body not in _found:
        names = {equation.primitive.name for equation in equations_in(body)}
        ways = [("nearest", False)] * ("gather" in names) + _FILTERS * ("dot_general" in names)
        with call.ctx.manager:
            _found[body] = next(filter(is_written_by, ways), None)
    return _found[body]
