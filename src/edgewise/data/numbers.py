"""Whether a column of text holds numbers, and which."""

import numpy as np
import polars as pl

from edgewise.data.table import Table

# How R, pandas, SQL and spreadsheets write a missing number. Among text these are ordinary words.
MISSING = ["na", "n/a", "#n/a", "nan", "<na>", "null", "none"]

# Includes forms that we do not parse, such as "$1,200.50" and "(3)", so that a column of them is
# reported and does not pass for categories.
_LOOKS_NUMERIC = r"^[-+−($€£ ]*[\d.,' \u00a0\u202f]*\d\.?([eE][-+]?\d+)?[-)%€ ]*$"
_LARGEST = 1e100  # scalers and scores add up squares, which must stay finite
_DECIMAL_COMMA = r"^[-+]?\d*,\d+([eE][-+]?\d+)?$"
_THOUSANDS = r"^[-+]?[1-9]\d{0,2}[.,]\d{3}$"


def without_missing(cells: pl.Series) -> pl.Series:
    """The cells, with null for each word that stands for a missing number."""
    return cells.set(cells.str.to_lowercase().is_in(MISSING).fill_null(False), None)


def holds_numbers(cells: pl.Series) -> bool:
    """Whether at least half of the filled cells are written as numbers."""
    if cells.cast(pl.Float64, strict=False).null_count() == cells.null_count():
        return True
    filled = without_missing(cells).drop_nulls()
    return 2 * filled.str.contains(_LOOKS_NUMERIC).sum() >= len(filled)


def read_numbers(table: Table, column: str, advice: str = "") -> np.ndarray:
    """The column as float64, with NaN for blanks. `advice` ends the message about other text."""
    cells = table[column]
    numbers = cells.cast(pl.Float64, strict=False)
    if numbers.null_count() > cells.null_count():
        cells = without_missing(cells).str.replace("−", "-", literal=True)
        numbers = _with_decimal_points(table, column, cells).cast(pl.Float64, strict=False)
        table.reject(
            numbers.is_null() & cells.is_not_null(),
            column,
            "is not a number",
            f"Write it like -1234.5 or leave it blank. {advice}",
        )
    elif table.separator == ";":
        _check_points(table, column)
    values = numbers.to_numpy()
    if (huge := np.abs(values) > _LARGEST).any():
        table.reject(numbers.is_infinite(), column, "is not finite", "Leave the cell blank.")
        table.reject(pl.Series(huge), column, "is too large", "Rescale it or leave it blank.")
    return values


def _with_decimal_points(table: Table, column: str, cells: pl.Series) -> pl.Series:
    commas = cells.str.contains(_DECIMAL_COMMA)
    if not commas.any():
        return cells
    if cells.str.contains(".", literal=True).any():
        table.reject(
            commas,
            column,
            "has a comma where other numbers of the column have a point",
            "Use one decimal mark, and no thousands separator.",
        )
    if table.separator != ";" and cells.filter(commas).str.contains(_THOUSANDS).all():
        table.reject(
            commas,
            column,
            "could have a decimal comma or a thousands separator",
            "Use a decimal point, and no thousands separator.",
        )
    return cells.str.replace(",", ".", literal=True)


def _check_points(table: Table, column: str) -> None:
    """Refuse a column like 1.234, 17, 20.500 in a file whose other columns have decimal commas."""
    cells = table[column]
    points = cells.str.contains(".", literal=True)
    if (
        points.any()
        and cells.filter(points).str.contains(_THOUSANDS).all()
        and any(other.str.contains(_DECIMAL_COMMA).any() for other in table.columns.values())
    ):
        table.reject(
            points,
            column,
            "could have a thousands separator, since other columns have decimal commas",
            "Use one decimal mark, and no thousands separator.",
        )
