"""Reading generated files, against the fastest call that a user's own script would make."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import networkx
import numpy as np
import polars as pl
from rdkit import Chem
from torch_geometric.io import read_tu_data
from torch_geometric.utils import from_smiles

from benchmarks import harness
from benchmarks.gps import bundled_smiles
from edgewise.data import graph_files, sdf, tu
from edgewise.data.edges import read_edges
from edgewise.data.featurising import featurise_all
from edgewise.data.progress import Progress
from edgewise.data.reading import read_table

Case = tuple[str, str, harness.Step, harness.Step]
"""What is read, the peer's name, our step and the peer's. Each step returns the count it read."""


def tables(folder: Path) -> Iterator[Case]:
    random = np.random.default_rng(0)
    for rows, columns, suffix in [
        (50, 6, "csv"), (2_000, 1_000, "csv"), (200_000, 10, "csv"), (200_000, 10, "parquet"),
    ]:  # fmt: skip
        path = folder / f"{rows}.{suffix}"
        getattr(pl.DataFrame(random.normal(size=(rows, columns)).round(4)), f"write_{suffix}")(path)
        peer = partial(getattr(pl, f"read_{suffix}"), path)
        name = f"{suffix} table, {rows:,} × {columns:,}"
        yield name, "polars", lambda p=path: len(read_table(p)), lambda read=peer: len(read())


def edge_lists(folder: Path) -> Iterator[Case]:
    def by_polars(path: Path, ids: pl.Series) -> int:
        ends = pl.read_csv(path, infer_schema=False)
        return len(ends.select(pl.all().cast(pl.Enum(ids)).to_physical()).to_numpy())

    def ours(path: Path, ids: pl.Series) -> int:
        return read_edges(path, ids).index.shape[1]

    for nodes in (50, 100_000):
        ids, path = pl.Series([f"n{node}" for node in range(nodes)]), folder / f"{nodes}.edges.csv"
        source, target = np.random.default_rng(0).integers(nodes, size=(2, 10 * nodes))
        pl.DataFrame({"source": ids[source], "target": ids[target]}).write_csv(path)
        steps = partial(ours, path, ids), partial(by_polars, path, ids)
        yield f"{10 * nodes:,} edges between named nodes", "polars", *steps


def whole_graphs(folder: Path) -> Iterator[Case]:
    graphml = folder / "graph.graphml"
    networkx.write_graphml(networkx.gnm_random_graph(2_000, 10_000, seed=0), graphml)
    yield (
        "GraphML, 10,000 edges",
        "NetworkX",
        lambda: len(graph_files.read_edge_table(graphml)[0]),
        lambda: networkx.read_graphml(graphml).number_of_edges(),
    )
    nodes = np.arange(20_000)
    chains = np.column_stack([nodes + 1, nodes + 2])[nodes % 20 < 19]
    (collection := folder / "CHAINS").mkdir()
    for name, numbers in [
        ("A", np.vstack([chains, chains[:, ::-1]])),
        ("graph_indicator", nodes // 20 + 1),
        ("node_labels", nodes % 3),
        ("graph_labels", nodes[:1_000] % 2),
    ]:
        np.savetxt(collection / f"CHAINS_{name}.txt", numbers, "%d", delimiter=", ")
    yield (
        "TU folder, 1,000 graphs",
        "PyG",
        lambda: len(tu.read_folder(collection, "utf-8").graphs),
        lambda: len(read_tu_data(str(collection), "CHAINS")[0].y),
    )


def molecules(folder: Path) -> Iterator[Case]:
    smiles, path = bundled_smiles()[:300], folder / "molecules.sdf"
    yield (
        "300 SMILES to features",
        "PyG",
        lambda: len(featurise_all(smiles, Progress("Featurising", "molecules")).keys),
        lambda: len([*map(from_smiles, smiles)]),
    )
    with Chem.SDWriter(str(path)) as writer:
        for text in smiles:
            writer.write(Chem.MolFromSmiles(text))
    yield (
        "SDF file of 300 to SMILES",
        "RDKit",
        lambda: len(sdf.read_sdf(path, "smiles", "utf-8")),
        lambda: len([*map(Chem.MolToSmiles, Chem.SDMolSupplier(str(path)))]),
    )


def main() -> None:
    options = harness.parser(__doc__).parse_args()
    harness.describe_machine()
    harness.header("Input", "Ours, ms", "Peer", "Peer, ms", "Speed-up")
    with tempfile.TemporaryDirectory() as folder:
        for cases in (tables, edge_lists, whole_graphs, molecules):
            for name, peer_name, ours, peer in cases(Path(folder)):
                assert ours() == peer()
                race = harness.race({"ours": ours, "peer": peer}, options.rounds)
                times = race.milliseconds("ours"), peer_name, race.milliseconds("peer")
                harness.row(name, *times, race.summary("ours", "peer"))


if __name__ == "__main__":
    main()
