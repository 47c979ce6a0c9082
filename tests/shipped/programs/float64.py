"""The reference: a jaxpr interpreter in float64 NumPy, which has nothing to compile."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

from jaxops._jax.core import ClosedJaxpr, Literal, dce_jaxpr, jaxpr_as_fun
from jaxops._jax.equations import scan_counts

# The primitives whose result jumps when an operand moves a little.
_DECIDING = {"lt", "le", "gt", "ge", "eq", "ne", "round", "sign", "argmax"}
# The size of a float32 rounding error, with room to spare, for the primitives that make one.
_ROUNDING = dict.fromkeys(
    ("add", "add_any", "sub", "mul", "div", "exp", "tanh", "logistic", "erf", "erfc"), 4e-7
)
_SUMMING = dict.fromkeys(("dot_general", "reduce_sum", "reduce_window_sum", "cumsum"), 1e-6)
_SUMMING["conv_general_dilated"] = 6e-6


def widened(value, dtype=None):
    value = np.asarray(value, dtype)
    return value.astype(float) if jnp.issubdtype(value.dtype, jnp.floating) else value


def _pad(x, value, padding_config, **_):
    spread = [n + max(n - 1, 0) * c[2] for n, c in zip(x.shape, padding_config, strict=True)]
    ends = [(low, high, n) for (low, high, _), n in zip(padding_config, spread, strict=True)]
    y = np.full([max(low, 0) + n + max(high, 0) for low, high, n in ends], value, x.dtype)
    steps = zip(padding_config, spread, strict=True)
    y[tuple(slice(max(low, 0), max(low, 0) + n, gap + 1) for (low, _, gap), n in steps)] = x
    return y[tuple(slice(max(-low, 0), min(high, 0) or None) for low, high, _ in ends)]


def _padded(x, value, padding, dilation):
    return _pad(x, value, [(*pair, d - 1) for pair, d in zip(padding, dilation, strict=True)])


def _windows(x, taps, strides, dilation):
    """A view whose last axes run over the taps of a window along x's last axes."""
    spans = [(n - 1) * d + 1 for n, d in zip(taps, dilation, strict=True)]
    view = np.lib.stride_tricks.sliding_window_view(x, spans, range(-len(taps), 0), writeable=True)
    return view[(..., *(slice(None, None, step) for step in (*strides, *dilation)))]


def _convolve(x, w, window_strides, padding, lhs_dilation, rhs_dilation, dimension_numbers, **p):
    x, w = x.transpose(dimension_numbers.lhs_spec), w.transpose(dimension_numbers.rhs_spec)
    x = _padded(x, 0, ((0, 0), (0, 0), *padding), (1, 1, *lhs_dilation))
    groups, rank = p["feature_group_count"] * p["batch_group_count"], x.ndim - 2
    if p["batch_group_count"] > 1:
        x = x.reshape(groups, -1, *x.shape[1:])
    else:
        x = x.reshape(len(x), groups, -1, *x.shape[2:]).swapaxes(0, 1)
    patches = np.moveaxis(_windows(x, w.shape[2:], window_strides, rhs_dilation), 2, 2 + rank)
    y = patches.reshape(groups, -1, w[0].size) @ w.reshape(groups, -1, w[0].size).mT
    y = np.moveaxis(y.swapaxes(0, 1).reshape(*patches.shape[1 : 2 + rank], len(w)), -1, 1)
    return y.transpose(np.argsort(dimension_numbers.out_spec))


def _taps(x, window_dimensions, window_strides, window_dilation=None, **_):
    view = _windows(x, window_dimensions, window_strides, window_dilation or (1,) * x.ndim)
    return [view[(..., *tap)] for tap in itertools.product(*map(range, window_dimensions))]


def _pool(reduce, identity):
    def pool(x, padding, base_dilation, **window):
        return reduce(_taps(_padded(x, identity, padding, base_dilation), **window), 0)

    return pool


def _max_pool_gradient(dy, x, padding, **window):
    padded = _padded(x, -np.inf, padding, (1,) * x.ndim)
    winner, dx = np.argmax(_taps(padded, **window), 0), np.zeros_like(padded)
    for i, tap in enumerate(_taps(dx, **window)):
        tap += np.where(winner == i, dy, 0)
    return _padded(dx, 0, np.negative(padding), (1,) * x.ndim)


