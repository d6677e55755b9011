"""Forecasting a table with one column for each node, given the edges between them."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Unpack

import numpy as np
import polars as pl
import torch
from torch import Tensor

from edgewise.data.errors import InputError, counted, listing
from edgewise.data.features import total_width
from edgewise.data.layout import are_values
from edgewise.data.reading import Source, read_table
from edgewise.data.splits import Split, by_time, find_split_column
from edgewise.data.table import Table, name_key
from edgewise.data.targets import Quantity
from edgewise.data.times import TIME_NAMES, holds_dates, read_timeline
from edgewise.report.plots import Comparison
from edgewise.tasks import splitting
from edgewise.tasks.edge_inputs import fit_edge_columns
from edgewise.tasks.fitting import Job, Preset, fine_tuning, train
from edgewise.tasks.loading import load_parent
from edgewise.tasks.model import Model
from edgewise.tasks.networks import Architecture
from edgewise.tasks.row_keys import RowKeys
from edgewise.tasks.series.forecasts import SeriesModel, actual, origins
from edgewise.tasks.series.inputs import (
    Links,
    Readings,
    SeriesInputs,
    read_links,
    windows_per_batch,
)
from edgewise.tasks.settings import Options, Settings, as_count, as_names
from edgewise.training.loop import Batch
from edgewise.training.processes import together
from edgewise.training.schedule import Schedule

log = logging.getLogger(__name__)

MODELS = ("memory", "transformer")
WINDOW, HORIZON = 12, 3
_TEST_SHARE = 0.2
_UPDATES, _FEWEST_EPOCHS, _MOST_EPOCHS = 2000, 5, 50  # a short series needs more passes
_MEMORY_STEPS = 4  # a window is read in this many strides, which bounds the memory's cost


def preset(name: str, inputs: SeriesInputs, origins: int) -> Preset:
    """The network that `--model` calls `name`, to be trained on this many forecasts."""
    options = {
        "nodes": len(inputs.nodes),
        "edge_inputs": total_width(inputs.edge_columns),
        "window": inputs.window,
        "horizon": inputs.horizon,
        "stride": -(-inputs.window // _MEMORY_STEPS),
        "slots": 2 if name == "memory" else 0,
        "width": 32,
        "heads": 2,
        "layers": 2,
        "hidden": 64,
        "dropout": 0.0,
    }
    updates = -(-origins // windows_per_batch(len(inputs.nodes)))
    epochs = min(max(_UPDATES // updates, _FEWEST_EPOCHS), _MOST_EPOCHS)
    schedule = Schedule(epochs=epochs, learning_rate=0.005, anneal=True)
    return Preset(name, Architecture("forecaster", options), schedule)


@together()
def train_series(
    signal: Source,
    *,
    edges: Source | None = None,
    window: int | None = None,
    horizon: int | None = None,
    edge_columns: Sequence[str] | None = None,
    directed: bool = False,
    ignore: str | Sequence[str] = (),
    encoding: str = "utf-8",
    **options: Unpack[Options],
) -> Model:
    """Learn the next `horizon` readings of every column of `signal` from the `window` before.

    Each row is a step in time, and a blank cell is a gap. Without `edges`, each node is forecast
    from its own readings. The arguments are the flags of `edgewise train series`.
    """
    settings, ignore = Settings(**options), as_names(ignore)
    settings.check_model(MODELS)
    window, horizon = as_count("--window", window), as_count("--horizon", horizon)
    if settings.task not in (None, "regression"):
        raise InputError("A series is forecast by regression: leave out --task.")
    if settings.split in ("random", "scaffold"):
        raise InputError("A series is split by time or by column, since its windows overlap.")
    if edges is None and edge_columns is not None:
        log.warning("--edge-columns is not used, since no --edges were given.")
    parent = load_parent(settings, SeriesInputs.kind)
    table = read_table(signal, encoding=encoding, expected=[settings.time, *ignore])
    if parent is None:
        sizes = window or WINDOW, horizon or HORIZON
        inputs = _inputs(table, edges, edge_columns, sizes, directed, ignore, settings, encoding)
    else:
        inputs = parent.inputs.with_edges(edges, encoding, edge_columns)
        sized = {"--window": (window, inputs.window), "--horizon": (horizon, inputs.horizon)}
        changed = {flag: given not in (None, saved) for flag, (given, saved) in sized.items()}
        _check_unchanged(inputs, changed, directed, ignore, settings.time)
        for name in ignore if edges is None else ():
            table.require(name)
    readings = inputs.readings(table)
    if parent is None:
        readings.reject_counters(inputs.nodes)
    steps = _split_steps(readings, settings, parent)
    nodes = parent.targets if parent else _fit_nodes(inputs.nodes, readings, steps.train)
    readings.check_range(nodes)
    job = _job(inputs, readings, nodes, steps, parent)
    usual = preset(
        parent.name if parent else settings.model or MODELS[0], inputs, len(job.split.train)
    )
    return train(job, [fine_tuning(parent, usual) if parent else usual], settings)


def _inputs(
    table: Table,
    edges: Source | None,
    ends: Sequence[str] | None,
    sizes: tuple[int, int],
    directed: bool,
    ignore: list[str],
    settings: Settings,
    encoding: str,
) -> SeriesInputs:
    _require_header(table)
    first, ignored = next(iter(table.columns)), [*map(table.find, ignore)]
    time = settings.time and table.require(settings.time)
    if time is None:
        dated = [first] * holds_dates(table[first])
        usual = (*dated, *map(table.find, TIME_NAMES))
        time = next((name for name in usual if name and name not in ignored), None)
    marks = find_split_column(table, settings.split, settings.split_column), table.find("split")
    columns = table.other_columns([time, *marks])
    nodes = [name for name in columns if name not in ignored]
    if not nodes:
        raise InputError(f"{table.name} has no column of readings among {listing(table.columns)}.")
    order = "in the order of the rows" if time is None else f"at the times in column {time!r}"
    log.info(f"Read {counted(len(nodes), 'node')} and {counted(len(table), 'step')}, {order}.")
    links, on_edges, found = None, [], None
    if edges is None:
        log.info("No --edges were given, so each node is forecast from its own readings.")
    else:
        found = read_links(edges, nodes, columns, columns=ends, encoding=encoding)
        on_edges = fit_edge_columns(found, np.ones(len(nodes), bool), ignore)
        links = Links.of(found, len(nodes), on_edges, directed)
    for name in ignore:
        if found is None or not found.table.find(name):
            table.require(name)
    clock = None if time is None else read_timeline(table, time).clock
    used = found.ends if found else []
    return SeriesInputs(nodes, columns, used, time, clock, *sizes, directed, on_edges, links)


def _require_header(table: Table) -> None:
    """Whole numbers are common names for sensors, but decimals and dates are a row of readings."""
    names = table.other_columns([])
    dated = holds_dates(pl.Series(names[:1], dtype=pl.String)) and not names[0].isdigit()
    decimal = any(name.count(".") + name.count(",") == 1 for name in names)
    if are_values(names) and (dated or decimal):
        raise InputError(
            f"{table.name}: its first row ({listing(names)}) is readings. Give the table a header "
            "with a name for each column; a name that is a decimal needs a letter, as in x1.5."
        )


def _check_unchanged(
    inputs: SeriesInputs,
    changed: dict[str, bool],
    directed: bool,
    ignore: list[str],
    time: str | None,
) -> None:
    """Refuse flags that ask a saved model to read its tables in another way."""
    on_edges = {name_key(column.name) for column in inputs.edge_columns}
    used = on_edges | {name_key(name) for name in (*inputs.nodes, inputs.time) if name}
    changed = changed | {
        "--time": time is not None and name_key(time) != name_key(inputs.time or ""),
        "--directed": directed and not inputs.directed,
        "--ignore": not used.isdisjoint(map(name_key, ignore)),
    }
    if flags := [flag for flag, differs in changed.items() if differs]:
        raise InputError(
            "--fine-tune keeps the saved model's columns, directions, window and horizon: leave "
            f"out {' and '.join(flags)}."
        )


def _split_steps(readings: Readings, settings: Settings, parent: Model | None) -> Split:
    table, steps = readings.table, readings.steps
    column = find_split_column(table, settings.split, settings.split_column)
    rows = np.arange(len(table))
    if column is None:
        parts, method = by_time(rows, steps, _TEST_SHARE), "by time"
    else:
        parts, method = splitting.marked_rows(table, column, rows), f"by column {column!r}"
        if not len(parts[1]):
            early, middle, late = by_time(parts[0], steps)
            parts[:2] = np.r_[early, middle], late
            method += ", with val from the end of train since no row is marked val"
    train, val, test = (np.sort(steps[rows]) for rows in parts)
    if parent is not None:
        test = splitting.unseen_by(parent, readings.keys, test)
    split = Split(train, val, test, column)
    splitting.log_split(split, method)
    return split


def _fit_nodes(names: list[str], readings: Readings, steps: np.ndarray) -> list[Quantity]:
    nodes = []
    for name, values in zip(names, readings.values[steps].T, strict=True):
        known = values[~np.isnan(values)]
        if not len(known):
            raise InputError(
                f"{readings.table.name}, column {name!r} has no reading in the training steps. "
                "Leave it out with --ignore."
            )
        scale = known.std() if np.ptp(known) else 1.0
        nodes.append(Quantity(name, float(known.mean()), float(scale)))
    return nodes


def _job(
    inputs: SeriesInputs,
    readings: Readings,
    nodes: list[Quantity],
    steps: Split,
    parent: SeriesModel | None,
) -> Job[SeriesModel]:
    every = np.arange(len(readings.values))
    train, val, test = (
        origins(readings, np.isin(every, s), inputs) for s in steps.parts().values()
    )
    may_be_old = parent is not None and inputs.time is None
    if may_be_old:
        log.warning(
            "No test score: without a time column, the saved model may have trained on any row. "
            "Use evaluate on new readings."
        )
        test = test[:0]
    split = Split(train, val, test)
    if not (len(split.train) and len(split.val)):
        raise InputError(
            f"{readings.table.name} has too few steps: training needs {inputs.window} + "
            f"{inputs.horizon} in a row and has {len(steps.train):,} in all; validation needs "
            f"{inputs.horizon} and has {len(steps.val):,}. Lower --window or --horizon."
        )
    # Where a column marks held-out steps between training steps, training sees them as gaps.
    hidden = readings.values.copy()
    hidden[steps.test] = np.nan
    validating = replace(readings, values=hidden.copy())
    hidden[steps.val] = np.nan
    for_validation = validating.batches(nodes, inputs.window)
    for_training = replace(readings, values=hidden).batches(nodes, inputs.window)

    def batches(
        rows: np.ndarray, device: torch.device, shuffle: np.random.Generator | None = None
    ) -> Iterator[Batch]:
        return (for_validation if shuffle is None else for_training)(rows, device, shuffle)

    mean, scale = np.array([(node.mean, node.scale) for node in nodes]).T[..., None]
    # The error is in the user's units, as the score is, over the scale of a typical node.
    weights = torch.tensor(scale / np.sqrt(np.mean(scale**2)), dtype=torch.float32)

    def loss(outputs: Tensor, rows: np.ndarray) -> Tensor:
        wanted = outputs.new_tensor((actual(readings, rows, inputs.horizon) - mean) / scale)
        known = ~wanted.isnan()
        errors = (outputs - wanted.nan_to_num()) * weights.to(outputs.device) * known
        return errors.square().sum() / known.sum()

    def view(rows: np.ndarray) -> Readings:
        return readings if np.array_equal(rows, split.test) else validating

    def compare(model: SeriesModel, rows: np.ndarray) -> list[Comparison]:
        predicted = model.forecasts(view(rows), rows).mean(axis=0).ravel()
        true = actual(readings, rows, inputs.horizon).ravel()
        return [Comparison.of(Quantity("readings", float(mean.mean()), 1.0), predicted, true)]

    keys = readings.keys if inputs.time else pl.Series(every).cast(pl.String)
    known = steps
    if may_be_old:
        known = Split(np.r_[steps.train, steps.test], steps.val, steps.test[:0])
    rows = RowKeys.of(keys, known, parent.keys if parent and inputs.time else None)
    return Job(
        partial(SeriesModel, inputs, [*nodes], split_column=steps.column, rows=rows, training={}),
        batches,
        loss,
        split,
        lambda model, rows: model.score(view(rows), rows),
        compare,
        [readings.values, asdict(inputs)],
        parent,
    )
