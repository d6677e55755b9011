"""Distances between all the nodes of each item, and the attention bias learned from them."""

import numpy as np
import torch
from jaxtyping import Float, Int, Int32
from torch import Tensor, nn

from edgewise.graph import Graph, checks
from edgewise.nn.structural import arrays

MAX_PAIRS = 2**28
"""A gigabyte of distances: one item of 16,384 nodes."""
MAX_SEARCH = 5 * 10**10
"""Nodes times edges, summed over items."""


def shortest_paths(graph: Graph) -> Int32[Tensor, " pairs"]:
    """For each edge of `graph.completed()`, the fewest hops from its source to its target.

    Paths follow the edges' direction. A node is 0 hops from itself, and −1 means no path.

    >>> shortest_paths(Graph.from_edges(torch.tensor([[0, 1], [1, 2]]), 3)).view(3, 3).tolist()
    [[0, -1, -1], [1, 0, -1], [2, 1, 0]]
    """
    from edgewise.nn.structural import traversals

    bounds = arrays.item_bounds(graph)
    sizes = np.diff(bounds)
    pairs = int(sizes @ sizes)
    advice = "use smaller batches, or an encoding with one row per node"
    if pairs > MAX_PAIRS:
        raise ValueError(
            f"shortest_paths gives at most {MAX_PAIRS:,} distances, but this graph has "
            f"{pairs:,} pairs of nodes; {advice}"
        )
    offsets, sources, _ = arrays.edge_rows(graph, None, incoming=True)
    if (search := int(sizes @ np.diff(offsets[bounds]))) > MAX_SEARCH:
        raise ValueError(
            f"shortest_paths takes nodes × edges up to {MAX_SEARCH:,}, got {search:,}; {advice}"
        )
    distances = np.full(pairs, -1, np.int32)
    traversals.hops(offsets, sources, bounds, distances)
    return arrays.result(distances, graph, torch.int32)


class ShortestPathBias(nn.Module):
    """One trained number per head and distance, for attention's `bias` (Graphormer, Ying 2021).

    Distances past `max_distance` share its number. Pairs with no path have one of their own.

    >>> graph = Graph.from_edges(torch.tensor([[0, 1], [1, 2]]), 3)
    >>> ShortestPathBias(heads=2)(shortest_paths(graph)).shape
    torch.Size([9, 2])
    """

    def __init__(self, heads: int, max_distance: int = 16) -> None:
        super().__init__()
        heads = checks.whole_number(heads, "heads", least=1)
        self.max_distance = checks.whole_number(max_distance, "max_distance", least=1)
        self.weight = nn.Parameter(0.02 * torch.randn(self.max_distance + 2, heads))
        """Row 0 is for no path, and row d + 1 for distance d."""

    def forward(self, distances: Int[Tensor, " pairs"]) -> Float[Tensor, "pairs heads"]:
        if not isinstance(distances, Tensor) or distances.is_floating_point():
            got = distances.dtype if isinstance(distances, Tensor) else type(distances).__name__
            raise TypeError(f"distances must be the integers from shortest_paths(graph), got {got}")
        if distances.dim() != 1:
            raise ValueError(f"distances must be [pairs], got {list(distances.shape)}")
        # With heads first, the gradient is a scatter along rows, not one small addition per pair.
        rows = distances.long().clamp(-1, self.max_distance) + 1
        return self.weight.T.gather(1, rows.expand(self.weight.shape[1], -1)).T.contiguous()
