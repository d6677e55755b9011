"""Attention on the CPU: allocates the results and runs the kernels."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from edgewise.graph import Adjacency
from edgewise.ops.numba import attention_backward as kernels
from edgewise.ops.numba import attention_forward
from edgewise.ops.numba.attention_backward import Gradients
from edgewise.ops.numba.attention_edges import SAVED_ROWS, Dropout, Inputs, Layout, Score
from edgewise.ops.numba.launch import count_spans
from edgewise.ops.pages import fresh
from edgewise.ops.tables import dense_rows, widened

GROUP_HEADS = 8
"""At most this many heads go together: one AVX2 register of scores."""
GROUP_WIDTH = 128
"""And at most this many numbers a row, beyond which accumulators no longer fit in registers."""
SCORE_BUFFER_DEGREE = 64
"""Backward keeps ∂s between its passes unless that would make a complete graph's memory quadratic:
unless it has more than this many edges per node."""

_NO_DROPOUT = Dropout(0, 0, 0, 1.0)


@cache
def _group_size(heads: int, width: int) -> int:
    most = max(1, min(GROUP_HEADS, GROUP_WIDTH // max(width, 1)))
    return max(size for size in range(1, most + 1) if heads % size == 0)


def _prepare(tensors: Sequence[Tensor | None], factor: float, rate: float) -> tuple[Layout, Inputs]:
    query, key, value, bias = (dense_rows(widened(x)) for x in tensors[:4])
    edge_key, edge_value, weight, seed = tensors[4:]
    edge_key, edge_value, weight = dense_rows(edge_key), dense_rows(edge_value), widened(weight)
    _, heads, key_width = query.shape
    value_width = 0 if value is None else value.shape[2]
    layout = Layout(
        query.dtype,
        _group_size(heads, max(key_width, value_width)),
        key_width,
        value_width,
        query.dtype if edge_key is None else edge_key.dtype,
        query.dtype if edge_value is None else edge_value.dtype,
        weight is not None,
        value is None or not (bias is None and edge_key is None and edge_value is None),
    )
    drop = _NO_DROPOUT if seed is None else Dropout.of(seed, rate)
    score = Score(None, None if weight is None else weight.contiguous(), factor)
    return layout, Inputs(query, key, value, bias, edge_key, edge_value, score, drop)


def forward(
    tensors: Sequence[Tensor | None],
    by_target: Sequence[Tensor | None],
    num_edges: int,
    factor: float,
    rate: float,
) -> tuple[Tensor, Tensor]:
    layout, x = _prepare(tensors, factor, rate)
    rows, (targets, heads, _) = Adjacency._make(by_target), x.query.shape
    if x.value is None:
        result = weights = fresh(layout.dtype, num_edges, heads)
        out = None
    else:
        result = out = fresh(layout.dtype, targets, heads, layout.value_width)
        weights = None
    saved = x.query.new_empty(SAVED_ROWS * targets, heads)
    spans = count_spans(rows, num_edges, heads * (layout.key_width + layout.value_width))
    attention_forward.forward(layout, spans, heads // layout.heads, rows, x, out, weights, saved)
    return result, saved


def backward(
    grad: Tensor,
    result: Tensor,
    saved: Tensor,
    tensors: Sequence[Tensor | None],
    needed: Sequence[bool],
    by_target: Sequence[Tensor | None],
    by_source: Sequence[Tensor | None],
    num_edges: int,
    factor: float,
    rate: float,
) -> list[Tensor]:
    layout, x = _prepare(tensors, factor, rate)
    targets, sources = Adjacency._make(by_target), Adjacency._make(by_source)
    need_query, need_key, _, need_bias, need_edge_key, need_edge_value, need_weight, _ = needed
    new, (count, heads, _) = partial(fresh, layout.dtype), x.query.shape
    spans = count_spans(targets, num_edges, heads * (layout.key_width + layout.value_width))
    size = spans, heads // layout.heads
    grad, result, saved = dense_rows(grad), dense_rows(result), dense_rows(saved)

    few_edges = num_edges <= SCORE_BUFFER_DEGREE * (count + x.key.shape[0])
    buffered = x.value is None or need_bias or few_edges or targets.neighbours is not None
    grad_scores = new(num_edges, heads) if buffered else None
    if x.value is None:
        facts = None
        kernels.softmax_backward(layout, *size, targets, grad, result, grad_scores)
    else:
        facts = new(kernels.FACT_ROWS * count, heads)
        few_spans = count_spans(targets, 0, heads * layout.value_width // 4)
        kernels.gather_facts(layout, few_spans, size[1], count, grad, result, saved, facts)

    partial_sums: Any = new(2 * spans, heads, layout.key_width) if need_weight else None
    grads = Gradients(
        new(*x.key.shape),
        None if x.value is None else new(*x.value.shape),
        new(*x.edge_key.shape) if need_edge_key else None,
        new(*x.edge_value.shape) if need_edge_value else None,
        partial_sums,
    )
    if x.value is not None or need_key or need_edge_key or need_weight:
        options = None, x, grad, facts, grad_scores, x.value is None, grads
        kernels.backward(layout._replace(by_source=True), *size, sources, *options)
    if buffered:
        facts = None  # frees them before the last gradient is allocated
    grad_query = new(*x.query.shape) if need_query or need_weight else None
    if grad_query is not None:
        second_half = partial_sums[spans:] if need_weight else None
        only_query = Gradients(grad_query, None, None, None, second_half)
        kernels.backward(
            layout, *size, targets, None, x, grad, facts, grad_scores, buffered, only_query
        )

    # NumPy adds the spans' sums in order, whatever the thread count.
    grad_weight = torch.from_numpy(partial_sums.numpy().sum(0)) if need_weight else None
    found: Any = grad_query, *grads[:2], grad_scores, *grads[2:4], grad_weight, None
    return [gradient for gradient, need in zip(found, needed, strict=True) if need]
