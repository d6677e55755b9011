"""How the GPU kernels divide the rows of an adjacency into segments. It is cached on the graph.

A segment is a range of one row's edges. A row is one segment unless it is a hub, with more than
`chunk_size` edges. A hub is split into chunks that run in parallel and write partial results, which
a second launch merges in order. No kernel needs an atomic operation.
"""

from typing import NamedTuple

import torch
from jaxtyping import Int64
from torch import Tensor

from edgewise.graph import Graph, band_of, by_source, by_target, packing_of, remember
from edgewise.torch_compat import is_traced

# These are estimates, not timings.
MIN_CHUNK_SIZE = 256
MAX_CHUNK_COUNT = 2**16
"""Or one per row if that is more, which keeps the partial results linear in the node count."""
MIN_SORTED_EDGES = 2**18
"""From this edge count, rows are sorted by degree, so that a program's segments end together."""
SORT_WINDOW = 2**12
"""Rows are sorted within windows of this many, which keeps the locality of the node order."""


class Schedule(NamedTuple):
    """Both tables have the columns row, start, stop and degree. A row of −1 is padding.

    Without tables, segment i is row i.
    """

    segments: Int64[Tensor, "chunks+rows 4"] | None = None
    """The hubs' chunks, then the other rows. Start and stop are positions in the adjacency."""
    hubs: Int64[Tensor, "hubs 4"] | None = None
    """Start and stop are indices of `segments`, and so of the partial results."""


def get_scheduled_adjacency(graph: Graph, *, transposed: bool) -> list[Tensor | None]:
    """Return the fields of the `Adjacency` by target (by source if `transposed`) and `Schedule`."""

    def build() -> list[Tensor | None]:
        adjacency = by_source(graph) if transposed else by_target(graph)
        return [*adjacency, *_build_schedule(graph, adjacency.offsets, transposed)]

    return remember(graph, "schedule by source" if transposed else "schedule by target", build)


def needs_synchronisation(graph: Graph) -> bool:
    """Return whether building a schedule for `graph` may read a count from the device."""
    return (band_of(graph) is None or not packing_of(graph).num_runs) and not is_traced()


def _build_schedule(graph: Graph, offsets: Tensor, transposed: bool) -> Schedule:
    row_count, edge_count = offsets.shape[0] - 1, graph.num_edges
    chunk_size = max(MIN_CHUNK_SIZE, 2 * edge_count // max(row_count, MAX_CHUNK_COUNT))
    sort = edge_count >= MIN_SORTED_EDGES and band_of(graph) is None and not is_traced()
    if _bound_degree(graph, transposed) <= chunk_size:
        return Schedule()
    degrees = offsets.diff()
    chunk_counts = (degrees + (chunk_size - 1)) // chunk_size * (degrees > chunk_size)
    if needs_synchronisation(graph):
        chunk_count = int(chunk_counts.sum())
    else:
        chunk_count = 2 * edge_count // chunk_size  # an upper bound
    if chunk_count == 0 and not sort:
        return Schedule()

    rows = torch.arange(row_count, device=offsets.device)
    whole_rows = torch.stack(
        [rows.masked_fill(degrees > chunk_size, -1), offsets[:-1], offsets[1:], degrees], dim=1
    )
    if sort:
        whole_rows = whole_rows[(rows // SORT_WINDOW * 2**32 - degrees).argsort(stable=True)]
    if chunk_count == 0:
        return Schedule(whole_rows)

    chunk_stops = chunk_counts.cumsum(0)
    chunk_starts = chunk_stops - chunk_counts
    chunks = torch.arange(chunk_count, device=offsets.device)
    owners = _find_rows(chunk_stops, chunks)
    starts = offsets[owners] + (chunks - chunk_starts[owners]) * chunk_size
    stops = torch.minimum(starts + chunk_size, offsets[owners + 1])
    hubs = _find_rows((degrees > chunk_size).cumsum(0), chunks[: chunk_count // 2])
    return Schedule(
        torch.cat([torch.stack([owners, starts, stops, degrees[owners]], dim=1), whole_rows]),
        torch.stack([hubs, chunk_starts[hubs], chunk_stops[hubs], degrees[hubs]], dim=1),
    )


def _bound_degree(graph: Graph, transposed: bool) -> int:
    """Return an upper bound on the degree of any row, without reading a tensor."""
    band, packing = band_of(graph), packing_of(graph)
    if band is None:
        return graph.num_edges
    item_size = packing.num_targets if transposed else packing.num_sources
    # Reading several runs would specialise compiled code on them.
    if packing.num_runs == 1 or (packing.num_runs and not is_traced()):
        item_size = max(run.targets if transposed else run.sources for run in packing.runs)
    return min(item_size, band.before + band.after + 1)


def _find_rows(cumulative_counts: Tensor, indices: Tensor) -> Tensor:
    """Return the row whose range holds each of `indices`, or −1 past the last range."""
    rows = torch.searchsorted(cumulative_counts, indices, right=True)
    return rows.masked_fill(rows == cumulative_counts.shape[0], -1)
