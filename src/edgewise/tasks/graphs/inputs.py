"""From molecules or a TU folder to batches of small graphs."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np
import polars as pl
import torch

from edgewise.data import features as tabular
from edgewise.data import molecules, tu
from edgewise.data.collection import Collection, Features, starts
from edgewise.data.errors import InputError
from edgewise.data.features import Column
from edgewise.data.featurising import canonical_all, featurise_all
from edgewise.data.progress import Progress
from edgewise.data.reading import Source, read_parts, read_table
from edgewise.data.sdf import is_sdf, read_sdf, read_sdf_parts
from edgewise.data.table import Table
from edgewise.graph import Graph
from edgewise.tasks.dataset import Dataset, Scene, chunks
from edgewise.tasks.edge_inputs import edge_tensor
from edgewise.training.loop import Batch, Batches

log = logging.getLogger(__name__)

SMILES_NAMES = ("smiles", "canonical_smiles", "isomeric_smiles", "smi")
BATCH, _LEAST_BATCH, _INFERENCE_BATCH = 32, 16, 256
_LEAST_STEPS = 12  # in an epoch: a small table gets smaller batches
_PART = 8192  # molecules that `predict` holds at once
_LISTED_ERRORS = 20


def read_molecules(
    source: Source, smiles: str | None, expected: Sequence[str], encoding: str
) -> Table:
    if is_sdf(source):
        return read_sdf(source, smiles or SMILES_NAMES[0], encoding)
    return read_table(source, encoding=encoding, expected=[smiles, *SMILES_NAMES, *expected])


@dataclass(frozen=True)
class MoleculeInputs:
    kind: ClassVar[str] = "molecules"
    widths: ClassVar = (
        molecules.ATOM_WIDTH + molecules.ATOM_NUMBERS + molecules.MOLECULE_NUMBERS,
        molecules.BOND_WIDTH,
    )

    smiles: str
    id: str | None
    featuriser: int = molecules.FEATURISER

    def current_keys(self, saved: Sequence[str]) -> Sequence[str]:
        # The canonical spelling of a molecule can change between releases of RDKit.
        return canonical_all(saved)

    def read(self, source: Source, edges: Source | None, encoding: str) -> Dataset:
        _refuse(edges)
        return self.dataset(read_molecules(source, self.smiles, [], encoding))

    def read_parts(self, source: Source, edges: Source | None, encoding: str) -> Iterator[Dataset]:
        """What `read` gives, a few thousand rows at a time."""
        _refuse(edges)
        if is_sdf(source):
            tables = read_sdf_parts(source, self.smiles, encoding, _PART)
        else:
            expected = self.smiles, *SMILES_NAMES
            tables = read_parts(source, rows=_PART, encoding=encoding, expected=expected)
        return self._datasets(tables, Progress("Predicting", "molecules"), BATCH)

    def dataset(self, table: Table, batch: int = BATCH) -> Dataset:
        (whole,) = self._datasets([table], Progress("Featurising", "molecules", len(table)), batch)
        return whole

    def _datasets(
        self, tables: Iterable[Table], progress: Progress, batch: int
    ) -> Iterator[Dataset]:
        """Each table featurised. Unreadable rows are listed and counted over all the tables."""
        unreadable = 0
        for table in tables:
            column = table.find(self.smiles, *SMILES_NAMES) or table.require(self.smiles)
            cells = table[column].to_list()
            graphs, keys, errors = featurise_all(cells, progress)
            for row in (row for row, key in enumerate(keys) if key is None):
                if cells[row] is None and is_sdf(table.name):
                    errors[row] = "the record holds no structure"
                if (unreadable := unreadable + 1) <= _LISTED_ERRORS:
                    log.warning(f"{table.place(row, column)}: {cells[row] or ''!r}: {errors[row]}")
            names = {self.id: table[self.id]} if self.id and table.find(self.id) else {}
            yield Dataset(
                table,
                pl.DataFrame({**names, self.smiles: table[column]}),
                pl.Series(keys, dtype=pl.String),
                pl.Series(errors, dtype=pl.String),
                _batches(graphs, batch),
                graphs.arrays,
                partial(_drawn, table[column]),
            )
        if unreadable:
            rest = f" The first {_LISTED_ERRORS} are above." if unreadable > _LISTED_ERRORS else ""
            log.warning(f"Cannot read {unreadable:,} of {progress.done:,} SMILES.{rest}")


def _drawn(smiles: pl.Series, row: int) -> Scene:
    labels, drawing = molecules.draw(smiles[row])
    return Scene(labels, drawing=drawing)


@dataclass(frozen=True)
class FolderInputs:
    """Graphs in the TU format. Each node's numbers of edges follow its columns as two inputs."""

    kind: ClassVar[str] = "graphs"

    columns: list[Column]
    edge_columns: list[Column]

    @classmethod
    def fit(cls, folder: tu.Folder, train: np.ndarray) -> "FolderInputs":
        """Describe the nodes and edges of the graphs `train`."""
        training = np.isin(folder.graph_of_node, train)

        def describe(table: Table, marked: np.ndarray, role: str) -> list[Column]:
            labels = [name for name in table.columns if name.startswith(tu.LABEL)]
            rows = np.flatnonzero(marked)
            return tabular.fit_columns(table, list(table.columns), rows, labels, role)

        return cls(
            describe(folder.nodes, training, "Inputs"),
            describe(folder.edges.table, training[folder.edges.index[0]], "Edge inputs"),
        )

    @property
    def widths(self) -> tuple[int, int]:
        return tabular.total_width(self.columns) + 2, tabular.total_width(self.edge_columns)

    def current_keys(self, saved: Sequence[str]) -> Sequence[str]:
        return saved

    def read(self, source: Source, edges: Source | None, encoding: str) -> Dataset:
        _refuse(edges)
        return self.dataset(tu.read_folder(source, encoding))

    def dataset(self, folder: tu.Folder, batch: int = BATCH) -> Dataset:
        owner, count = folder.graph_of_node, len(folder.graphs)
        edge_index, origins = folder.edges.flowing(len(owner), directed=False)
        columns = tabular.encode_dense(folder.nodes, self.columns)
        nodes = np.hstack([columns, tabular.degree_inputs(edge_index, len(owner))])
        edges = tabular.encode_dense(folder.edges.table, self.edge_columns)[origins]
        members = np.argsort(owner, kind="stable")
        links = np.argsort(owner[edge_index[0]], kind="stable")
        sizes = np.bincount(owner, minlength=count)
        place = np.argsort(members) - starts(sizes)[owner]  # of each node, within its graph
        graphs = Collection(
            sizes,
            np.bincount(owner[edge_index[0]], minlength=count),
            Features.of(nodes[members]),
            Features.of(edges[links]),
            place[edge_index[:, links]].astype(np.int32),
            np.empty((count, 0), np.float32),
        )
        ids = folder.graphs[tu.ID]
        return Dataset(
            folder.graphs,
            ids.to_frame(tu.ID),
            folder.keys,
            ids.clear(count),
            _batches(graphs, batch),
            graphs.arrays,
            lambda row: Scene([str(node + 1) for node in np.flatnonzero(owner == row)]),
        )


def _refuse(edges: Source | None) -> None:
    if edges is not None:
        raise InputError("This model finds the edges in its input: leave out --edges.")


def _batches(graphs: Collection, batch: int) -> Batches:
    """`batch` is the most graphs in one step of training."""

    def batches(
        rows: np.ndarray, device: torch.device, shuffle: np.random.Generator | None = None
    ) -> Iterator[Batch]:
        size = min(max(len(rows) // _LEAST_STEPS, _LEAST_BATCH), batch)
        for chosen in chunks(rows, _INFERENCE_BATCH if shuffle is None else size, shuffle):
            nodes, edge_index, edges, sizes = graphs.pack(chosen)
            graph = Graph.from_edges(torch.from_numpy(edge_index), len(nodes), sizes=sizes.tolist())
            features = torch.from_numpy(nodes).to(device)
            yield Batch((features, graph.to(device), edge_tensor(edges, device)), chosen)

    return batches
