"""IMPALA's deep network, in Haiku."""

from typing import Any

import haiku as hk
import jax

from benchmarks.cases import StockModel
from benchmarks.stock import batch_of
from benchmarks.stock.network import Network, add_noise, zero_kernels


def network(case: StockModel) -> Network:
    def forward(x: jax.Array) -> jax.Array:
        for width in (16, 32, 32):
            x = hk.max_pool(hk.Conv2D(width, 3)(x), (1, 3, 3, 1), (1, 2, 2, 1), "SAME")
            for _ in range(1 if case.shallow else 2):
                y = hk.Conv2D(width, 3)(jax.nn.relu(x))
                x += hk.Conv2D(width, 3)(jax.nn.relu(y))
        x = hk.Linear(256)(hk.Flatten()(jax.nn.relu(x)))
        return hk.Linear(15)(jax.nn.relu(x))

    impala: Any = hk.without_apply_rng(hk.transform_with_state(forward))
    initialise = jax.jit(lambda x: zero_kernels(impala.init(jax.random.key(0), x)))
    parameters, state = initialise(*batch_of(case, channels_first=False).inputs)

    def apply(*arrays: Any) -> Any:
        parameters, state, x = jax.tree.map(lambda array: array.astype(case.dtype), arrays)
        return impala.apply(parameters, state, x)

    return Network(apply, add_noise(parameters), state)
