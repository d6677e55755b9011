"""Edges grouped by one of their ends: the form that kernels walk."""

from typing import NamedTuple

import torch
from jaxtyping import Int32, Int64
from torch import Tensor

from edgewise.graph.packing import Band, Packing


class Adjacency(NamedTuple):
    """Row r owns positions offsets[r] up to offsets[r + 1]. Kernels trust these without checks.

    An edge list gives each position's neighbour and its number in the graph's edge order. A
    complete graph gives each row's first neighbour, and the others follow it. Its edge number is
    the position when rows are targets, and bases[target] + source when rows are sources.
    """

    offsets: Int64[Tensor, " rows+1"]
    neighbours: Int32[Tensor, " edges"] | None = None
    edges: Int32[Tensor, " edges"] | None = None
    first: Int32[Tensor, " rows"] | None = None
    bases: Int64[Tensor, " targets"] | None = None

    def to(self, device: torch.device | str) -> "Adjacency":
        offsets, *others = self
        return Adjacency(offsets.to(device), *(x if x is None else x.to(device) for x in others))


def ranges_by_target(packing: Packing, band: Band) -> Adjacency:
    return _ranges(packing.target_sizes, packing.source_sizes, packing.num_targets, *band)


def ranges_by_source(packing: Packing, band: Band, by_target: Adjacency) -> Adjacency:
    assert by_target.first is not None
    sizes = packing.source_sizes, packing.target_sizes
    ranges = _ranges(*sizes, packing.num_sources, band.after, band.before)
    return Adjacency(
        ranges.offsets, first=ranges.first, bases=by_target.offsets[:-1] - by_target.first
    )


def _ranges(
    sizes: Tensor, other_sizes: Tensor, num_rows: int, before: int, after: int
) -> Adjacency:
    # The two sides of an item are aligned at their ends.
    ends = other_sizes.cumsum(0)
    per_item = torch.stack([ends - other_sizes, ends, ends - sizes.cumsum(0)])
    low, high, shift = per_item.repeat_interleave(sizes, dim=1, output_size=num_rows)
    centre = torch.arange(num_rows, device=sizes.device) + shift
    first = (centre - before).clamp(low, high)
    stop = (centre + after + 1).clamp(low, high)
    offsets = torch.nn.functional.pad((stop - first).cumsum(0), (1, 0))
    return Adjacency(offsets, first=first.int())
