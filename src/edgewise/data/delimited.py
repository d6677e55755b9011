"""Cutting delimited text into cells.

The standard library's `csv` defines the result and words every error, because polars pads short
rows without a word and cannot say which line a row came from. Polars, some ten times as fast,
gets the blocks of text that are so plain that the two cannot differ.
"""

import csv
import io
import re
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

import numpy as np
import polars as pl

from edgewise.data import records
from edgewise.data.errors import InputError, counted, listing

type Row = tuple[int, list[str]]
type Block = tuple[list[pl.Series], np.ndarray]

# Characters in a block. Each column costs some time per block, so wide tables get longer ones.
_BLOCK, _BLOCK_PER_COLUMN, _LONGEST_BLOCK = 1 << 22, 1 << 13, 1 << 25
_ODD = b"\x1c\x1d\x1e\x1f"  # white space to Python, but not to polars


class Text:
    """A file's text, by the line or by the block. `quote_records` quotes `{...}` ending a line."""

    def __init__(self, file: IO[str], *, quote_records: bool) -> None:
        self._file, self._quote_records = file, quote_records
        self.returned: deque[str] = deque()
        """Lines of a block that are to be read one by one after all."""
        self.lines_alone = self.lines_in_blocks = 0

    def __iter__(self) -> Iterator[str]:
        while line := self.returned.popleft() if self.returned else self.block(0):
            self.lines_alone += 1
            yield line

    def block(self, size: int) -> str:
        """At least `size` characters, up to the end of a line."""
        block = self._file.read(size) + self._file.readline()
        return records.quoted(block) if self._quote_records else block


def rows(lines: Iterable[str], text: Text, separator: str, width: int, path: Path) -> Iterator[Row]:
    """Each row that is not empty, with the line it starts on. In one column, "" is a row."""
    lines = (line.lstrip(" ") if line.isspace() else line for line in lines)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    line = 1
    try:
        for row in reader:
            if any(map(str.strip, row)) or (width == 1 and row == [""]):
                yield line, row
            line = reader.line_num + text.lines_in_blocks + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line}: cannot cut this row into cells ({error}). "
            "Look for a stray or missing quotation mark."
        ) from error


def blocks(
    text: Text, rows: Iterator[Row], separator: str, width: int, comments: str, path: Path
) -> Iterator[Block]:
    """The rest of `text`, of which `rows` has read the start and will read what is not plain."""

    def returned_rows() -> Iterator[Row]:
        while text.returned and (row := next(rows, None)):
            yield row

    size = min(max(_BLOCK, width * _BLOCK_PER_COLUMN), _LONGEST_BLOCK)
    while block := text.block(size):
        lines = block.replace("\r\n", "\n").replace("\r", "\n") if "\r" in block else block
        if (plain := _plain(lines, separator, width, comments)) is None:
            text.returned.extend(io.StringIO(block, newline=""))
            yield gather(returned_rows(), width, path)
        else:
            columns, offsets = plain
            yield columns, text.lines_alone + text.lines_in_blocks + 1 + offsets
            text.lines_in_blocks += lines.count("\n")


def gather(rows: Iterable[Row], width: int, path: Path) -> Block:
    """The columns of the rows, and the line of each."""
    flat: list[str] = []
    lines = []
    for line, row in rows:
        if len(row) < width or any(map(str.strip, row[width:])):
            raise InputError(
                f"{path}, line {line}, column {min(len(row), width) + 1}: the row has "
                f"{counted(len(row), 'cell')} ({listing(row)}) but the header has {width}. "
                "Give it one cell per column, with quotes around any that holds the separator."
            )
        flat += row[:width]
        lines.append(line)
    by_column = np.arange(len(flat)).reshape(-1, width).T.ravel()
    cells = trimmed(pl.Series(flat, dtype=pl.String)).gather(by_column)
    columns = [cells.slice(position * len(lines), len(lines)) for position in range(width)]
    return columns, np.array(lines, np.int64)


def trimmed(cells: pl.Series) -> pl.Series:
    """Without white space at the ends, and null if nothing is left."""
    return _trimmed(cells.to_frame()).to_series()


def _trimmed(frame: pl.DataFrame) -> pl.DataFrame:
    stripped = frame.select(pl.all().str.strip_chars())
    return stripped.select(pl.when(pl.all() != "").then(pl.all()))


def _plain(block: str, separator: str, width: int, comments: str) -> Block | None:
    """The columns, and each row's line counted from 0, if all lines are rows of one length."""
    # The line break in front lets a search for the start of a line find the first one too.
    block = "\n" + block + "\n" * (not block.endswith("\n"))
    if "\ufeff" in block or any(mark in block and f"\n{mark}" in block for mark in comments):
        return None
    if separator == " " and ("  " in block or "\n " in block):
        return None
    data, mark = block.encode(), separator.encode()
    shape = data.translate(None, bytes({*range(256)} - {*mark, *b'\n"', *_ODD}))
    if b'"' in shape:
        cell = rf'(?:[^"\n{separator}]*|"(?:[^"\n]|"")*")'
        if not pl.Series([block]).str.contains(rf"^(?:{cell}[\n{separator}])*$").item():
            return None
        shape = re.sub(b'"%b*"' % re.escape(mark), b"", shape.replace(b'""', b""))
    offsets = np.arange(shape.count(b"\n") - 1)
    if b"\n\n" in shape and b"\n\n" in data:
        ends = np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n"))
        offsets = np.flatnonzero(np.diff(ends) > 1)
        data = re.sub(rb"\n\n+", b"\n", data)
        shape = re.sub(rb"\n\n+", b"\n", shape)
    count = shape.find(b"\n", 1)  # of cells in the first line
    if count < width or shape != b"\n" + (mark * (count - 1) + b"\n") * len(offsets):
        return None
    # A header keeps polars from taking the first cell for the signature of a compressed file.
    names = [str(position) for position in range(count)]
    frame = pl.read_csv(
        separator.join(names).encode() + data,
        separator=separator,
        schema=dict.fromkeys(names, pl.String),
    )
    longest = frame.select(pl.max_horizontal(pl.all().str.len_bytes().max())).item() or 0
    # Polars reads an empty cell as null already, unless it is in quotes.
    if not block.isascii() or any(mark in block for mark in ' \t\v\f"'.replace(separator, "")):
        frame = _trimmed(frame)
    nulls = frame.null_count().row(0)
    empty_rows = min(nulls) and frame.select(pl.all_horizontal(pl.all().is_null()).any()).item()
    spills = any(blanks < len(frame) for blanks in nulls[width:])
    if empty_rows or spills or longest >= csv.field_size_limit() or len(frame) != len(offsets):
        return None
    return frame.get_columns()[:width], offsets
