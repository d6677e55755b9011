"""From a table with one column for each node to windows of readings."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import compress
from typing import Any, ClassVar

import numpy as np
import polars as pl
import torch

from edgewise.data import features as tabular
from edgewise.data.edges import Edges, read_edges
from edgewise.data.errors import InputError, listing
from edgewise.data.features import Column
from edgewise.data.numbers import holds_numbers, read_numbers
from edgewise.data.reading import Source, read_table
from edgewise.data.table import Table
from edgewise.data.targets import Quantity
from edgewise.data.times import Clock, Timeline, read_timeline
from edgewise.graph import Graph
from edgewise.tasks.dataset import chunks
from edgewise.tasks.edge_inputs import edge_tensor
from edgewise.training.loop import Batch, Batches

log = logging.getLogger(__name__)

_BATCH_ROWS = 1600  # nodes times windows in a batch: enough to fill the products, and many steps
_MOST_WINDOWS = 32
_FARTHEST = 1e12  # in a node's scale; the network squares its inputs in float32
_LARGEST = 1e38  # loggers write the largest float32 for a gap
_FEWEST_TO_COUNT, _EVEN_SHARE = 5, 0.9
_ADVICE = "If the column is the time, name it with --time; to leave it out, use --ignore."


def windows_per_batch(nodes: int) -> int:
    return min(_MOST_WINDOWS, -(-_BATCH_ROWS // nodes))


@dataclass(frozen=True)
class Links:
    """The edges between a series' nodes, as they flow, in a form that JSON can hold."""

    sources: list[int]
    targets: list[int]
    features: list[list[float]]
    """A list for each edge input."""

    @classmethod
    def of(cls, edges: Edges, size: int, columns: list[Column], directed: bool) -> "Links":
        (sources, targets), origins = edges.flowing(size, directed=directed)
        features = tabular.encode_dense(edges.table, columns)[origins]
        return cls(sources.tolist(), targets.tolist(), features.T.tolist())

    @property
    def index(self) -> np.ndarray:
        return np.array([self.sources, self.targets], np.int64)


@dataclass(frozen=True)
class Readings:
    """A table on even steps. A forecast is known by its first step, its origin."""

    table: Table
    values: np.ndarray
    """`[steps, nodes]` in the user's units, with NaN for a gap."""
    steps: np.ndarray
    """For each row of the table, its step."""
    timeline: Timeline | None
    links: Links

    @property
    def keys(self) -> pl.Series:
        """Each step's time, in one spelling. All null without a time column."""
        keys = pl.repeat(None, len(self.values), dtype=pl.String, eager=True)
        if self.timeline is None:
            return keys
        return keys.scatter(
            np.sort(self.steps), [f"{t:.15g}" for t in np.sort(self.timeline.times)]
        )

    def last_known(self, nodes: Sequence[Quantity]) -> np.ndarray:
        """The values with each gap filled from before it, or else with the node's mean."""
        known = np.where(np.isnan(self.values), 0, np.arange(len(self.values))[:, None])
        filled = np.take_along_axis(self.values, np.maximum.accumulate(known), axis=0)
        return np.where(np.isnan(filled), [node.mean for node in nodes], filled)

    def reject_counters(self, names: Sequence[str]) -> None:
        """Refuse a node that only ever moves one way, by even steps short of a few missing rows."""
        for name, values in zip(names, self.values.T, strict=True):
            moves = np.diff(values[~np.isnan(values)])
            if len(moves) < _FEWEST_TO_COUNT or not ((moves > 0).all() or (moves < 0).all()):
                continue
            if np.isclose(moves, np.median(moves), rtol=1e-3, atol=0).mean() >= _EVEN_SHARE:
                raise InputError(
                    f"{self.table.name}, column {name!r} moves by {np.median(moves):g} from row to "
                    f"row, like a clock and not like readings. {_ADVICE}"
                )

    def check_range(self, nodes: Sequence[Quantity]) -> None:
        """Refuse a reading so far out that it would make every forecast NaN."""
        distance = np.abs(self.values - [n.mean for n in nodes]) / [n.scale for n in nodes]
        wild = ((distance > _FARTHEST) | (np.abs(self.values) > _LARGEST))[self.steps]
        if wild.any():
            node = int(wild.any(axis=0).argmax())
            advice = "If it stands for a gap, leave the cell blank."
            self.table.reject(
                pl.Series(wild[:, node]), nodes[node].name, "is far out of range", advice
            )

    def batches(self, nodes: Sequence[Quantity], window: int) -> Batches:
        """Each row is an origin, and its inputs are the `window` steps before it."""
        self.check_range(nodes)
        scaled = (self.last_known(nodes) - [n.mean for n in nodes]) / [n.scale for n in nodes]
        planes = np.stack([scaled, np.isnan(self.values)]).astype(np.float32)
        windows = torch.from_numpy(planes).unfold(1, window, 1)
        graph = Graph.from_edges(torch.from_numpy(self.links.index), len(nodes))
        shape = len(self.links.features), graph.num_edges
        features = np.array(self.links.features, np.float32).reshape(shape).T.copy()
        size = windows_per_batch(len(nodes))

        @cache
        def copies(count: int, device: torch.device) -> tuple[Graph, torch.Tensor | None]:
            return Graph.batch([graph] * count).to(device), edge_tensor(features, device)

        def batches(
            rows: np.ndarray, device: torch.device, shuffle: np.random.Generator | None = None
        ) -> Iterator[Batch]:
            for chosen in chunks(rows, size, shuffle):
                readings, gaps = windows[:, chosen - window].to(device)
                yield Batch((readings, *copies(len(chosen), device), gaps), chosen)

        return batches


