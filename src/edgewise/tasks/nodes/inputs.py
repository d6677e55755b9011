"""From a table of nodes and their edges to the arrays that batches are made of."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from edgewise.data import features as tabular
from edgewise.data.cache import array_digest
from edgewise.data.edges import Edges, read_edges, read_ids
from edgewise.data.errors import InputError
from edgewise.data.features import Column
from edgewise.data.graph_files import is_graph_file, read_node_table
from edgewise.data.large_tables import open_table
from edgewise.data.preparing import feature_matrix, prepare_features, prepare_structure
from edgewise.data.reading import Source
from edgewise.data.table import Table
from edgewise.tasks.dataset import Dataset
from edgewise.tasks.nodes.arrays import NodeArrays, PreparedNodes
from edgewise.tasks.nodes.batches import node_dataset


def read_nodes(
    source: Source, edges: Source | None, id: str | None, expected: Sequence[str], encoding: str
) -> tuple[Table, Source]:
    """The table of nodes, and where their edges are: a graph file holds both."""
    if is_graph_file(source):
        return read_node_table(source, id or "id"), source if edges is None else edges
    if edges is None:
        raise InputError("A table of nodes needs its edges: give --edges too.")
    return open_table(source, encoding=encoding, expected=[id, *expected]), edges


@dataclass(frozen=True)
class NodeInputs:
    kind: ClassVar[str] = "nodes"

    id: str
    ends: list[str]
    """The columns that held each edge's source and target; none for a matrix."""
    directed: bool
    columns: list[Column]
    edge_columns: list[Column]
    degrees: bool
    """Whether log(1 + edges in) and log(1 + edges out) follow the columns as two more inputs."""

    @property
    def width(self) -> int:
        return tabular.total_width(self.columns) + 2 * self.degrees

    def current_keys(self, saved: Sequence[str]) -> Sequence[str]:
        return saved

    def read(self, source: Source, edges: Source | None, encoding: str) -> Dataset:
        table, edges = read_nodes(source, edges, self.id, [], encoding)
        ids = read_ids(table, self.id)
        links = read_edges(edges, ids, usual=self.ends, encoding=encoding, id=self.id)
        return node_dataset(self.prepare(table, links))

    def prepare(
        self, table: Table, edges: Edges, periods: Sequence[np.ndarray] = ()
    ) -> PreparedNodes:
        """`periods` mark ever more nodes."""
        graphs, digests = [], []
        for present in (*periods, np.ones(len(table), bool)):
            structure = prepare_structure(edges, present, self.edge_columns, directed=self.directed)
            arrays = structure.arrays
            degrees = arrays["degrees"][:, : 2 * self.degrees]
            features = prepare_features(table, present, self.columns, degrees)
            matrix = feature_matrix(features, self.width)
            incoming = arrays["offsets"], arrays["sources"], arrays["edge_features"]
            graphs.append(NodeArrays(np.flatnonzero(present), *incoming, matrix))
            digests += [structure.digest, features.digest, array_digest(present)]
        tabular.warn_of_unknown_categories(edges.table, self.edge_columns)
        tabular.warn_of_unknown_categories(table, self.columns)
        names = [column.name for column in self.columns for _ in range(column.width)]
        names += ["number of edges"] * 2 * self.degrees
        content = [np.frombuffer("".join(digests).encode(), np.uint8)]
        ids = table[self.id].rechunk()
        return PreparedNodes(table, self.id, ids, graphs, names, content)
