"""Traversing an adjacency in tiles of `[rows, heads, width]`. Every tensor has these three axes.

A program owns `rows` segments (see `ops.schedule`) and one group of heads, and steps along the
segments together. A thread holds 16 bytes of a row. Each step takes `unroll` edges, as a tuple: it
issues all their loads before it uses any, so that the latencies overlap. They are not a fourth axis
because Triton would spread that over the threads, and exchange data through shared memory.

A table is a tuple of a pointer and, unless the tensor is contiguous, a row stride. Loops use
`while` because Triton 3.6's interpreter cannot take a `range` of a tensor with NumPy 2.4.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl


class Tile(NamedTuple):
    """The extents of a tile, which are powers of two, and the shape of the tables' rows."""

    unroll: int
    rows: int
    heads: int
    head_count: int
    is_float64: bool


class Work(NamedTuple):
    """The fields of an `Adjacency`, and a table of `Schedule` if there is one."""

    offsets: Any
    neighbours: Any
    edges: Any
    first: Any
    bases: Any
    segments: Any


class Segments(NamedTuple):
    slot: Any
    """The index in the launch, and so of a chunk's partial result."""
    row: Any
    start: Any
    length: Any
    degree: Any
    """That of the whole row, which exceeds `length` in a chunk."""
    mask: Any
    """False for padding."""


class Edge(NamedTuple):
    """One edge of each segment."""

    neighbour: Any
    number: Any
    """The index in the graph's edge order."""
    mask: Any
    """False where the segment has ended."""


@triton.jit
def arange(axis: tl.constexpr, length: tl.constexpr) -> Any:
    """Return 0 up to `length` along one axis of a tile."""
    steps = tl.arange(0, length)
    if axis == 0:
        return steps[:, None, None]
    elif axis == 1:
        return steps[None, :, None]
    else:
        return steps[None, None, :]


@triton.jit
def get_heads(tile: tl.constexpr) -> Any:
    return tl.program_id(1) * tile.heads + arange(1, tile.heads)


@triton.jit
def to_scalar(number: tl.tensor, tile: tl.constexpr) -> Any:
    return tl.full((), number, tl.float64 if tile.is_float64 else tl.float32)


@triton.jit
def widen(x: tl.tensor, tile: tl.constexpr) -> Any:
    return x.to(tl.float64 if tile.is_float64 else tl.float32)


@triton.jit
def create_accumulator(number: tl.constexpr, width: tl.constexpr, tile: tl.constexpr) -> Any:
    shape: tl.constexpr = tile.rows, tile.heads, triton.next_power_of_2(max(width, 1))
    return tl.full(shape, number, tl.float64 if tile.is_float64 else tl.float32)


@triton.jit
def sum_columns(x: tl.tensor) -> Any:
    return tl.sum(x, 2, keep_dims=True)


@triton.jit
def load_segments(work: tl.tuple, count: tl.tensor, tile: tl.constexpr) -> Any:
    """Return this program's segments, of `count` in the launch."""
    index = tl.program_id(0).to(tl.int64) * tile.rows + arange(0, tile.rows)
    mask = index < count
    if work.segments is None:
        row = index
        start = tl.load(work.offsets + row, mask, 0)
        length = (tl.load(work.offsets + row + 1, mask, 0) - start).to(tl.int32)
        degree = length
    else:
        fields = work.segments + 4 * index
        row, start = tl.load(fields, mask, -1), tl.load(fields + 1, mask, 0)
        length = tl.where(row >= 0, tl.load(fields + 2, mask, 0) - start, 0).to(tl.int32)
        degree = tl.load(fields + 3, mask, 0).to(tl.int32)
        mask = row >= 0
    return Segments(index, row, start, length, degree, mask)


