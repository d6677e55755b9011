"""The smoothest eigenvectors of each item's normalised Laplacian."""

from functools import partial
from typing import Literal

import numpy as np
import torch
from jaxtyping import Float, Real
from torch import Tensor

from edgewise.graph import Graph, checks
from edgewise.nn import options
from edgewise.nn.structural import arrays
from edgewise.nn.structural.threads import share

Skip = Literal["first", "zeros"]

DIRECT_NODES = 256
"""Up to here the direct solver is as quick as iterating: about 5 ms for 8 vectors."""
COMPONENTS_PER_CALL = 64
MAX_NODES_BY_COUNT_SQUARED = 10**10


def laplacian_encoding(
    graph: Graph,
    count: int,
    *,
    weight: Real[Tensor, " edges"] | None = None,
    skip: Skip = "first",
    dtype: torch.dtype = torch.float32,
) -> Float[Tensor, "nodes count"]:
    """Each item's orthonormal eigenvectors of I − D^−½ A D^−½, lowest first (Dwivedi 2020).

    A holds the weights with directions ignored, repeats added and loops left out. The first
    eigenvector, D^½ 1, is skipped. Each further component with an edge adds an eigenvalue of zero,
    whose vector tells it from the others; `skip="zeros"` leaves those out too. An isolated node has
    eigenvalue 1. Where an item has too few eigenvectors, the last columns are zero. Each vector's
    largest entry is positive, but its sign means nothing: flip signs at random when training.

    >>> path = Graph.from_edges(torch.tensor([[0, 1], [1, 2]]), 3)
    >>> laplacian_encoding(path, 3)[0]
    tensor([ 0.7071, -0.5000,  0.0000])
    """
    from edgewise.nn.structural import components, direct_solver

    bounds = arrays.item_bounds(graph)
    count = checks.whole_number(count, "count")
    options.one_of(skip, "skip", Skip)
    arrays.float_type(dtype)
    edges = arrays.edge_rows(graph, weight), arrays.edge_rows(graph, weight, incoming=True)
    out = np.zeros((graph.num_targets, count))
    if out.size == 0:
        return arrays.result(out, graph, dtype)

    matrix, degree = components.undirected(*edges)
    parts = members, starts, _ = components.connected(*matrix[:2])
    firsts, sizes = starts.searchsorted(bounds), starts[1:] - starts[:-1]
    wanted = np.full(len(sizes), count)
    if skip == "first":
        components.contrast(degree, members, starts, firsts, wanted, out)

    values, vectors = np.full(len(out), np.inf), np.empty_like(out)
    problem = matrix, degree, parts, wanted, values, vectors
    chosen = (wanted > 0).nonzero()[0]
    small = sizes[chosen] <= DIRECT_NODES
    if not small.all():
        _solve_large(*problem, chosen[~small])
    share(partial(direct_solver.solve, *problem), chosen[small], COMPONENTS_PER_CALL)
    components.merge(values, vectors, members, starts, firsts, wanted, out)
    components.fix_signs(bounds, out)
    return arrays.result(out, graph, dtype)


def _solve_large(
    matrix: arrays.Rows,
    degree: np.ndarray,
    parts: tuple[np.ndarray, np.ndarray, np.ndarray],
    wanted: np.ndarray,
    values: np.ndarray,
    vectors: np.ndarray,
    chosen: np.ndarray,
) -> None:
    """As `direct_solver.solve`, for components of any size."""
    from scipy.sparse import csr_array

    from edgewise.nn.structural import iterative_solver

    members, starts, place = parts
    sizes = np.diff(starts)[chosen]
    counts = np.minimum(wanted[chosen], sizes - 1)
    if (cost := sizes * counts.astype(float) ** 2).max() > MAX_NODES_BY_COUNT_SQUARED:
        raise ValueError(
            f"laplacian_encoding takes nodes × count² up to {MAX_NODES_BY_COUNT_SQUARED:.0e} per "
            f"component, and one has {sizes[cost.argmax()]:,} nodes; lower count"
        )
    rows = csr_array((matrix[2], place[matrix[1]], matrix[0]), shape=(len(degree),) * 2)
    for start, size, count in zip(starts[chosen], sizes, counts, strict=True):
        nodes = members[start : start + size]
        own, null = rows[nodes], np.sqrt(degree[nodes] / degree[nodes].sum())
        block = csr_array((own.data, own.indices, own.indptr), shape=(size, size))
        found = iterative_solver.lowest(block, null, int(count))
        values[start : start + count], vectors[start : start + size, :count] = found
