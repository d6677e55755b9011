"""Offline HTML pages: the report of a training run, and the explanation of a prediction."""

import base64
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from edgewise.data.writing import write_atomically
from edgewise.report import plots
from edgewise.report.terminal import figures, score_rows

REPORT = "report.html"
_MARKER = b'<meta name="generator" content="edgewise">'


@dataclass(frozen=True)
class Explanation:
    """What `Model.explain` returns. `data` holds the page's numbers, as docs/explain.md lists."""

    data: dict[str, Any] = field(repr=False)

    def html(self) -> str:
        return _render("explain.html", data=_plain(self.data))

    def save(self, path: str | os.PathLike[str]) -> None:
        write_atomically(Path(path), self.html().encode())


def training_page(
    training: dict[str, Any], part: str, comparisons: Sequence[plots.Comparison]
) -> str:
    """The scores and learning curves of `training`, and `comparisons` on the rows of `part`."""
    curves = {
        run["name"]: plots.learning_curves(run["name"], run["train_loss"], run["val_loss"])
        for run in training["runs"]
    }
    compared = {
        each.target.name: plots.predicted_against_true(each, f"{len(each.true):,} {part} values")
        for each in comparisons
        if len(each.true)
    }
    return _render(
        "training.html",
        training=training,
        scores=[
            (p, *row) for p, scores in training["scores"].items() for row in score_rows(scores)
        ],
        runs=[(run["name"], len(run["val_loss"]), figures(run["val"])) for run in training["runs"]],
        curves=_inline(curves),
        compared=_inline(compared),
    )


def is_our_page(path: Path) -> bool:
    return path.is_file() and _MARKER in path.read_bytes()


def _inline(images: dict[str, bytes]) -> dict[str, str]:
    return {name: base64.b64encode(png).decode() for name, png in images.items()}


def _plain(value: Any) -> Any:
    """The value as JSON can hold it, with numbers to five digits and null for NaN."""
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _plain(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(part) for part in value]
    if isinstance(value, float):
        return float(f"{value:.5g}") if np.isfinite(value) else None
    return value


def _render(template: str, **values: Any) -> str:
    loader = PackageLoader("edgewise.report")
    pages = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    return pages.get_template(template).render(values)
