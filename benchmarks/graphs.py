"""The benchmark graphs, with edges in both directions: read from a folder, or generated."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

# Name: the file that lists each edge once, and the nodes, edges and tail of a generated stand-in.
GRAPHS = {
    "Cora": ("citation/cora/edges.csv", 2_708, 5_278, 0.4),
    "PubMed": ("citation/pubmed_no_features/edges.csv", 19_717, 44_324, 0.4),
    "GitHub": ("large/github/edges.csv", 37_700, 289_003, 0.7),
    "tolokers": ("heterophilous/tolokers.npz", 11_758, 519_000, 0.5),
}


def generate(nodes: int, pairs: int, tail: float) -> Tensor:
    """Draw `pairs` edges, less repeats and loops; node number r is drawn as often as r^−tail."""
    random = np.random.default_rng(0)
    popularity = random.permutation(np.arange(1, nodes + 1) ** -float(tail))
    ends = np.sort(random.choice(nodes, (2, pairs), p=popularity / popularity.sum()), axis=0)
    distinct = np.unique(ends[:, ends[0] != ends[1]], axis=1)
    return torch.from_numpy(random.permutation(distinct, axis=1))


def read(path: Path) -> Tensor:
    if path.suffix == ".npz":
        return torch.from_numpy(np.load(path)["edges"].T).long()
    return torch.from_numpy(np.loadtxt(path, np.int64, delimiter=",", skiprows=1).T)


def load_graph(name: str, data: Path | None) -> tuple[Tensor, int]:
    """Return `edge_index` and the node count of one of `GRAPHS`, generated if `data` is None."""
    file, nodes, pairs, tail = GRAPHS[name]
    once = generate(nodes, pairs, tail) if data is None else read(data / file)
    return both_ways(once), max(nodes, int(once.max()) + 1)


def benchmark_graphs(data: Path | None) -> Iterator[tuple[str, Tensor, int]]:
    """Yield each graph's name, `edge_index` and node count."""
    for name in GRAPHS:
        yield f"generated, {name}'s size" if data is None else name, *load_graph(name, data)


def mesh(nodes: int, degree: int) -> Tensor:
    """A square grid, numbered row by row. A degree above four adds the diagonals."""
    side = round(nodes**0.5)
    steps = [1, side, side - 1, side + 1][: degree // 2]
    starts = torch.arange(nodes)
    return torch.cat([torch.stack([starts[:-step], starts[step:]]) for step in steps], dim=1)


def hubs(nodes: int, degree: int) -> Tensor:
    return generate(nodes, nodes * degree // 2, 0.8)


def communities(nodes: int, degree: int) -> Tensor:
    """Nine edges in ten stay within a group of 200 nodes, whose numbers are scattered."""
    random = np.random.default_rng(0)
    first, anywhere = random.integers(nodes, size=(2, nodes * degree // 2))
    inside = np.minimum(first - first % 200 + anywhere % 200, nodes - 1)
    second = np.where(random.random(len(first)) < 0.9, inside, anywhere)
    ends = np.sort(random.permutation(nodes)[np.stack([first, second])], axis=0)
    return torch.from_numpy(np.unique(ends[:, ends[0] != ends[1]], axis=1))


def both_ways(once: Tensor) -> Tensor:
    return torch.cat([once, once.flip(0)], dim=1)
