"""Columns of times, and the even steps that a series of readings falls on."""

import re
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from typing import Literal

import numpy as np
import polars as pl

from edgewise.data.errors import InputError
from edgewise.data.numbers import read_numbers
from edgewise.data.table import Table, value_keys

TIME_NAMES = (
    "time",
    "timestamp",
    "datetime",
    "date",
    "hour",
    "day",
    "week",
    "month",
    "year",
    "step",
)

Unit = Literal["number", "second", "month"]

_DATE = r"^(\d{4})[-/](\d{1,2})(?:[-/](\d{1,2}))?"
_COMPACT = r"^((?:19|20)\d\d)(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])$"  # 20241231
_PERIOD = r"^((?:19|20)\d\d)(0[1-9]|[1-4]\d|5[0-3])$"  # 202412, a month or a week
_PLAIN = r"^[12][0-9]{3}-[0-9]{2}-[0-9]{2}[ T][0-9]{2}:[0-9]{2}:[0-5][0-9]$"
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_DAY = 86_400
_JITTER = 0.25  # how far, in steps, a reading may be early or late
_MOST_STEPS_PER_ROW = 20  # beyond this, a mistyped time is likelier than so many gaps


def holds_dates(cells: pl.Series) -> bool:
    return cells.str.contains(_DATE).any() or (
        cells.str.contains(_COMPACT).all() and cells.count() > 0
    )


def read_times(table: Table, column: str) -> np.ndarray:
    """Numbers as they are, or dates as seconds since 1970, with NaN for a blank."""
    cells = table[column]
    advice = "Write times as numbers, or as 2024-12-31 or 2024-12-31 23:59:00."
    if not holds_dates(cells):
        return read_numbers(table, column, advice)
    # Polars reads the usual spelling, of which there may be millions, and Python any other.
    plain = cells.str.extract(_PLAIN, 0).str.replace("T", " ", literal=True)
    seconds = plain.str.to_datetime("%Y-%m-%d %H:%M:%S", strict=False).dt.epoch("s").cast(float)
    others = cells.filter(seconds.is_null()).drop_nulls().unique()
    found = [m and (m - _EPOCH).total_seconds() for m in map(_moment, others)]
    seconds = seconds.fill_null(
        cells.replace_strict(others, pl.Series(found, dtype=pl.Float64), default=None)
    )
    table.reject(seconds.is_null() & cells.is_not_null(), column, "is not a date", advice)
    return seconds.to_numpy()


def _moment(cell: str | None) -> datetime | None:
    """A date that starts with its year, since 01/02/2024 has two meanings. No zone means UTC."""
    date = re.match(_DATE, cell or "") or re.match(_COMPACT, cell or "")
    if date is None:
        return None
    year, month, day = date.groups("1")
    clock = re.sub(r"^[ T]+(\d:)", r" 0\1", date.string[date.end() :])
    try:
        moment = datetime.fromisoformat(f"{year}-{month:0>2}-{day:0>2}{clock}")
    except ValueError:
        return None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


@dataclass(frozen=True)
class Clock:
    """The distance between the readings of a series."""

    unit: Unit
    step: float

    def __str__(self) -> str:
        return f"{self.step:g}" + ("" if self.unit == "number" else f" {self.unit}(s)")


@dataclass(frozen=True)
class Timeline:
    """Even steps from a table's first time to its last. A step that no row falls on is a gap."""

    clock: Clock
    times: np.ndarray
    """For each row, its time in the clock's unit."""
    steps: np.ndarray
    """For each row, its step."""
    last: datetime | None
    """The last time, if the times are dates."""

    def at(self, step: int) -> str:
        """The time of any step, past or future, as text."""
        ahead = (step - int(self.steps.max())) * self.clock.step
        if self.last is None:
            return f"{self.times.max() + ahead:.15g}"
        if self.clock.unit == "second":
            moment = self.last + timedelta(seconds=ahead)
        else:
            moment = _months_later(self.last, int(ahead))
        zone = moment.isoformat(" ").removesuffix("+00:00")
        whole_days = self.clock.unit == "month" or self.clock.step % _DAY == 0
        return zone.removesuffix(" 00:00:00") if whole_days else zone


def _months_later(moment: datetime, months: int) -> datetime:
    """The same day of another month, or its last day if `moment` is a month's last."""
    frame = pl.Series([moment.date()]).dt.offset_by(f"{months}mo")
    day = frame.dt.month_end()[0] if (moment + timedelta(days=1)).day == 1 else frame[0]
    return datetime.combine(day, moment.timetz())


def _with_months(table: Table, column: str) -> Table:
    """As plain numbers, times such as 202412 would leave a long gap at the end of each year."""
    cells = value_keys(table[column])
    if not cells.str.contains(_PERIOD).all():
        return table
    if (cells.str.slice(4) <= "12").all():
        months = cells.str.replace(_PERIOD, "${1}-${2}")
        return replace(table, columns={**table.columns, column: months})
    if cells.str.head(4).n_unique() > 1:
        advice = "Write each week as the date of its first day, such as 2024-12-30."
        table.reject(cells.str.slice(4) > "12", column, "looks like a year and a week", advice)
    return table


def read_timeline(table: Table, column: str, clock: Clock | None = None) -> Timeline:
    """Place each row, in whatever order, on the commonest step. It must be `clock`'s, if given."""
    table.reject(table[column].is_null(), column, "cannot be a time", "Give every row one.")
    if clock is None or clock.unit == "month":
        table = _with_months(table, table.require(column))
    times = read_times(table, column)
    table.reject(pl.Series(np.isnan(times)), column, "cannot be a time", "Give every row one.")
    table.reject_repeats(pl.Series(times), column, "time")
    order = np.argsort(times)
    unit: Unit = "second" if holds_dates(table[column]) else "number"
    last = _moment(table[column][int(order[-1])]) if unit == "second" else None
    if last is not None and (len(times) > 1 or (clock and clock.unit == "month")):
        dates = [m for m in map(_moment, table[column]) if m is not None]
        month_ends = all((m + timedelta(days=1)).day == 1 for m in dates)
        months = np.array([12.0 * m.year + m.month for m in dates])
        if len(set(months)) == len(months) and (month_ends or len({m.day for m in dates}) == 1):
            unit, times = "month", months
    distances = np.diff(times[order])
    found = Clock(unit, clock.step if clock else 1.0)
    if len(distances):
        values, counts = np.unique([float(f"{d:.6g}") for d in distances], return_counts=True)
        found = Clock(unit, float(values[counts.argmax()]))
    clock = clock or found
    if clock.unit != unit or abs(found.step / clock.step - 1) > _JITTER:
        raise InputError(
            f"{table.name}, column {column!r}: the readings are {found} apart, but the model "
            f"learnt from readings {clock} apart."
        )
    strides = np.round(distances / clock.step)
    uneven = np.zeros(len(times), bool)
    uneven[order[1:]] = (np.abs(distances / clock.step - strides) > _JITTER) | (strides == 0)
    advice = f"Most readings are {clock} apart; resample the table to even steps."
    table.reject(pl.Series(uneven), column, "falls between two steps", advice)
    if strides.sum() > _MOST_STEPS_PER_ROW * len(times):
        raise InputError(
            f"{table.place(int(order[strides.argmax() + 1]), column)}: this time comes "
            f"{strides.max():,.0f} steps after the one before. Correct it, or cut the table there."
        )
    steps = np.empty(len(times), np.int64)
    steps[order] = np.r_[0, np.cumsum(strides)]
    return Timeline(clock, times, steps, last)
