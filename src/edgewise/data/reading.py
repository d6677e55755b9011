"""Reading delimited text, Parquet and data frames into a `Table`, whole or in parts."""

import gzip
import logging
import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain, islice, tee
from pathlib import Path
from typing import IO, Any, TypedDict, Unpack

import numpy as np
import polars as pl

from edgewise.data import delimited, layout
from edgewise.data.errors import InputError, counted, listing
from edgewise.data.progress import Progress
from edgewise.data.table import Table, name_key, unnamed

log = logging.getLogger(__name__)

# A path, a polars or pandas data frame, or a mapping from column names to lists.
type Source = str | os.PathLike[str] | pl.DataFrame | Mapping[str, Sequence[Any]] | Any

_HEAD_LINES = 60  # how far we look for the separator and the header
_PARQUET_CELLS = 1 << 21  # in one part


class Form(TypedDict, total=False):
    """What is known about a table before it is read."""

    encoding: str
    expected: Iterable[str | None]
    """Columns that the table may have, which tell its header from a title above."""
    is_data: Callable[[list[str]], bool]
    """Is asked about the would-be header, for tables that may come without one."""
    comments: str
    """A line that starts with one of these characters is passed over."""
    quote_records: bool
    """Whether a line may end in a record such as `{'weight': 2}`, which is then one cell."""


def read_table(source: Source, *, may_be_empty: bool = False, **form: Unpack[Form]) -> Table:
    """Read every cell of `source` as text."""
    return finished(_joined(list(scan_table(source, **form))), may_be_empty)


def read_parts(source: Source, *, rows: int, **form: Unpack[Form]) -> Iterator[Table]:
    """A table that has a header, `rows` rows at a time. The last part may be shorter."""
    held: list[Table] = []
    done = 0
    for part in scan_table(source, **form):
        held.append(part)
        if (count := sum(map(len, held))) >= rows:
            table, rest = _joined(held), count - count % rows
            yield from (table.take(np.arange(at, at + rows)) for at in range(0, rest, rows))
            held, done = [table.take(np.arange(rest, count))], done + rest
    if len(last := _joined(held)) or not done:
        yield _with_rows(last)


def scan_table(source: Source, **form: Unpack[Form]) -> Iterator[Table]:
    """One or more parts of any length, of which the first is short unless it is a data frame."""
    if not isinstance(source, str | os.PathLike):
        yield _from_frame(source, "the data frame")
        return
    path, encoding = Path(source), form.get("encoding", "utf-8")
    with read_errors(path, encoding):
        if path.suffix.lower() == ".parquet":
            yield from _from_parquet(path)
        else:
            with open_text(path, encoding, newline="") as file:
                progress = Progress(f"Reading {path}", "rows")
                size = path.is_file() and path.stat().st_size  # on macOS a pipe has a size too
                for part in _from_text(file, path, form):
                    share = os.lseek(file.fileno(), 0, os.SEEK_CUR) / size if size else None
                    progress.advance(len(part), share=share)
                    yield part


def finished(table: Table, may_be_empty: bool) -> Table:
    """The steps that need all the parts. Without a header, blank columns at the end are dropped."""
    names = list(table.columns)
    # A square matrix keeps a blank last column.
    if table.separator and not table.other_columns([]) and len(names) != len(table):
        while len(names) > 1 and not any(part.count() for part in table.parts(names[-1])):
            names.pop()
        table = table.renamed(names)
    return table if may_be_empty else _with_rows(table)


def _with_rows(table: Table) -> Table:
    if len(table) == 0:
        raise InputError(f"{table.name} has a header but no rows.")
    return table


def _joined(parts: list[Table]) -> Table:
    columns = {
        name: pl.concat([part.columns[name] for part in parts], rechunk=True)
        for name in parts[0].columns
    }
    return replace(parts[0], columns=columns, lines=np.concatenate([p.lines for p in parts]))


def from_records(rows: Sequence[Mapping[str, Any]], first: Sequence[str], name: str) -> Table:
    """A table with the columns `first`, and one for each other key that any row has."""
    titles = dict.fromkeys(chain(first, *rows))
    return _from_frame({title: [row.get(title) for row in rows] for title in titles}, name)


