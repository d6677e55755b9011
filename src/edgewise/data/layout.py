"""Where the table is in a text file: its separator, its comments and its header."""

import csv
import re
from collections import Counter
from collections.abc import Iterator

from edgewise.data import records
from edgewise.data.table import name_key

_SEPARATORS = ",;\t|"
_VALUE = re.compile(r"[-+]?[.,]?\d[-+\d.,:/ eETZ]*")  # a number, a date or a time


def without_comments(lines: Iterator[str], marks: str, expected: set[str]) -> Iterator[str]:
    """The lines, with each comment made empty, short of one that is the header.

    Below the first row a space must follow the mark, so that a cell such as #N/A is no comment.
    """
    starts, above = tuple(marks), []
    first = ""
    for line in lines:
        if (line := line.removeprefix("\ufeff")).strip() and not line.startswith(starts):
            first = line
            break
        above.append(line)
    kept = ["\n"] * len(above)
    separator, width = find_separator([first])
    for index, line in enumerate(above):
        cells = re.split(rf" *[{_SEPARATORS}] *| +", line.lstrip(marks).strip(" \r\n"))
        names_columns = len(expected.intersection(map(name_key, cells))) >= 2
        numbers_rows = not cells[0] and any(cells) and separator != " "  # as in #,from,to
        if len(cells) == width and (names_columns or numbers_rows):
            kept[index] = separator.join(cells) + "\n"
            break
    yield from (*kept, first)
    for line in lines:
        yield "\n" if line.startswith(starts) and not line.lstrip(marks)[:1].strip() else line


def find_separator(head: list[str]) -> tuple[str, int]:
    """The separator that cuts the most lines into one number of cells, and that number."""
    for candidates in (_SEPARATORS, " "):
        fits = []
        for separator in candidates:
            lines = (records.emptied(line.strip(" \r\n")) for line in head if line.strip())
            try:
                rows = list(csv.reader(lines, delimiter=separator, skipinitialspace=True))
            except csv.Error:
                continue  # the wrong separator can make a cell longer than csv allows
            widths = Counter(len(row) for row in rows)
            width = max(widths, key=lambda width: (widths[width], width), default=0)
            if width > 1:
                fits.append((widths[width], width, separator))
        if fits:
            _, width, separator = max(fits)
            return separator, width
    return ",", 1


def find_header(rows: list[list[str]], width: int, expected: set[str]) -> int:
    """The first row that has an expected name or could be part of the table.

    Failing that, the first that is well filled.
    """
    filled = [[cell.strip() for cell in row if cell.strip()] for row in rows]
    for index, (row, cells) in enumerate(zip(rows, filled, strict=True)):
        if any(name_key(cell) in expected for cell in cells):
            return index
        # A title is one cell. So are the header ",a" and the first row of a sparse matrix.
        title = len(cells) < 2 and (row[0].strip() or (width > 2 and not are_values(cells)))
        if width in (len(row), len(cells)) and width > 1 and not title and row[0][:2] != "# ":
            return index
    most = max(map(len, filled))
    return next((index for index, cells in enumerate(filled) if 2 * len(cells) > most), 0)


def looks_like_data(header: list[str], below: list[str], expected: set[str]) -> bool:
    """Whether a header is all numbers or dates. Whole numbers above other values pass for ids."""
    names, values = ([cell.strip() for cell in row if cell.strip()] for row in (header, below))
    ids = "".join(names).isdigit() and not "".join(values).isdigit()
    return are_values(names) and not ids and expected.isdisjoint(map(name_key, names))


def are_values(cells: list[str]) -> bool:
    return all(map(_VALUE.fullmatch, cells))
