from pathlib import Path

import jax
import numpy as np

import jaxops
from tests.saving import stored


def store(name, f, *arguments):
    if not (path := Path(__file__).parent / f"{name}.jaxops").exists():
        jaxops.save(path, jaxops.freeze(f), *arguments)


def spec(shape):
    return jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), np.float32)


jax.config.update("jax_traceback_in_locations_limit", 0)  # no paths in the file
store("dense_1", stored.dense_model(), spec("b, h, w, 3"), "double")
batch = stored.packed(stored.images((2, 2), (2, 2), (2, 2)))
store("ragged_1", jaxops.ragged.vmap(stored.sample_model()), batch)
store("ops_1", stored.ops_model({}), spec("b, 8, 8, 3"))
