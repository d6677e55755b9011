"""The commands that use a saved model."""

import json as json_module
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from edgewise.cli.flags import Device, Edges, Encoding
from edgewise.report.terminal import say, score_lines


def predict(
    model: Path,
    table: Path,
    /,
    *,
    edges: Edges = None,
    out: Annotated[Path | None, Parameter(alias="-o")] = None,
    embeddings: bool = False,
    overwrite: bool = False,
    device: Device = None,
    encoding: Encoding = "utf-8",
) -> None:
    """Write a prediction for each row of a table, or the next steps of a series.

    Parameters
    ----------
    model
        A model folder.
    table
        Nodes, molecules, graphs or readings, with the columns that the model takes as inputs.
    out
        The .csv, .tsv or .parquet file to write. Default: CSV on standard output.
    embeddings
        Add the vector that each prediction is made from.
    overwrite
        Replace that file even if it does not hold earlier predictions.
    """
    from edgewise.data.writing import check_replaceable, check_table_name, write_csv, write_table
    from edgewise.tasks import load
    from edgewise.tasks.replaceable import holds_predictions

    loaded = load(model, device=device)
    if out is not None:
        _check_output(out, model, table, edges)
        check_table_name(out)
        if not overwrite:
            check_replaceable(out, partial(holds_predictions, model=loaded), "earlier predictions")
    parts = loaded.predict_parts(table, edges=edges, embeddings=embeddings, encoding=encoding)
    if out is None:
        write_csv(parts, sys.stdout.write)
    else:
        with _tidy_if_terminated():
            say(f"Wrote {write_table(parts, out):,} rows to {out}.")


def evaluate(
    model: Path,
    table: Path,
    /,
    *,
    edges: Edges = None,
    split: Literal["train", "val", "test", "all"] | None = None,
    json: bool = False,
    device: Device = None,
    encoding: Encoding = "utf-8",
) -> None:
    """Score a model on labelled rows, beside a trivial baseline.

    Parameters
    ----------
    model
        A model folder.
    table
        Nodes, molecules or graphs with their targets, or readings.
    split
        The rows to count. Default: all that the model was not trained or validated on.
    json
        Print one JSON object.
    """
    from edgewise.tasks import load

    scores = load(model, device=device).evaluate(table, edges=edges, split=split, encoding=encoding)
    print(
        json_module.dumps(scores) if json else "\n".join([scores["counted"], *score_lines(scores)])
    )


def explain(
    model: Path,
    table: Path,
    /,
    *,
    id: str,
    out: Annotated[Path, Parameter(alias="-o")],
    edges: Edges = None,
    overwrite: bool = False,
    device: Device = None,
    encoding: Encoding = "utf-8",
) -> None:
    """Write a page that shows what one prediction attended to and depends on.

    Parameters
    ----------
    model
        A model folder.
    table
        Nodes, molecules, graphs or readings, as for predict.
    id
        A node's id, a molecule's SMILES or name, a graph's number, or a column of readings.
    out
        The HTML file to write.
    overwrite
        Replace that file even if edgewise did not write it.
    """
    from edgewise.data.writing import check_replaceable
    from edgewise.report.pages import is_our_page
    from edgewise.tasks import load

    _check_output(out, model, table, edges)
    if not overwrite:
        check_replaceable(out, is_our_page, "a page from edgewise")
    load(model, device=device).explain(table, id=id, edges=edges, encoding=encoding).save(out)
    say(f"Wrote {out}. Open it in a browser.")


@contextmanager
def _tidy_if_terminated() -> Iterator[None]:
    """Let `kill`, or a scheduler's time limit, remove the unfinished files as Ctrl-C does."""
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def _check_output(out: Path, model: Path, table: Path, edges: Path | None) -> None:
    from edgewise.data.writing import check_not_input
    from edgewise.training.folder import own_files

    parts = table.glob("*.txt") if table.is_dir() else [table]
    check_not_input(out, [*parts, edges, *own_files(model)])