def _dot(a, b, dimension_numbers, **_):
    summed, batch = dimension_numbers
    assert not batch[0]
    return np.tensordot(a, b, summed)


def _gather(x, indices, dimension_numbers, **_):
    """Whole slices along one axis, as in `take` and a nearest resize."""
    (axis,) = dimension_numbers.start_index_map
    return x.take(indices[..., 0], axis, mode="clip")


def _scatter_add(x, indices, updates, dimension_numbers, **_):
    (axis,), x = dimension_numbers.scatter_dims_to_operand_dims, x.copy()
    np.add.at(x, (*[slice(None)] * axis, indices[..., 0]), updates)
    return x


def _broadcast(x, shape, broadcast_dimensions, **_):
    new = [axis for axis in range(len(shape)) if axis not in broadcast_dimensions]
    return np.broadcast_to(np.expand_dims(x, new), shape)


def _maximum(a, b):
    """Of zeros of both signs, it is the positive one."""
    return np.where((a == b) & np.signbit(a), b, np.where(a == b, a, np.maximum(a, b)))


def _cumsum(x, axis, reverse):
    return np.flip(np.flip(x, axis).cumsum(axis), axis) if reverse else x.cumsum(axis)


def _slice(x, start_indices, limit_indices, strides):
    return x[tuple(map(slice, start_indices, limit_indices, strides or (1,) * x.ndim))]


_ELEMENTWISE = {
    **{n: getattr(np, n) for n in ("add", "abs", "sign", "sqrt", "square", "floor", "round")},
    **{n: getattr(np, n) for n in ("exp", "expm1", "log", "log1p", "tanh", "sin", "cos")},
    **{"add_any": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative},
    **{"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal},
    **{"eq": np.equal, "ne": np.not_equal, "is_finite": np.isfinite, "rem": np.fmod},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert},
    **{"logistic": special.expit, "erf": special.erf, "erfc": special.erfc, "div": np.divide},
    **dict.fromkeys(("copy", "stop_gradient", "convert_element_type", "name"), np.asarray),
    "max": _maximum,
    "min": lambda a, b: -_maximum(-a, -b),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "select_n": lambda which, *cases: np.choose(which, cases),
}
_REDUCING = {f"reduce_{n}": getattr(np, n) for n in ("sum", "max", "min")}
_REDUCING |= {"reduce_or": np.any, "reduce_and": np.all}
_WITH_PARAMETERS = {
    "conv_general_dilated": _convolve,
    "dot_general": _dot,
    "reduce_window_sum": _pool(np.sum, 0),
    "reduce_window_max": _pool(np.max, -np.inf),
    "reduce_window_min": _pool(np.min, np.inf),
    "select_and_scatter_add": _max_pool_gradient,
    "gather": _gather,
    "scatter-add": _scatter_add,
    "broadcast_in_dim": _broadcast,
    "cumsum": _cumsum,
    "slice": _slice,
    "pad": _pad,
    "argmax": lambda x, axes, **_: x.argmax(*axes),
    "integer_pow": lambda x, y: x**y,
    "iota": lambda shape, dimension, **_: np.indices(shape)[dimension],
    "reshape": lambda x, new_sizes, dimensions, **_: x.transpose(
        dimensions or range(x.ndim)
    ).reshape(new_sizes),
    "squeeze": lambda x, dimensions: x.squeeze(dimensions),
    "transpose": lambda x, permutation: x.transpose(permutation),
    "rev": lambda x, dimensions: np.flip(x, dimensions),
    "concatenate": lambda *parts, dimension: np.concatenate(parts, dimension),
    "split": lambda x, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis),
}


@functools.lru_cache(maxsize=16)
def _as_xla_rounds(jaxpr, variable):
    """A nearest resize takes the floor of positions that tie, and means whatever XLA finds."""
    only, _ = dce_jaxpr(jaxpr.replace(outvars=[variable]), [True])
    return jax.jit(jaxpr_as_fun(ClosedJaxpr(only, ())))()


