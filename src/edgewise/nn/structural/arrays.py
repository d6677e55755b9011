"""From a graph and its weights to checked NumPy and SciPy arrays, and back to a tensor."""

from itertools import accumulate
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from edgewise.graph import Graph, band_of, by_source, by_target, packing_of
from edgewise.ops import checks

if TYPE_CHECKING:
    from scipy.sparse import csr_array

Rows = tuple[np.ndarray, np.ndarray, np.ndarray]
"""A sparse matrix as kernels take it: row offsets, columns and values."""


def item_bounds(graph: Graph) -> np.ndarray:
    """Item i has the nodes from bounds[i] up to bounds[i + 1]."""
    checks.graph(graph)
    packing = packing_of(graph)
    sizes = packing.target_sizes.tolist()
    if packing.source_sizes.tolist() != sizes:
        raise ValueError(f"encodings need the same nodes as sources and targets, got {graph}")
    return np.array([0, *accumulate(sizes)], np.int64)


def edge_weights(graph: Graph, weight: Any) -> np.ndarray:
    if weight is None:
        return np.ones(graph.num_edges)
    if not isinstance(weight, Tensor) or weight.is_complex():
        got = weight.dtype if isinstance(weight, Tensor) else type(weight).__name__
        raise TypeError(f"weight must be a tensor of real numbers, got {got}")
    checks.shape(weight, "weight", "edges", graph.num_edges)
    values = weight.detach().cpu().double().numpy()
    # The bound keeps the sum of any graph's weights finite.
    if len(bad := np.flatnonzero(~((values >= 0) & (values <= 1e290)))):
        raise ValueError(
            f"weight must be finite (at most 1e290) and not negative, "
            f"but edge {bad[0]} has {values[bad[0]]}"
        )
    return values


def edge_rows(graph: Graph, weight: Tensor | None, *, incoming: bool = False) -> Rows:
    """Each node's outgoing or incoming edges. Never write to these: they may be the graph's."""
    values = edge_weights(graph, weight)
    if band_of(graph) is not None:
        graph = Graph.from_edges(graph.edge_index, graph.num_targets)
    index = by_target(graph) if incoming else by_source(graph)
    assert index.neighbours is not None and index.edges is not None
    if weight is not None:
        values = values[index.edges.cpu().numpy()]
    return index.offsets.cpu().numpy(), index.neighbours.cpu().numpy().view(np.uint32), values


def row_of_entries(matrix: "csr_array") -> np.ndarray:
    return np.repeat(np.arange(matrix.shape[0]), np.diff(matrix.indptr))


def normalised(matrix: "csr_array", *, symmetric: bool) -> "csr_array":
    """D^−½ A D^−½ if `symmetric`, else D⁻¹ A, where D holds the row sums."""
    degree, row, scaled = matrix.sum(axis=1), row_of_entries(matrix), matrix.copy()
    root = np.sqrt(degree)
    scaled.data /= root[row] * root[matrix.indices] if symmetric else degree[row]
    return scaled


def kernel_rows(matrix: "csr_array") -> Rows:
    return matrix.indptr.astype(np.int64), matrix.indices.astype(np.uint32), matrix.data


def float_type(dtype: Any) -> None:
    if dtype not in checks.FLOATS:
        raise TypeError(f"dtype must be torch.float32, float64, float16 or bfloat16, got {dtype}")


def result(array: np.ndarray, graph: Graph, dtype: torch.dtype) -> Tensor:
    return torch.from_numpy(array).to(dtype).to(graph.device)
