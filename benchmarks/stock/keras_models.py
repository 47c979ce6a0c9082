"""EfficientNet-B0 from Keras 3's applications, on the JAX backend."""

import functools
import os
from typing import Any

import numpy as np

from benchmarks.cases import StockModel
from benchmarks.stock.network import Network, add_noise


def network(case: StockModel) -> Network:
    os.environ["KERAS_BACKEND"] = "jax"  # which Keras reads as it is imported
    import keras

    class Zeros(keras.Initializer):
        """Stands in for the kernels' initialiser, which compiles for half a minute in all."""

        def __init__(self, **_: Any) -> None: ...

        def __call__(self, shape: tuple[int, ...], dtype: str) -> np.ndarray:
            return np.zeros(shape, dtype)

    keras.utils.set_random_seed(0)
    keras.config.set_dtype_policy(case.dtype if case.dtype == "float32" else f"mixed_{case.dtype}")
    with keras.utils.custom_object_scope({"VarianceScaling": Zeros}):
        model = keras.applications.EfficientNetB0(
            weights=None, input_shape=case.sample, classifier_activation=None
        )
        if case.shallow:
            features = keras.layers.GlobalAveragePooling2D()(model.get_layer("block2b_add").output)
            model = keras.Model(model.input, keras.layers.Dense(1000)(features))
    keras.config.set_dtype_policy("float32")
    return Network(
        functools.partial(model.stateless_call, training=True),
        add_noise([variable.value for variable in model.trainable_variables]),
        [variable.value for variable in model.non_trainable_variables],
    )
