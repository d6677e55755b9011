"""Other libraries' graphs as the arguments of `Graph.from_edges`."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor


def _loaded_class(module: str, name: str) -> Any:
    """A class for `isinstance`. Until its library is imported, nothing can be an instance."""
    return getattr(sys.modules.get(module), name, ())


def from_pyg(data: Any) -> tuple[Tensor, int, Any]:
    """Return the edges, the node count, and the items' sizes or None."""
    single = _loaded_class("torch_geometric.data", "Data")
    if isinstance(data, single):
        return *_pyg_edges(data), _pyg_sizes(data)
    listed = isinstance(data, Sequence) and not isinstance(data, str)
    graphs = data if listed else [data]
    if not graphs:
        raise ValueError("Graph.from_pyg needs at least one graph")
    batch = _loaded_class("torch_geometric.data", "Batch")
    for kind in dict.fromkeys(map(type, graphs)):
        if not issubclass(kind, single) or issubclass(kind, batch):
            raise TypeError(
                "Graph.from_pyg takes a Data or Batch with one type of node, or a list of Data; "
                f"got {'a list with ' if listed else ''}{kind.__name__}"
            )
    edges, sizes = zip(*map(_pyg_edges, graphs), strict=True)
    # An item without edges does not know the others' device.
    edge_index = torch.cat([part for part in edges if part.numel()] or edges[:1], dim=1)
    counts = np.array([part.shape[1] for part in edges])
    per_edge = np.stack([np.cumsum(sizes) - sizes, sizes]).repeat(counts, axis=1)
    start, size = torch.from_numpy(per_edge).to(edge_index.device)
    if (outside := (edge_index < 0) | (edge_index >= size)).any():
        item = np.searchsorted(counts.cumsum(), int(outside.any(0).nonzero()[0]), side="right")
        raise IndexError(f"graph {item} has an edge that ends outside its {sizes[item]} nodes")
    return edge_index + start, sum(sizes), sizes


def _pyg_edges(data: Any) -> tuple[Tensor, int]:
    edge_index, num_nodes = data.edge_index, data.num_nodes
    if edge_index is None:
        if "adj_t" in data or "adj" in data:
            raise ValueError("this Data has a sparse adjacency; Graph.from_pyg needs edge_index")
        device = None if data.x is None else data.x.device
        edge_index = torch.empty(2, 0, dtype=torch.int64, device=device)
    elif type(edge_index) is not Tensor and hasattr(edge_index, "as_tensor"):
        edge_index = edge_index.as_tensor()  # PyG's EdgeIndex
    if num_nodes is None:
        raise ValueError("this Data does not say how many nodes it has; set its num_nodes")
    return edge_index, num_nodes


def _pyg_sizes(data: Any) -> Tensor | None:
    if "ptr" in data:
        return data.ptr.diff()
    if data.batch is None:
        return None
    if (data.batch.diff() < 0).any():
        raise ValueError("data.batch must be sorted: the nodes of each item come together")
    return data.batch.bincount()


def from_scipy(matrix: Any) -> tuple[Tensor, tuple[int, int]]:
    from scipy.sparse import issparse

    if not issparse(matrix):
        raise TypeError(
            f"Graph.from_scipy takes a SciPy sparse matrix, got {type(matrix).__name__}; "
            "convert a dense one with scipy.sparse.coo_array"
        )
    if matrix.ndim != 2:
        raise ValueError(f"matrix must be [sources, targets], got {list(matrix.shape)}")
    entries = matrix.tocoo()
    if matrix.format == "bsr" and not entries.data.all():
        raise ValueError(
            "the zeros that pad this BSR matrix's blocks would become edges; "
            "convert it with tocsr(), then call eliminate_zeros()"
        )
    return torch.from_numpy(np.stack([entries.row, entries.col])), matrix.shape


def from_networkx(graph: Any) -> tuple[Tensor, int]:
    if not isinstance(graph, _loaded_class("networkx", "Graph")):
        raise TypeError(f"Graph.from_networkx takes a NetworkX graph, got {type(graph).__name__}")
    numbers = {label: number for number, label in enumerate(graph)}
    ends = np.fromiter((numbers[end] for edge in graph.edges() for end in edge), np.int64)
    edges = ends.reshape(-1, 2)
    if not graph.is_directed():
        edges = np.concatenate([edges, edges[edges[:, 0] != edges[:, 1], ::-1]])
    return torch.from_numpy(edges.T), len(numbers)