@triton.jit
def _load_edge(work: tl.tuple, segments: tl.tuple, step: tl.tensor) -> Any:
    position, mask = segments.start + step, step < segments.length
    if work.neighbours is not None:
        neighbour = tl.load(work.neighbours + position, mask, 0).to(tl.int64)
        number = tl.load(work.edges + position, mask, 0).to(tl.int64)
    elif work.first is None:
        neighbour, number = position, position
    else:
        first = tl.load(work.first + segments.row, segments.mask, 0)
        neighbour = first + position - tl.load(work.offsets + segments.row, segments.mask, 0)
        if work.bases is None:
            number = position
        else:
            number = tl.load(work.bases + neighbour, mask, 0) + segments.row
    return Edge(neighbour, number, mask)


@triton.jit
def load_edges(work: tl.tuple, segments: tl.tuple, step: tl.tensor, tile: tl.constexpr) -> Any:
    """Return a tuple of the `Edge`s from `step` on. In a merge, a hub's edges are its chunks."""
    steps = (step,)
    for offset in tl.static_range(1, tl.constexpr(tile.unroll)):
        steps += (step + offset,)  # type: ignore[assignment]
    return [_load_edge(work, segments, index) for index in steps]


@triton.jit
def _get_columns(width: tl.constexpr, tile: tl.constexpr) -> Any:
    """Return the offsets of this program's elements within a row, and a mask of the real ones."""
    head, column = get_heads(tile), arange(2, triton.next_power_of_2(width))
    return head * width + column, (head < tile.head_count) & (column < width)


@triton.jit
def _get_pointers(
    table: tl.tuple, index: tl.tensor, mask: tl.tensor, width: tl.constexpr, tile: tl.constexpr
) -> Any:
    columns, is_real = _get_columns(width, tile)
    stride = tile.head_count * width if len(table) == 1 else table[1]
    return tl.broadcast(table[0] + index * stride + columns, mask & is_real)


@triton.jit
def load_rows(
    table: tl.tuple, index: tl.tensor, mask: tl.tensor, width: tl.constexpr, tile: tl.constexpr
) -> Any:
    """Return rows of `table` in the computing type. Masked and padded elements are zero."""
    if width == 0:
        return to_scalar(0.0, tile)
    else:
        pointers, mask = _get_pointers(table, index, mask, width, tile)
        return widen(tl.load(pointers, mask, 0.0), tile)


@triton.jit
def store_rows(
    table: tl.tuple,
    index: tl.tensor,
    rows: tl.tensor,
    mask: tl.tensor,
    width: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """Store `rows` in the type of `table`, unless that is None."""
    if table is not None and width > 0:
        pointers, mask = _get_pointers(table, index, mask, width, tile)
        tl.store(pointers, rows, mask)


@triton.jit
def is_whole_row(segments: tl.tuple) -> Any:
    return segments.mask & (segments.length == segments.degree)


@triton.jit
def is_chunk(segments: tl.tuple) -> Any:
    return segments.mask & (segments.length != segments.degree)


@triton.jit
def store_result(
    table: tl.tuple,
    partials: tl.tuple,
    segments: tl.tuple,
    rows: tl.tensor,
    width: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """Store the results of whole rows in `table`, and those of chunks in `partials`."""
    store_rows(table, segments.row, rows, is_whole_row(segments), width, tile)
    store_rows(partials, segments.slot, rows, is_chunk(segments), width, tile)


@triton.jit
def sum_partials(
    work: tl.tuple, hubs: tl.tuple, partials: tl.tuple, width: tl.constexpr, tile: tl.constexpr
) -> Any:
    """Return the sum of each hub's rows of `partials`."""
    total = create_accumulator(0.0, width, tile)
    if partials is not None and width > 0:
        step, step_count = 0, tl.max(hubs.length)
        while step < step_count:
            chunks = load_edges(work, hubs, step, tile)
            step += tile.unroll
            rows = [load_rows(partials, chunk.number, chunk.mask, width, tile) for chunk in chunks]
            for i in tl.static_range(len(rows)):
                total += rows[i]
    return total
