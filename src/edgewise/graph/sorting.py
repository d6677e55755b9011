"""From a list of edges to its two adjacencies."""

from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Int, Int32
from torch import Tensor

from edgewise.graph import checks
from edgewise.graph.adjacency import Adjacency
from edgewise.graph.modes import are_plain
from edgewise.jit import kernel

_OUT_OF_RANGE = -1


class EdgeList(NamedTuple):
    ends: Int32[Tensor, "2 edges"]
    by_target: Adjacency
    by_source: Adjacency
    num_loops: int


def edge_list(
    ends: Int[Tensor, "2 edges"], sources: int, targets: int, num_loops: int | None = None
) -> EdgeList:
    """Check, copy and group edges. Give `num_loops` only for edges of ours, which need no check."""
    if ends.is_cpu and are_plain((ends,)):
        return _list_on_cpu(ends, sources, targets)
    if num_loops is None:
        checks.ends_in_range(ends, sources, targets)
        ends = ends.to(torch.int32, memory_format=torch.contiguous_format, copy=True)
        num_loops = int(torch.count_nonzero(ends[0] == ends[1]))
    source, target = ends
    return EdgeList(
        ends, from_ends(target, source, targets), from_ends(source, target, sources), num_loops
    )


def from_ends(rows: Tensor, columns: Tensor, num_rows: int) -> Adjacency:
    """Group edges by `rows`, keeping their order within each row."""
    return Adjacency(*torch.ops.edgewise.sort_edges.default(rows, columns, num_rows))


def _list_on_cpu(given: Tensor, sources: int, targets: int) -> EdgeList:
    """In one compiled call, since on a small graph each of PyTorch's would take as long."""
    count = given.shape[1]
    ends = np.empty((2, count), np.int32)
    by_target, by_source = _arrays(targets, count), _arrays(sources, count)
    read = np.from_dlpack(given.contiguous())  # `numpy()` would stop the caller resizing it
    loops = kernel(_copy_and_sort, _counting_sort)(read, ends, by_target, by_source)
    if loops == _OUT_OF_RANGE:
        checks.ends_in_range(given, sources, targets)
    return EdgeList(
        torch.from_numpy(ends),
        Adjacency(*map(torch.from_numpy, by_target)),
        Adjacency(*map(torch.from_numpy, by_source)),
        loops,
    )


def _arrays(rows: int, edges: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    return np.zeros(rows + 1, np.int64), np.empty(edges, np.int32), np.empty(edges, np.int32)


def _copy_and_sort(given: Any, ends: Any, by_target: Any, by_source: Any) -> int:
    sources, targets = len(by_source[0]) - 1, len(by_target[0]) - 1
    loops = strays = 0
    for edge in range(given.shape[1]):
        source, target = given[0, edge], given[1, edge]
        ends[0, edge], ends[1, edge] = source, target
        loops += source == target
        strays += (source < 0) | (source >= sources) | (target < 0) | (target >= targets)
    if strays:
        return _OUT_OF_RANGE
    _counting_sort(ends[1], ends[0], *by_target)
    _counting_sort(ends[0], ends[1], *by_source)
    return loops


def _counting_sort(rows: Any, columns: Any, offsets: Any, neighbours: Any, edges: Any) -> None:
    cursors = offsets[1:]  # each row's start, which filling the row moves to its end
    for row in rows:
        cursors[np.uint32(row)] += 1  # Numba tests signed indices for counting from the end
    start = 0
    for row in range(len(cursors)):
        cursors[row], start = start, start + cursors[row]
    for edge in range(len(rows)):
        owner = np.uint32(rows[edge])
        position = np.uint64(cursors[owner])
        cursors[owner] += 1
        neighbours[position] = columns[edge]
        edges[position] = edge


def _empty_index(rows: Tensor, columns: Tensor, num_rows: int) -> tuple[Tensor, Tensor, Tensor]:
    offsets = rows.new_zeros(num_rows + 1, dtype=torch.int64)
    return offsets, rows.new_empty(rows.shape), rows.new_empty(rows.shape)


def _sort_anywhere(rows: Tensor, columns: Tensor, num_rows: int) -> tuple[Tensor, Tensor, Tensor]:
    ordered, edges = rows.sort(stable=True)
    offsets = torch.searchsorted(ordered, torch.arange(num_rows + 1, device=rows.device).int())
    return offsets, columns[edges], edges.int()


def _sort_on_cpu(rows: Tensor, columns: Tensor, num_rows: int) -> tuple[Tensor, Tensor, Tensor]:
    index = _empty_index(rows, columns, num_rows)
    kernel(_counting_sort)(*(x.contiguous().numpy() for x in (rows, columns, *index)))
    return index


# As an operator, sorting can be traced, so compiled models may derive one graph from another.
_library = torch.library.Library("edgewise", "FRAGMENT")
_library.define("sort_edges(Tensor rows, Tensor columns, SymInt count) -> (Tensor, Tensor, Tensor)")
_library.impl("sort_edges", _sort_on_cpu, "CPU")
_library.impl("sort_edges", _sort_anywhere, "CompositeExplicitAutograd")
torch.library.register_fake("edgewise::sort_edges", _empty_index, lib=_library)