class Interpreter:
    def run(self, jaxpr, *arguments):
        given = map(widened, (*getattr(jaxpr, "consts", ()), *arguments))
        jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
        values = dict(zip((*jaxpr.constvars, *jaxpr.invars), given, strict=True))

        def read(atom):
            return widened(atom.val, atom.aval.dtype) if isinstance(atom, Literal) else values[atom]

        for equation in jaxpr.eqns:
            with np.errstate(all="ignore"):
                results = self.apply(equation, list(map(read, equation.invars)))
                if equation.primitive.name == "floor":
                    results = _as_xla_rounds(jaxpr, *equation.outvars)
                for variable, y in zip(equation.outvars, results, strict=True):
                    floating = jnp.issubdtype(variable.aval.dtype, jnp.floating)
                    values[variable] = np.asarray(y, float if floating else variable.aval.dtype)
                    assert values[variable].shape == variable.aval.shape, equation
        return list(map(read, jaxpr.outvars))

    def apply(self, equation, operands):
        name, params = equation.primitive.name, equation.params
        if name in _ELEMENTWISE:
            return [_ELEMENTWISE[name](*operands)]
        if name in _REDUCING:
            return [_REDUCING[name](*operands, tuple(params["axes"]))]
        if name in _WITH_PARAMETERS:
            y = _WITH_PARAMETERS[name](*operands, **params)
            return y if equation.primitive.multiple_results else [y]
        if name == "cond":
            return self.run(params["branches"][operands[0]], *operands[1:])
        if name == "scan":
            return self._scan(operands, params)
        if name == "while":
            return self._while(operands, **params)
        if called := params.get("jaxpr") or params.get("call_jaxpr"):
            return self.run(called, *operands)
        with jax.enable_x64():  # slow, but it serves a primitive that a later JAX brings
            return jax.tree.leaves(equation.primitive.bind(*operands, **params))

    def _scan(self, operands, params):
        (fixed, carried), order = scan_counts(params), -1 if params["reverse"] else 1
        carry, stacked = operands[fixed : fixed + carried], []
        for i in range(params["length"])[::order]:
            sliced = (x[i] for x in operands[fixed + carried :])
            results = self.run(params["jaxpr"], *operands[:fixed], *carry, *sliced)
            carry = results[:carried]
            stacked.append(results[carried:])
        return [*carry, *map(np.stack, zip(*stacked[::order], strict=True))]

    def _while(self, operands, cond_jaxpr, cond_nconsts, body_jaxpr, body_nconsts):
        fixed = cond_nconsts + body_nconsts
        carry = operands[fixed:]
        while self.run(cond_jaxpr, *operands[:cond_nconsts], *carry)[0]:
            carry = self.run(body_jaxpr, *operands[cond_nconsts:fixed], *carry)
        return carry


class Rounding(Interpreter):
    """Moves every value of an array that float32 cannot hold, even those that fit by luck."""

    def apply(self, equation, operands):
        def moved(y):
            fits = y.dtype != float or np.array_equal(y, y.astype(np.float32), equal_nan=True)
            return y if fits else (y * (1 + 2**-23)).astype(np.float32)

        return [moved(np.asarray(y)) for y in super().apply(equation, operands)]


def _deciding_operands(equation):
    name = equation.primitive.name
    if name == "convert_element_type":
        return [] if jnp.issubdtype(equation.params["new_dtype"], jnp.floating) else [0]
    if name == "select_and_scatter_add":
        return [1]
    return range(len(equation.invars)) if name in _DECIDING else []


class _Noisy(Interpreter):
    """Adds rounding errors to what float32 cannot hold, and notes what each decision saw."""

    def __init__(self, rng):
        self.rng, self.seen = rng, []

    def apply(self, equation, operands):
        self.seen += (operands[i] for i in _deciding_operands(equation))
        name, results = equation.primitive.name, super().apply(equation, operands)
        if name not in _ROUNDING | _SUMMING or (y := np.asarray(results[0])).dtype != float:
            return results
        typical = np.sqrt(np.square(np.where(np.isfinite(y), y, 0)).mean())
        size = _SUMMING.get(name, 0) * typical + _ROUNDING.get(name, 0) * np.abs(y)
        return [np.where(y == y.astype(np.float32), y, y + size * self.rng.normal(size=y.shape))]


class _Replaying(Interpreter):
    def __init__(self, seen):
        self.seen = iter(seen)

    def apply(self, equation, operands):
        for i in _deciding_operands(equation):
            operands[i] = next(self.seen)
        return super().apply(equation, operands)


def with_ties_broken_at_random(rng, jaxpr, *arguments):
    """The float64 results, except that decisions within rounding of a tie may go the other way."""
    noisy = _Noisy(rng)
    noisy.run(jaxpr, *arguments)
    return _Replaying(noisy.seen).run(jaxpr, *arguments)
