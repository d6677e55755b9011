"""Which rows train a model, which choose when to stop, and which test it."""

from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
import polars as pl

from edgewise.data.errors import InputError, listing
from edgewise.data.table import Table

Method = Literal["random", "column", "scaffold", "time"]
PARTS = ("train", "val", "test")

_HELD_OUT = 0.1  # the share of each of val and test in a random split
_SPELLINGS = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "dev": "val",
    "test": "test",
    "testing": "test",
}


@dataclass(frozen=True)
class Split:
    """Row numbers in ascending order. `column` is the one they came from, if any."""

    train: np.ndarray
    val: np.ndarray
    test: np.ndarray
    column: str | None = None

    def parts(self) -> dict[str, np.ndarray]:
        return {part: getattr(self, part) for part in PARTS}


def find_split_column(table: Table, method: Method | None, given: str | None) -> str | None:
    """The column to split by: the one given, or else one called split. None for other methods."""
    if method not in (None, *get_args(Method)):
        raise InputError(f"--split must be one of {listing(get_args(Method))}, not {method!r}.")
    if method not in (None, "column"):
        if given is not None:
            raise InputError(f"Give either --split {method} or --split-column, not both.")
        return None
    if method is None and given is None:
        return table.find("split")
    return table.identify(given, ["split"], "--split-column")


def read_marks(table: Table, column: str) -> np.ndarray:
    """For each row "train", "val", "test", or "" where the cell is blank."""
    cells = table[column]
    parts = cells.str.to_lowercase().replace_strict(
        _SPELLINGS, default=None, return_dtype=pl.Enum(PARTS)
    )
    table.reject(
        parts.is_null() & cells.is_not_null(),
        column,
        "is not train, val or test",
        "Correct it, leave it blank, or train with --split random.",
    )
    return np.array([*PARTS, ""], object)[parts.to_physical().fill_null(len(PARTS)).to_numpy()]


def hold_out(
    rows: np.ndarray, count: int, *, groups: np.ndarray, strata: np.ndarray, seed: int
) -> list[np.ndarray]:
    """Deal `rows` into `count` held-out parts of a tenth each; the rest come first in the result.

    `groups` and `strata` have an entry for every row of the table. Rows of one group stay together.
    Each stratum is shared out in proportion, and always keeps a group among the rest.
    """
    _, first, group_of_row = np.unique(groups[rows], return_index=True, return_inverse=True)
    stratum = strata[rows[first]]
    order = np.random.default_rng(seed).permutation(len(first))
    order = order[np.argsort(stratum[order], kind="stable")]
    spare = np.delete(order, np.unique(stratum[order], return_index=True)[1])
    if len(spare) < count:
        raise InputError(
            f"There are too few labelled rows ({len(rows)}) to train on some and check on others."
        )
    # Even steps through groups sorted by stratum take each stratum in proportion.
    held = count * min(max(1, round(_HELD_OUT * len(first))), len(spare) // count)
    chosen = spare[((np.arange(held) + 0.5) * len(spare) / held).astype(int)]
    part = np.zeros(len(first), int)
    part[chosen] = 1 + np.arange(held) % count
    return [rows[part[group_of_row] == index] for index in range(count + 1)]


def by_groups(rows: np.ndarray, groups: np.ndarray, seed: int) -> list[np.ndarray]:
    """Train, val and test rows, of which no two parts share a group, such as a scaffold.

    Groups come in random order, and each joins the emptier held-out part if it fits there. One that
    would fill over half of such a part trains.
    """
    _, group_of_row, sizes = np.unique(groups[rows], return_inverse=True, return_counts=True)
    wanted = max(1, round(_HELD_OUT * len(rows)))
    part, room = np.zeros(len(sizes), int), {1: wanted, 2: wanted}
    for group in np.random.default_rng(seed).permutation(len(sizes)):
        emptier = max(room, key=room.__getitem__)
        if sizes[group] <= min(room[emptier], max(1, wanted // 2)):
            part[group] = emptier
            room[emptier] -= sizes[group]
    return _filled([rows[part[group_of_row] == index] for index in range(3)], "small scaffolds")


def by_time(rows: np.ndarray, times: np.ndarray, test: float = _HELD_OUT) -> list[np.ndarray]:
    """The latest share `test` of `rows` tests and the tenth before validates. Ties stay whole."""
    ordered = np.sort(times[rows])
    distinct = np.unique(ordered)
    shares = (1 - test - _HELD_OUT, 1 - test)
    val, last = (np.searchsorted(distinct, ordered[int(s * len(rows) + 1e-9)]) for s in shares)
    last = min(max(last, 2), len(distinct) - 1)
    starts = distinct[[max(0, min(max(val, 1), last - 1)), last]]
    part = np.searchsorted(starts, times[rows], side="right")
    return _filled([rows[part == index] for index in range(3)], "different times")


def _filled(parts: list[np.ndarray], what: str) -> list[np.ndarray]:
    if not all(map(len, parts)):
        raise InputError(f"The labelled rows have too few {what} for a train, val and test part.")
    return parts
