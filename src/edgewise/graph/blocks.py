"""Some of the edges into some of a large graph's nodes: what one layer of a batch reads."""

from dataclasses import dataclass

import torch
from jaxtyping import Float, Int32, Int64
from torch import Tensor

from edgewise.graph.adjacency import Adjacency
from edgewise.graph.modes import lasting
from edgewise.graph.packing import Packing
from edgewise.graph.sorting import EdgeList, from_ends
from edgewise.graph.structure import Graph, in_degree


@dataclass(frozen=True, eq=False, repr=False)
class Block(Graph):
    """A bipartite `Graph` cut from a larger one. Its targets are also its first sources.

    A layer runs on it as `layer(x[:block.num_targets], block, source=x)`, where `x` has a row for
    each of `nodes`.
    """

    nodes: Int64[Tensor, " sources"]
    """Which node of the whole graph each source is."""
    edges: Int64[Tensor, " edges"]
    """Which edge of the whole graph each edge is."""
    edge_features: Tensor | None
    degrees: Int64[Tensor, " sources"]
    """How many edges enter each source in the whole graph."""
    loops: Int64[Tensor, " sources"] | None
    """How many of those are self-loops. None if the whole graph has none."""
    sampled: bool
    """Whether any edge into a target was left out."""

    def to(self, device: torch.device | str) -> "Block":
        graph = super().to(device)
        if graph is self:
            return self
        with lasting():
            return Block(
                graph._packing,
                graph._edges,
                self.num_edges,
                self.nodes.to(device),
                self.edges.to(device),
                None if self.edge_features is None else self.edge_features.to(device),
                self.degrees.to(device),
                None if self.loops is None else self.loops.to(device),
                self.sampled,
            )

    def neighbour_counts(self) -> Int64[Tensor, " sources"]:
        """How many edges enter each source from other nodes in the whole graph."""
        return self.degrees if self.loops is None else self.degrees - self.loops


def grouped_edges(
    offsets: Int64[Tensor, " targets+1"],
    ends: Int32[Tensor, "2 edges"],
    num_sources: int,
    num_loops: int,
) -> tuple[Packing, EdgeList, int]:
    """The fields of a graph whose edges are in range and in order of target. Nothing is checked."""
    sources, targets = ends
    by_target = Adjacency(
        offsets, sources, torch.arange(len(sources), dtype=torch.int32, device="cpu")
    )
    edges = EdgeList(ends, by_target, from_ends(sources, targets, num_sources), num_loops)
    return Packing.uniform(1, len(offsets) - 1, num_sources, "cpu"), edges, len(sources)


def edges_stood_for(graph: Graph, *, loops: bool = True) -> Float[Tensor, " targets"] | None:
    """How many of a target's edges each sampled one stands for. None if no edge was left out.

    Without `loops`, only edges between different nodes count.
    """
    if not (isinstance(graph, Block) and graph.sampled):
        return None
    whole = graph.degrees if loops else graph.neighbour_counts()
    taken = in_degree(graph if loops else graph.without_self_loops())
    return whole[: graph.num_targets].clamp(min=1) / taken.clamp(min=1)


def as_whole_sum(summed: Tensor, graph: Graph) -> Tensor:
    """From sums over a sample of each target's edges, unbiased estimates of those over all."""
    factor = edges_stood_for(graph)
    if factor is None:
        return summed
    return (summed * factor.view(-1, *[1] * (summed.dim() - 1))).to(summed.dtype)
