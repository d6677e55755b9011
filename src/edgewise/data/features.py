"""Input columns: their types, scalers and vocabularies, fitted on training rows."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal

import numpy as np
import polars as pl

from edgewise.data.errors import counted, listing
from edgewise.data.numbers import holds_numbers, read_numbers
from edgewise.data.progress import Progress
from edgewise.data.table import Table, name_key, value_keys

log = logging.getLogger(__name__)

type Entries = tuple[np.ndarray, np.ndarray, np.ndarray]
"""The ascending rows, the input positions and the float32 values of what is not zero."""

_LIMIT = 10.0  # in units of the scale; one wild cell would otherwise swamp all its neighbours
_FEW_VALUES = 20
_ADVICE = "To leave the column out use --ignore; if it holds categories, --categorical."


@dataclass(frozen=True)
class NumberColumn:
    """(value − centre) / scale, and 0 for a blank; `marks_blanks` adds an input for those."""

    name: str
    centre: float
    scale: float
    marks_blanks: bool
    type: Literal["number"] = "number"

    @property
    def width(self) -> int:
        return 1 + self.marks_blanks

    @classmethod
    def fit(cls, name: str, values: np.ndarray) -> "NumberColumn":
        blank = np.isnan(values)
        known = values[~blank] if blank.any() else values
        count = np.count_nonzero(known)
        if 2 * count <= len(known) or count == np.count_nonzero(known == 1):
            nonzero = known[known != 0]
            # Counts and flags keep their zeros, so that a wide table stays sparse.
            centre, scale = 0.0, np.sqrt(np.mean(nonzero**2)) if len(nonzero) else 1.0
        elif np.ptp(known) == 0:
            centre, scale = known[0], abs(known[0])
        else:
            centre, scale = known.mean(), known.std()
        return cls(name, float(centre), float(scale), len(known) < len(values))

    def entries(self, table: Table) -> Entries:
        values = read_numbers(table, self.name)
        blank = np.isnan(values)
        values = values - self.centre
        values /= self.scale
        scaled = np.clip(values, -_LIMIT, _LIMIT, out=values).astype(np.float32)
        del values
        scaled[blank] = self.marks_blanks
        rows = np.flatnonzero(scaled)
        return rows, blank[rows].view(np.uint8), scaled[rows]


@dataclass(frozen=True)
class CategoryColumn:
    """One input per category; all are 0 for a blank or for a category not seen in training."""

    name: str
    categories: list[str]
    type: Literal["category"] = "category"

    @property
    def width(self) -> int:
        return len(self.categories)

    def codes(self, table: Table) -> pl.Series:
        """The position of each row's category, or null."""
        codes = value_keys(table[self.name]).cast(pl.Enum(self.categories), strict=False)
        return codes.to_physical()

    def entries(self, table: Table) -> Entries:
        codes = self.codes(table)
        rows = np.flatnonzero(codes.is_not_null().to_numpy())
        return rows, codes.drop_nulls().to_numpy(), np.ones(len(rows), np.float32)


Column = NumberColumn | CategoryColumn


def is_free_text(cells: pl.Series) -> bool:
    """Whether the cells are names or notes, which repeat too rarely to be categories."""
    filled = cells.drop_nulls()
    return filled.n_unique() > max(_FEW_VALUES, len(filled) // 2)


def warn_of_unknown(table: Table, column: str, marked: pl.Series, what: str, effect: str) -> None:
    """Point out the filled cells among those `marked`, whose values the model has not learnt."""
    if len(cells := table[column].filter(marked).drop_nulls()):
        log.warning(
            f"{table.name}, column {column!r}: {what} that the model does not know {effect}, in "
            f"{len(cells):,} of {counted(len(table), 'row')} "
            f"({listing(cells.unique(maintain_order=True))})."
        )


def warn_of_unknown_categories(table: Table, columns: Sequence[Column]) -> None:
    for column in columns:
        if isinstance(column, CategoryColumn):
            unknown = column.codes(table).is_null()
            warn_of_unknown(table, column.name, unknown, "a category", "counts as blank")


def warn_of_lookalikes(column: str, values: Sequence[str]) -> None:
    """Point out values such as "Red" and "red.". They stay apart, since "CO" is not "Co"."""
    spellings: dict[str, list[str]] = {}
    for value in values:
        spellings.setdefault(name_key(value).rstrip("."), []).append(value)
    if alike := [value for group in spellings.values() if len(group) > 1 for value in group]:
        log.warning(f"Column {column!r}: {listing(alike)} look alike but count as different.")


def fit_columns(
    table: Table,
    names: Sequence[str],
    train: np.ndarray,
    categorical: Collection[str] = (),
    role: str = "Inputs",
    most_categories: int | None = None,
) -> list[Column]:
    """Describe the columns `names`. Scalers and vocabularies come from the rows `train` alone."""
    columns: list[Column] = []
    empty, text = [], []
    progress = Progress(f"Describing the inputs in {table.name}", "columns", len(names))
    for name in names:
        cells = table[name]
        if not cells.is_not_null().to_numpy()[train].any():
            empty.append(name)
        elif name not in categorical and holds_numbers(cells):
            columns.append(NumberColumn.fit(name, read_numbers(table, name, _ADVICE)[train]))
        elif name not in categorical and is_free_text(cells):
            text.append(name)
        else:
            seen = value_keys(cells.gather(train).drop_nulls()).alias("key").value_counts()
            seen = seen.sort("count", "key", descending=[True, False])
            categories = sorted(seen["key"][:most_categories])
            if len(categories) < len(seen):
                log.warning(
                    f"Column {name!r}: kept the commonest {len(categories)} of its {len(seen):,} "
                    "categories. To leave the column out use --ignore."
                )
            warn_of_lookalikes(name, categories)
            columns.append(CategoryColumn(name, categories))
        progress.advance()
    if empty:
        log.warning(f"Left out, as blank in every training row: {listing(empty)}.")
    if text:
        log.warning(f"Left out, as text that seldom repeats: {listing(text)}.")
    for kind in ("number", "category"):
        if found := [column.name for column in columns if column.type == kind]:
            log.info(f"{role}: {counted(len(found), f'{kind} column')} ({listing(found)}).")
    return columns


def total_width(columns: Sequence[Column]) -> int:
    return sum(column.width for column in columns)


def first_inputs(columns: Sequence[Column]) -> list[int]:
    """Where each column's inputs begin, when all are side by side."""
    return [0, *accumulate(column.width for column in columns)][:-1]


def input_matrix(table: Table, columns: Sequence[Column]) -> np.ndarray:
    """The `[rows, inputs]` float32 matrix of the columns, side by side."""
    matrix = np.zeros((len(table), total_width(columns)), np.float32)
    for column, start in zip(columns, first_inputs(columns), strict=True):
        rows, positions, values = column.entries(table)
        matrix[:, start:][rows, positions] = values
        del rows, positions, values  # before the next column's are made
    return matrix


def encode_dense(table: Table, columns: Sequence[Column]) -> np.ndarray:
    """As `input_matrix`, with a warning of any categories that the model does not know."""
    warn_of_unknown_categories(table, columns)
    return input_matrix(table, columns)


def degree_inputs(edge_index: np.ndarray, size: int) -> np.ndarray:
    """log(1 + edges in) and log(1 + edges out) of each node."""
    counts = np.zeros((2, size), np.int64)
    for count, end in zip(counts, edge_index[::-1], strict=True):
        np.add.at(count, end, 1)  # bincount would first copy the edges as int64
    return np.log1p(counts.T).astype(np.float32, order="C")
