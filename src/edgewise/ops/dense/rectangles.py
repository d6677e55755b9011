"""A graph cut into rectangles of targets by sources, each of which is one dense call on the CPU.

A run of items of one shape is one rectangle. A band that needs a mask is cut into strips of
targets, each with only the sources in its reach, so its time and memory stay linear in the edges.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from edgewise.graph import Graph, band_of, packing_of, remember
from edgewise.graph.packing import Band
from edgewise.ops.dense import masks

STRIP_HEIGHTS = 64, 256
"""A strip is a quarter as tall as the band is wide, within these bounds. Taller ones compute more
pairs for nothing, and shorter ones take more calls."""


class Side(NamedTuple):
    """`length` rows from `start` on, and as many every `step` rows for the following items."""

    start: int
    length: int
    step: int


class Cells(NamedTuple):
    """Where a rectangle starts in the mask, and how far apart its items and its rows lie."""

    start: int
    item_step: int
    row_step: int


class Rectangle(NamedTuple):
    items: int
    targets: Side
    sources: Side
    cells: Cells | None
    causal: bool = False


class Cover(NamedTuple):
    rectangles: list[Rectangle]
    whole: bool
    """Whether there is one rectangle, which has every target and every source."""
    band_mask: Tensor | None


def needs_mask(targets: int, sources: int, band: Band) -> bool:
    """PyTorch needs none for all pairs, or for the lower triangle of a square."""
    triangle = band.after == 0 and targets == sources
    return band.before < sources - 1 or (band.after < targets - 1 and not triangle)


def strip_height(reach: int) -> int:
    lowest, highest = STRIP_HEIGHTS
    return min(max(reach // 4 // lowest * lowest, lowest), highest)


def cover_of(graph: Graph, dtype: torch.dtype, *, by_pairs: bool) -> Cover:
    """With `by_pairs`, the rectangles' cells are those of `masks.of_edges`."""
    if by_pairs:
        return remember(graph, "rectangles by pairs", lambda: _cut(graph, None, dtype))
    name = "rectangles float64" if dtype == torch.float64 else "rectangles"
    return remember(graph, name, lambda: _cut(graph, band_of(graph), dtype))


def _cut(graph: Graph, band: Band | None, dtype: torch.dtype) -> Cover:
    runs = packing_of(graph).runs
    if band is not None:
        most_targets, most_sources = max(r.targets for r in runs), max(r.sources for r in runs)
        band = Band(min(band.before, most_sources), min(band.after, most_targets))
        height = min(strip_height(sum(band)), most_targets)
    rectangles: list[Rectangle] = []
    first_target = first_source = first_cell = 0
    for items, targets, sources in runs:
        rows = Side(first_target, targets, targets), Side(first_source, sources, sources)
        if not targets or not sources:
            pass
        elif band is None:
            rectangles.append(
                Rectangle(items, *rows, Cells(first_cell, targets * sources, sources))
            )
        elif needs_mask(targets, sources, band):
            rectangles += _strips(items, *rows, band, height)
        else:
            rectangles.append(Rectangle(items, *rows, None, causal=band.after < targets - 1))
        first_target += items * targets
        first_source += items * sources
        first_cell += items * targets * sources
    whole = len(rectangles) == 1 and all(
        rectangles[0].items * rows.length == total
        for rows, total in [
            (rectangles[0].targets, first_target),
            (rectangles[0].sources, first_source),
        ]
    )
    if band is None or not any(rectangle.cells for rectangle in rectangles):
        return Cover(rectangles, whole, None)
    return Cover(rectangles, whole, masks.of_band(height, sum(band), dtype))


def _strips(items: int, targets: Side, sources: Side, band: Band, height: int) -> list[Rectangle]:
    shift = sources.length - targets.length  # the two sides of an item are aligned at their ends
    strips = []
    for top in range(max(-shift - band.after, 0), targets.length, height):
        bottom = min(top + height, targets.length)
        leftmost = top + shift - band.before
        left, right = max(leftmost, 0), min(bottom + shift + band.after, sources.length)
        strip = Rectangle(
            items,
            Side(targets.start + top, bottom - top, targets.step),
            Side(sources.start + left, right - left, sources.step),
            Cells(left - leftmost, 0, height + sum(band)),
        )
        strips.append(strip)
    return strips
