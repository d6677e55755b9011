"""A model with one prediction for each row of a table: a node, a molecule or a graph."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import polars as pl
import torch
from torch import Tensor

from edgewise.data.errors import InputError, counted
from edgewise.data.reading import Source
from edgewise.data.splits import read_marks
from edgewise.data.targets import Classes, Quantity, Target, check_known_classes
from edgewise.report.pages import Explanation
from edgewise.tasks.dataset import Dataset, among
from edgewise.tasks.explaining import explain_row
from edgewise.tasks.graphs.inputs import MoleculeInputs
from edgewise.tasks.model import Model, check_part, with_free_names
from edgewise.training.loop import infer
from edgewise.training.metrics import score
from edgewise.training.objective import decode

_CELLS_AT_ONCE = 1 << 22  # of predictions, each of which is copied several times in float64


class TableModel(Model):
    def predict(
        self,
        source: Source,
        *,
        edges: Source | None = None,
        embeddings: bool = False,
        encoding: str = "utf-8",
    ) -> pl.DataFrame:
        """One row for each row of `source`, in order.

        The columns are the id or SMILES, each target, `<target>_p_<class>` for each class,
        `<target>_std` for an ensemble, `embedding_<n>` if asked for, and `error`, which says why
        a row has no prediction.
        """
        parts = self.predict_parts(source, edges=edges, embeddings=embeddings, encoding=encoding)
        return pl.concat(parts)

    def predict_parts(
        self,
        source: Source,
        *,
        edges: Source | None = None,
        embeddings: bool = False,
        encoding: str = "utf-8",
    ) -> Iterator[pl.DataFrame]:
        if isinstance(self.inputs, MoleculeInputs):
            for dataset in self.inputs.read_parts(source, edges, encoding):
                yield from self._predict(dataset, embeddings)
        else:
            yield from self._predict(self.inputs.read(source, edges, encoding), embeddings)

    def _predict(self, dataset: Dataset, embeddings: bool) -> Iterator[pl.DataFrame]:
        rows = np.flatnonzero(dataset.usable)
        outputs = self._outputs(dataset, rows)
        vectors = self._embeddings(dataset, rows) if embeddings else np.empty((len(rows), 0))
        step = 1 + _CELLS_AT_ONCE // (len(outputs) * outputs[0].shape[1] + vectors.shape[1])
        for start in range(0, len(dataset.errors), step):
            rest = slice(start, start + step)
            part = slice(*np.searchsorted(rows, [rest.start, rest.stop]))
            own = [output[part] for output in outputs]
            yield self._frame(dataset.names[rest], dataset.errors[rest], own, vectors[part])

    def _frame(
        self, ids: pl.DataFrame, errors: pl.Series, outputs: list[Tensor], vectors: np.ndarray
    ) -> pl.DataFrame:
        """`outputs` and `vectors` have only the rows without an error."""
        found: list[tuple[str, Any, bool]] = []
        for target, members in zip(self.targets, self._by_member(outputs), strict=True):
            mean, spread = members.mean(axis=0), members.std(axis=0)
            if isinstance(target, Quantity):
                found.append((target.name, mean, True))
            else:
                likeliest = mean.argmax(axis=1)
                spread = spread[np.arange(len(mean)), likeliest]
                found.append((target.name, pl.Series(target.classes).gather(likeliest), True))
                names = [f"{target.name}_p_{name}" for name in target.classes]
                found += [(name, p, False) for name, p in zip(names, mean.T, strict=True)]
            if len(members) > 1:
                found.append((f"{target.name}_std", spread, False))
        found += [(f"embedding_{n}", values, False) for n, values in enumerate(vectors.T)]
        # Row i takes the prediction at places[i], and a null place gives a null.
        places = (errors.is_null().cum_sum().cast(pl.Int64) - 1).set(errors.is_not_null(), None)
        return with_free_names(
            [
                *((column.name, column, True) for column in ids),
                *((name, pl.Series(values).gather(places), own) for name, values, own in found),
                ("error", errors, False),
            ]
        )

    def evaluate(
        self,
        source: Source,
        *,
        edges: Source | None = None,
        split: str | None = None,
        encoding: str = "utf-8",
    ) -> dict[str, Any]:
        check_part(split)
        dataset = self.inputs.read(source, edges, encoding)
        labels = read_labels(dataset, self.targets, optional=True)
        for target, label in zip(self.targets, labels.T, strict=True):
            if isinstance(target, Classes):
                check_known_classes(target, dataset.table, label)
        labelled = ~np.isnan(labels).all(axis=1)
        seen = among(dataset.keys, self.keys("train", "val"))
        if split is None:
            chosen, which = ~seen, "that the model was not trained or validated on"
        else:
            chosen, which = self._part(dataset, split)
        rows = np.flatnonzero(chosen & labelled & dataset.usable)
        if not dataset.usable.any():
            raise InputError(f"{dataset.table.name} has no row that can be read.")
        if not len(rows):
            raise InputError(
                f"{dataset.table.name} has no labelled rows {which}. "
                "--split all counts every labelled row."
            )
        left_out = {
            "unreadable": int((~dataset.usable).sum()),
            "unlabelled": int((dataset.usable & ~labelled).sum()),
            "seen in training" if split is None else "in other splits": int(
                (dataset.usable & labelled & ~chosen).sum()
            ),
        }
        sentence = f"Counted {counted(len(rows), 'labelled row')} {which}."
        if seen[rows].any():
            sentence += f" The model was trained or validated on {seen[rows].sum():,} of them."
        if reasons := [f"{count:,} {reason}" for reason, count in left_out.items() if count]:
            sentence += f" Left out: {', '.join(reasons)}."
        return {**self.score(dataset, labels, rows), "counted": sentence}

    def explain(
        self, source: Source, *, id: str, edges: Source | None = None, encoding: str = "utf-8"
    ) -> Explanation:
        return explain_row(self, self.inputs.read(source, edges, encoding), str(id))

    def score(self, dataset: Dataset, labels: np.ndarray, rows: np.ndarray) -> dict[str, Any]:
        return score(self.predictions(dataset, rows), labels[rows], self.targets)

    def predictions(self, dataset: Dataset, rows: np.ndarray) -> list[np.ndarray]:
        """For each target, its `[rows]` values or its `[rows, classes]` probabilities."""
        return [members.mean(axis=0) for members in self._by_member(self._outputs(dataset, rows))]

    def _outputs(self, dataset: Dataset, rows: np.ndarray) -> list[Tensor]:
        nothing = torch.empty(0, self.architecture.options["outputs"])
        return [infer(n, dataset.batches, rows) if len(rows) else nothing for n in self.networks]

    def _by_member(self, outputs: list[Tensor]) -> list[np.ndarray]:
        decoded = [decode(output, self.targets) for output in outputs]
        return [np.stack(members) for members in zip(*decoded, strict=True)]

    def _embeddings(self, dataset: Dataset, rows: np.ndarray) -> np.ndarray:
        """What each member's last layer reads, side by side."""
        members = []
        for network in self.networks:
            head: Any = network.head
            seen = [torch.empty(0, head.in_features)]
            if len(rows):
                with head.register_forward_pre_hook(lambda _, x, to=seen: to.append(x[0].cpu())):
                    infer(network, dataset.batches, rows)
            members.append(torch.cat(seen))
        return torch.cat(members, dim=1).numpy()

    def _part(self, dataset: Dataset, split: str) -> tuple[np.ndarray, str]:
        """The rows of one split: by the table's column, or else as recorded in training."""
        table = dataset.table
        if split == "all":
            return np.ones(len(table), bool), "in the whole table"
        recorded = among(dataset.keys, self.keys(split))
        # After a random split, a column called split speaks only for rows that we do not know.
        name = self.split_column or (None if recorded.any() else "split")
        column = name and table.find(name)
        if column and (marked := read_marks(table, column) == split).any():
            return marked, f"marked {split} in column {column!r}"
        return recorded, f"from the model's {split} split"


def read_labels(dataset: Dataset, targets: list[Target], *, optional: bool = False) -> np.ndarray:
    """`[rows, targets]`, NaN where blank. With `optional`, one target in the table is enough."""
    table = dataset.table
    optional = optional and any(table.find(target.name) for target in targets)
    blank = np.full(len(table), np.nan)
    return np.column_stack(
        [blank if optional and not table.find(t.name) else t.labels(table) for t in targets]
    )
