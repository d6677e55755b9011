"""Attention along edges in plain PyTorch, each in the fastest eager form we know.

These share no code with the operator, so that agreeing with it means something.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

MAX_STORED_SCORES = 2**22
"""Storing the scores can beat the fused kernel only while they are few."""


def dense_forms(
    query: Tensor, key: Tensor, value: Tensor, edge_index: Tensor
) -> list[Callable[[], Tensor]]:
    """Build the mask, or none if every pair is an edge, and return the ways to use it."""
    nodes, heads, _ = query.shape
    source, target = edge_index
    counts = query.new_zeros(nodes * nodes)
    counts.index_add_(0, target * nodes + source, counts.new_ones(1).expand(len(source)))
    counts = counts.view(nodes, nodes)
    storable = heads * nodes * nodes <= MAX_STORED_SCORES and bool(counts.any(1).all())
    mask = None if bool((counts == 1).all()) else counts.log_()
    forms = [_fused, _stored] if storable else [_fused]  # softmax gives NaN on an empty row
    return [partial(form, query, key, value, mask) for form in forms]


def _fused(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
    query, key, value = (x.transpose(0, 1)[None] for x in (query, key, value))
    return scaled_dot_product_attention(query, key, value, mask).squeeze(0).transpose(0, 1)


def _stored(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
    query, key = query.transpose(0, 1) * query.shape[2] ** -0.5, key.permute(1, 2, 0)
    scores = query.bmm(key) if mask is None else mask.baddbmm(query, key)
    return scores.softmax(2).bmm(value.transpose(0, 1)).transpose(0, 1)


def gather_and_scatter(query: Tensor, key: Tensor, value: Tensor, edge_index: Tensor) -> Tensor:
    """Scaling and normalising are done once for each node, not for each edge."""
    source, target = edge_index
    query = query * query.shape[2] ** -0.5
    scores = (query.index_select(0, target) * key.index_select(0, source)).sum(2)
    zeros, index = scores.new_zeros(query.shape[:2]), target[:, None].expand_as(scores)
    highest = zeros.scatter_reduce(0, index, scores.detach(), "amax", include_self=False)
    powers = (scores - highest.index_select(0, target)).exp()
    totals = zeros.scatter_add(0, index, powers).clamp(min=0.5)  # at least 1 if there is an edge
    messages = (powers[..., None] * value.index_select(0, source)).flatten(1)
    sums = torch.zeros_like(value).flatten(1)
    sums = sums.scatter_add_(0, target[:, None].expand_as(messages), messages)
    return sums.view_as(value) / totals[..., None]
