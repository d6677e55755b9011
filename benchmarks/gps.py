"""A training step of a GPS model on batches of 64 molecules, graph preparation included."""

import copy
import csv
import itertools
from collections.abc import Callable
from pathlib import Path

import torch
from rdkit import RDConfig
from torch import Tensor, nn
from torch_geometric import nn as pyg
from torch_geometric.data import Batch
from torch_geometric.utils import from_smiles

import edgewise as ew
from benchmarks import harness

WIDTH, HEADS, LAYERS, BATCH, BATCHES = 64, 4, 4, 64, 8


def bundled_smiles() -> list[str]:
    lines = Path(RDConfig.RDContribDir, "FreeWilson/data/CHEMBL2321810.smi").read_text()
    return [line.split()[0] for line in lines.splitlines()]


def molecules(data: Path | None) -> list[Batch]:
    """Lipophilicity's, or without a data folder those that RDKit ships."""
    if data is None:
        smiles = bundled_smiles()
    else:
        lines = (data / "molecules/Lipophilicity.csv").read_text()
        smiles = [row["smiles"] for row in csv.DictReader(lines.splitlines())]
    graphs = [from_smiles(text) for text in smiles[: BATCH * BATCHES]]
    return [Batch.from_data_list(graphs[at : at + BATCH]) for at in range(0, len(graphs), BATCH)]


class Model(nn.Module):
    def __init__(self, make_block: Callable[[], nn.Module]) -> None:
        super().__init__()
        self.atoms, self.bonds = nn.Embedding(128, WIDTH), nn.Embedding(32, WIDTH)
        self.blocks = nn.ModuleList(make_block() for _ in range(LAYERS))
        self.head = nn.Linear(WIDTH, 1)


class PyGModel(Model):
    def forward(self, atoms: Tensor, bonds: Tensor, edge_index: Tensor, batch: Tensor) -> Tensor:
        x, edges = self.atoms(atoms), self.bonds(bonds)
        for block in self.blocks:
            x = block(x, edge_index, batch, edge_attr=edges)
        return self.head(pyg.global_mean_pool(x, batch, BATCH))


class NativeModel(Model):
    def forward(self, atoms: Tensor, bonds: Tensor, edge_index: Tensor, batch: Tensor) -> Tensor:
        graph = ew.Graph.from_edges(edge_index, len(atoms), sizes=batch.bincount())
        x, edges = self.atoms(atoms), self.bonds(bonds)
        for block in self.blocks:
            x = block(x, graph, edges)
        return self.head(ew.nn.pool(x, graph))


def mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH))


def inputs(batch: Batch) -> list[Tensor]:
    """New tensors, as a loader gives, so that nothing prepared for the last pass is found again."""
    parts = batch.x[:, 0], batch.edge_attr[:, 0], batch.edge_index, batch.batch
    return [part.clone() for part in parts]


def training(model: nn.Module, batches: list[Batch]) -> harness.Step:
    optimiser = torch.optim.Adam(model.parameters(), lr=1e-4, fused=True)

    def epoch() -> None:
        for batch in batches:
            optimiser.zero_grad()
            model(*inputs(batch)).square().mean().backward()
            optimiser.step()

    return epoch


def main() -> None:
    parser = harness.parser(__doc__)
    harness.add_peer_forms(parser)
    options = parser.parse_args()
    harness.describe_machine()
    torch.manual_seed(0)
    batches = molecules(options.data)
    theirs = PyGModel(lambda: pyg.GPSConv(WIDTH, pyg.GINEConv(mlp()), heads=HEADS))
    ours = {
        "native": NativeModel(
            lambda: ew.nn.GPS(WIDTH, ew.nn.GINE(mlp()), ew.nn.Attention(WIDTH, HEADS))
        ),
        "`from_pyg`": ew.from_pyg(copy.deepcopy(theirs)),
    }
    harness.check(ours["`from_pyg`"](*inputs(batches[0])), theirs(*inputs(batches[0])))
    peers = {"eager": theirs}
    for form in options.compile:
        peers |= harness.compiled(copy.deepcopy(theirs), [form], dynamic=True)
    race = harness.race(
        {name: training(m, batches) for name, m in (ours | peers).items()}, options.rounds
    )
    harness.header("Model", "ms a step", "Speed-up")
    for name in itertools.chain(peers, ours):
        milliseconds = 1000 * race.seconds(name) / len(batches)
        harness.row(name, f"{milliseconds:.1f}", race.summary(name, race.fastest(peers)))


if __name__ == "__main__":
    main()
