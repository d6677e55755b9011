"""Tables whose cells stay in the cache, from where a column is loaded when it is needed."""

import hashlib
import os
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Unpack

import numpy as np
import polars as pl

from edgewise.data import cache, room
from edgewise.data.errors import InputError
from edgewise.data.reading import Form, Source, finished, read_errors, read_table, scan_table
from edgewise.data.table import StoredColumns, Table

_LARGE = 32_000_000  # bytes of text; less than this is read in about a second
_PACKED = 4  # what gzip and Parquet typically save
_SAMPLES, _SAMPLE_BYTES = 32, 1 << 14


def open_table(
    source: Source, *, may_be_empty: bool = False, row_bytes: int = room.CELL, **form: Unpack[Form]
) -> Table:
    """As `read_table`, but a large file is read once, and never held in memory as a whole.

    It is refused unread if there is no room for the `row_bytes` that later steps will need.
    """
    if not _is_large(source):
        return read_table(source, may_be_empty=may_be_empty, **form)
    path, encoding = Path(source), form.get("encoding", "utf-8")  # type: ignore[arg-type]
    with read_errors(path, encoding), path.open("rb") as file:
        stamp = _stamp(path)
        content = hashlib.file_digest(file, "sha256").hexdigest()
    rest = scan_table(source, **form)
    head = next(rest)
    scans = [chain([head], rest)]

    def build() -> cache.Pieces:
        with read_errors(path, encoding):
            rows = _estimate_rows(path)
        room.check_room(rows * row_bytes, f"the {rows:,} or so rows of {path}")
        end = 0
        for part in scans.pop() if scans else scan_table(source, **form):
            blobs = [_packed(cells) for cells in part.columns.values()]
            bounds = np.cumsum([end, *map(len, blobs)])
            end = bounds[-1]
            yield "cells", np.frombuffer(b"".join(blobs), np.uint8)
            yield "bounds", bounds[None]
            yield "lines", part.lines.astype(np.uint32)
        with read_errors(path, encoding):
            if _stamp(path) != stamp:
                raise InputError(f"{path} changed while it was being read. Try again.")

    # The options matter only in where they find the table, which its head shows.
    found = [list(head.columns), head.separator, head.lines[:1].tolist()]
    key = ["table", content, encoding, form.get("comments"), form.get("quote_records"), found]
    stored = cache.prepare(key, build)
    cells, bounds = stored.arrays["cells"], stored.arrays["bounds"]

    def parts(position: int) -> Iterator[pl.Series]:
        for start, end in bounds[:, position : position + 2]:
            blob = cells[start:end].tobytes()
            cache.release(cells)
            yield pl.read_ipc_stream(blob).to_series()

    columns = StoredColumns(head.columns, parts)
    table = Table(head.name, columns, stored.arrays["lines"], head.separator, cache.digest(key))
    return finished(table, may_be_empty)


def _is_large(source: Source) -> bool:
    if not isinstance(source, str | os.PathLike) or not os.path.isfile(source):  # noqa: PTH113
        return False
    packed = Path(source).suffix.lower() in (".gz", ".parquet")
    return Path(source).stat().st_size * (_PACKED if packed else 1) >= _LARGE


def _estimate_rows(path: Path) -> int:
    """From the lines at even steps through the file. 0 for gzip, which cannot be sampled."""
    with path.open("rb") as file:
        if path.suffix.lower() == ".parquet":
            return pl.scan_parquet(file).select(pl.len()).collect().item()
        if path.suffix.lower() == ".gz":
            return 0
        size, sample = path.stat().st_size, b""
        for step in range(_SAMPLES):
            file.seek(size * step // _SAMPLES)
            sample += file.read(_SAMPLE_BYTES)
    rows = sum(1 for line in sample.splitlines() if line)
    return int(float(f"{size * rows / len(sample):.2g}"))


def _stamp(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _packed(cells: pl.Series) -> bytes:
    return cells.to_frame("cells").write_ipc_stream(None, compression="lz4").getvalue()
