"""Structural encodings against PyG's transforms. Our times include building the `Graph`."""

import csv
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import networkx as nx
import numpy as np
import torch
from scipy.sparse.csgraph import shortest_path
from torch import Tensor
from torch_geometric import transforms
from torch_geometric.data import Batch, Data
from torch_geometric.utils import to_scipy_sparse_matrix

import edgewise as ew
from benchmarks import harness
from benchmarks.graphs import benchmark_graphs, generate
from edgewise.data.molecules import featurise
from edgewise.timing import take_turns

VECTORS = 8
Graphs = list[Data]


def as_data(graph: nx.Graph) -> Data:
    return Data(edge_index=ew.Graph.from_networkx(graph).edge_index, num_nodes=len(graph))


def molecules(data: Path | None) -> Graphs:
    if data is not None:
        with (data / "molecules/Lipophilicity.csv").open() as file:
            parsed = [featurise(row["smiles"]) for row in csv.DictReader(file)]
        return [Data(torch.tensor(m.atoms), torch.tensor(m.edge_index)) for m in parsed]
    random, graphs = np.random.default_rng(0), []
    for size in random.integers(12, 43, 4200).tolist():
        graph = nx.random_labeled_tree(size, seed=random)
        graph.add_edges_from(random.choice(size, (3, 2), replace=False).tolist())
        graphs.append(as_data(graph))
    return graphs


def through_batch(graphs: Graphs) -> ew.Graph:
    return ew.Graph.from_pyg(Batch.from_data_list(graphs))


def one_by_one(graphs: Graphs) -> ew.Graph:
    return ew.Graph.batch(ew.Graph.from_edges(data.edge_index, data.num_nodes) for data in graphs)


def eigenvalues(vectors: Tensor, graphs: Graphs) -> Tensor:
    """Each column's Rayleigh quotient, which unlike the vector is the same for any right answer."""
    graph = ew.Graph.from_pyg(graphs)
    source, target = graph.edge_index
    scale = torch.bincount(source, minlength=len(vectors)).clamp(min=1).double().rsqrt()
    vectors = vectors.double()
    smoothed = ew.aggregate(vectors, graph, weight=scale[source] * scale[target])
    return ew.nn.pool(vectors * (vectors - smoothed), graph, "sum")


def scipy_hops(data: Data) -> Tensor:
    matrix = to_scipy_sparse_matrix(data.edge_index, num_nodes=data.num_nodes).tocsr()
    return torch.from_numpy(shortest_path(matrix, "D", unweighted=True).T.ravel())


def encodings(steps: int) -> dict[str, tuple[Callable, Callable, Callable]]:
    """Ours, the peer's for one graph, and what makes their results comparable."""
    walk = transforms.AddRandomWalkPE(steps, "out")
    spectrum = transforms.AddLaplacianEigenvectorPE(VECTORS, "out", is_undirected=True)
    degree = transforms.OneHotDegree(6, cat=False)
    return {
        "walk": (
            partial(ew.nn.random_walk_encoding, steps=steps),
            lambda data: walk(data).out,
            lambda ours, theirs, graphs: (ours, theirs),
        ),
        "Laplacian": (
            partial(ew.nn.laplacian_encoding, count=VECTORS),
            lambda data: spectrum(data).out,
            lambda ours, theirs, graphs: (eigenvalues(ours, graphs), eigenvalues(theirs, graphs)),
        ),
        "degree": (
            ew.nn.degree_encoding,
            lambda data: degree(data).x,
            lambda ours, theirs, graphs: (ours[:, 1], theirs.argmax(1).log1p()),
        ),
        "paths": (
            ew.nn.shortest_paths,
            scipy_hops,
            lambda ours, theirs, graphs: (ours.double(), theirs.nan_to_num(posinf=-1)),
        ),
    }


