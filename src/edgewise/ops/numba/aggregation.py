"""Aggregation on the CPU: allocates the results and runs the kernels."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from edgewise.graph import Adjacency
from edgewise.ops.numba import aggregation_kernels as kernels
from edgewise.ops.numba.aggregation_kernels import Layout, Messages
from edgewise.ops.numba.launch import count_spans
from edgewise.ops.pages import fresh
from edgewise.ops.tables import column_blocks, computing_type, dense_rows, widened


def _blocks(
    tensors: Sequence[Any], reduce: str, per_edge: bool, *tables: Any
) -> Iterator[tuple[Layout, int, Messages, Sequence[Any]]]:
    x, weight, term = tensors
    options = per_edge, None, reduce == "mean", -1.0 if reduce == "min" else 1.0
    weight = None if weight is None else widened(weight).contiguous()
    for width, count, parts in column_blocks(x, dense_rows(term), *tables):
        layout = Layout(computing_type(x), width, x.dtype, reduce in ("max", "min"))
        yield layout, count, Messages(parts[0], weight, parts[1], *options), parts[2:]


def forward(
    tensors: Sequence[Any],
    by_target: Sequence[Tensor | None],
    num_edges: int,
    reduce: str,
    per_edge: bool,
) -> Tensor:
    rows, x = Adjacency._make(by_target), dense_rows(tensors[0])
    out = fresh(computing_type(x), rows.offsets.shape[0] - 1, x.shape[1])
    spans = count_spans(rows, num_edges, x.shape[1] // 2)
    for layout, count, messages, tables in _blocks((x, *tensors[1:]), reduce, per_edge, out):
        kernels.forward(layout, spans, count, rows, messages, *tables)
    return out


def backward(
    grad: Tensor,
    out: Tensor | None,
    tensors: Sequence[Any],
    needed: Sequence[bool],
    by_target: Sequence[Tensor | None],
    by_source: Sequence[Tensor | None],
    num_edges: int,
    reduce: str,
    per_edge: bool,
) -> list[Tensor]:
    targets, sources = Adjacency._make(by_target), Adjacency._make(by_source)
    x, weight, term = tensors
    if needed[1] or term is not None or out is not None:  # otherwise x is only a shape
        x = dense_rows(x)
    grad, out, grad_x = dense_rows(grad), dense_rows(out), fresh(grad.dtype, *x.shape)
    grad_weight = grad.new_zeros(num_edges) if needed[1] else None
    grad_term = fresh(grad.dtype, *term.shape) if needed[2] else None
    shares = grad_x if per_edge else grad if reduce == "sum" else fresh(grad.dtype, *grad.shape)
    spans = count_spans(targets, num_edges, x.shape[1] // 2)
    tables = grad, out, shares, grad_x, grad_term
    for layout, count, messages, parts in _blocks((x, weight, term), reduce, per_edge, *tables):
        if shares is not grad:
            kernels.share_out(layout, spans, count, targets, messages, *parts[:3])
        if not per_edge:
            kernels.collect_shares(layout, spans, count, sources, messages, *parts[1:], grad_weight)
    found: Any = grad_x, grad_weight, grad_term
    return [gradient for gradient, need in zip(found, needed, strict=True) if need]
