"""im2col for a batch of differently sized images: the matrix with a row for each window."""

import functools

from jaxops._calling import ragged_batch
from jaxops._calling.running import Run, operation
from jaxops._core import checks
from jaxops._core.checks import Implementation, PerAxis
from jaxops._core.window import Padding, make_window
from jaxops._framework.factory import call
from jaxops.lod import LoDTensor
from jaxops.primitives.var_im2col import var_im2col_p

_body = functools.partial(call, var_im2col_p)


@operation
def var_im2col(
    run: Run,
    x: LoDTensor,
    kernel_size: PerAxis,
    *,
    strides: PerAxis = 1,
    padding: Padding = "SAME",
    dilation: PerAxis = 1,
    capacity: int | None = None,
    implementation: Implementation = None,
) -> LoDTensor:
    """Each output pixel's window as its channels, `(C, *window)` flattened: Paddle's `Col`.

    The arguments are `conv`'s.
    """
    op = "var_im2col"
    ragged_batch.check_tensor(op, "x", x)
    taps = checks.per_axis(op, "kernel_size", kernel_size, x.rank)
    window = make_window(op, taps, strides, dilation, padding)
    geometry = ragged_batch.make_geometry(op, x, window, capacity)
    sizes = ragged_batch.output_sizes(op, x, geometry)
    columns = run(
        op,
        _body,
        *checks.promote(op, x=x.data),
        *x.sizes,
        geometry=geometry,
        implementation=checks.implementation(op, implementation),
    )
    return ragged_batch.output(columns, sizes, geometry)
