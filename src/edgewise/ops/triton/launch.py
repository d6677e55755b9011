"""Choosing a tile, and launching a kernel over a graph's segments or over its hubs.

Nothing here reads a tensor's contents, so a step never waits for the device.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
import triton
from torch import Tensor

from edgewise.ops.tables import computing_type, dense_rows
from edgewise.ops.triton.tiles import Tile, Work

Index = Sequence[Any]
"""The fields of an `Adjacency` followed by those of its `Schedule`."""
Table = tuple[Tensor] | tuple[Tensor, int]

VECTOR_BYTES = 16
"""The widest load of one thread."""
# The remaining extents follow from register counts and load widths, not from timings.
GROUP_BYTES = 512
"""A program takes heads up to this many bytes of a row, which is one load of a warp."""
WARP_COUNT = 2
EDGES_PER_STEP = 4
SPARSE_DEGREE = 4
"""Below this mean degree, a step takes two edges."""
MERGE_UNROLL = 8
INTERPRETED_ROWS: int | None = 4096
"""The tile's rows in the interpreter, whose time depends mostly on the number of operations."""


def allocate_like(tensor: Tensor) -> Tensor:
    return torch.empty_like(tensor, memory_format=torch.contiguous_format)


def to_table(tensor: Tensor | None) -> Table | None:
    if tensor is None:
        return None
    if tensor.is_contiguous():
        return (tensor,)
    tensor = dense_rows(tensor)
    return tensor, tensor.stride(0)


@cache
def _choose_tile(
    head_count: int, width: int, item_bytes: int, is_sparse: bool
) -> tuple[Tile, Tile, int]:
    """Return the tile and the warp count for rows of `head_count` × `width` elements."""
    head_bytes = triton.next_power_of_2(max(width, 1)) * item_bytes
    heads = min(triton.next_power_of_2(max(head_count, 1)), max(1, GROUP_BYTES // head_bytes))
    row_threads = max(1, heads * head_bytes // VECTOR_BYTES)
    warp_count = min(16, max(WARP_COUNT, row_threads // 32))
    edges = 1 if row_threads > 32 * warp_count else 2 if is_sparse else EDGES_PER_STEP
    rows = max(1, 32 * warp_count // row_threads)
    tile = Tile(edges, rows, heads, head_count, item_bytes == 8)
    return tile, tile._replace(unroll=MERGE_UNROLL if edges > 1 else 1), warp_count


class LaunchPlan:
    """The launches over one adjacency, for rows of `head_count` × `width` of `like`'s type."""

    def __init__(
        self, index: Index, edge_count: int, head_count: int, width: int, like: Tensor
    ) -> None:
        *self._adjacency, self._segments, self._hubs = index
        self._like = like
        row_count = index[0].shape[0] - 1
        self.segment_count = row_count if self._segments is None else self._segments.shape[0]
        self.chunk_count = self.segment_count - row_count
        is_sparse = edge_count < SPARSE_DEGREE * row_count
        self._tile, self._merge_tile, self._warp_count = _choose_tile(
            head_count, width, like.itemsize, is_sparse
        )
        if like.is_cpu and INTERPRETED_ROWS:
            hub_count = self._hubs.shape[0] if self.chunk_count else 0
            self._tile, self._merge_tile = (
                self._tile._replace(unroll=1, rows=min(INTERPRETED_ROWS, 1 << count.bit_length()))
                for count in (self.segment_count, hub_count)
            )

    @property
    def program_count(self) -> int:
        """The number of programs for each group of heads, in a launch over the segments."""
        return -(-self.segment_count // self._tile.rows)

    def allocate(self, *shape: int) -> Tensor:
        """Return an uninitialised tensor of the computing type."""
        return self._like.new_empty(shape, dtype=computing_type(self._like))

    def allocate_partials(self, like: Tensor | None) -> Table | None:
        """Return a table for what the chunks contribute to the rows of `like`, if there are any."""
        if like is None or not self.chunk_count:
            return None
        return (self.allocate(self.chunk_count, *like.shape[1:]),)

    def run(self, kernel: Any, *arguments: Any) -> None:
        """Launch `kernel` over the segments."""
        work = Work._make((*self._adjacency, self._segments))
        self._launch(kernel, work, self.segment_count, arguments, self._tile)

    def merge(self, kernel: Any, *arguments: Any) -> None:
        """Launch `kernel` over the hubs, if there are any."""
        if self.chunk_count:
            work = Work(None, None, None, None, None, self._hubs)
            self._launch(kernel, work, self._hubs.shape[0], arguments, self._merge_tile)

    def _launch(self, kernel: Any, work: Work, count: int, arguments: Any, tile: Tile) -> None:
        grid = -(-count // tile.rows), -(-tile.head_count // tile.heads)
        if 0 in grid:
            return
        with torch.cuda.device_of(self._like):
            kernel[grid](
                work, count, *arguments, tile, num_warps=self._warp_count, enable_fp_fusion=True
            )


def jit_kernel(function: Any) -> Any:
    """`triton.jit` for a function of `work, count, ..., tile`, compiled once for any `count`."""
    return triton.jit(function, do_not_specialize=["count", "threshold"])
