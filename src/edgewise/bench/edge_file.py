"""An edge file with no table of nodes beside it: the nodes are those that the file names."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from edgewise.data import graph_files
from edgewise.data.edges import Edges, read_edges
from edgewise.data.numbers import holds_numbers
from edgewise.data.reading import Source, read_table
from edgewise.data.table import Table, name_key

_SMALLEST_MATRIX = 4  # narrower tables are taken for lists


def read_alone(source: Source, columns: Sequence[str] | None, encoding: str) -> tuple[Edges, int]:
    """The edges and the number of nodes. Numbered nodes keep their order, and so their locality."""
    names = [*(columns or ()), "source", "target"]
    ids: pl.Series | None
    if graph_files.is_graph_file(source):
        ids, *_ = graph_files.read_node_table(source, "").columns.values()
    else:
        cells = read_table(
            source,
            encoding=encoding,
            expected=names,
            is_data=lambda row: True,
            comments="#%",
            quote_records=True,
        )
        ids = _matrix_ids(cells, names)
    if ids is not None:
        return read_edges(source, ids, columns=columns, encoding=encoding), len(ids)
    edges = read_edges(source, _possible_ids(cells), columns=columns, encoding=encoding)
    used = np.bincount(edges.index.ravel()) > 0
    return replace(edges, index=(used.cumsum() - 1)[edges.index], digest=None), int(used.sum())


def _possible_ids(cells: Table) -> pl.Series:
    """Every cell, but for a first row that looks like a header: its names do not come again."""
    first = pl.concat([column[:1] for column in cells.columns.values()])
    ids = pl.concat([column[1:].unique() for column in cells.columns.values()]).drop_nulls()
    ends = first[:2].drop_nulls()
    if cells.separator is None or ends.is_in(ids.implode()).any() or holds_numbers(ends):
        ids = pl.concat([ids, first.drop_nulls()])
    return ids.unique().to_frame().sort(pl.first().str.len_bytes(), pl.first()).to_series()


def _matrix_ids(cells: Table, names: Sequence[str]) -> pl.Series | None:
    """The labels of an adjacency matrix, or numbers if it has none. None for a list of edges."""
    columns = list(cells.columns.values())
    rows, width = len(cells), len(columns)
    if cells.separator is None or width < _SMALLEST_MATRIX or abs(rows - width) > 1:
        return None
    top, left = pl.concat([column[:1] for column in columns]), columns[0]
    named = set(map(name_key, top.drop_nulls())) & set(map(name_key, names))
    if named or not all(holds_numbers(column[1:]) for column in columns[1:]):
        return None
    if rows != width:
        labels = top if rows > width else left
    elif top[1:].is_unique().all() and set(top[1:]) == set(left[1:]) and top[0] not in top[1:]:
        labels = top[1:]
    else:
        return pl.int_range(rows, eager=True).cast(pl.String)
    return labels if labels.is_unique().all() and not labels.has_nulls() else None
