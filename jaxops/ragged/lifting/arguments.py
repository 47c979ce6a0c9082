"""Checks the arguments of `ragged.vmap`'s function, and converts them to a `Batch` and `Value`s."""

import math
from collections.abc import Sequence, Set
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._calling.ragged_batch import check_tensor
from jaxops._core import formulas, pixels
from jaxops._core.parameters import Bounds
from jaxops._jax.core import JaxprEqn
from jaxops.lod import LoDTensor, concrete, resize_rows
from jaxops.ragged.lifting import symbols
from jaxops.ragged.lifting.batch import Batch, Value, zero_unless
from jaxops.ragged.lifting.capacities import Capacities, Side
from jaxops.ragged.lifting.domain import Domain
from jaxops.ragged.lifting.guards import Region, Sides, all_hold
from jaxops.ragged.lifting.refusal import OP
from jaxops.ragged.lifting.symbols import Shape
from jaxops.ragged.lifting.tracing import SampleType, Trace

_SIDES = {1: ("length",), 2: ("height", "width"), 3: ("depth", "height", "width")}


class BatchArguments:
    """`leaves` are named LoDTensors and arrays with an entry for each sample. The first is `x`."""

    def __init__(
        self,
        leaves: Sequence[tuple[str, Any]],
        multiple_of: tuple[int, ...],
        min_size: tuple[int, ...],
    ) -> None:
        self.names, self.count = [name for name, _ in leaves], leaves[0][1].batch_size
        self.leaves = [self._checked(name, leaf) for name, leaf in leaves]
        self.tensors = {i: x for i, x in enumerate(self.leaves) if isinstance(x, LoDTensor)}
        self.symbols = {
            i: [f"{side}{i or ''}" for side in _SIDES[x.rank]] for i, x in self.tensors.items()
        }
        self._units = dict(zip(self.symbols[0], multiple_of, strict=True))
        self._min_size = dict(zip(self.symbols[0], min_size, strict=True))
        self._is_concrete = all(concrete(*x.sizes) for x in self.tensors.values())

    def _checked(self, name: str, leaf: Any) -> Any:
        if isinstance(leaf, LoDTensor):
            check_tensor(OP, name, leaf)
            count: int | None = leaf.batch_size
        else:
            is_array = isinstance(leaf, jax.Array | np.ndarray)
            count = len(leaf) if is_array and leaf.ndim else None
        if count != self.count:
            found = f"has {count} entries" if count is not None else f"is {leaf!r}"
            raise ValueError(
                f"{OP}: {name} {found}, but x has {self.count} samples. Give an entry for each "
                "sample, or an in_axes of None for what all samples share."
            )
        return leaf if isinstance(leaf, LoDTensor) else jnp.asarray(leaf)

    def of_one_sample(self) -> list[SampleType]:
        def formula(symbol: str) -> str:
            return f"{self._units[symbol]}*{symbol}" if symbol in self._units else symbol

        return [
            SampleType((*map(formula, self.symbols[i]), *x.channel_shape), jax.typeof(x.data))
            if i in self.tensors
            else SampleType(x.shape[1:], jax.typeof(x))
            for i, x in enumerate(self.leaves)
        ]

    def domain(self) -> Domain:
        least, most, areas, lengths = {}, {}, [], {}
        for i, x in self.tensors.items():
            units = [self._units.get(name, 1) for name in self.symbols[i]]
            areas.append((self.symbols[i], x.capacity // math.prod(units)))
            for axis, (name, unit) in enumerate(zip(self.symbols[i], units, strict=True)):
                least[name] = -(-self._min_size.get(name, 1) // unit)
                most[name] = Side(i, Bounds(x.capacity, x.max_size, x.rank), axis, unit, 1).most
                lengths[name] = x.sizes[axis], unit
        if not self._is_concrete:
            return Domain(least, most, areas, None)
        sides = {name: (np.asarray(n) // unit).tolist() for name, (n, unit) in lengths.items()}
        samples = {i: {name: n[i] for name, n in sides.items()} for i in range(self.count)}
        return Domain(least, most, areas, {i: s for i, s in samples.items() if all(s.values())})

    def _capacities(self, trace: Trace, plain_divisions: Set[JaxprEqn]) -> Capacities:
        sides, bounds = {}, dict[Shape, Bounds]()
        for i, x in self.tensors.items():
            own = Bounds(x.capacity, x.max_size, x.rank)
            bounds.setdefault(trace.shapes[i][: x.rank], own)
            for axis, symbol in enumerate(self.symbols[i]):
                if symbol in trace.least:
                    sides[symbol] = Side(
                        i, own, axis, self._units.get(symbol, 1), trace.least[symbol]
                    )
        domain = self.domain().narrowed(trace.least)
        return Capacities(
            self.count,
            domain,
            sides,
            trace.function.axis_name,
            bounds,
            plain_divisions,
            trace.takes_detours,
        )

    def _raise_if(self, broken: np.ndarray, i: int, problem: str) -> None:
        for sample in np.flatnonzero(broken)[:1]:
            size = tuple(int(sizes[sample]) for sizes in map(np.asarray, self.tensors[i].sizes))
            raise ValueError(
                f"{OP}: sample {sample} of {self.names[i]} has size {size}, {problem}."
            )

    def _problems(
        self, capacities: Capacities, trace: Trace, sizes: dict[int, Any], sides: Sides, xp: Any
    ) -> Any:
        """Yields, for each rule on sizes, a mask of the samples that break it, and whom to blame.

        That is the argument's index, and the end of the error message.
        """
        for name, side in capacities.sides.items():
            length, least = sizes[side.argument][side.axis], side.least * side.unit
            problem = f"which multiple_of={side.unit} does not divide; crop or pad it"
            yield length % side.unit != 0, side.argument, problem
            promised = self._min_size.get(name, 1)
            yield length < promised, side.argument, f"which is under min_size={promised}; pad it"
            problem = (
                f"but f needs at least {least} along axis {side.axis}, or one of its layers "
                "would come out empty; pad it"
            )
            yield length < least, side.argument, problem
        for size in trace.windowed:
            yield formulas.evaluate(size, sides, xp) < 1, 0, "for which a layer comes out empty"
        for i, x in self.tensors.items():
            problem = f"but f needs {trace.shapes[i][: x.rank]} in terms of x's sides; resize it"
            for length, size in zip(sizes[i], trace.shapes[i], strict=False):
                yield length != formulas.evaluate(size, sides, xp), i, problem

    def lay_out(
        self, trace: Trace, excluded: Sequence[Region], plain_divisions: Set[JaxprEqn]
    ) -> tuple[Batch, list[Value], Any]:
        """The batch, its values, and whether its sizes are valid. Concrete ones raise if not."""
        capacities, known = self._capacities(trace, plain_divisions), self._is_concrete
        xp: Any = np if known else jnp
        sizes = {i: [xp.asarray(size) for size in x.sizes] for i, x in self.tensors.items()}
        present = xp.stack([(xp.stack(size) != 0).all(0) for size in sizes.values()]).any(0)
        sides = {name: sizes[s.argument][s.axis] // s.unit for name, s in capacities.sides.items()}
        valid: Any = True
        for broken, i, problem in self._problems(capacities, trace, sizes, sides, xp):
            if known:
                self._raise_if(broken & present, i, problem)
            else:
                valid &= ~(broken & present).any()
        if not known:
            for x in self.tensors.values():
                valid &= pixels.sizes_fit(x.sizes, x.capacity, x.max_size)
            for region in excluded:
                valid &= ~(all_hold(region, sides, jnp) & present).any()
        batch = Batch(capacities, {}, jnp.asarray(present & valid))
        for name, side in capacities.sides.items():
            lengths = batch.value(jnp.asarray(sizes[side.argument][side.axis]), ()).data
            batch.sides[name] = jnp.maximum(lengths // side.unit, side.least)
        values = [self._value(batch, x, s) for x, s in zip(self.leaves, trace.shapes, strict=False)]
        return batch, values, valid

    @staticmethod
    def _value(batch: Batch, leaf: Any, shape: Shape) -> Value:
        if not isinstance(leaf, LoDTensor):
            return batch.value(leaf, shape)
        grid = batch.grid(shape)
        data = zero_unless(grid.real, resize_rows(leaf.data, grid.bounds.capacity))
        return Value(data.reshape(len(data), *symbols.pixel_shape(shape)), shape)
