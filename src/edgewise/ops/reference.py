"""The operators in plain PyTorch: the specification, on any device and to any order of derivative.

Half types are widened, and results are float32 or float64.
"""

from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import leaky_relu

from edgewise.graph import Graph, in_degree
from edgewise.ops import dropout
from edgewise.ops.scores import Dot, Score
from edgewise.ops.tables import widened

Reduction = Literal["sum", "mean", "max", "min"]


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    graph: Graph,
    score: Score,
    bias: Tensor | None,
    edge_key: Tensor | None,
    edge_value: Tensor | None,
    rate: float,
    seed: Tensor | None,
) -> Tensor:
    source, target = graph.edge_index
    weights = attention_weights(query, key, graph, score, bias, edge_key)
    if seed is not None:
        weights = weights * dropout.factors(seed, rate, weights)
    values = _on_edges(value, source, edge_value, bias)
    messages = _unless_removed(weights[..., None] * values, bias)
    return _sum(messages, target, graph.num_targets)


def attention_weights(
    query: Tensor,
    key: Tensor,
    graph: Graph,
    score: Score,
    bias: Tensor | None,
    edge_key: Tensor | None,
) -> Tensor:
    source, target = graph.edge_index
    queries = _on_edges(query, target, None, bias)
    keys = _on_edges(key, source, edge_key, bias)
    if isinstance(score, Dot):
        scores = score.scale_for(key.shape[-1]) * (queries * keys).sum(-1)
    else:
        scores = (score.weight * leaky_relu(queries + keys, score.negative_slope)).sum(-1)
    if bias is not None:
        scores = torch.where(bias == -torch.inf, -torch.inf, scores + bias)
    return softmax(scores, graph)


def softmax(scores: Tensor, graph: Graph) -> Tensor:
    scores, target = widened(scores), graph.edge_index[1]
    removed = scores == -torch.inf
    highest = _extreme(scores, target, graph.num_targets, "amax").index_select(0, target)
    powers = (scores - highest).masked_fill(removed, -torch.inf).exp()
    totals = _sum(powers, target, graph.num_targets).index_select(0, target)
    return (powers / totals.masked_fill(removed, 1)).masked_fill(removed, 0)


def aggregate(x: Tensor, graph: Graph, reduce: Reduction, weight: Tensor | None) -> Tensor:
    messages = widened(x).index_select(0, graph.edge_index[0])
    return reduce_edges(messages if weight is None else weight[:, None] * messages, graph, reduce)


def aggregate_rectified(x: Tensor, graph: Graph, reduce: Reduction, edge_term: Tensor) -> Tensor:
    messages = widened(x).index_select(0, graph.edge_index[0]) + edge_term
    return reduce_edges(messages.relu(), graph, reduce)


def reduce_edges(messages: Tensor, graph: Graph, reduce: Reduction) -> Tensor:
    messages, target, count = widened(messages), graph.edge_index[1], graph.num_targets
    if reduce == "sum":
        return _sum(messages, target, count)
    if reduce == "mean":
        return _sum(messages, target, count) / in_degree(graph).clamp(min=1)[:, None]
    extreme = _extreme(messages, target, count, "a" + reduce)
    tied = (messages == extreme.index_select(0, target)) | messages.isnan()
    ties = _sum(tied.to(messages.dtype), target, count).clamp(min=1)
    # The value is the extreme exactly; the gradient is that of the mean of the tied messages.
    zeros = torch.where(tied & messages.isfinite(), messages - messages.detach(), 0)
    return extreme + _sum(zeros, target, count) / ties


def _on_edges(rows: Tensor, index: Tensor, extra: Tensor | None, bias: Tensor | None) -> Tensor:
    gathered = widened(rows).index_select(0, index)
    return _unless_removed(gathered if extra is None else gathered + extra, bias)


def _unless_removed(rows: Tensor, bias: Tensor | None) -> Tensor:
    """Zero the rows of removed edges, since a weight of zero would still let NaN through."""
    return rows if bias is None else rows.masked_fill((bias == -torch.inf)[..., None], 0)


def _sum(rows: Tensor, target: Tensor, count: int) -> Tensor:
    return rows.new_zeros(count, *rows.shape[1:]).index_add(0, target, rows)


def _extreme(rows: Tensor, target: Tensor, count: int, kind: str) -> Tensor:
    index = target[:, None].expand_as(rows)
    zeros = rows.new_zeros(count, rows.shape[1])
    return zeros.scatter_reduce(0, index, rows.detach(), kind, include_self=False)