@dataclass(frozen=True)
class SeriesInputs:
    kind: ClassVar[str] = "series"

    nodes: list[str]
    columns: list[str]
    """The nodes and the ignored columns in their first order, which a bare matrix follows."""
    ends: list[str]
    """The columns that held each edge's source and target; none for a matrix."""
    time: str | None
    clock: Clock | None
    window: int
    horizon: int
    directed: bool
    edge_columns: list[Column]
    links: Links | None
    """The graph that the model was trained on, if any."""

    def current_keys(self, saved: Sequence[str]) -> Sequence[str]:
        return saved

    def read(self, source: Source, edges: Source | None, encoding: str) -> Readings:
        table = read_table(source, encoding=encoding, expected=[self.time, *self.nodes])
        readings = self.with_edges(edges, encoding).readings(table)
        if blank := [*compress(self.nodes, np.isnan(readings.values).all(axis=0))]:
            log.warning(
                f"{table.name} has no reading of {listing(blank)}. Each is forecast from its mean "
                "in training and from its neighbours."
            )
        return readings

    def with_edges(
        self, edges: Source | None, encoding: str, ends: Sequence[str] | None = None
    ) -> "SeriesInputs":
        """These inputs on another graph between the same nodes, if one is given."""
        if edges is None:
            return self
        if self.links is None:
            raise InputError("This model was trained without a graph: leave out --edges.")
        found = read_links(
            edges, self.nodes, self.columns, columns=ends, usual=self.ends, encoding=encoding
        )
        return replace(
            self, links=Links.of(found, len(self.nodes), self.edge_columns, self.directed)
        )

    def readings(self, table: Table) -> Readings:
        known = [*map(table.find, [*self.columns, self.time or "split", "split"])]
        if new := [name for name in table.other_columns(known) if holds_numbers(table[name])]:
            log.warning(f"{table.name}: the model has no node for {listing(new)}, left out.")
        timeline = None if self.time is None else read_timeline(table, self.time, self.clock)
        steps = np.arange(len(table)) if timeline is None else timeline.steps
        values = np.full((steps.max() + 1, len(self.nodes)), np.nan)
        values[steps] = np.column_stack([read_numbers(table, name, _ADVICE) for name in self.nodes])
        if missing := len(values) - len(table):
            log.info(
                f"{table.name}: {missing:,} of {len(values):,} steps have no row, and are gaps."
            )
        if len(values) < self.window:
            raise InputError(
                f"{table.name} has {len(values):,} steps, but a forecast needs {self.window:,}."
            )
        return Readings(table, values, steps, timeline, self.links or Links([], [], []))


def read_links(source: Source, nodes: list[str], every: list[str], /, **options: Any) -> Edges:
    """The edges between `nodes`, from a file that may also cover the rest of `every` column."""
    try:
        return read_edges(source, pl.Series(nodes), loosely=True, **options)
    except InputError:
        if len(every) == len(nodes):
            raise
    edges = read_edges(source, pl.Series(every), loosely=True, **options)
    place = {name: position for position, name in enumerate(nodes)}
    index = np.array([place.get(name, -1) for name in every])[edges.index]
    kept = np.flatnonzero((index >= 0).all(axis=0))
    return replace(edges, index=index).take(kept)
