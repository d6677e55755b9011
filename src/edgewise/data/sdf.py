"""An SDF file as a table: each record's structure as SMILES, its title and its data fields."""

import io
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from rdkit import Chem, rdBase

from edgewise.data.errors import InputError
from edgewise.data.graph_files import format_suffix
from edgewise.data.parallel import by_slices
from edgewise.data.progress import Progress
from edgewise.data.reading import Source, from_records, open_text, read_errors
from edgewise.data.table import Table, name_key

TITLE = "name"

_RECORDS_AT_ONCE = 8192
_FIELD = re.compile(r"^[ \t]*>[^<\n]*<(.+)>", re.MULTILINE)

_FIRST_LINE = ""  # a record's title is held under a key that no field can have
_NO_ATOMS = "\n\n\n  0  0  0  0  0  0  0  0  0  0999 V2000\nM  END"

_Row = dict[str, str | None]


def is_sdf(source: Source) -> bool:
    return format_suffix(source) in (".sdf", ".sd")


def read_sdf(source: Any, column: str, encoding: str) -> Table:
    """A row for each record, with its SMILES in `column`: blank if RDKit finds no structure."""
    path = Path(source)
    rows = [*_rows(path, column, encoding)]
    return _table(rows, chain.from_iterable(rows), column, path)


def read_sdf_parts(source: Any, column: str, encoding: str, rows: int) -> Iterator[Table]:
    """The table of `read_sdf`, `rows` rows at a time. Every part has every record's fields."""
    path = Path(source)
    if not path.is_file():  # a pipe cannot be read twice
        yield read_sdf(path, column, encoding)
        return
    fields = dict.fromkeys(chain.from_iterable(map(_FIELD.findall, _records(path, encoding))))
    remaining, done = _rows(path, column, encoding), 0
    while some := [*islice(remaining, rows)]:
        part = _table(some, fields, column, path)
        yield replace(part, lines=part.lines + done)
        done += len(part)


def _table(rows: list[_Row], fields: Iterable[str], column: str, path: Path) -> Table:
    """Where a field is called `name`, in any spelling, titles serve the records that lack it."""
    others = [name for name in dict.fromkeys(fields) if name and _is_other(name, column)]
    title = next((name for name in others if name_key(name) == TITLE), TITLE)
    for row in rows:
        row.setdefault(title, row.pop(_FIRST_LINE))
    return from_records(rows, [column, title, *others], str(path))


def _is_other(field: str, column: str) -> bool:
    """The structure's own SMILES takes the place of a field with the same name."""
    return name_key(field) != name_key(column)


def _records(path: Path, encoding: str) -> Iterator[str]:
    lines: list[str] = []
    with read_errors(path, encoding), open_text(path, encoding, newline=None) as file:
        for line in file:
            if line.startswith("$$$$"):
                yield "".join(lines)
                lines = []
            else:
                lines.append(line.removeprefix("\ufeff"))
    if "".join(lines).strip():
        yield "".join(lines)


def _rows(path: Path, column: str, encoding: str) -> Iterator[_Row]:
    records, progress = _records(path, encoding), Progress(f"Reading {path}", "records")
    found = False
    while some := [*islice(records, _RECORDS_AT_ONCE)]:
        rows: list[_Row] = []
        for part in by_slices(partial(_parse_all, column), some):
            rows += part
            progress.advance(len(part))
        found = found or any(row[column] for row in rows)
        yield from rows
    if not found:
        raise InputError(f"{path} holds no molecule in SDF format.")


def _parse_all(column: str, records: Sequence[str]) -> list[_Row]:
    return [_parse(record, column) for record in records]


def _parse(record: str, column: str) -> _Row:
    with rdBase.BlockLogs():
        # An impossible structure still has a SMILES, whose reader then says what is wrong with it.
        molecule = _molecule(record) or _molecule(record, sanitize=False)
        smiles = Chem.MolToSmiles(molecule) if molecule else None
        # A broken structure keeps its fields, since they say which record it was.
        molecule = molecule or _molecule(_NO_ATOMS + record.partition("\nM  END")[2]) or Chem.Mol()
    names = (name for name in molecule.GetPropNames() if _is_other(name, column))
    fields = {name: molecule.GetProp(name) for name in names}
    return {column: smiles, **fields, _FIRST_LINE: record.partition("\n")[0]}


def _molecule(record: str, *, sanitize: bool = True) -> Chem.Mol | None:
    stream = io.BytesIO(f"{record}\n$$$$\n".encode())
    return next(Chem.ForwardSDMolSupplier(stream, sanitize=sanitize), None)
