"""Aggregation on a GPU: allocates the results and runs the kernels."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from edgewise.ops.tables import column_blocks, computing_type, dense_rows
from edgewise.ops.triton import aggregation_kernels as kernels
from edgewise.ops.triton.aggregation_kernels import Messages
from edgewise.ops.triton.launch import Index, LaunchPlan, allocate_like, to_table

_SIGNS = {"sum": 0, "mean": 0, "max": 1, "min": -1}


def _reduce(
    tensors: Sequence[Any],
    by_target: Index,
    num_edges: int,
    reduce: str,
    per_edge: bool,
    extremes: Tensor | None = None,
) -> Tensor:
    """Reduce the messages or, given `extremes`, count those that equal them."""
    (x, weight, term), sign = tensors, _SIGNS[reduce]
    # Backward finds ties by comparing with the extremes, so those are not rounded.
    dtype = computing_type(x) if sign or extremes is not None else x.dtype
    out = x.new_empty((by_target[0].shape[0] - 1, x.shape[1]), dtype=dtype)
    weight = None if weight is None else weight.contiguous()
    for width, block_count, blocks in column_blocks(out, x, term, extremes):
        plan = LaunchPlan(by_target, num_edges, block_count, width, x)
        out_table, x_table, term_table, extremes_table = map(to_table, blocks)
        outputs = out_table, plan.allocate_partials(blocks[0])
        inputs = Messages(x_table, weight, term_table), extremes_table
        options = reduce == "mean", sign, per_edge, width
        plan.run(kernels.reduce_messages, *inputs, *outputs, *options)
        plan.merge(kernels.merge_reductions, *outputs, sign, width)
    return out


def forward(
    tensors: Sequence[Any], by_target: Index, num_edges: int, reduce: str, per_edge: bool
) -> Tensor:
    return _reduce(tensors, by_target, num_edges, reduce, per_edge)


def backward(
    grad: Tensor,
    out: Tensor | None,
    tensors: Sequence[Any],
    needed: Sequence[bool],
    by_target: Index,
    by_source: Index,
    num_edges: int,
    reduce: str,
    per_edge: bool,
) -> list[Tensor]:
    x, weight, term = tensors
    if out is not None:
        grad = grad / _reduce(tensors, by_target, num_edges, "sum", per_edge, out).clamp_(min=1)
    grad_x = allocate_like(x) if needed[0] else None
    grad_weight = x.new_zeros(num_edges, dtype=computing_type(x)) if needed[1] else None
    grad_term = allocate_like(term) if needed[2] else None
    is_linear = not needed[1] and term is None and out is None  # then x is only a shape
    weights = None if weight is None else weight.contiguous()
    offsets = by_target[0] if reduce == "mean" else None
    tables = dense_rows(grad), out, None if is_linear else x, term, grad_x, grad_term
    for width, block_count, blocks in column_blocks(*tables):
        plan = LaunchPlan(by_target if per_edge else by_source, num_edges, block_count, width, x)
        grad_table, out_table, x_table, term_table, *grad_tables = map(to_table, blocks)
        weight_sums = plan.allocate(num_edges, block_count) if needed[1] else None
        grads = Messages(grad_tables[0], to_table(weight_sums), grad_tables[1])
        partials = None if per_edge else plan.allocate_partials(blocks[4])
        inputs = Messages(x_table, weights, term_table), grad_table, out_table, offsets
        plan.run(kernels.distribute_gradient, *inputs, grads, partials, per_edge, width)
        if partials is not None:
            plan.merge(kernels.merge_reductions, grads.x, partials, 0, width)
        if grad_weight is not None and weight_sums is not None:
            grad_weight += weight_sums.sum(1)
    if grad_weight is not None:
        grad_weight = grad_weight.to(weight.dtype)
    return [gradient for gradient in (grad_x, grad_weight, grad_term) if gradient is not None]
