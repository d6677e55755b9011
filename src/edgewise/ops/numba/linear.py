"""Linear maps of many rows, and the gradients of their weights.

BLAS is tuned for square matrices. These kernels keep a few rows in the cache while every map is
applied to them, add biases as they store, and use the widest vectors on any maker's processor.
"""

from collections.abc import Sequence
from typing import Annotated, Any

from numba import types
from torch import Tensor

from edgewise.ops.numba.arguments import ArrayOf, TableOf
from edgewise.ops.numba.formulas import write, write_sum
from edgewise.ops.numba.launch import MAX_SPANS, Kernel, Span, inlined
from edgewise.ops.numba.part_rows import read_first, write_first
from edgewise.ops.numba.products import PanelLayout, Panels, in_panels, padded, product, words
from edgewise.ops.numba.rows import prefetch, scratch
from edgewise.ops.numba.tiles import TILE_EDGES, slots_like
from edgewise.ops.numba.views import table_at, view, width_of
from edgewise.ops.pages import fresh

TILE_ROWS = 48
SPAN_PRODUCTS = 1_500_000
"""Multiplications in a span: 6 to 30 µs."""
ROWS_PER_SUM = 256
"""A span's own sum of a weight's gradient must cover this many rows to be worth its memory."""
MAX_SUMS = 32
CACHED_NUMBERS = 2**14
"""Matrices with no more numbers than this are read where they lie."""

# A kernel gets an order for each product, of these words. A table has an address and a stride, and
# the right factor of a map then the step between its panels. The last two are the factors' widths.
OUT, LEFT, ADDEND, RIGHT = 0, 2, 4, 6
PANEL_STEP, LEFT_WIDTH, RIGHT_WIDTH, ORDER_WORDS = range(8, 12)

Words = Annotated[Any, ArrayOf(types.int64)]
Panel = Annotated[Any, TableOf("panel")]


def apply(
    maps: Sequence[tuple[Tensor, Tensor, Tensor, Tensor | None]], *, transposed: bool
) -> None:
    """out = rows · matrix + addend for each such four, in order. A vector is added to each row.

    The tables are all of one length, and `transposed` goes for all the matrices.
    """
    count, dtype = maps[0][0].shape[0], maps[0][0].dtype
    matrices = [matrix for _, _, matrix, _ in maps]
    numbers = sum(matrix.numel() for matrix in matrices)
    places, repacked = in_panels(matrices, transposed=transposed, repack=numbers > CACHED_NUMBERS)
    orders: list[int] = []
    for (out, rows, _, addend), place in zip(maps, places, strict=True):
        orders += *_table(out), *_table(rows), *_table(addend), *place, rows.shape[1], out.shape[1]
    spans = _spans(count * numbers, min(count // TILE_ROWS, MAX_SPANS))
    _apply(PanelLayout.of(dtype), spans, 1, count, words(orders), len(orders), None)
    del repacked  # the places were in it


def summed_products(pairs: Sequence[tuple[Tensor | None, Tensor]]) -> list[Tensor]:
    """leftᵀ · right for each pair of tables, all of one length. A left of None is all ones."""
    count, dtype = pairs[0][1].shape[0], pairs[0][1].dtype
    shapes = [(1 if left is None else left.shape[1], right.shape[1]) for left, right in pairs]
    spans = _spans(count * sum(a * b for a, b in shapes), min(count // ROWS_PER_SUM, MAX_SUMS))
    orders: list[int] = []
    sums = []
    for (left, right), (a, b) in zip(pairs, shapes, strict=True):
        # A narrow right factor would leave most of each panel empty.
        swapped = left is not None and 3 * b * padded(a, dtype) < 2 * a * padded(b, dtype)
        first, second, shape = (right, left, (b, a)) if swapped else (left, right, (a, b))
        part = fresh(dtype, spans, b) if left is None else fresh(dtype, spans, *shape)
        sums.append((part, swapped))
        orders += part.data_ptr(), shape[1], *_table(first), 0, 0, *_table(second), 0, *shape
    _add_products(PanelLayout.of(dtype), spans, 1, count, words(orders), len(orders), None)
    return [part.sum(0).T.contiguous() if swapped else part.sum(0) for part, swapped in sums]


def _table(x: Tensor | None) -> tuple[int, int]:
    return (0, 0) if x is None else (x.data_ptr(), x.stride(0) if x.dim() == 2 else 0)


def _spans(products: int, most: int) -> int:
    """A power of two, which divides evenly among most numbers of threads."""
    return 1 << max(min(products // SPAN_PRODUCTS, most), 1).bit_length() - 1


@inlined
def _rows_from(like: Any, orders: Any, at: int, first: int) -> Any:
    return view(like, table_at(like, orders[at], orders[at + 1]), first, 0)


@Kernel
def _apply(span: Span, count: int, orders: Words, length: int, like: Panel) -> None:
    """A worker owns rows, and takes a tile of them through all the orders."""
    for first in range(span.start, span.stop, TILE_ROWS):
        rows = min(TILE_ROWS, span.stop - first)
        for at in range(0, length, ORDER_WORDS):
            out = _rows_from(like, orders, at + OUT, first)
            left = _rows_from(like, orders, at + LEFT, first)
            addend, add = _rows_from(like, orders, at + ADDEND, first), orders[at + ADDEND] != 0
            right = Panels(_rows_from(like, orders, at + RIGHT, 0), orders[at + PANEL_STEP])
            shape = rows, orders[at + LEFT_WIDTH], orders[at + RIGHT_WIDTH]
            product(out, addend, add, left, right, shape, outer=False, exact=True)


@Kernel
def _add_products(span: Span, count: int, orders: Words, length: int, like: Panel) -> None:
    """A worker owns rows, and adds them up in its own matrix of each order's sums."""
    panel, size = slots_like(like), width_of(like[0])
    for first in range(span.start, span.stop, TILE_EDGES):
        inner, add = min(TILE_EDGES, span.stop - first), first > span.start
        for at in range(0, length, ORDER_WORDS):
            rows, columns = orders[at + LEFT_WIDTH], orders[at + RIGHT_WIDTH]
            sums = _rows_from(like, orders, at + OUT, span.number * rows)
            left = _rows_from(like, orders, at + LEFT, first)
            right = _rows_from(like, orders, at + RIGHT, first)
            for column in range(0, columns, size):
                out, strip = view(like, sums, 0, column), view(like, right, 0, column)
                filled = min(size, columns - column)
                if orders[at + LEFT] == 0:
                    _add_rows(out, strip, inner, filled, add)
                    continue
                for row in range(inner):
                    read_first(panel[row], strip[row], filled)
                    prefetch(strip[row + TILE_EDGES])
                shape = rows, inner, filled
                product(out, out, add, left, Panels(panel, 0), shape, outer=True, exact=True)


@inlined
def _add_rows(out: Any, table: Any, rows: int, columns: int, add: bool) -> None:
    total, space = write(scratch(out), 0.0), scratch(out)
    for row in range(rows):
        write_sum(total, total, read_first(space, table[row], columns))
    write_sum(total, total, read_first(space, out[0], columns if add else 0))
    write_first(out[0], total, columns)
