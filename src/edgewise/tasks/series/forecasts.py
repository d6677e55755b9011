"""A model of a series: the next steps of every node, and their errors beside the last value's."""

from typing import Any

import numpy as np
import polars as pl

from edgewise.data.errors import InputError, counted
from edgewise.data.reading import Source
from edgewise.data.splits import read_marks
from edgewise.report.pages import Explanation
from edgewise.tasks.dataset import among
from edgewise.tasks.explaining import explain_forecast
from edgewise.tasks.model import Model, check_part, with_free_names
from edgewise.tasks.series.inputs import Readings, SeriesInputs
from edgewise.training.loop import infer
from edgewise.training.metrics import score_forecasts


def origins(readings: Readings, counts: np.ndarray, inputs: SeriesInputs) -> np.ndarray:
    """The origins after a whole window whose horizon holds a reading, and only steps that count."""
    known = ~np.isnan(readings.values).all(axis=1)
    starts = np.arange(inputs.window, len(known) - inputs.horizon + 1)
    if not len(starts):
        return starts
    ahead = starts[:, None] + np.arange(inputs.horizon)
    return starts[(counts | ~known)[ahead].all(axis=1) & known[ahead].any(axis=1)]


def actual(readings: Readings, origins: np.ndarray, horizon: int) -> np.ndarray:
    """The `[origins, nodes, horizon]` readings that forecasts are held against."""
    return readings.values[origins[:, None] + np.arange(horizon)].transpose(0, 2, 1)


class SeriesModel(Model):
    inputs: SeriesInputs
    targets: list[Any]

    def predict(
        self,
        source: Source,
        *,
        edges: Source | None = None,
        embeddings: bool = False,
        encoding: str = "utf-8",
    ) -> pl.DataFrame:
        """One row for each step after the last of `source`.

        The columns are the time, if there is one, each node, and `<node>_std` for an ensemble.
        """
        if embeddings:
            raise InputError(
                "--embeddings is for nodes and graphs; a forecast has no row for them."
            )
        readings = self.inputs.read(source, edges, encoding)
        end = len(readings.values)
        members = self.forecasts(readings, np.array([end]))[:, 0]
        columns = []
        if self.inputs.time is not None and readings.timeline is not None:
            times = [readings.timeline.at(end + step) for step in range(self.inputs.horizon)]
            columns.append((self.inputs.time, pl.Series(times), True))
        for name, values in zip(self.inputs.nodes, members.mean(axis=0), strict=True):
            columns.append((name, pl.Series(values), True))
        if len(members) > 1:
            for name, values in zip(self.inputs.nodes, members.std(axis=0), strict=True):
                columns.append((f"{name}_std", pl.Series(values), False))
        return with_free_names(columns)

    def evaluate(
        self,
        source: Source,
        *,
        edges: Source | None = None,
        split: str | None = None,
        encoding: str = "utf-8",
    ) -> dict[str, Any]:
        check_part(split)
        readings = self.inputs.read(source, edges, encoding)
        counts, which = self._steps(readings, split)
        rows = origins(readings, counts, self.inputs)
        if not len(rows):
            raise InputError(
                f"{readings.table.name} has no {counted(self.inputs.horizon, 'step')} to forecast "
                f"after a window of {self.inputs.window} {which}. --split all counts every step."
            )
        forecasts = f"{counted(len(rows), 'forecast')} of {counted(self.inputs.horizon, 'step')}"
        return {**self.score(readings, rows), "counted": f"Counted {forecasts} {which}."}

    def explain(
        self, source: Source, *, id: str, edges: Source | None = None, encoding: str = "utf-8"
    ) -> Explanation:
        readings = self.inputs.read(source, edges, encoding)
        forecast = self.forecasts(readings, np.array([len(readings.values)])).mean(axis=0)[0]
        return explain_forecast(self, readings, str(id), forecast)

    def forecasts(self, readings: Readings, origins: np.ndarray) -> np.ndarray:
        """`[members, origins, nodes, horizon]`, in the user's units."""
        batches = readings.batches(self.targets, self.inputs.window)
        scaled = np.stack([infer(network, batches, origins).numpy() for network in self.networks])
        mean, scale = np.array([(node.mean, node.scale) for node in self.targets]).T[..., None]
        return scaled * scale + mean

    def score(self, readings: Readings, origins: np.ndarray) -> dict[str, Any]:
        return score_forecasts(
            self.forecasts(readings, origins).mean(axis=0),
            readings.last_known(self.targets)[origins - 1, :, None],
            actual(readings, origins, self.inputs.horizon),
            self.inputs.nodes,
        )

    def _steps(self, readings: Readings, split: str | None) -> tuple[np.ndarray, str]:
        """Which steps count, and the words for them."""
        table, counts = readings.table, np.zeros(len(readings.values), bool)
        if split == "all":
            return ~counts, "in the whole table"
        if split is None and readings.timeline is None:
            return ~counts, "in the whole table: without a time column, steps seen in training too"
        if split is None:
            unseen = ~among(readings.keys, self.keys("train", "val"))
            return unseen, "at times that the model was not trained or validated on"
        if column := self.split_column and table.find(self.split_column):
            counts[readings.steps] = read_marks(table, column) == split
            return counts, f"marked {split} in column {column!r}"
        if readings.timeline is not None:
            return among(readings.keys, self.keys(split)), f"from the model's {split} split"
        if self.split_column is not None:
            table.require(self.split_column)
        if len(counts) != (trained := sum(map(len, self.rows.values()))):
            raise InputError(
                f"Without a time column, --split {split} needs the table that the model was "
                f"trained on, with {trained:,} rows."
            )
        counts[[int(step) for step in self.rows[split]]] = True
        return counts, f"in the rows of the model's {split} split"
