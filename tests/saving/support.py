import jax
import numpy as np

import jaxops


def spec(shape, dtype=np.float32, **options):
    return jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape, **options), dtype)


def reloaded(path, f, *arguments, **options):
    jaxops.save(path, jaxops.freeze(f, **options), *arguments)
    return jaxops.load(path)
