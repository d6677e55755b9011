"""Matrix products inside a kernel, where a call to BLAS would cost more than a small product.

The right factor is read in panels: strips of columns two registers wide. Each element of the result
is summed in order, so it does not depend on which other rows were computed with it.
"""

from array import array
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import torch
from numba import types
from torch import Tensor

from edgewise.ops.numba.arguments import ArrayOf, TableOf
from edgewise.ops.numba.formulas import add_product, write, write_sum
from edgewise.ops.numba.launch import Kernel, Span, inlined
from edgewise.ops.numba.part_rows import read_first, write_first
from edgewise.ops.numba.rows import CACHE_LINE, prefetch, scratch
from edgewise.ops.numba.views import element, table_at, view, width_of
from edgewise.ops.pages import fresh

PANEL_BYTES = CACHE_LINE * (2 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 1)
SHARED_COPY = 100_000
"""Copying this many numbers takes long enough to repay waking other threads."""

Place = tuple[int, int, int]
"""The address of a matrix, and the distances in numbers between its rows and between its panels."""


class PanelLayout(NamedTuple):
    dtype: torch.dtype
    panel: int
    heads: int = 1

    @staticmethod
    def of(dtype: torch.dtype) -> "PanelLayout":
        return PanelLayout(dtype, PANEL_BYTES // dtype.itemsize)


class Panels(NamedTuple):
    """The first panel as a table, and the distance in numbers from one panel to the next."""

    first: Any
    step: int


def padded(width: int, dtype: torch.dtype) -> int:
    """Results are written in whole panels, so their rows need this much room."""
    return width + -width % (PANEL_BYTES // dtype.itemsize)


def in_panels(
    matrices: Sequence[Tensor], *, transposed: bool, repack: bool
) -> tuple[list[Place], Tensor | None]:
    """Where the panels of contiguous matrices lie, and the copy to keep while they are read.

    Repacking makes each panel contiguous, so that it stays in cache. Matrices that are to be
    transposed, or that end in part of a panel, are always repacked.
    """
    dtype = matrices[0].dtype
    panel, shapes = PANEL_BYTES // dtype.itemsize, [x.shape for x in matrices]
    if not (repack or transposed or any(columns % panel for _, columns in shapes)):
        return [(x.data_ptr(), x.shape[1], panel) for x in matrices], None
    shapes = [shape[::-1] for shape in shapes] if transposed else shapes
    sizes = [rows * padded(columns, dtype) for rows, columns in shapes]
    copy = fresh(dtype, sum(sizes))
    places, address = [], copy.data_ptr()
    orders: list[int] = []
    for x, (rows, columns), size in zip(matrices, shapes, sizes, strict=True):
        places.append((address, panel, rows * panel))
        orders += x.data_ptr(), address, rows, columns
        address += size * dtype.itemsize
    spans = len(matrices) if sum(sizes) > SHARED_COPY else 1
    _repack(PanelLayout.of(dtype), spans, 1, len(matrices), words(orders), transposed, None, None)
    return places, copy


def words(numbers: list[int]) -> Tensor:
    """`torch.tensor` for int64, in a fifth of the time."""
    return torch.frombuffer(array("q", numbers), dtype=torch.int64)


@Kernel
def _repack(
    span: Span,
    count: int,
    orders: Annotated[Any, ArrayOf(types.int64)],
    transposed: bool,
    like: Annotated[Any, TableOf("panel")],
    number: Annotated[Any, TableOf(1)],
) -> None:
    """A worker owns matrices. Each has the addresses of source and copy, and the copy's shape."""
    size = width_of(like[0])
    for at in range(4 * span.start, 4 * span.stop, 4):
        rows, columns = orders[at + 2], orders[at + 3]
        source = table_at(like, orders[at], rows if transposed else columns)
        for first in range(0, columns, size):
            panel = view(like, table_at(like, orders[at + 1], size), first // size * rows, 0)
            filled = min(size, columns - first)
            for row in range(rows):
                if filled == size and not transposed:
                    write(panel[row], view(like, source, row, first)[0])
                    continue
                write(panel[row], 0.0)
                for lane in range(filled):
                    place = (first + lane, row) if transposed else (row, first + lane)
                    write(view(number, panel, row, lane)[0], element(source, place[0], place[1]))


@inlined
def multiply(out: Any, left: Any, right: Panels, rows: int, inner: int, columns: int) -> None:
    """out = left · right, written in whole panels."""
    out, left = view(right.first, out, 0, 0), view(right.first, left, 0, 0)
    product(out, out, False, left, right, (rows, inner, columns), outer=False, exact=False)


@inlined
def add_outer_products(
    out: Any, left: Any, right: Any, rows: int, inner: int, columns: int
) -> None:
    """out += leftᵀ · right. `inner` counts the factors' rows, and `out` is shaped like a panel."""
    panels = Panels(view(out, right, 0, 0), width_of(out[0]))
    left, shape = view(out, left, 0, 0), (rows, inner, columns)
    product(out, out, True, left, panels, shape, outer=True, exact=False)


@inlined
def product(
    out: Any, addend: Any, add: bool, left: Any, right: Panels, shape: Any, outer: bool, exact: bool
) -> None:
    """out = left · right, or leftᵀ · right if `outer`, plus `addend` if `add`.

    `shape` counts rows, inner terms and columns. Unless `exact`, the last panel is written whole.
    """
    (rows, inner, columns), size = shape, width_of(out[0])
    for number in range((columns + size - 1) // size):
        panel, row, column = view(out, right.first, 0, number * right.step), 0, number * size
        lanes = columns - column if exact else size
        site = view(out, out, 0, column), view(out, addend, 0, column), add, lanes
        while rows - row >= 6 and rows - row != 8:  # two fours beat a six and a half-empty four
            _strip(site, left, panel, row, 6, inner, outer, 6)
            row += 6
        while row < rows:
            _strip(site, left, panel, row, min(rows - row, 4), inner, outer, 4)
            row += 4


@inlined
def _strip(
    site: Any, left: Any, panel: Any, first: int, rows: int, inner: int, outer: bool, held: int
) -> None:
    """Up to `held` rows of one panel. Six fill the registers, and four still hide FMA latency."""
    out = site[0]
    sums = scratch(out), scratch(out), scratch(out), scratch(out), scratch(out), scratch(out)
    # LLVM unrolls the innermost loop below. The others are written out, or it would not keep the
    # sums in registers throughout.
    write(sums[0], 0.0), write(sums[1], 0.0), write(sums[2], 0.0)
    write(sums[3], 0.0), write(sums[4], 0.0), write(sums[5], 0.0)
    for row in range(held):
        prefetch(out[first + row])
    for k in range(inner):
        for row in range(held):
            at = first + min(row, rows - 1)
            factor = element(left, k, at) if outer else element(left, at, k)
            add_product(sums[row], panel[k], factor)
    part = site, first, rows
    _store(part, 0, sums[0]), _store(part, 1, sums[1]), _store(part, 2, sums[2])
    _store(part, 3, sums[3]), _store(part, 4, sums[4]), _store(part, 5, sums[5])


@inlined
def _store(part: Any, row: int, sums: Any) -> None:
    (out, addend, add, lanes), first, rows = part
    if row < rows and lanes >= width_of(sums):
        write(out[first + row], write_sum(sums, sums, addend[first + row]) if add else sums)
    elif row < rows:
        if add:
            write_sum(sums, sums, read_first(scratch(out), addend[first + row], lanes))
        write_first(out[first + row], sums, lanes)
