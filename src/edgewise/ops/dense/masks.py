"""A graph as the additive mask that dense attention takes: −inf where there is no edge."""

import math
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from edgewise.graph import Graph, by_target, packing_of, remember
from edgewise.jit import kernel


def of_edges(
    graph: Graph, bias: Tensor | None, dtype: torch.dtype, *, compiled: bool
) -> Float[Tensor, "mask_heads pairs"]:
    """Each item's `[targets, sources]` matrix in turn, flattened.

    A cell holds log Σ exp(bias) over the edges of its pair, so a repeated edge weighs as much as
    its copies together. Without a bias the mask is kept with the graph. `compiled` fills it in one
    pass of a CPU kernel, which needs real tensors.
    """
    build = _by_kernel if compiled else _by_scatter
    if bias is None:
        return remember(graph, f"mask {dtype}", lambda: build(graph, None, dtype))
    bias = bias.detach().to(dtype).resolve_neg()
    return (build if type(bias) is Tensor else _by_scatter)(graph, bias, dtype)


def of_band(height: int, reach: int, dtype: torch.dtype) -> Float[Tensor, "1 cells"]:
    """`height` rows of `height + reach` cells, flattened. Row i keeps columns i to i + reach."""
    mask = torch.full((1, height * (height + reach)), -math.inf, dtype=dtype, device="cpu")
    mask.as_strided((height, reach + 1), (height + reach + 1, 1)).zero_()
    return mask


def _by_scatter(graph: Graph, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    packing = packing_of(graph)
    sizes = packing.source_sizes
    lengths, lowest = torch.stack([sizes, sizes.cumsum(0) - sizes]).repeat_interleave(
        packing.target_sizes, dim=1, output_size=packing.num_targets
    )
    source, target = graph.edge_index
    cell = (lengths.cumsum(0) - lengths - lowest)[target] + source
    terms = cell.new_zeros(1, graph.num_edges, dtype=dtype) if bias is None else bias.T
    zeros = terms.new_zeros(terms.shape[0], packing.num_pairs)
    highest = zeros.scatter_reduce(1, cell.expand_as(terms), terms, "amax", include_self=False)
    highest = highest.masked_fill(highest == -math.inf, 0)
    return zeros.index_add(1, cell, (terms - highest[:, cell]).exp()).log() + highest


def _by_kernel(graph: Graph, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    packing, rows = packing_of(graph), by_target(graph)
    shape = 1 if bias is None else bias.shape[1], packing.num_pairs
    mask = torch.full(shape, -math.inf, dtype=dtype, device="cpu")
    index = rows.offsets, rows.neighbours, rows.edges, rows.first
    bias = None if bias is None else bias.contiguous()
    tensors = mask, bias, packing.target_sizes, packing.source_sizes, *index
    kernel(_fill)(*(None if x is None else x.numpy() for x in tensors))
    return mask


def _fill(
    mask: Any,
    bias: Any,
    target_sizes: Any,
    source_sizes: Any,
    offsets: Any,
    neighbours: Any,
    edges: Any,
    first: Any,
) -> None:
    target = lowest = row_start = 0
    for item in range(len(target_sizes)):
        for _ in range(target_sizes[item]):
            start, stop = offsets[target], offsets[target + 1]
            for head in range(len(mask)):
                cells = mask[head]
                for position in range(start, stop):
                    source, edge = 0, position
                    if neighbours is not None:
                        source, edge = neighbours[position], edges[position]
                    if first is not None:
                        source = first[target] + position - start
                    cell = np.uint64(row_start + source - lowest)
                    term = 0.0 if bias is None else bias[np.uint64(edge), head]
                    before = cells[cell]
                    cells[cell] = term if before == -np.inf else np.logaddexp(before, term)
            target, row_start = target + 1, row_start + source_sizes[item]
        lowest += source_sizes[item]
