"""A table of nodes and its edges as plain arrays, which may be read-only maps of files."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl
from scipy import sparse

from edgewise.data.table import Table


@dataclass(frozen=True)
class NodeArrays:
    """One graph. Node i has the incoming edges `offsets[i]` up to `offsets[i + 1]`."""

    rows: np.ndarray
    """int64 `[nodes]`, ascending: the row of the table that each node is."""
    offsets: np.ndarray
    """int64 `[nodes + 1]`."""
    sources: np.ndarray
    """int32 `[edges]`, with the added reverse edges."""
    edge_features: np.ndarray
    """float32 `[edges, edge inputs]`, in the order of `sources`. It may have no columns."""
    features: np.ndarray | sparse.csr_array
    """float32 `[nodes, inputs]`, degrees included: sparse where few cells are filled."""


@dataclass(frozen=True)
class PreparedNodes:
    table: Table
    id: str
    ids: pl.Series
    periods: Sequence[NodeArrays]
    """Ever larger graphs, of which the last is the whole. Only a split by time makes several.

    A batch may see only the first period that has all its rows.
    """
    input_names: Sequence[str]
    """For each of a node's inputs, the column that it came from."""
    content: Sequence[np.ndarray]
    """Stands for all the arrays when `--resume` checks that the data is the same."""

    def locate(self, rows: np.ndarray) -> tuple[int, np.ndarray]:
        """The first period that has all of `rows`, and the nodes that they are in it."""
        for number, period in enumerate(self.periods[:-1]):
            nodes = np.searchsorted(period.rows, rows)
            if (period.rows.take(nodes, mode="clip") == rows).all():
                return number, nodes
        return len(self.periods) - 1, rows
