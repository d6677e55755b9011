"""Edges grouped by target, with the missing reverses found, in time linear in their number."""

from itertools import pairwise

import numpy as np
import torch

from edgewise.data.errors import InputError
from edgewise.data.progress import Progress
from edgewise.graph.sorting import from_ends

MOST_EDGES = 2**31 - 1

_EDGES_AT_ONCE = 1 << 16  # few enough that sorting and searching them stays in the CPU's cache


def check_edge_count(count: int, name: str) -> None:
    if count > MOST_EDGES:
        raise InputError(
            f"{name} makes {count:,} edges, counting any reverses that are added, but a graph "
            f"holds up to {MOST_EDGES:,}."
        )


def grouped(ends: np.ndarray, others: np.ndarray, size: int) -> list[np.ndarray]:
    """Where each node's edges start, and then their `others` and numbers, sorted by `ends`."""
    rows, columns = (torch.from_numpy(np.require(x, np.int32, ["C", "W"])) for x in (ends, others))
    by_end = from_ends(rows, columns, size)
    return [part.numpy() for part in by_end if part is not None]


def lacking_reverse(index: np.ndarray, size: int) -> np.ndarray:
    """Whether, for each edge from i to j, there is none from j to i."""
    source, target = index
    in_offsets, sources = grouped(target, source, size)[:2]
    out_offsets, targets, numbers = grouped(source, target, size)
    lacking = np.ones(len(source), bool)
    both = in_offsets + out_offsets
    cuts = np.unique(np.r_[0, np.searchsorted(both, np.arange(0, both[-1], _EDGES_AT_ONCE)), size])
    progress = Progress("Finding reverse edges", "nodes", size)

    def pairs(offsets: np.ndarray, neighbours: np.ndarray) -> np.ndarray:
        nodes = np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))
        return nodes * size + neighbours[offsets[0] : offsets[-1]]

    for start, stop in pairwise(cuts):
        heard = np.sort(pairs(in_offsets[start : stop + 1], sources))
        told = pairs(out_offsets[start : stop + 1], targets)
        if len(heard):
            present = heard.take(np.searchsorted(heard, told), mode="clip") == told
            lacking[numbers[out_offsets[start] : out_offsets[stop]][present]] = False
        progress.advance(stop - start)
    return lacking
