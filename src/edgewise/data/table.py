"""A table of text cells that knows where each cell came from."""

import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import polars as pl

from edgewise.data.errors import InputError, listing

ID_NAMES = ("id", "node_id", "node", "name")


def name_key(name: str) -> str:
    """What two spellings of a column name share: case, spaces and underscores do not count."""
    return "".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def value_keys(cells: pl.Series) -> pl.Series:
    """What two spellings of a category or a class share.

    Programs disagree on the case of true and false, and pandas writes 1 as 1.0 beside a blank.
    """
    spellings = cells.drop_nulls().unique()
    keys = spellings.str.normalize("NFC").str.replace(r"^(-?\d+)(\.0+|,00?)$", "${1}")
    keys = keys.str.replace(r"(?i)^true$", "true").str.replace(r"(?i)^false$", "false")
    changed = keys != spellings
    return (
        cells.replace(spellings.filter(changed), keys.filter(changed)) if changed.any() else cells
    )


def unnamed(position: int) -> str:
    """The name given to a column whose header is blank."""
    return f"column {position + 1}"


class StoredColumns(Mapping[str, pl.Series]):
    """Columns that are loaded on demand, from the parts that `load` gives for a position."""

    def __init__(self, names: Iterable[str], load: Callable[[int], Iterator[pl.Series]]) -> None:
        self._positions = {name: position for position, name in enumerate(names)}
        self._load = load
        # Steps tend to ask for one column several times over, and then for the next.
        self._last: dict[str, pl.Series] = {}

    def __getitem__(self, name: str) -> pl.Series:
        if name not in self._last:
            self._last.clear()
            self._last[name] = pl.concat(self.parts(name), rechunk=False).alias(name)
        return self._last[name]

    def __contains__(self, name: object) -> bool:
        return name in self._positions

    def __iter__(self) -> Iterator[str]:
        return iter(self._positions)

    def __len__(self) -> int:
        return len(self._positions)

    def parts(self, name: str) -> Iterator[pl.Series]:
        return self._load(self._positions[name])


@dataclass(frozen=True)
class Table:
    """Columns of trimmed text, with null for a blank. Types are decided later, by column."""

    name: str
    columns: Mapping[str, pl.Series]
    lines: np.ndarray
    """For each row, its line in the file, or its row in a data frame, counted from 1."""
    separator: str | None = None
    """None unless the table was read from text."""
    digest: str | None = None
    """For a large file, a hash of its cells, under which what is made from them can be kept."""

    def __len__(self) -> int:
        return len(self.lines)

    def __getitem__(self, column: str) -> pl.Series:
        return self.columns[self.require(column)]

    def parts(self, column: str) -> Iterator[pl.Series]:
        """The column from top to bottom, in one or more parts that each take little memory."""
        if isinstance(self.columns, StoredColumns):
            return self.columns.parts(self.require(column))
        return iter([self[column]])

    @cached_property
    def _spellings(self) -> dict[str, list[str]]:
        spellings: dict[str, list[str]] = {}
        for column in self.columns:
            spellings.setdefault(name_key(column), []).append(column)
        return spellings

    def find(self, *names: str) -> str | None:
        """The column that answers to the first of `names` that any column answers to."""
        for name in names:
            if name in self.columns:
                return name
            matches = self._spellings.get(name_key(name), [])
            if len(matches) > 1:
                raise InputError(f"{self.name}: {name!r} could mean any of {listing(matches)}.")
            if matches:
                return matches[0]
        return None

    def require(self, name: str) -> str:
        """The table's own spelling of the column `name`."""
        column = self.find(name)
        if column is None:
            raise InputError(
                f"{self.name} has no column {name!r}. Its columns are {listing(self.columns)}."
            )
        return column

    def identify(self, given: str | None, usual: Iterable[str], flag: str) -> str:
        """The column that the user named with `flag`, or else one with a usual name."""
        column = self.find(*usual) if given is None else self.require(given)
        if column is None:
            raise InputError(
                f"{self.name} has no column called any of {listing(usual)}. "
                f"Use {flag} to choose among its columns: {listing(self.columns)}."
            )
        return column

    def other_columns(self, taken: Iterable[str | None]) -> list[str]:
        """The columns that have a header and are not among `taken`."""
        used = {self.require(name) for name in taken if name is not None}
        return [
            column
            for position, column in enumerate(self.columns)
            if column not in used and column != unnamed(position)
        ]

    def take(self, rows: np.ndarray) -> "Table":
        names = list(self.columns)
        columns = self._columns(names, lambda position: iter([self[names[position]].gather(rows)]))
        return replace(self, columns=columns, lines=self.lines[rows], digest=None)

    def renamed(self, names: Iterable[str]) -> "Table":
        """The first columns, one for each of `names`."""
        old = list(self.columns)
        return replace(self, columns=self._columns(names, lambda at: self.parts(old[at])))

    def _columns(
        self, names: Iterable[str], load: Callable[[int], Iterator[pl.Series]]
    ) -> Mapping[str, pl.Series]:
        if isinstance(self.columns, StoredColumns):
            return StoredColumns(names, load)
        return {name: next(load(position)) for position, name in enumerate(names)}

    def line(self, row: int) -> str:
        return f"{'line' if self.separator else 'row'} {self.lines[row]}"

    def place(self, row: int, column: str) -> str:
        return f"{self.name}, {self.line(row)}, column {self.require(column)!r}"

    def reject(self, bad: pl.Series, column: str, problem: str, advice: str = "") -> None:
        """Raise for the first cell that `bad` marks, if any, as "PLACE: 'CELL' PROBLEM. ADVICE"."""
        rows = bad.arg_true()
        if rows.is_empty():
            return
        cell = self[column][rows[0]]
        subject = "a blank" if cell is None else repr(cell)
        more = f" (the first of {len(rows):,} such cells)" if len(rows) > 1 else ""
        place = self.place(rows[0], column)
        raise InputError(f"{place}: {subject} {problem}{more}. {advice}".rstrip())

    def reject_repeats(self, values: pl.Series, column: str, what: str) -> None:
        """Raise for the first of `values`, which were read from `column`, that came before."""
        repeats = ~values.is_first_distinct()
        if repeats.any():
            first = values.eq_missing(values.filter(repeats)[0]).arg_true()[0]
            self.reject(repeats, column, f"is a duplicate of the {what} on {self.line(first)}")
