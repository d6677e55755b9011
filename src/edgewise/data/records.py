"""NetworkX's edge lists, whose lines end in a record of attributes: `0 1 {'weight': 2}`."""

import ast
import re
from typing import Any

import polars as pl

from edgewise.data.table import Table

_AT_LINE_END = re.compile(r"""(?<![^\r\n])([^"{\r\n]*[ ,;\t|])(\{'[^\r\n]*\})[ \t]*(?![^\r\n])""")
_QUOTED = re.compile(r""""\{'.*\}"$""")


def quoted(text: str) -> str:
    """The lines with their records in quotes, which makes each record one cell."""

    def quote(match: re.Match[str]) -> str:
        return '{}"{}"'.format(match[1], match[2].replace('"', '""'))

    return _AT_LINE_END.sub(quote, text) if "{'" in text else text


def emptied(line: str) -> str:
    """The line without what its quoted record holds, such as commas."""
    return _QUOTED.sub("{}", line)


def holds_records(table: Table, column: str) -> bool:
    return bool(next(table.parts(column)).head(1).str.contains(r"^\{('.*)?\}$").any())


def read_records(table: Table, column: str) -> dict[str, pl.Series]:
    """A column of text for each key that has a number, a string or a truth value anywhere."""
    cells = table[column]
    distinct = cells.drop_nulls().unique(maintain_order=True)
    parsed = [_parse(cell) for cell in distinct]
    bad = distinct.filter(pl.Series([record is None for record in parsed], dtype=pl.Boolean))
    table.reject(cells.is_in(bad.implode()), column, "is not like {'weight': 2}")
    found = [record or {} for record in parsed]
    rows = cells.replace_strict(distinct, range(len(distinct)), return_dtype=pl.UInt32)
    return {
        key: pl.Series([record.get(key) for record in found], dtype=pl.String).gather(rows)
        for key in dict.fromkeys(key for record in found for key in record)
    }


def _parse(cell: str) -> dict[str, str] | None:
    try:
        tree = ast.parse(cell, mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):  # the last two: deep nesting
        return None
    if not isinstance(tree, ast.Dict):
        return None
    pairs = zip(map(_text, tree.keys), map(_text, tree.values), strict=True)
    return {key: value for key, value in pairs if key and value}


def _text(node: Any) -> str | None:
    """A plain value as a cell would hold it. Nothing is evaluated."""
    match node:
        case ast.Constant(value=str() | int() | float() as value):
            return str(value).strip()
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return (text := _text(operand)) and f"-{text}"
        case ast.Name(id="inf"):
            return "inf"
        case ast.Attribute(value=ast.Name(id="np"), attr="True_" | "False_" as truth):
            return truth.rstrip("_")
        case ast.Call(func=ast.Attribute(value=ast.Name(id="np")), args=[value]):  # np.float64(2)
            return _text(value)
    return None
