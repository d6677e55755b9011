"""The structure and the features of a graph as arrays, kept in the cache if the files are large."""

import logging
from collections.abc import Sequence
from dataclasses import asdict

import numpy as np
from scipy import sparse

from edgewise.data import cache, incoming, room
from edgewise.data.edges import Edges
from edgewise.data.features import (
    Column,
    Entries,
    degree_inputs,
    first_inputs,
    input_matrix,
    total_width,
)
from edgewise.data.progress import Progress
from edgewise.data.table import Table

log = logging.getLogger(__name__)

_CELLS_AT_ONCE = 1 << 21
# Above this share of filled cells, a dense product is faster than visiting each one.
SPARSE_DENSITY = 0.1


def prepare_structure(
    edges: Edges, present: np.ndarray, columns: Sequence[Column], *, directed: bool
) -> cache.Prepared:
    """The graph between the nodes that `present` marks, numbered from 0.

    Its arrays are "offsets" and "sources" for each node's incoming edges, "edge_features" in the
    same order, and "degrees" as inputs.
    """

    def build() -> cache.Pieces:
        each = room.DIRECTED_EDGE if directed else room.UNDIRECTED_EDGE
        each = room.EDGE_WITH_INPUTS + 4 * total_width(columns) if columns else each
        count = len(edges.table)
        room.check_room(count * each, f"the {count:,} edges of {edges.table.name}")
        if edges.digest:
            log.info(f"Grouping the edges of {edges.table.name} by their targets.")
        index, origins = edges.flowing(len(present), directed=directed)
        size = int(present.sum())
        if size < len(present):
            kept = present[index[0]] & present[index[1]]
            index, origins = (present.cumsum(dtype=np.int32) - 1)[index[:, kept]], origins[kept]
        if not columns:
            del origins
        yield "degrees", degree_inputs(index, size)
        offsets, sources, order = incoming.grouped(index[1], index[0], size)
        del index
        yield "offsets", offsets
        yield "sources", sources
        del sources
        features = input_matrix(edges.table, columns)
        if not columns:
            yield "edge_features", np.empty((len(order), 0), np.float32)
            return
        for part in np.array_split(order, 1 + len(order) * features.shape[1] // _CELLS_AT_ONCE):
            yield "edge_features", features.take(origins.take(part), axis=0)

    described = [cache.array_digest(present), [*map(asdict, columns)], directed]
    key = edges.digest and ["structure", edges.digest, columns and edges.table.digest, *described]
    return cache.prepare(key, build)


def prepare_features(
    table: Table, present: np.ndarray, columns: Sequence[Column], extra: np.ndarray
) -> cache.Prepared:
    """The inputs of the rows that `present` marks, followed by the columns of `extra`.

    `feature_matrix` makes a matrix of the arrays.
    """
    size, width = len(extra), total_width(columns) + extra.shape[1]

    def build() -> cache.Pieces:
        entries = _entries(table, present, columns)
        filled = sum(len(rows) for rows, _, _ in entries) + int(np.count_nonzero(extra))
        dense = filled > SPARSE_DENSITY * size * width
        # SciPy would copy indices that are wider than they need to be.
        index_type = np.int32 if filled < 2**31 else np.int64
        step = 1 + _CELLS_AT_ONCE * size // (size * width if dense else filled + 1)
        done = 0
        if not dense:
            yield "offsets", np.zeros(1, index_type)
        for start in range(0, size, step):
            part = _rows(entries, extra, start, min(start + step, size), width)
            if dense:
                yield "dense", part.toarray()
                continue
            part = part.tocsr()
            yield "offsets", part.indptr[1:].astype(index_type) + done
            yield "positions", part.indices.astype(index_type)
            yield "values", part.data
            done += part.nnz

    described = [*map(cache.array_digest, (present, extra)), [*map(asdict, columns)]]
    return cache.prepare(table.digest and ["features", table.digest, *described], build)


def feature_matrix(features: cache.Prepared, width: int) -> np.ndarray | sparse.csr_array:
    arrays = features.arrays
    if "dense" in arrays:
        return arrays["dense"]
    parts = arrays["values"], arrays["positions"], arrays["offsets"]
    return sparse.csr_array(parts, shape=(len(arrays["offsets"]) - 1, width))


def _entries(table: Table, present: np.ndarray, columns: Sequence[Column]) -> list[Entries]:
    """Each column's entries, in as little as five bytes apiece, since all are held at once."""
    places = present.cumsum(dtype=np.int32) - 1
    every = np.arange(places[-1] + 1, dtype=np.int32)
    progress = Progress(f"Preparing the inputs in {table.name}", "columns", len(columns))
    found = []
    for column, start in zip(columns, first_inputs(columns), strict=True):
        if table.digest:
            room.check_room(len(table) * room.CELL, f"column {column.name!r} of {table.name}")
        rows, positions, values = column.entries(table)
        if len(every) < len(present):
            kept = present[rows]
            rows, positions, values = places[rows[kept]], positions[kept], values[kept]
        rows = every if len(rows) == len(every) else rows.astype(np.int32)
        narrow = np.min_scalar_type(start + column.width)
        found.append((rows, positions.astype(narrow) + narrow.type(start), values))
        progress.advance()
    return found


def _rows(
    entries: list[Entries], extra: np.ndarray, start: int, stop: int, width: int
) -> sparse.coo_array:
    rows, positions = extra[start:stop].nonzero()
    parts = []
    for column in entries:
        first, last = np.searchsorted(column[0], np.array([start, stop], np.int32))
        parts.append([array[first:last] for array in column])
    values = extra[start:stop][rows, positions]
    parts.append([rows + start, positions + (width - extra.shape[1]), values])
    rows, positions, values = map(np.concatenate, zip(*parts, strict=True))
    return sparse.coo_array((values, (rows - start, positions)), shape=(stop - start, width))
