"""Walking a span's edges a tile at a time, with one number per edge and head kept on the stack.

A kernel makes several short loops over each tile. The processor overlaps more edges in those than
in one long loop, and the exponentials between them fill whole registers, however few the heads.
"""

from typing import Any, NamedTuple

from llvmlite import ir
from numba import types

from edgewise.ops.numba.formulas import write
from edgewise.ops.numba.lanes import Lanes, exp
from edgewise.ops.numba.launch import Rows, Span, inlined
from edgewise.ops.numba.rows import (
    CACHE_LINE,
    INT64,
    Row,
    Table,
    on_stack,
    primitive,
    row_update,
)
from edgewise.ops.numba.views import width_of

TILE_EDGES = 64


class Tile(NamedTuple):
    """Positions start to stop: whole rows, or a part of one that is too long for a tile."""

    first_row: int
    stop_row: int
    start: int
    stop: int


@inlined
def first_tile(rows: Rows, span: Span) -> Tile:
    return _tile_from(rows, span, span.start, rows.offsets[span.start])


@inlined
def next_tile(rows: Rows, span: Span, tile: Tile) -> Tile:
    """After the span's last tile, `first_row` is `span.stop`."""
    unfinished = rows.offsets[tile.stop_row] > tile.stop
    return _tile_from(rows, span, tile.stop_row - unfinished, tile.stop)


@inlined
def _tile_from(rows: Rows, span: Span, row: int, start: int) -> Tile:
    stop_row = min(row + 1, span.stop)
    while stop_row < span.stop and rows.offsets[stop_row + 1] - start <= TILE_EDGES:
        stop_row += 1
    return Tile(row, stop_row, start, min(rows.offsets[stop_row], start + TILE_EDGES))


@inlined
def part_of(rows: Rows, row: int, tile: Tile) -> tuple[int, int, bool, bool]:
    """A row's positions in the tile, from start to stop, and whether it begins and ends there."""
    start, stop = rows.offsets[row], rows.offsets[row + 1]
    return max(start, tile.start), min(stop, tile.stop), start >= tile.start, stop <= tile.stop


@inlined
def resume(total: Any, so_far: Any, begins: bool) -> None:
    """Start a row's sum. Between tiles it waits in its result, and takes up no registers."""
    if begins:
        write(total, 0.0)
    else:
        write(total, so_far)


@inlined
def exponentiate(slots: Any, tile: Tile) -> None:
    lines = _as_lines(slots)
    for line in range(-((tile.start - tile.stop) * _stride(slots) // width_of(lines[0]))):
        _write_exp(lines[line])


@row_update
def _write_exp(row: Lanes) -> Lanes:
    return exp(row)


def _table(builder: Any, pointer: Any, stride: int) -> Any:
    kind = ir.LiteralStructType([pointer.type, INT64])
    return builder.insert_value(builder.insert_value(kind(None), pointer, 0), INT64(stride), 1)


def _emit_slots(_: Any, context: Any, builder: Any, sig: Any, args: Any) -> Any:
    row = sig.return_type.row
    return _table(builder, on_stack(builder, row, TILE_EDGES), row.heads * row.width)


def _emit_as_lines(_: Any, context: Any, builder: Any, sig: Any, args: Any) -> Any:
    return _table(builder, builder.extract_value(args[0], 0), sig.return_type.row.width)


@primitive(lambda like: like, _emit_slots)
def slots_like(table: Any) -> Any:
    """A table on the stack with a row for each edge of a tile, and one number for each head."""


@primitive(
    lambda slots: Table(Row(slots.row.stored, 1, CACHE_LINE // slots.row.stored.itemsize)),
    _emit_as_lines,
)
def _as_lines(slots: Any) -> Any:
    """The same numbers, a cache line to a row."""


@primitive(lambda _: types.int64, lambda _, c, b, sig, args: INT64(sig.args[0].row.heads))
def _stride(slots: Any) -> Any:
    """The number of heads, as a constant."""
