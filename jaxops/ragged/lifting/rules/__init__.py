"""How each primitive runs on a ragged batch. Importing this package registers them all."""

from jaxops.ragged.lifting.rules import (  # noqa: F401
    control,
    indexing,
    moves,
    on_padding,
    own_ops,
    per_sample,
    pixelwise,
    products,
    reductions,
    resizing,
    scattering,
    windows,
)
