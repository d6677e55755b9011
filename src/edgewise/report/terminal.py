"""Messages and progress on stderr, and scores on stdout."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TimeElapsedColumn

if TYPE_CHECKING:
    from edgewise.training.loop import Epoch

_SECONDS_BETWEEN_LINES = 10  # when stderr is a file or a pipe, where a bar cannot redraw itself
_METRIC_NAMES = {"rmse": "RMSE", "mae": "MAE", "accuracy": "accuracy", "auroc": "AUROC"}
_BASELINES = {
    "regression": "predicting the mean",
    "classification": "predicting the commonest class",
}


def say(message: str) -> None:
    print(message, file=sys.stderr)


class _Messages(logging.Handler):
    # Unlike StreamHandler, this looks up stderr each time, so text lands above a live bar.
    def emit(self, record: logging.LogRecord) -> None:
        say(("Warning: " if record.levelno >= logging.WARNING else "") + record.getMessage())


@contextmanager
def messages() -> Iterator[None]:
    """Show what the library logs."""
    logger, handler = logging.getLogger("edgewise"), _Messages()
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


@contextmanager
def progress() -> Iterator[Callable[["Epoch"], None]]:
    """An `on_epoch` that draws a bar for each run, or writes a line now and then to a file."""
    console = Console(stderr=True)
    columns = BarColumn(bar_width=20), MofNCompleteColumn(), TimeElapsedColumn()
    bars = Progress("{task.description}", *columns, "{task.fields[losses]}", console=console)
    runs: dict[str, TaskID] = {}
    next_line = 0.0

    def on_epoch(epoch: "Epoch") -> None:
        nonlocal next_line
        losses = f"loss {epoch.train_loss:.3f}, val {epoch.val_loss:.3f}"
        if console.is_interactive:
            bars.start()
            if epoch.run not in runs:
                runs[epoch.run] = bars.add_task(epoch.run, losses=losses)
            total = epoch.number if epoch.last else epoch.epochs
            bars.update(runs[epoch.run], completed=epoch.number, total=total, losses=losses)
        elif epoch.last or time.monotonic() >= next_line:
            next_line = time.monotonic() + _SECONDS_BETWEEN_LINES
            early = " (stopped early)" if epoch.last and epoch.number < epoch.epochs else ""
            say(f"{epoch.run}: epoch {epoch.number}/{epoch.epochs}, {losses}{early}")

    try:
        yield on_epoch
    finally:
        if runs:
            bars.stop()


def score_rows(scores: dict[str, Any]) -> list[tuple[str, str, str]]:
    """What was scored, its figures and its baseline's: for each target, and then for their mean.

    A series has a row for all its readings, and then one for each step ahead.
    """
    if "steps" in scores:
        steps = scores["steps"] if len(scores["steps"]) > 1 else []
        entries = [
            (f"all nodes ({scores['rows']:,} forecasts)", scores),
            *((f"  step +{step}", entry) for step, entry in enumerate(steps, 1) if entry),
        ]
        baselines = ["repeating the last reading"] * len(entries)
    else:
        entries = [(f"{name} ({e['rows']:,} rows)", e) for name, e in scores["targets"].items()]
        baselines = [_BASELINES[entry["task"]] for _, entry in entries]
        if len(entries) > 1:
            entries.append(("mean over targets", scores))
            baselines.append("baseline")
    return [
        (what, figures(entry), f"{baseline}: {figures(entry['baseline'])}")
        for (what, entry), baseline in zip(entries, baselines, strict=True)
    ]


def score_lines(scores: dict[str, Any], prefix: str = "") -> list[str]:
    return [f"{prefix}{what}: {own}  |  {baseline}" for what, own, baseline in score_rows(scores)]


def figures(entry: dict[str, Any]) -> str:
    return ", ".join(
        f"{label} {entry[name]:{'.3f' if 0.1 <= entry[name] < 1e6 else '.3g'}}"
        for name, label in _METRIC_NAMES.items()
        if name in entry
    )
