"""What a kind of data must provide for training, prediction and evaluation."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import numpy as np
import polars as pl

from edgewise.data.molecules import Drawing
from edgewise.data.reading import Source
from edgewise.data.table import Table
from edgewise.training.loop import Batches
from edgewise.training.sharing import shares


@dataclass(frozen=True)
class Scene:
    """What a page needs in order to show the batch of one row."""

    labels: Sequence[str]
    """The name of each node."""
    focus: int | None = None
    """The node that the prediction is for. None if it is for the whole graph."""
    inputs: Sequence[str] = ()
    """For each of a node's inputs, the column that it came from."""
    drawing: Drawing | None = None


@dataclass(frozen=True)
class Dataset:
    """A table made ready for a network. The frame and the series have an entry for each row."""

    table: Table
    names: pl.DataFrame
    """The columns that start a table of predictions: the id, the SMILES."""
    keys: pl.Series
    """What tells that two rows, in this table or another, are the same thing. Null if unusable."""
    errors: pl.Series
    """Why a row cannot be used, or null."""
    batches: Batches
    content: Sequence[np.ndarray]
    """The arrays that batches are made of, by which `--resume` knows the data again."""
    scene: Callable[[int], Scene]

    @property
    def usable(self) -> np.ndarray:
        return self.errors.is_null().to_numpy()


class Inputs(Protocol):
    """A dataclass, saved with the model, that says how to read a user's files."""

    __dataclass_fields__: ClassVar[dict[str, Any]]
    kind: ClassVar[str]

    def read(self, source: Source, edges: Source | None, encoding: str) -> Any:
        """A `Dataset`, or for a series its `Readings`."""

    def current_keys(self, saved: Sequence[str]) -> Sequence[str]:
        """Keys saved with a model, as `read` would spell them today."""


def among(keys: pl.Series, known: Sequence[str] | pl.Series) -> np.ndarray:
    return keys.is_in(pl.Series(known, dtype=pl.String).implode()).fill_null(False).to_numpy()


def chunks(
    rows: np.ndarray, size: int, shuffle: np.random.Generator | None
) -> Iterator[np.ndarray]:
    """The rows in nearly equal parts of at most `size`, or this process's share of each."""
    order = rows if shuffle is None else shuffle.permutation(rows)
    yield from shares(np.array_split(order, -(-len(rows) // size)), shuffle)
