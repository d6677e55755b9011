"""Telling a model's earlier predictions, which may be replaced, from a user's own table."""

import re
from pathlib import Path

import numpy as np

from edgewise.data.errors import InputError
from edgewise.data.reading import read_parts, read_table
from edgewise.data.table import Table
from edgewise.data.targets import Classes, Target
from edgewise.tasks.model import Model
from edgewise.tasks.series.forecasts import SeriesModel

_MOST_NAMES = 2  # the id and the SMILES
_ROWS_TO_JUDGE = 50
_FULL_PRECISION = 12  # characters


def holds_predictions(path: Path, model: Model) -> bool:
    """Whether `predict` could have written the file, with a model of the same targets."""
    try:
        if isinstance(model, SeriesModel):
            table = read_table(path)
        else:
            table = next(read_parts(path, rows=_ROWS_TO_JUDGE))  # the file may be huge
    except InputError:
        return False
    table = table.renamed(re.sub(r"^'(?=[=+\-@])", "", name) for name in table.columns)
    targets = {target.name for target in model.targets}
    if not targets <= set(table.columns):
        return False
    columns = list(table.columns)
    start = min(map(columns.index, targets))
    either = "|".join(map(re.escape, targets))
    ours = re.compile(rf"({either})(_p_.+|_std_*)?|embedding_\d+_*", re.DOTALL)
    if isinstance(model, SeriesModel):
        return start <= 1 and all(map(ours.fullmatch, columns[start:])) and _forecasts(table, model)
    *predicted, last = columns[start:]
    return (
        start <= _MOST_NAMES
        and last.rstrip("_") == "error"
        and all(map(ours.fullmatch, predicted))
        and all(_is_predicted(table, target, last) for target in model.targets)
    )


def _is_predicted(table: Table, target: Target, error: str) -> bool:
    """Measurements may have a column called error too, but beside their values, which are short."""
    cells = table[target.name]
    if (cells.is_null() == table[error].is_null()).any():
        return False
    if isinstance(target, Classes):
        return any(name.startswith(f"{target.name}_p_") for name in table.columns)
    lengths = cells.drop_nulls().str.len_chars().to_numpy()
    return not len(lengths) or bool(np.median(lengths) >= _FULL_PRECISION)


def _forecasts(table: Table, model: SeriesModel) -> bool:
    """Readings have the same columns, but fill a window and seldom have all their digits."""
    inputs = model.inputs
    if len(table) >= inputs.window and len(table) != inputs.horizon:
        return False
    lengths = np.array([table[node].str.len_chars().to_numpy() for node in inputs.nodes])
    return bool(np.median(lengths) >= _FULL_PRECISION)
