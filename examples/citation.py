"""Reproduce the published GCN and GAT accuracies on Cora and CiteSeer.

Each FOLDER holds `edges.csv` (source, target; each edge once, nodes counted from 0) and
`nodes.csv.gz` (id, label, split, then the words; in order of id), with the public split.
"""

import argparse
import statistics
import warnings
from dataclasses import dataclass
from pathlib import Path

import polars as pl
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, dropout, elu, normalize

import edgewise as ew


@dataclass(frozen=True)
class Papers:
    citations: ew.Graph
    features: Tensor
    """Row-normalised, in CSR form."""
    labels: Tensor
    rows: dict[str, Tensor]


def read(folder: Path) -> Papers:
    table = pl.read_csv(folder / "nodes.csv.gz")
    features = torch.tensor(table.drop("id", "label", "split").to_numpy()).float()
    once = torch.tensor(pl.read_csv(folder / "edges.csv").to_numpy().T)
    splits = table["split"].fill_null("")
    return Papers(
        ew.Graph.from_edges(torch.cat([once, once.flip(0)], dim=1), len(table)),
        normalize(features, p=1).to_sparse_csr(),
        torch.tensor(table["label"].fill_null(0).to_numpy()),
        {name: torch.tensor((splits == name).to_numpy()) for name in ("train", "val", "test")},
    )


def sparse_features(papers: Papers, rate: float, training: bool) -> Tensor:
    """Dropping only the entries that are not zero is the same dropout, and far cheaper."""
    x = papers.features
    entries = x.crow_indices(), x.col_indices(), dropout(x.values(), rate, training)
    with torch.sparse.check_sparse_tensor_invariants(False):  # or PyTorch 2.11 warns
        return torch.sparse_csr_tensor(*entries, x.shape, check_invariants=False)


class GCN(nn.Module):
    """Kipf and Welling (2017). Only the first layer's weights decay."""

    epochs, patience = 200, None

    def __init__(self, words: int, classes: int) -> None:
        super().__init__()
        self.first, self.second = ew.nn.GCN(words, 16), ew.nn.GCN(16, classes)

    def forward(self, papers: Papers) -> Tensor:
        hidden = self.first(sparse_features(papers, 0.5, self.training), papers.citations).relu()
        return self.second(dropout(hidden, 0.5, self.training), papers.citations)

    def optimiser(self) -> torch.optim.Optimizer:
        decayed = {"params": self.first.parameters(), "weight_decay": 5e-4}
        return torch.optim.Adam([decayed, {"params": self.second.parameters()}], 0.01, fused=True)


class GAT(nn.Module):
    """Veličković et al. (2018), whose code also drops the values that are summed."""

    epochs, patience = 2000, 100

    def __init__(self, words: int, classes: int) -> None:
        super().__init__()
        self.first = ew.nn.GAT(words, 8, heads=8, dropout=0.6, value_dropout=0.6)
        self.second = ew.nn.GAT(64, classes, dropout=0.6, value_dropout=0.6)

    def forward(self, papers: Papers) -> Tensor:
        hidden = elu(self.first(sparse_features(papers, 0.6, self.training), papers.citations))
        return self.second(dropout(hidden, 0.6, self.training), papers.citations)

    def optimiser(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 0.005, weight_decay=5e-4, fused=True)


MODELS = {"GCN": GCN, "GAT": GAT}


def accuracy_on_test(kind: type[GCN | GAT], papers: Papers, seed: int) -> float:
    """Train, and score the last epoch or, given patience, that of the lowest validation loss."""
    torch.manual_seed(seed)
    model = kind(papers.features.shape[1], int(papers.labels.max()) + 1)
    optimiser, labels = model.optimiser(), papers.labels
    train, val, test = papers.rows.values()
    best_loss, best_epoch, best_logits = torch.inf, 0, None
    for epoch in range(model.epochs):
        optimiser.zero_grad()
        cross_entropy(model.train()(papers)[train], labels[train]).backward()
        optimiser.step()
        if model.patience is None and epoch < model.epochs - 1:
            continue
        with torch.no_grad():
            logits = model.eval()(papers)
        if (loss := cross_entropy(logits[val], labels[val])) < best_loss:
            best_loss, best_epoch, best_logits = loss, epoch, logits
        if epoch - best_epoch == model.patience:
            break
    return 100 * (best_logits[test].argmax(1) == labels[test]).float().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path, metavar="FOLDER")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
    for folder in options.folders:
        papers = read(folder)
        for kind in (MODELS[name] for name in options.models):
            scores = [accuracy_on_test(kind, papers, seed) for seed in range(options.seeds)]
            mean, spread = statistics.mean(scores), statistics.pstdev(scores)
            print(f"{folder.name} {kind.__name__}: {mean:.1f} ± {spread:.1f} %", flush=True)


if __name__ == "__main__":
    main()
