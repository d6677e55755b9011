"""Target columns: classification or regression, and the way between cells and numbers."""

import logging
from dataclasses import dataclass
from typing import Literal

import numpy as np
import polars as pl

from edgewise.data.errors import InputError, counted, listing
from edgewise.data.features import is_free_text, warn_of_lookalikes, warn_of_unknown
from edgewise.data.numbers import MISSING, holds_numbers, read_numbers, without_missing
from edgewise.data.table import Table, value_keys

log = logging.getLogger(__name__)

Task = Literal["classification", "regression"]

UNSEEN = -1  # the label of a class that no training row has
_MOST_NUMBERED_CLASSES = 20
_NONE = "none"  # among quantities it is a blank, but it is also a usual name for a class
_ADVICE = "If the column holds classes, use --task classification."


@dataclass(frozen=True)
class Quantity:
    """A regression target. The network predicts (value − mean) / scale."""

    name: str
    mean: float
    scale: float
    task: Literal["regression"] = "regression"

    @property
    def width(self) -> int:
        return 1

    def labels(self, table: Table) -> np.ndarray:
        """The values in the user's units, NaN where blank."""
        return read_numbers(table, self.name)

    def describe(self) -> str:
        return f"{self.name}: regression"


@dataclass(frozen=True)
class Classes:
    """A classification target. The network predicts one logit per class."""

    name: str
    classes: list[str]
    counts: list[int]
    task: Literal["classification"] = "classification"

    @property
    def width(self) -> int:
        return len(self.classes)

    def labels(self, table: Table) -> np.ndarray:
        """The index of each row's class: NaN where blank, `UNSEEN` for any other class."""
        keys, known = value_keys(table[self.name]), value_keys(pl.Series(self.classes))
        if holds_numbers(known):
            keys = keys.zip_with(keys.is_in(known.implode()), _numbered_classes(keys))
        codes = keys.cast(pl.Enum(known), strict=False).to_physical().cast(pl.Float64)
        return np.where(keys.is_null().to_numpy(), np.nan, codes.fill_null(UNSEEN).to_numpy())

    def describe(self) -> str:
        return f"{self.name}: classification into {self.width} classes ({listing(self.classes)})"


Target = Quantity | Classes


def is_labelled(table: Table, name: str, task: Task | None = None) -> np.ndarray:
    return _without_blanks(table[name], task).is_not_null().to_numpy()


def fit_target(table: Table, name: str, rows: np.ndarray, task: Task | None = None) -> Target:
    """Describe the column `name` from `rows` alone, inferring the task unless it is given."""
    if task not in (None, "classification", "regression"):
        raise InputError(f"--task must be classification or regression, not {task!r}.")
    cells = table[name].gather(rows)
    numeric = holds_numbers(cells)
    cells = _without_blanks(cells, task).drop_nulls()
    if value_keys(cells).n_unique() < 2:
        found = f"only {cells[0]!r}" if len(cells) else "no values"
        raise InputError(
            f"{table.name}, column {name!r}: the training rows hold {found}. "
            "A target needs at least two different values; name the others with --target."
        )
    if task == "regression" or (task is None and numeric):
        values = read_numbers(table, name, _ADVICE)[rows]
        values = values[~np.isnan(values)]
        if task == "regression" or not _are_class_numbers(values):
            return Quantity(name, float(values.mean()), float(values.std()) or 1.0)
    if task is None and is_free_text(cells):
        raise InputError(
            f"{table.name}, column {name!r} holds text that seldom repeats, such as {cells[0]!r}. "
            f"A target must be plain numbers or classes. {_ADVICE}"
        )
    if task is None:
        words = table[name].str.to_lowercase()
        table.reject(
            words == _NONE if numeric else words.is_in(MISSING) & (words != _NONE),
            name,
            "could be a class or a missing label",
            "If the label is missing, leave the cell blank. If it is a class, rename it or use "
            "--task classification.",
        )
    found_classes = (
        pl.DataFrame({"key": value_keys(cells), "spelling": cells})
        .group_by("key")
        .agg(pl.col("spelling").first(), pl.len())
        .sort(pl.col("key").cast(pl.Float64, strict=False), "key")
    )
    return Classes(name, found_classes["spelling"].to_list(), found_classes["len"].to_list())


def warn_of_odd_classes(target: Classes, held_out: np.ndarray) -> None:
    """Point out classes that may be slips, and `held_out` labels that no model could get right."""
    warn_of_lookalikes(target.name, target.classes)
    where = f"Column {target.name!r}"
    if blanks := [name for name in target.classes if name.lower() in MISSING]:
        log.warning(f"{where}: {listing(blanks)} counts as a class. Leave unknown labels blank.")
    if unseen := int((held_out == UNSEEN).sum()):
        log.warning(f"{where}: no training row has the class of {counted(unseen, 'held-out row')}.")


def check_known_classes(target: Classes, table: Table, labels: np.ndarray) -> None:
    """Point out `labels` that no prediction can match, and refuse a column of nothing else."""
    unseen = labels == UNSEEN
    if unseen.any() and not (labels >= 0).any():
        advice = f"Nor is any other label there. Its classes are {listing(target.classes)}."
        table.reject(pl.Series(unseen), target.name, "is not a class of the model", advice)
    if unseen.any():
        warn_of_unknown(table, target.name, pl.Series(unseen), "a class", "is never predicted")


def _are_class_numbers(values: np.ndarray) -> bool:
    """Whether the values are a few whole numbers that repeat."""
    distinct = len(np.unique(values))
    few = distinct <= max(2, min(_MOST_NUMBERED_CLASSES, len(values) // 3))
    return few and bool((values == np.round(values)).all())


def _without_blanks(cells: pl.Series, task: Task | None) -> pl.Series:
    """The cells, with null for each word that stands for a missing label."""
    if not holds_numbers(cells):
        return cells
    return _numbered_classes(cells) if task == "classification" else without_missing(cells)


def _numbered_classes(cells: pl.Series) -> pl.Series:
    return cells.zip_with(cells.str.to_lowercase() == _NONE, without_missing(cells))
