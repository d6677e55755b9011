"""Attention on a GPU: allocates the results and runs the kernels."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from edgewise.ops import dropout
from edgewise.ops.triton import attention_backward, attention_forward
from edgewise.ops.triton.attention_backward import (
    EdgeGradients,
    SourceGradients,
    TargetResults,
    TargetSums,
)
from edgewise.ops.triton.attention_edges import BACKWARD_FIELDS, FORWARD_FIELDS, Inputs
from edgewise.ops.triton.attention_forward import Results
from edgewise.ops.triton.launch import Index, LaunchPlan, allocate_like, to_table


def _to_tables(x: Inputs) -> Inputs:
    score_weight = None if x.score_weight is None else (x.score_weight.contiguous(),)
    return Inputs._make((*map(to_table, x[:6]), score_weight, x.seed))


def _get_widths(x: Inputs) -> tuple[int, int]:
    return x.query.shape[2], 0 if x.value is None else x.value.shape[2]


def _plan_launch(x: Inputs, index: Index, edge_count: int) -> LaunchPlan:
    return LaunchPlan(index, edge_count, x.query.shape[1], max(_get_widths(x)), x.query)


def forward(
    tensors: Sequence[Any], by_target: Index, num_edges: int, factor: float, rate: float
) -> tuple[Tensor, Tensor]:
    x = Inputs._make(tensors)
    plan, tables = _plan_launch(x, by_target, num_edges), _to_tables(x)
    (target_count, head_count, _), (key_width, value_width) = x.query.shape, _get_widths(x)
    out = None if x.value is None else x.value.new_empty((target_count, head_count, value_width))
    saved = plan.allocate(FORWARD_FIELDS.value * target_count, head_count)
    results, partials = Results(to_table(out), saved), Results(None, None)
    if plan.chunk_count:
        statistics = plan.allocate(plan.chunk_count, head_count, FORWARD_FIELDS.value)
        partials = Results(plan.allocate_partials(out), statistics)
    options = factor, dropout.threshold(rate), dropout.gain(rate)
    plan.run(attention_forward.attend, tables, *options, results, partials, key_width, value_width)
    plan.merge(attention_forward.merge_attention, results, partials, value_width)
    if out is None:
        out = x.query.new_empty((num_edges, head_count))
        plan.run(attention_forward.write_weights, tables, factor, saved, to_table(out), key_width)
    return out, saved


def backward(
    grad: Tensor,
    result: Tensor | None,
    saved: Tensor,
    tensors: Sequence[Any],
    needed: Sequence[bool],
    by_target: Index,
    by_source: Index,
    num_edges: int,
    factor: float,
    rate: float,
) -> list[Tensor]:
    x = Inputs._make(tensors)
    grads = Inputs._make(
        [
            allocate_like(like) if is_needed else None
            for like, is_needed in zip(x, (*needed[:6], False, False), strict=True)
        ]
    )
    tables, widths, saved = _to_tables(x), _get_widths(x), saved.contiguous()
    common = tables, factor, dropout.threshold(rate), dropout.gain(rate), to_table(grad)

    plan = _plan_launch(x, by_target, num_edges)
    statistics = plan.allocate(*x.query.shape[:2], BACKWARD_FIELDS.value)
    results, sums = TargetResults(to_table(grads.query), statistics), TargetSums(None, None, None)
    if plan.chunk_count:
        delta = to_table(plan.allocate(plan.chunk_count, x.query.shape[1]))
        sums = TargetSums(delta, *map(plan.allocate_partials, (grads.query, grads.query)))
    plan.run(attention_backward.backward_by_target, *common, saved, results, sums, *widths)
    plan.merge(attention_backward.merge_by_target, tables, saved, results, sums, widths[0])
    del sums

    plan = _plan_launch(x, by_source, num_edges)
    source_grads = SourceGradients(to_table(grads.key), to_table(grads.value))
    partials = SourceGradients._make(map(plan.allocate_partials, (grads.key, grads.value)))
    edge_grads = EdgeGradients._make(map(to_table, (grads.bias, grads.edge_key, grads.edge_value)))
    weight_sums = plan.allocate(plan.program_count, *x.score_weight.shape) if needed[6] else None
    outputs = source_grads, partials, edge_grads, to_table(weight_sums)
    plan.run(attention_backward.backward_by_source, *common, statistics, *outputs, *widths)
    plan.merge(attention_backward.merge_by_source, source_grads, partials, *widths)
    if weight_sums is not None:
        grads = grads._replace(score_weight=weight_sums.sum(0).to(x.score_weight.dtype))
    return [gradient for gradient in grads if gradient is not None]
