"""A folder in the TU format (Morris et al. 2020), as tables of graphs, nodes and edges."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from edgewise.data.edges import Edges
from edgewise.data.errors import InputError, counted
from edgewise.data.reading import Source, read_table
from edgewise.data.table import Table

ID, LABEL = "id", "label"
_INDICATOR = "_graph_indicator.txt"


@dataclass(frozen=True)
class Folder:
    """Labels are in a column `label`, and attributes in `attribute_1`, `attribute_2` and so on."""

    name: str
    graphs: Table
    """Starts with the column `id`, which counts from 1."""
    nodes: Table
    edges: Edges
    graph_of_node: np.ndarray

    @property
    def keys(self) -> pl.Series:
        """Graph 1 of one collection is not graph 1 of another."""
        return f"{self.name}/" + self.graphs[ID]


def is_folder(source: Source) -> bool:
    return isinstance(source, str | os.PathLike) and Path(source).is_dir()


def read_folder(source: Any, encoding: str) -> Folder:
    found = sorted(Path(source).glob(f"*{_INDICATOR}")) if is_folder(source) else []
    if len(found) != 1:
        where = source if isinstance(source, str | os.PathLike) else "A data frame"
        raise InputError(f"{where} is not a TU folder, which has one file NAME{_INDICATOR}.")
    name = found[0].name.removesuffix(_INDICATOR)
    stem = found[0].with_name(name)

    indicator = _read(found[0], encoding)
    (graph_of_node,) = _counting_from_one(indicator, 1, len(indicator), "graph")
    sizes = np.bincount(graph_of_node)
    if not sizes.all():
        raise InputError(f"{indicator.name}: graph {sizes.argmin() + 1} has no node.")
    pairs = _read(Path(f"{stem}_A.txt"), encoding)
    index = _counting_from_one(pairs, 2, len(indicator), "node")
    crossing = pl.Series(graph_of_node[index[0]] != graph_of_node[index[1]])
    pairs.reject(crossing, list(pairs.columns)[1], "is a node of another graph")

    graphs = _described(stem, "graph", len(sizes), encoding)
    ids = pl.Series(np.arange(1, len(sizes) + 1)).cast(pl.String)
    graphs = Table(graphs.name, {ID: ids, **graphs.columns}, graphs.lines, ",")
    edges = Edges(index, _described(stem, "edge", len(pairs), encoding), [])
    nodes = _described(stem, "node", len(indicator), encoding)
    return Folder(name, graphs, nodes, edges, graph_of_node)


def _read(path: Path, encoding: str) -> Table:
    return read_table(path, encoding=encoding, is_data=lambda row: True)


def _counting_from_one(table: Table, width: int, most: int, what: str) -> np.ndarray:
    """The `[width, rows]` numbers of the table, made to count from 0."""
    if len(table.columns) != width:
        found = counted(len(table.columns), "number")
        raise InputError(f"{table.name} has {found} a line, not {width}.")
    columns = []
    for name, cells in table.columns.items():
        numbers = cells.cast(pl.Float64, strict=False)  # NumPy's savetxt writes 1 as 1.0e+00
        bad = ~(numbers.is_between(1, most) & (numbers == numbers.floor())).fill_null(False)
        table.reject(bad, name, f"is not the number of a {what}", "They count from 1.")
        columns.append(numbers.to_numpy().astype(np.int64) - 1)
    return np.stack(columns)


def _described(stem: Path, what: str, count: int, encoding: str) -> Table:
    """The labels and attributes of the graphs, the nodes or the edges, as far as there are any."""
    columns = {}
    for kind in (LABEL, "attribute"):
        path = Path(f"{stem}_{what}_{kind}s.txt")
        if not path.exists():
            continue
        table = _read(path, encoding)
        if len(table) != count:
            raise InputError(f"{path} has {len(table):,} lines, but there are {count:,} {what}s.")
        for number, cells in enumerate(table.columns.values(), 1):
            columns[kind if (kind, number) == (LABEL, 1) else f"{kind}_{number}"] = cells
    return Table(f"{stem}_{what}_*.txt", columns, np.arange(1, count + 1), ",")