def cases(data: Path | None) -> Iterator[tuple[str, int, str, Graphs, dict[str, Callable]]]:
    """The encoding, the walks' steps, the input's name, the input, and the ways to pack it."""
    small, direct = molecules(data), {"": ew.Graph.from_pyg}
    routes = direct | {", via `Batch`": through_batch, ", via `Graph.batch`": one_by_one}
    # PyG's transform fails on a graph with too few nodes.
    roomy = [graph for graph in small if graph.num_nodes > VECTORS]
    yield "walk", 20, f"{len(small):,} molecules", small, routes
    yield "Laplacian", 0, f"{len(roomy):,} molecules", roomy, direct
    for name in ("degree", "paths"):
        yield name, 0, f"{len(small):,} molecules", small, direct
    for name in ("walk", "Laplacian", "degree", "paths"):
        yield name, 20, "one molecule", roomy[:1], direct
    real = [(name, [Data(edge_index=e, num_nodes=n)]) for name, e, n in benchmark_graphs(data)]
    grid = "100 × 100 grid", [as_data(nx.grid_2d_graph(100, 100))]
    yield "walk", 8, *real[0], direct
    yield "walk", 8, *grid, direct
    yield "paths", 0, *real[0], direct
    yield "walk", 20, "400 nodes, 30% of pairs", [as_data(nx.gnp_random_graph(400, 0.3, 0))], direct
    generated = {
        "250 nodes with hubs": nx.barabasi_albert_graph(250, 3, seed=0),
        "20 × 20 grid": nx.grid_2d_graph(20, 20),
        "2,000 nodes with hubs": nx.barabasi_albert_graph(2000, 3, seed=0),
        "20 communities of 500": nx.random_partition_graph([500] * 20, 0.02, 7e-5, seed=0),
    }
    others = [(name, [as_data(graph)]) for name, graph in generated.items()]
    for name, graphs in (*real, grid, *others):
        yield "Laplacian", 0, name, graphs, direct


def compare(
    name: str, steps: int, label: str, graphs: Graphs, packers: dict[str, Any], rounds: int
) -> None:
    encode, peer, comparable = encodings(steps)[name]
    calls = {way: lambda pack=pack: encode(pack(graphs)) for way, pack in packers.items()}
    calls["peer"] = lambda: [peer(graph) for graph in graphs]
    theirs, note = torch.cat(calls["peer"]()), ""
    for way in packers:
        ours, expected = comparable(calls[way](), theirs, graphs)
        if name == "Laplacian" and (ours < expected - 1e-4).any():
            note = "; PyG misses eigenvalues"
            assert (ours <= expected + 1e-4).all()
        else:
            torch.testing.assert_close(ours, expected, rtol=0, atol=1e-5)
    race = take_turns(calls, rounds)  # checking the results has warmed up every contender
    for way in packers:
        harness.row(
            f"walk, {steps} steps" if name == "walk" else name, label + way, race.milliseconds(way),
            race.milliseconds("peer"), race.summary(way, "peer") + note,
        )  # fmt: skip


def large_graphs() -> None:
    """Ours alone, one call each, on shapes that are hard in different ways."""
    line, square = torch.arange(99_999), torch.arange(100_000).view(250, 400)
    sides = [torch.stack([x[:-1].flatten(), x[1:].flatten()]) for x in (square, square.T)]
    shapes = {
        "path": torch.stack([line, line + 1]),
        "star": torch.stack([0 * line, line + 1]),
        "grid": torch.cat(sides, dim=1),
        "random, degree 10": generate(100_000, 500_000, 0),
    }
    calls = (
        partial(ew.nn.random_walk_encoding, steps=8),
        partial(ew.nn.laplacian_encoding, count=VECTORS, skip="zeros"),
    )
    for call in calls:
        call(ew.Graph.from_networkx(nx.hypercube_graph(9)))
    harness.header("100,000 nodes", "Walk, 8 steps, s", "Laplacian, s")
    for name, once in shapes.items():
        graph, seconds = ew.Graph.from_edges(torch.cat([once, once.flip(0)], dim=1), 100_000), []
        for call in calls:
            start = time.perf_counter()
            call(graph)
            seconds.append(f"{time.perf_counter() - start:.2f}")
        harness.row(name, *seconds)


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--only", choices=[*encodings(1), "large"], help="time one part")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "Sparse", UserWarning)  # from PyG's use of sparse tensors
    harness.describe_machine()
    harness.header("Encoding", "Input", "Ours, ms", "Peer, ms", "Speed-up")
    for case in cases(options.data):
        if options.only in (None, case[0]):
            compare(*case, options.rounds)
    if options.only in (None, "large"):
        large_graphs()


if __name__ == "__main__":
    main()
