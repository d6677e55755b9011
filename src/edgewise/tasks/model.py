"""A trained model of any kind: what it holds, what it can do, and saving it."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import polars as pl
import safetensors.torch
from torch import nn

from edgewise.data.errors import InputError
from edgewise.data.reading import Source
from edgewise.data.splits import PARTS
from edgewise.data.targets import Target
from edgewise.report.pages import REPORT, Explanation, is_our_page
from edgewise.tasks import serialization
from edgewise.tasks.dataset import Inputs
from edgewise.tasks.networks import Architecture
from edgewise.tasks.row_keys import RowKeys
from edgewise.training.folder import own_files, write_folder

WEIGHTS, ROWS = "weights.safetensors", "rows.json"


@dataclass(frozen=True, eq=False)
class Model(ABC):
    """What the `train_*` functions and `load` return."""

    inputs: Inputs = field(repr=False)
    targets: list[Target]
    architecture: Architecture
    networks: nn.ModuleList = field(repr=False)
    """One network, or the members of an ensemble."""
    split_column: str | None
    rows: RowKeys = field(repr=False)
    """The ids, SMILES or times of the train, val and test rows."""
    training: dict[str, Any] = field(repr=False)
    """A record of the run, with its "scores". No prediction depends on it."""

    @abstractmethod
    def predict(
        self,
        source: Source,
        *,
        edges: Source | None = None,
        embeddings: bool = False,
        encoding: str = "utf-8",
    ) -> pl.DataFrame:
        """The table that `edgewise predict` writes."""

    def predict_parts(
        self,
        source: Source,
        *,
        edges: Source | None = None,
        embeddings: bool = False,
        encoding: str = "utf-8",
    ) -> Iterator[pl.DataFrame]:
        """The same table in consecutive parts. Molecules are also read a part at a time."""
        yield self.predict(source, edges=edges, embeddings=embeddings, encoding=encoding)

    @abstractmethod
    def evaluate(
        self,
        source: Source,
        *,
        edges: Source | None = None,
        split: str | None = None,
        encoding: str = "utf-8",
    ) -> dict[str, Any]:
        """Score the labelled rows of `source` that the model was not trained or validated on.

        `split` chooses other rows: "train", "val", "test" or "all". The result has "rmse" and
        "mae", or "accuracy" and for two classes "auroc", with the same under "baseline" and for
        each of "targets". "rows" is how many rows counted, and "counted" says which.
        """

    @abstractmethod
    def explain(
        self, source: Source, *, id: str, edges: Source | None = None, encoding: str = "utf-8"
    ) -> Explanation:
        """Attention and gradient scores for one prediction. `.save(path)` writes their page."""

    @property
    def name(self) -> str:
        """What `--model` calls this network."""
        return self.training["model"]

    def keys(self, *parts: str) -> pl.Series:
        """The rows of these parts of the split, spelled as `inputs.read` spells them."""
        saved: Any = pl.concat(map(self.rows.series, parts))
        return pl.Series(self.inputs.current_keys(saved), dtype=pl.String)

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the model folder. Other files in `folder` are left as they are."""
        description = {
            "kind": self.inputs.kind,
            "architecture": serialization.serialize_architecture(self.architecture),
            "members": len(self.networks),
            "targets": [serialization.serialize_target(target) for target in self.targets],
            "split_column": self.split_column,
            "inputs": serialization.serialize_inputs(self.inputs),
            "training": self.training,
        }
        weights = {name: value.cpu() for name, value in self.networks.state_dict().items()}
        files = {WEIGHTS: safetensors.torch.save(weights), ROWS: self.rows.content}
        folder = Path(folder)
        before = own_files(folder)
        write_folder(folder, description, files, overwrite=overwrite)
        if own_files(folder) != before and is_our_page(folder / REPORT):
            (folder / REPORT).unlink()  # it describes the model that was replaced


def check_part(split: str | None) -> None:
    if split not in (None, *PARTS, "all"):
        raise InputError(f"--split must be train, val, test or all, not {split!r}.")


def with_free_names(columns: list[tuple[str, pl.Series, bool]]) -> pl.DataFrame:
    """A frame of (name, values, is the user's name). Our names give way by taking a `_`."""
    taken = {name for name, _, theirs in columns if theirs}
    frame = {}
    for name, values, theirs in columns:
        while not theirs and name in taken:
            name += "_"
        taken.add(name)
        frame[name] = values
    return pl.DataFrame(frame)
