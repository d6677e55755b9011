"""Layer norm of one row, forward and backward. Each head of the row is normalised by itself."""

from typing import Any

from edgewise.ops.numba.formulas import add_product, dot, read, write, write_product, write_sum
from edgewise.ops.numba.lanes import Lanes, fma, sqrt
from edgewise.ops.numba.launch import inlined
from edgewise.ops.numba.rows import per_head, row_update
from edgewise.ops.numba.views import width_of


@per_head
def _inverse_root(variance: Lanes, epsilon: Lanes) -> Lanes:
    return 1.0 / sqrt(variance + epsilon)


@row_update
def write_affine(row: Lanes, standard: Lanes, weight: Lanes, bias: Lanes) -> Lanes:
    return fma(standard, weight, bias)


@row_update
def _project_out(grad: Lanes, standard: Lanes, mean: Lanes, along: Lanes, scale: Lanes) -> Lanes:
    return (grad - fma(standard, along, mean)) * scale


@inlined
def standardise(row: Any, scale: Any, epsilon: float) -> Any:
    """Give `row` mean 0 and variance 1, in place, and write the factor it took to `scale`."""
    share = 1.0 / width_of(row)
    write_sum(row, row, dot(row, 1.0) * -share)
    write(scale, _inverse_root(dot(row, row) * share, epsilon))
    return write_product(row, row, read(scale))


@inlined
def norm_backward(
    grad: Any, standard: Any, scale: Any, weight: Any, grad_weight: Any, grad_bias: Any
) -> Any:
    """Turn the gradient of the norm's result into that of its input, and add up its own two."""
    add_product(grad_weight, grad, standard)
    write_sum(grad_bias, grad_bias, grad)
    write_product(grad, grad, weight)
    share = 1.0 / width_of(grad)
    mean, along = dot(grad, 1.0) * share, dot(grad, standard) * share
    return _project_out(grad, standard, mean, along, read(scale))
