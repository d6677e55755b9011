"""The probabilities that random walks are back where they began."""

import math
from functools import partial
from itertools import accumulate
from typing import TYPE_CHECKING

import numpy as np
import torch
from jaxtyping import Float, Real
from torch import Tensor

from edgewise.graph import Graph, checks
from edgewise.nn.structural import arrays
from edgewise.nn.structural.threads import share

if TYPE_CHECKING:
    from scipy.sparse import csr_array

MAX_VISITS = 5 * 10**9
"""Edges followed for one item, each on behalf of a group of up to `GROUP` walks."""
GROUP = 32
SMALL_ITEM = 256
"""Items up to this size take all their walks at once. Larger ones follow each walk's reach."""
SPARSE_COST, DENSE_SETUP, MAX_DENSE_WORK = 3, 6 * 10**6, 10**11
"""In multiplications of a dense product: following an edge, 0.15 ns; starting on an item, 0.3 ms;
and the most to spend, which bounds the matrices' memory."""
MAX_STRIDE = 8
"""Powers of a dense item that are held at a time."""
HUB_DEGREE, MAX_HUBS = 1024, 32
SAMPLED_GROUPS = 16
GROUPS_PER_CALL, ITEMS_PER_CALL = 32, 512


def random_walk_encoding(
    graph: Graph,
    steps: int,
    *,
    weight: Real[Tensor, " edges"] | None = None,
    dtype: torch.dtype = torch.float32,
) -> Float[Tensor, "nodes steps"]:
    """Column t − 1 is the probability that a walk from each node is there again after t steps.

    That is the diagonal of (D⁻¹A)ᵗ (Dwivedi 2022). A step takes one of the edges that leave a node,
    loops and repeats included, in proportion to `weight`. A walk with no edge to take ends.

    >>> random_walk_encoding(Graph.complete(3).without_self_loops(), 3)[0]
    tensor([0.0000, 0.5000, 0.2500])
    """
    from scipy.sparse import csr_array

    from edgewise.nn.structural import traversals

    bounds = arrays.item_bounds(graph)
    steps = checks.whole_number(steps, "steps")
    arrays.float_type(dtype)
    edges = offsets, targets, weights = arrays.edge_rows(graph, weight)
    returns = np.zeros((graph.num_targets, steps))
    sizes = bounds[1:] - bounds[:-1]
    dense = _repays_dense_products(sizes, offsets[bounds[1:]] - offsets[bounds[:-1]], steps)
    small = (sizes <= SMALL_ITEM) & ~dense
    walk_small = partial(traversals.walk_small, *edges, bounds, returns)
    share(walk_small, small.nonzero()[0], ITEMS_PER_CALL)
    for item in (~small).nonzero()[0] if steps else ():
        start, stop = bounds[item : item + 2]
        own = slice(offsets[start], offsets[stop])
        rows = weights[own].copy(), targets[own] - start, offsets[start : stop + 1] - own.start
        matrix = csr_array(rows, shape=(stop - start,) * 2)
        if dense[item]:
            _dense_item(matrix, returns[start:stop])
        else:
            _large_item(matrix, returns[start:stop], int(item))
    return arrays.result(returns.clip(max=1, out=returns), graph, dtype)


def _stride(steps: int) -> int:
    return min(max(math.isqrt(steps), 1), MAX_STRIDE)


def _repays_dense_products(nodes: np.ndarray, edges: np.ndarray, steps: int) -> np.ndarray:
    work = max(_stride(steps) + steps // _stride(steps) - 2, 1) * nodes.astype(float) ** 3
    sparse_work = nodes * float(SPARSE_COST * steps) * edges
    return (work + DENSE_SETUP < sparse_work) & (work <= MAX_DENSE_WORK)


def _dense_item(matrix: "csr_array", returns: np.ndarray) -> None:
    """Since (Pᵃ⁺ᵇ)ᵢᵢ = Σⱼ (Pᵃ)ᵢⱼ (Pᵇ)ⱼᵢ, it takes the first few powers and the last one's."""
    steps, moves = returns.shape[1], torch.from_numpy(matrix.toarray())
    total = moves.sum(1, keepdim=True)
    moves, stride = moves / total.where(total > 0, 1), _stride(steps)
    near = torch.stack(list(accumulate([moves.T] * stride, torch.mm)), dim=1)
    leap = near[:, -1].T.contiguous()
    found = [near.diagonal(dim1=0, dim2=2).T]
    for far in accumulate([leap] * ((steps - 1) // stride), torch.mm):
        found.append((far[:, None] @ near.mT)[:, 0])
    returns[:] = torch.cat(found, dim=1)[:, :steps].numpy()


def _large_item(matrix: "csr_array", returns: np.ndarray, item: int) -> None:
    from edgewise.nn.structural import traversals

    nodes, steps = returns.shape
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    # D^−½ A D^−½ has the same diagonals as D⁻¹A, and half a walk then gives the other half.
    symmetric = (matrix != matrix.T).nnz == 0
    moves = arrays.normalised(matrix, symmetric=symmetric)
    degree = np.diff(moves.indptr) + np.bincount(moves.indices, minlength=nodes)
    hubs = np.argsort(-degree, kind="stable")[:MAX_HUBS]
    hubs = hubs[degree[hubs] > 2 * HUB_DEGREE]
    others = moves.copy()
    others.data[np.isin(arrays.row_of_entries(moves), hubs) | np.isin(moves.indices, hubs)] = 0
    others.eliminate_zeros()

    forward = arrays.kernel_rows(others)
    backward = forward if symmetric else arrays.kernel_rows(others.T.tocsr())
    order = traversals.neighbourly_order(*forward[:2], GROUP)
    walk = partial(traversals.walk, forward, backward, symmetric, order)
    groups = np.arange(0, nodes, GROUP)[:, None] + [0, GROUP]
    if len(groups) * steps * others.nnz > MAX_VISITS:
        sample = groups[np.linspace(0, len(groups) - 1, SAMPLED_GROUPS).astype(int)]
        visits = walk(sample, 0, returns).cumsum() * len(groups) / len(sample)
        if visits[-1] > MAX_VISITS:
            raise ValueError(
                f"{steps} steps on item {item} ({nodes:,} nodes) would follow about "
                f"{visits[-1]:.1e} edges, and the limit is {MAX_VISITS:.0e}; "
                f"ask for at most {np.count_nonzero(visits <= MAX_VISITS)} steps"
            )
    share(lambda part: walk(part, GROUP, returns), groups, GROUPS_PER_CALL)
    _add_walks_through(hubs, moves, returns)


def _add_walks_through(hubs: np.ndarray, moves: "csr_array", returns: np.ndarray) -> None:
    """A hub puts the whole graph within everyone's reach, so its walks are counted from its end.

    A closed walk through the hub is a first arrival there, then any way back. Once counted, the
    hub is closed to the walks through later hubs.
    """
    nodes, steps = returns.shape
    is_open, backward = np.ones(nodes), moves.T
    for hub in hubs:
        back, through = np.zeros((2, steps + 1, nodes))
        back[0, hub] = 1
        for step in range(steps):
            back[step + 1] = (backward @ back[step]) * is_open
        is_open[hub] = 0
        arrival = back[0]
        for step in range(steps + 1):
            for rest in range(steps + 1 - step):
                through[step + rest] += arrival * back[rest]
            arrival = (moves @ arrival) * is_open
        returns += through[1:].T
