"""`python -m tests.transforms.stored`, on the oldest JAX, stores the functions not yet stored."""

from pathlib import Path

import jax
import numpy as np

import jaxops
from tests.transforms.stored import (
    attention,
    forms,
    function,
    mixed_precision,
    products_and_rows,
    ranks,
    sequences,
    whole_model,
)


def store(name, make, inputs):
    path = Path(__file__).parent / f"{name}.npz"
    if path.exists():
        return
    export = jax.export.export(make("bare"), disabled_checks=jaxops.export_checks())
    serialised = np.frombuffer(export(*inputs).serialize(), np.uint8)
    with jax.enable_x64():
        expected = jax.device_get(make("plain")(*(a.astype("d") for a in inputs)))
    np.savez_compressed(
        path,
        function=serialised,
        inputs=np.concatenate(inputs, axis=None),
        expected=np.concatenate([a.astype(np.float32) for a in expected], axis=None),
    )


jax.config.update("jax_traceback_in_locations_limit", 0)  # no paths in the file
store("0.1.0", function.every_direction, function.example_inputs())
store("whole_model", whole_model.every_layer, whole_model.example_inputs())
store("ragged_ranks", ranks.every_rank, ranks.example_inputs())
store("products_and_rows", products_and_rows.attention, products_and_rows.example_inputs())
store("attention", attention.every_call, attention.example_inputs())
store("sequences", sequences.attention, sequences.example_inputs())
store("mixed_precision", mixed_precision.layer, mixed_precision.example_inputs())
store("attributes_2", forms.every_form, forms.example_inputs())
