"""From a table and the user's flags to train, val and test rows."""

import logging
from collections.abc import Callable, Sequence

import numpy as np
import polars as pl

from edgewise.data import splits
from edgewise.data.errors import InputError, counted, listing
from edgewise.data.splits import PARTS, Split, find_split_column
from edgewise.data.table import Table
from edgewise.data.targets import UNSEEN, Classes, fit_target, is_labelled
from edgewise.data.times import TIME_NAMES, read_times
from edgewise.tasks.dataset import among
from edgewise.tasks.inheriting import task_of
from edgewise.tasks.model import Model
from edgewise.tasks.settings import Settings

log = logging.getLogger(__name__)

_FEWEST_TO_DEAL = 10  # a tenth of fewer rows is less than one


def time_column(table: Table, settings: Settings) -> str | None:
    """The column to split by time, which `--time` alone is enough to ask for."""
    if settings.split == "time":
        return table.identify(settings.time, TIME_NAMES, "--time")
    if settings.time is not None and (settings.split or settings.split_column):
        raise InputError("--time splits the rows by time: leave out the other way of splitting.")
    return settings.time and table.require(settings.time)


def split_columns(table: Table, settings: Settings) -> list[str]:
    """The columns that are never inputs or default targets, whichever way the rows are split."""
    chosen = find_split_column(table, settings.split, settings.split_column)
    found = chosen, table.find("split"), time_column(table, settings)
    return [column for column in found if column is not None]


def check_roles(table: Table, names: Sequence[str | None]) -> None:
    """Refuse one column in two roles, such as id and target."""
    columns = [table.require(name) for name in names if name is not None]
    if repeated := [column for index, column in enumerate(columns) if column in columns[:index]]:
        raise InputError(
            f"Column {repeated[0]!r} is given two roles. It can be only one of the id, the SMILES, "
            "the time, a target or an ignored column."
        )


def split_rows(
    table: Table,
    keys: pl.Series,
    targets: list[str],
    settings: Settings,
    parent: Model | None,
    scaffold: Callable[[str], str] | None = None,
) -> Split:
    """Share out the rows that have a key and a label. A random split keeps equal keys together.

    `parent` is the model being fine-tuned, and `scaffold` gives a key's scaffold.
    """
    time = time_column(table, settings)
    check_roles(table, [*targets, time])
    tasks = {name: task_of(name, settings, parent) for name in targets}
    labelled = np.any([is_labelled(table, name, task) for name, task in tasks.items()], axis=0)
    rows = np.flatnonzero(labelled & keys.is_not_null().to_numpy())
    if not len(rows):
        raise InputError(f"{table.name}: no row has a value in {listing(targets)}.")

    def deal(rows: np.ndarray, count: int) -> list[np.ndarray]:
        first = fit_target(table, targets[0], rows, tasks[targets[0]])
        labels = first.labels(table) if isinstance(first, Classes) else np.zeros(len(table))
        groups = keys.rank("dense").fill_null(0).to_numpy()
        strata = np.nan_to_num(labels, nan=UNSEEN)
        return splits.hold_out(rows, count, groups=groups, strata=strata, seed=settings.seed)

    column = None if time else find_split_column(table, settings.split, settings.split_column)
    if time is not None:
        times = read_times(table, time)
        undated = pl.Series(np.isnan(times) & labelled)
        table.reject(undated, time, "cannot be a time", "Give every labelled row one.")
        parts, method = splits.by_time(rows, times), f"by the time in column {time!r}"
    elif settings.split == "scaffold":
        if scaffold is None:
            raise InputError("--split scaffold is for molecules. Use random, column or time.")
        groups = pl.Series([key and scaffold(key) for key in keys]).rank("dense").fill_null(0)
        parts, method = splits.by_groups(rows, groups.to_numpy(), settings.seed), "by scaffold"
    elif column is not None:
        parts, method = marked_rows(table, column, rows), f"by column {column!r}"
    elif parent is None:
        parts, method = deal(rows, 2), "at random"
    else:
        parts = [rows[among(keys, parent.keys(part))[rows]] for part in PARTS]
        new = np.setdiff1d(rows, np.concatenate(parts))
        few = len(new) < min(_FEWEST_TO_DEAL, len(rows))
        dealt = [new, new[:0], new[:0]] if few else deal(new, 2)
        parts = [np.union1d(*pair) for pair in zip(parts, dealt, strict=True)]
        method = "at random, but as before for rows that the saved model knows"
    if not len(parts[1]):
        parts[:2] = deal(parts[0], 1)
        method += ", with val drawn from train since no row is marked val"
    wanted = set(map(table.require, targets))
    if parent is not None and {table.find(t.name) for t in parent.targets} & wanted:
        parts[2] = unseen_by(parent, keys, parts[2])
    train, val, test = parts
    split = Split(train, val, test, column)
    log_split(split, method)
    if repeats := among(keys.gather(test), keys.gather(np.r_[train, val])).sum():
        log.warning(f"Also in train or val: {counted(int(repeats), 'test row')}.")
    return split


def periods(table: Table, split: Split, settings: Settings) -> list[np.ndarray]:
    """For a split by time, which rows exist by the end of train, and by the end of val.

    An unlabelled row with no time has always existed.
    """
    if (column := time_column(table, settings)) is None:
        return []
    times = read_times(table, column)
    return [~(times > times[rows].max()) for rows in (split.train, split.val)]


def marked_rows(table: Table, column: str, rows: np.ndarray) -> list[np.ndarray]:
    marks = splits.read_marks(table, column)[rows]
    if "train" not in marks:
        raise InputError(
            f"{table.name}, column {column!r}: no labelled row is marked train. "
            "Mark some, or choose another --split."
        )
    return [rows[marks == part] for part in PARTS]


def unseen_by(parent: Model, keys: pl.Series, test: np.ndarray) -> np.ndarray:
    """The test rows, short of those whose labels the model being fine-tuned has already met."""
    seen = among(keys, parent.keys("train", "val"))[test]
    if seen.any():
        log.warning(f"Left out, as the saved model knows them: {counted(seen.sum(), 'test row')}.")
    return test[~seen]


def log_split(split: Split, method: str) -> None:
    sizes = ", ".join(f"{len(rows):,} {part}" for part, rows in split.parts().items())
    log.info(f"Split {method}: {sizes}.")
