"""The weights and attributes of edges as inputs, for nodes and for series."""

import logging
from collections.abc import Sequence

import numpy as np
import polars as pl
import torch

from edgewise.data.edges import Edges
from edgewise.data.errors import listing
from edgewise.data.features import Column, fit_columns
from edgewise.data.numbers import holds_numbers
from edgewise.data.table import ID_NAMES
from edgewise.data.times import holds_dates

log = logging.getLogger(__name__)

_MOST_CATEGORIES = 64  # edge inputs are dense, so their width must not grow with the file


def fit_edge_columns(
    edges: Edges, training: np.ndarray, left_out: Sequence[str], categorical: Sequence[str] = ()
) -> list[Column]:
    """Describe the columns that vary among the edges at the nodes that `training` marks."""
    table = edges.table
    taken = [*edges.ends, *map(table.find, [*left_out, *ID_NAMES, "split"])]
    if not (names := table.other_columns(taken)):
        return []
    rows = np.flatnonzero(training[edges.index[0]] | training[edges.index[1]])
    names = [name for name in names if _varies(table[name], rows)]
    dates = [name for name in names if not holds_numbers(table[name]) and holds_dates(table[name])]
    if dates := [name for name in dates if name not in map(table.find, categorical)]:
        log.warning(f"Left out of the edge inputs, as dates: {listing(dates)}.")
    names = [name for name in names if name not in dates]
    classes = {column for column in map(table.find, categorical) if column}
    return fit_columns(table, names, rows, classes, "Edge inputs", _MOST_CATEGORIES)


def _varies(cells: pl.Series, rows: np.ndarray) -> bool:
    return bool(len(rows) and cells.ne_missing(cells[int(rows[0])]).to_numpy()[rows].any())


def edge_tensor(features: np.ndarray, device: torch.device) -> torch.Tensor | None:
    """None if the edges have no features."""
    return torch.from_numpy(features).to(device, torch.float32) if features.shape[1] else None
