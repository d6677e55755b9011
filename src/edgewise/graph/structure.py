"""The graph: who attends to whom. Messages flow from sources to targets."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import torch
from jaxtyping import Int, Int64
from torch import Tensor

from edgewise.graph import adjacency, checks, convert
from edgewise.graph.adjacency import Adjacency
from edgewise.graph.modes import lasting
from edgewise.graph.packing import Band, Packing
from edgewise.graph.sorting import EdgeList, edge_list
from edgewise.torch_compat import are_transforms_active, is_exporting, is_traced

Sizes = int | Sequence[int] | Tensor


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """An immutable, picklable graph, made by `from_edges`, `complete`, `batch` or a converter.

    Every per-edge tensor, in or out of an operator, is in the order of `edge_index`. A graph holds
    up to 2³¹ − 1 nodes, and as many listed edges.

    >>> path = Graph.from_edges(torch.tensor([[0, 1], [1, 2]]), 3)
    >>> Graph.batch([path, path]).edge_index.tolist()
    [[0, 1, 3, 4], [1, 2, 4, 5]]
    """

    _packing: Packing
    _edges: EdgeList | Band
    num_edges: int
    _derived: dict[str, Any] = field(default_factory=dict, init=False)

    @staticmethod
    def from_edges(
        edge_index: Int[Tensor, "2 edges"],
        num_nodes: int | tuple[int, int],
        *,
        sizes: Sizes | None = None,
    ) -> "Graph":
        """Copy an edge list, sources in row 0. No edge is added, merged or mirrored.

        `num_nodes` is a count, or `(sources, targets)` for a bipartite graph. `sizes` gives the
        node count of each item of a packed batch; no edge may cross items.
        """
        sources, targets = checks.node_counts(num_nodes)
        with lasting():
            ends = checks.edge_ends(edge_index)
            if sizes is None:
                return _listed(ends, Packing.uniform(1, targets, sources, ends.device))
            counts = checks.size_list(sizes, "sizes")
            if not sum(counts) == sources == targets:
                raise ValueError(
                    f"sizes add up to {sum(counts)}, but num_nodes is {num_nodes}"
                    + ("" if sources == targets else "; pack bipartite graphs with Graph.batch")
                )
            graph = _listed(ends, Packing.of(counts, counts, ends.device))
            checks.edges_stay_in_items(_ends(graph), graph._packing)
            return graph

    @staticmethod
    def complete(
        sizes: Sizes,
        *,
        source_sizes: Sizes | None = None,
        causal: bool = False,
        window: int | None = None,
    ) -> "Graph":
        """Join every target to every source of its item, storing no edges.

        `source_sizes` makes it cross-attention. In an item of T targets and S sources, target i
        sits at position p = i + S − T; `causal` keeps sources j ≤ p, and `window` keeps
        |p − j| < window. The graph is on the device of `sizes`, if that is a tensor.
        """
        targets = checks.size_list(sizes, "sizes")
        sources = (
            targets if source_sizes is None else checks.size_list(source_sizes, "source_sizes")
        )
        if len(sources) != len(targets):
            raise ValueError(f"sizes has {len(targets)} items, but source_sizes has {len(sources)}")
        if window is not None:
            window = checks.whole_number(window, "window", least=1)
        device = sizes.device if isinstance(sizes, Tensor) else torch.get_default_device()
        with lasting():
            return banded(Packing.of(targets, sources, device), Band.of(causal, window))

    @staticmethod
    def batch(graphs: Iterable["Graph"]) -> "Graph":
        """Pack graphs side by side. Nodes, edges and items keep their order."""
        graphs = list(graphs)
        if not graphs:
            raise ValueError("Graph.batch needs at least one graph")
        for graph in graphs:
            if not isinstance(graph, Graph):
                raise TypeError(f"Graph.batch takes Graphs, got {type(graph).__name__}")
            if graph.device != graphs[0].device:
                raise ValueError(f"graphs are on both {graphs[0].device} and {graph.device}")
        with lasting():
            return _pack(graphs)

    @staticmethod
    def from_pyg(data: Any) -> "Graph":
        """Convert PyG's `Data`, a `Batch`, or a list of `Data`, whose graphs become the items.

        Nodes and edges keep their order, so `x`, `edge_attr` and `edge_weight` line up.
        """
        edge_index, num_nodes, sizes = convert.from_pyg(data)
        return Graph.from_edges(edge_index, num_nodes, sizes=sizes)

    @staticmethod
    def from_scipy(matrix: Any) -> "Graph":
        """Convert a sparse matrix: each stored entry (i, j) is an edge from source i to target j.

        Edges are in the order of `matrix.tocoo().data`, which holds their weights. Stored zeros
        and repeats are edges too. A matrix that is not square gives a bipartite graph.
        """
        return Graph.from_edges(*convert.from_scipy(matrix))

    @staticmethod
    def from_networkx(graph: Any) -> "Graph":
        """Convert a NetworkX graph or multigraph. Node i is `list(graph)[i]`, whatever its label.

        Edges are in the order of `graph.edges`. In an undirected graph, the reverses of those that
        are not loops follow, in the same order.
        """
        return Graph.from_edges(*convert.from_networkx(graph))

    @property
    def num_sources(self) -> int:
        return self._packing.num_sources

    @property
    def num_targets(self) -> int:
        return self._packing.num_targets

    @property
    def device(self) -> torch.device:
        return self._packing.target_sizes.device

    @property
    def sizes(self) -> Int64[Tensor, " items"]:
        """The number of targets in each item, as a new tensor."""
        return self._packing.target_sizes.clone()

    @property
    def edge_index(self) -> Int64[Tensor, "2 edges"]:
        """The edges as a new tensor: as given, or by target then source for a complete graph."""
        if not isinstance(self._edges, Band):
            return self._edges.ends.long()
        checks.within_limit(self.num_edges, "listed edges")
        bases = by_source(self).bases
        assert bases is not None
        target = torch.repeat_interleave(in_degree(self), output_size=self.num_edges)
        source = torch.arange(self.num_edges, device=self.device) - bases[target]
        return torch.stack([source, target])

    def to(self, device: torch.device | str) -> "Graph":
        """Return this graph on `device`."""
        with lasting():
            packing, edges = self._packing.to(device), self._edges
            if packing.target_sizes is self._packing.target_sizes:
                return self
            if not isinstance(edges, Band):
                moved = (
                    edges.ends.to(device),
                    edges.by_target.to(device),
                    edges.by_source.to(device),
                )
                edges = EdgeList(*moved, edges.num_loops)
            return Graph(packing, edges, self.num_edges)

    def with_self_loops(self) -> "Graph":
        """Return the edges between different nodes, in order, followed by one loop per node."""
        loops = min(self.num_sources, self.num_targets)
        return remember(self, "with_self_loops", lambda: _with_loops(self, loops))

    def without_self_loops(self) -> "Graph":
        """Return the edges between different nodes, in order."""
        if edges_between_nodes(self) is None:
            return self
        return remember(self, "without_self_loops", lambda: _with_loops(self, 0))

    def completed(self) -> "Graph":
        """Return the complete graph within each item, for global attention."""
        return remember(self, "completed", lambda: banded(self._packing, Band()))

    def to_slots(self, slots: int = 1) -> "Graph":
        """Return the graph in which each item has `slots` targets that read all its nodes."""
        return self._with_slots(slots, as_targets=True)

    def from_slots(self, slots: int = 1) -> "Graph":
        """Return the graph in which every node reads the `slots` sources of its item."""
        return self._with_slots(slots, as_targets=False)

    def _with_slots(self, slots: int, *, as_targets: bool) -> "Graph":
        slots = checks.whole_number(slots, "slots", least=1)
        checks.within_limit(slots * self._packing.target_sizes.shape[0], "nodes")
        return remember(
            self,
            f"{'to' if as_targets else 'from'}_slots {slots}",
            lambda: banded(self._packing.with_slots(slots, as_targets=as_targets), Band()),
        )

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_derived": {}}

    def __repr__(self) -> str:
        return (
            f"Graph(sources={self.num_sources}, targets={self.num_targets}, "
            f"edges={self.num_edges}, items={len(self._packing.target_sizes)})"
        )


def remember[Derived](graph: Graph, name: str, build: Callable[[], Derived]) -> Derived:
    """Build something that depends on the graph alone once, and keep it with the graph."""
    if name in graph._derived:
        return graph._derived[name]
    if is_traced():
        built = build()
        # Compiled code hands real tensors back, but they may belong to inference mode, which
        # tracing cannot tell from no_grad, to a transform or to a CUDA graph's memory.
        if not (
            torch.compiler.is_dynamo_compiling()
            and not is_exporting()
            and not are_transforms_active()
            and torch.is_grad_enabled()
            and graph.device.type == "cpu"
        ):
            return built
    else:
        with lasting():
            built = build()
    graph._derived[name] = built
    return built


def banded(packing: Packing, band: Band) -> Graph:
    return Graph(packing, band, band.count_edges(packing))


def packing_of(graph: Graph) -> Packing:
    return graph._packing


def band_of(graph: Graph) -> Band | None:
    """The band of a complete graph, or None for an edge list."""
    return graph._edges if isinstance(graph._edges, Band) else None


def by_target(graph: Graph) -> Adjacency:
    edges = graph._edges
    if not isinstance(edges, Band):
        return edges.by_target
    return remember(graph, "by_target", lambda: adjacency.ranges_by_target(graph._packing, edges))


def by_source(graph: Graph) -> Adjacency:
    edges = graph._edges
    if not isinstance(edges, Band):
        return edges.by_source
    return remember(
        graph,
        "by_source",
        lambda: adjacency.ranges_by_source(graph._packing, edges, by_target(graph)),
    )


def in_degree(graph: Graph) -> Int64[Tensor, " targets"]:
    return by_target(graph).offsets.diff()


def edges_between_nodes(graph: Graph) -> Int64[Tensor, " kept"] | None:
    """The numbers of the edges that are not loops, or None if that is all of them."""
    edges = graph._edges
    if not isinstance(edges, Band) and edges.num_loops == 0:
        return None

    def build() -> Tensor:
        source, target = graph.edge_index
        if isinstance(edges, Band):
            return (source != target).nonzero()[:, 0]
        return torch.nonzero_static(source != target, size=graph.num_edges - edges.num_loops)[:, 0]

    return remember(graph, "edges_between_nodes", build)


def _listed(ends: Tensor, packing: Packing, num_loops: int | None = None) -> Graph:
    edges = edge_list(ends, packing.num_sources, packing.num_targets, num_loops)
    return Graph(packing, edges, ends.shape[1])


def _with_loops(graph: Graph, count: int) -> Graph:
    packing = graph._packing
    packed = count and packing.target_sizes.shape[0] > 1 and not is_traced()
    if packed and not torch.equal(packing.target_sizes, packing.source_sizes):
        raise ValueError("self-loops would cross the items of this packed bipartite graph")
    kept = edges_between_nodes(graph)
    ends = _ends(graph) if kept is None else _ends(graph)[:, kept]
    checks.within_limit(ends.shape[1] + count, "listed edges")
    loops = torch.arange(count, dtype=torch.int32, device=graph.device).expand(2, -1)
    return _listed(torch.cat([ends, loops], dim=1), graph._packing, count)


def _ends(graph: Graph) -> Tensor:
    return graph.edge_index.int() if isinstance(graph._edges, Band) else graph._edges.ends


def _pack(graphs: list[Graph]) -> Graph:
    device = graphs[0].device
    targets = checks.size_list(torch.cat([g._packing.target_sizes for g in graphs]), "sizes")
    sources = checks.size_list(torch.cat([g._packing.source_sizes for g in graphs]), "sizes")
    packing = Packing.of(targets, sources, device)
    band = band_of(graphs[0])
    if band is not None and all(band_of(graph) == band for graph in graphs):
        return banded(packing, band)
    counts = [graph.num_edges for graph in graphs]
    checks.within_limit(sum(counts), "listed edges")
    starts = [
        [0, *accumulate(graph.num_sources for graph in graphs[:-1])],
        [0, *accumulate(graph.num_targets for graph in graphs[:-1])],
    ]
    shifts = torch.tensor(starts, dtype=torch.int32, device=device).repeat_interleave(
        torch.tensor(counts, device=device), dim=1, output_size=sum(counts)
    )
    return _listed(torch.cat([_ends(graph) for graph in graphs], dim=1) + shifts, packing)