@contextmanager
def read_errors(path: Path, encoding: str) -> Iterator[None]:
    """Turn a failure to read or decode `path` into a message."""
    try:
        yield
    except (OSError, EOFError, zlib.error, pl.exceptions.ComputeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read {path}: {reason}.") from error
    except UnicodeError as error:
        raise InputError(
            f"{path} is not {encoding} text. Name its encoding with --encoding (such as "
            "cp1252 or utf-16), or save it in UTF-8."
        ) from error


def open_text(path: Path, encoding: str, *, newline: str | None) -> IO[str]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        return opener(path, "rt", encoding=encoding, newline=newline)
    except LookupError as error:
        raise InputError(f"--encoding {encoding!r} is not the name of an encoding.") from error


def _from_parquet(path: Path) -> Iterator[Table]:
    with path.open("rb") as binary:
        frame = pl.scan_parquet(binary)
        schema = frame.collect_schema()
        # Whether bytes are text is decided once for the whole column.
        raw = [name for name, dtype in schema.items() if dtype == pl.Binary]
        for name in raw:
            if _as_text(frame.select(pl.nth(schema.names().index(name))).collect()[name]) is None:
                frame = frame.with_columns(pl.lit([], pl.List(pl.Null)).alias(name))
        yield _from_frame(frame.clear().collect(), str(path))
        kept = [cells.name for cells in frame.clear().collect() if _as_text(cells) is not None]
        progress = Progress(f"Reading {path}", "rows", frame.select(pl.len()).collect().item())
        for batch in frame.collect_batches(chunk_size=_PARQUET_CELLS // len(schema) + 1):
            part = _from_frame({name: batch[name] for name in kept}, str(path))
            yield replace(part, lines=part.lines + progress.done)
            progress.advance(len(part))


def _from_text(file: IO[str], path: Path, form: Form) -> Iterator[Table]:
    expected = {name_key(name) for name in form.get("expected", ()) if name}
    comments = form.get("comments", "")
    text = delimited.Text(file, quote_records=form.get("quote_records", False))
    lines = layout.without_comments(iter(text), comments, expected) if comments else text
    lines, ahead = tee(line.removeprefix("\ufeff") for line in lines)
    separator, width = layout.find_separator([*islice(filter(str.strip, ahead), _HEAD_LINES)])
    del ahead  # or it would keep every line
    rows = delimited.rows(lines, text, separator, width, path)
    first = list(islice(rows, _HEAD_LINES))
    start = layout.find_header([row for _, row in first], width, expected) if first else 0
    if not first or not any(first[start][1]):
        raise InputError(f"{path} is empty.")
    line, row = first[start]
    header = [cell.strip() for cell in row]
    while len(header) > 1 and not header[-1]:
        header.pop()
    whole = header + [""] * (min(len(row), width) - len(header))
    bare = "is_data" in form and form["is_data"](whole)
    below = first[min(start + 1, len(first) - 1)][1]
    if start and not bare and layout.looks_like_data(header, below, expected):
        raise InputError(
            f"{path}, line {line}: this row ({listing(header)}) is data, and no line above "
            f"names its {counted(len(header), 'column')}. Give the table a header with a name "
            "for each. In a table of one column, write decimal points, not commas."
        )
    if start:
        log.info(f"{path}: skipped {counted(start, 'line')} above the table.")
    header = [""] * len(whole) if bare else header
    head = delimited.gather(first[start + (not bare) :], len(header), path)
    rest = delimited.blocks(text, rows, separator, len(header), comments, path)
    for columns, numbers in chain([head], rest):
        yield Table(str(path), _named(header, columns, str(path)), numbers, separator)


def _named(header: list[str], columns: list[pl.Series], name: str) -> dict[str, pl.Series]:
    named: dict[str, pl.Series] = {}
    for position, (title, cells) in enumerate(zip(header, columns, strict=True)):
        if title in named:
            raise InputError(
                f"{name}: columns {header.index(title) + 1} and {position + 1} are both called "
                f"{title!r}. The table needs a header with a different name for each column."
            )
        named[title or unnamed(position)] = cells
    return named


def _from_frame(frame: Any, name: str) -> Table:
    items: list[tuple[Any, Any]]
    if isinstance(frame, pl.DataFrame | Mapping):
        items = [*(frame.to_dict() if isinstance(frame, pl.DataFrame) else frame).items()]
    elif hasattr(frame, "isna") and hasattr(frame, "columns"):
        items = [*_index_columns(frame), *frame.items()]
    else:
        raise TypeError(f"Expected a path or a data frame, got {type(frame).__name__}.")
    header, columns = [], []
    for title, values in items:
        if (cells := _as_text(values)) is None:
            log.warning(f"{name}: left out column {title!r}, which is neither numbers nor text.")
        else:
            header.append(str(title).strip())
            numeric = isinstance(values, pl.Series) and values.dtype.is_numeric()
            columns.append(cells if numeric else delimited.trimmed(cells))
    lengths = {len(column) for column in columns}
    if len(lengths) != 1:
        raise InputError(f"{name} must have one or more columns, all of one length.")
    return Table(name, _named(header, columns, name), np.arange(1, lengths.pop() + 1))


def _index_columns(frame: Any) -> Iterator[tuple[Any, Any]]:
    """The levels of a pandas index that have a name or hold dates, as `to_csv` would write them."""
    for level, title in enumerate(frame.index.names):
        values = frame.index.get_level_values(level)
        if hasattr(values, "year") if title is None else title not in frame.columns:
            yield "" if title is None else title, values


def _as_text(values: Any) -> pl.Series | None:
    """None for lists, records and bytes. A duration becomes its seconds."""
    if not isinstance(values, pl.Series):  # polars would need pyarrow to convert pandas' text
        if hasattr(values, "isna"):
            blanks = values.isna()
        else:
            blanks = [v is None or (isinstance(v, float | np.floating) and v != v) for v in values]
        cells = [None if blank else str(v) for v, blank in zip(values, blanks, strict=True)]
        return pl.Series(cells, dtype=pl.String)
    if values.dtype.is_nested() or values.dtype == pl.Object:
        return None
    if values.dtype == pl.Duration:
        values = values.dt.total_microseconds() / 1e6
    try:
        return (values.fill_nan(None) if values.dtype.is_float() else values).cast(pl.String)
    except (pl.exceptions.ComputeError, pl.exceptions.InvalidOperationError):
        return None
