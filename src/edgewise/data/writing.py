"""Writing files whole or not at all, and tables that a spreadsheet will not run."""

import gzip
import logging
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO

import polars as pl

from edgewise.data.errors import InputError, counted

log = logging.getLogger(__name__)

_CELLS_AT_ONCE = 1 << 20
_OTHER_FORMATS = re.compile(
    r"\.(xls.?|ods|jsonl?|html?|xml|pdf|sdf|feather|arrow|h5|np[yz]|pkl|zip|bz2|xz|zst)(\.gz)?$"
    r"|\.parquet\.gz$"
)


@contextmanager
def atomic_file(path: Path) -> Iterator[IO[bytes]]:
    """A file to write to. After a crash or a full disk, `path` holds all of it or is as it was."""
    try:
        if path.exists() and not path.is_file():  # a pipe or a device must not be replaced
            with path.open("wb") as file:
                yield file
            return
        final = path.resolve()
        final.parent.mkdir(parents=True, exist_ok=True)
        partial = final.with_name(f".edgewise-{secrets.token_hex(4)}.partial")
        try:
            with partial.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(final)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror or error}.") from error


def write_atomically(path: Path, content: bytes) -> None:
    with atomic_file(path) as file:
        file.write(content)


def remove_partial_files(folder: Path) -> None:
    """Clear away what `atomic_file` was writing when its process was killed."""
    for path in folder.glob(".edgewise-*.partial"):
        path.unlink(missing_ok=True)


def check_not_input(path: Path, inputs: Iterable[Path | None]) -> None:
    """Refuse to write over a file that the same command reads."""
    if path.is_file() and any(
        other and other.exists() and path.samefile(other) for other in inputs
    ):
        raise InputError(f"{path} is one of the inputs, and would be lost. Choose another name.")


def check_replaceable(path: Path, is_ours: Callable[[Path], bool], what: str) -> None:
    """Refuse to write over a file unless it is empty or holds `what`, as `is_ours` tells."""
    if path.is_file() and path.stat().st_size and not is_ours(path):
        raise InputError(
            f"{path} exists, and does not look like {what}. "
            "Choose another name, or use --overwrite."
        )


def check_table_name(path: Path) -> None:
    """Refuse a name that promises a format which `write_table` does not write."""
    if _OTHER_FORMATS.search(path.name.lower()):
        raise InputError(f"Cannot write the format of {path}. End it in .csv, .tsv or .parquet.")


def write_csv(
    parts: Iterable[pl.DataFrame], write: Callable[[str], object], separator: str = ","
) -> int:
    """Hand the text of a table to `write`, part by part, and return its number of rows.

    Text that a spreadsheet would run gets an apostrophe before it.
    """
    rows = changed = 0
    for number, frame in enumerate(parts):
        header, count = _defused(pl.Series(frame.columns))
        changed += 0 if number else count
        columns = {}
        for name, column in zip(header, frame, strict=True):
            columns[name], count = _defused(column) if column.dtype == pl.String else (column, 0)
            changed += count
        for start in range(0, len(frame) or 1, step := _CELLS_AT_ONCE // frame.width + 1):
            some = pl.DataFrame(columns).slice(start, step)
            write(some.write_csv(separator=separator, include_header=not (number or start)))
        rows += len(frame)
    if changed:
        log.warning(
            f"Put an apostrophe before {counted(changed, 'cell')} starting with =, +, - or @, "
            "so that spreadsheets show the text. Parquet output keeps it exact."
        )
    return rows


def write_table(table: pl.DataFrame | Iterable[pl.DataFrame], path: Path) -> int:
    """Write Parquet, TSV or CSV, gzipped or not, as the file's name says. Return the rows' count.

    A table that comes in parts is never held whole.
    """
    later = iter([table] if isinstance(table, pl.DataFrame) else table)
    parts = chain(iter([next(later)]), later)  # most faults show before anything is created
    name = path.name.lower()
    separator = "\t" if name.endswith((".tsv", ".tsv.gz")) else ","
    with atomic_file(path) as file:
        if name.endswith(".parquet"):
            return _write_parquet(parts, file)
        with gzip.GzipFile("", "wb", 6, file) if name.endswith(".gz") else nullcontext(file) as to:
            return write_csv(parts, lambda text: to.write(text.encode()), separator)


def _write_parquet(parts: Iterable[pl.DataFrame], file: IO[bytes]) -> int:
    """polars cannot add to a Parquet file, but it can stream several into one."""
    rows, saved = 0, []
    with TemporaryDirectory(prefix="edgewise-") as folder:
        for number, frame in enumerate(parts):
            saved.append(Path(folder, f"{number}.parquet"))
            with _as_os_error(f"in the temporary folder {folder}: "):
                frame.write_parquet(saved[-1])
            rows += len(frame)
        if len(saved) == 1:
            with saved[0].open("rb") as only:
                shutil.copyfileobj(only, file)
        else:
            group = _CELLS_AT_ONCE // frame.width + 1
            with _as_os_error():
                pl.scan_parquet(saved, glob=False).sink_parquet(file, row_group_size=group)
    return rows


@contextmanager
def _as_os_error(place: str = "") -> Iterator[None]:
    """polars reports a full disk as a fault in the Parquet format."""
    try:
        yield
    except (OSError, pl.exceptions.ComputeError) as error:
        raise OSError(place + str(error).rpartition("underlying IO error: ")[2]) from error


def _defused(cells: pl.Series) -> tuple[pl.Series, int]:
    is_number = cells.cast(pl.Float64, strict=False).is_finite().fill_null(False)
    risky = cells.str.contains(r"^[=+\-@]").fill_null(False) & ~is_number
    return ("'" + cells).zip_with(risky, cells), int(risky.sum())
