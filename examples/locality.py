"""Can a Transformer learn the locality that a GNN has built in? A small trial on real molecules.

Each model has the same depth, epochs, batches and optimiser, and the width that brings it closest
to the same number of parameters. All see the same atom features, which include degree and ring
size. The Transformers attend over all of a molecule's atoms, and learn which are bonded only
through the encodings. Run `python examples/locality.py [MOLECULES.csv]`.
"""

import argparse
import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

import edgewise as ew
from edgewise.data.errors import InputError
from edgewise.data.molecules import ATOM_WIDTH, BOND_WIDTH, Molecule, featurise
from edgewise.data.numbers import read_numbers
from edgewise.data.reading import read_table
from edgewise.data.splits import PARTS, hold_out, read_marks
from edgewise.tasks import demo

LAYERS, HEADS, STEPS, VECTORS, BATCH, LEARNING_RATE = 3, 4, 12, 4, 32, 2e-3
GNN, PLAIN = "GNN (GINE)", "Transformer"
NODE_HINTS, ALL_HINTS = "+ walks, eigenvectors", "+ walks, eigenvectors, distances"
MODELS = (GNN, PLAIN, NODE_HINTS, ALL_HINTS)


class Batch(NamedTuple):
    graph: ew.Graph
    atoms: Tensor
    bonds: Tensor
    walks: Tensor
    vectors: Tensor
    distances: Tensor
    target: Tensor


def pack(molecules: list[Molecule], target: np.ndarray) -> Batch:
    sizes = [len(molecule.atoms) for molecule in molecules]
    starts = np.cumsum(sizes) - sizes
    edges = np.hstack([m.edge_index + start for m, start in zip(molecules, starts, strict=True)])
    graph = ew.Graph.from_edges(torch.from_numpy(edges), sum(sizes), sizes=sizes)
    return Batch(
        graph,
        torch.from_numpy(np.vstack([molecule.atoms for molecule in molecules])).float(),
        torch.from_numpy(np.vstack([molecule.bonds for molecule in molecules])).float(),
        ew.nn.random_walk_encoding(graph, STEPS),
        ew.nn.laplacian_encoding(graph, VECTORS),
        ew.nn.shortest_paths(graph),
        torch.from_numpy(target).float(),
    )


class Model(nn.Module):
    def __init__(self, kind: str, width: int) -> None:
        super().__init__()
        self.kind = kind
        self.atoms, self.head = nn.Linear(ATOM_WIDTH, width), ew.nn.MLP(width, width, 1)
        if kind == GNN:
            self.bonds = nn.Linear(BOND_WIDTH, width)
            self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(LAYERS + 1))
            self.layers = nn.ModuleList(
                ew.nn.GINE(ew.nn.MLP(width, 2 * width, width)) for _ in range(LAYERS)
            )
        else:
            self.transformer = ew.nn.Transformer(
                width, HEADS, LAYERS, activation="relu", hidden=2 * width
            )
        if kind in (NODE_HINTS, ALL_HINTS):
            self.hints = nn.Linear(STEPS + VECTORS, width)
        if kind == ALL_HINTS:
            self.bias = ew.nn.ShortestPathBias(HEADS, max_distance=8)

    def forward(self, batch: Batch) -> Tensor:
        x, graph = self.atoms(batch.atoms), batch.graph
        if self.kind in (NODE_HINTS, ALL_HINTS):
            vectors = batch.vectors
            if self.training:
                vectors = vectors * (2 * torch.randint(2, (VECTORS,)) - 1)
            x = x + self.hints(torch.cat([batch.walks, vectors], dim=1))
        if self.kind == GNN:
            bonds = self.bonds(batch.bonds)
            for norm, layer in zip(self.norms[:-1], self.layers, strict=True):
                x = x + layer(norm(x), graph, bonds)
            x = self.norms[-1](x)
        else:
            # Adam moves a weight by about the learning rate a step, too little for a raw logit.
            bias = 10 * self.bias(batch.distances) if self.kind == ALL_HINTS else None
            x = self.transformer(x, graph.completed(), bias=bias)
        return self.head(ew.nn.pool(x, graph, "sum") / 20)[:, 0]  # some twenty atoms a molecule


def parameters(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def width_for(kind: str, budget: int) -> int:
    with torch.device("meta"):
        widths = range(HEADS, int(budget**0.5) + HEADS, HEADS)
        return min(widths, key=lambda width: abs(parameters(Model(kind, width)) - budget))


@torch.no_grad()
def mean_error(model: Model, batches: list[Batch]) -> float:
    model.eval()
    return float(torch.cat([model(batch) - batch.target for batch in batches]).abs().mean())


@torch.no_grad()
def bonded_share(model: Model, batches: list[Batch]) -> float:
    """How much of an atom's attention goes to the atoms bonded to it, over all heads and layers."""
    shares = []
    for batch in batches:
        with ew.nn.record_attention(model.eval()) as records:
            model(batch)
        weights = torch.cat([calls[0].weights for calls in records.values()], dim=1).mean(1)
        shares.append(ew.reduce_edges(weights * (batch.distances == 1), batch.graph.completed()))
    return float(torch.cat(shares).mean())


@dataclass(frozen=True)
class Data:
    molecules: list[Molecule]
    target: np.ndarray
    """Standardised by the training rows; `unit` turns an error back into the file's units."""
    unit: float
    parts: list[np.ndarray]
    name: str

    def batches(self, rows: np.ndarray) -> list[Batch]:
        return [
            pack([self.molecules[row] for row in chunk], self.target[chunk])
            for chunk in np.array_split(rows, -(-len(rows) // BATCH))
        ]


def read(path: Path | None, column: str, limit: int | None) -> Data:
    """Use the labelled rows, split by the column `split`, or else 80/10/10 by molecule."""
    table = read_table(demo.read_molecules() if path is None else path)
    column = demo.TARGET if path is None else column
    smiles, target = table["smiles"], read_numbers(table, column)
    rows = np.flatnonzero(~np.isnan(target))
    rows = np.sort(np.random.default_rng(0).permutation(rows)[:limit])
    molecules = []
    for row in rows.tolist():
        try:
            molecules.append(featurise(smiles[row]))
        except InputError as error:
            raise InputError(f"{table.place(row, 'smiles')}: {error}.") from error
    if table.find("split"):
        named = read_marks(table, "split")[rows]
        parts = [np.flatnonzero(named == part) for part in PARTS]
    else:
        same = np.array([molecule.smiles for molecule in molecules])
        parts = hold_out(np.arange(len(rows)), 2, groups=same, strata=0 * rows, seed=0)
    target = target[rows]
    if not all(map(len, parts)) or not (unit := float(target[parts[0]].std())):
        raise InputError(f"{table.name} needs train, val and test rows, and a target that varies.")
    name = "CHEMBL2321810" if path is None else path.name
    return Data(molecules, (target - target[parts[0]].mean()) / unit, unit, parts, name)


class Run(NamedTuple):
    curve: list[float]
    """The validation error after each epoch."""
    error: float
    """The test error at the epoch with the least validation error."""
    bonded: float | None


def train(data: Data, widths: dict[str, int], epochs: int, seed: int) -> dict[str, Run]:
    """Train the models side by side, on the same batches."""
    torch.manual_seed(seed)
    random = np.random.default_rng(seed)
    validation, test = map(data.batches, data.parts[1:])
    models = {kind: Model(kind, width) for kind, width in widths.items()}
    optimisers = {kind: torch.optim.AdamW(m.parameters(), fused=True) for kind, m in models.items()}
    steps = epochs * -(-len(data.parts[0]) // BATCH)
    rates = iter(np.interp(np.arange(steps) + 1, [0, steps / 10, steps + 1], [0, LEARNING_RATE, 0]))
    curves: dict[str, list[float]] = {kind: [] for kind in models}
    best = {}
    for _ in range(epochs):
        for batch in data.batches(random.permutation(data.parts[0])):
            rate = float(next(rates))
            for kind, model in models.items():
                nn.functional.l1_loss(model.train()(batch), batch.target).backward()
                optimisers[kind].param_groups[0]["lr"] = rate
                optimisers[kind].step()
                optimisers[kind].zero_grad()
        for kind, model in models.items():
            curves[kind].append(data.unit * mean_error(model, validation))
            if curves[kind][-1] == min(curves[kind]):
                best[kind] = {name: value.clone() for name, value in model.state_dict().items()}
    runs = {}
    for kind, model in models.items():
        model.load_state_dict(best[kind])
        bonded = None if kind == GNN else bonded_share(model, test)
        runs[kind] = Run(curves[kind], data.unit * mean_error(model, test), bonded)
    return runs


def plot(seeds: list[dict[str, Run]], title: str, path: Path) -> None:
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=[3, 2])
    for place, kind in enumerate(MODELS):
        colour, curves = f"C{place}", np.array([runs[kind].curve for runs in seeds])
        epochs = np.arange(curves.shape[1]) + 1
        left.plot(epochs, curves.mean(0), color=colour, label=kind)
        left.fill_between(epochs, curves.min(0), curves.max(0), color=colour, alpha=0.15, lw=0)
        errors = [runs[kind].error for runs in seeds]
        right.barh(place, np.mean(errors), color=colour, alpha=0.4)
        right.plot(errors, [place] * len(errors), "o", color=colour)
    left.set(xlabel="Epoch", ylabel="Validation MAE (mean and range of seeds)")
    left.legend(frameon=False)
    right.set_yticks(range(len(MODELS)), [kind.replace("s, d", "s,\nd") for kind in MODELS])
    right.set_xlabel("Test MAE (a dot for each seed)")
    right.invert_yaxis()
    figure.suptitle(title)
    figure.savefig(path, dpi=110)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv", nargs="?", type=Path, help="columns: smiles, target, maybe split")
    parser.add_argument("--target", default="y", help="the CSV's column to predict")
    parser.add_argument("--limit", type=int, help="use a random sample of this many molecules")
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--parameters", type=int, default=30_000)
    parser.add_argument("--plot", type=Path, default=Path("locality.png"))
    options = parser.parse_args(arguments)
    for name in ("limit", "epochs", "seeds", "parameters"):
        if vars(options)[name] is not None and vars(options)[name] < 1:
            parser.error(f"--{name} must be at least 1")
    if not options.plot.parent.is_dir():
        parser.error(f"--plot: there is no folder {options.plot.parent}")
    try:
        data = read(options.csv, options.target, options.limit)
    except InputError as error:
        parser.error(str(error))

    counts = "/".join(f"{len(part):,}" for part in data.parts)
    title = f"{data.name}: {counts} molecules to train/validate/test"
    guess = data.unit * np.abs(data.target[data.parts[2]]).mean()
    tested = [data.molecules[row] for row in data.parts[2]]
    even = sum(len(m.bonds) / len(m.atoms) for m in tested) / sum(len(m.atoms) for m in tested)
    print(f"{title}\nPredicting the training mean gives a test MAE of {guess:.3f}.")
    print(f"Even attention would give {even:.0%} to bonded atoms.\n", flush=True)
    widths = {kind: width_for(kind, options.parameters) for kind in MODELS}
    seeds = [train(data, widths, options.epochs, seed) for seed in range(options.seeds)]
    print("| Model | Parameters | Test MAE | Attention on bonded atoms |\n|---|---|---|---|")
    for kind in MODELS:
        errors = [runs[kind].error for runs in seeds]
        spread = f" ± {statistics.stdev(errors):.3f}" if len(errors) > 1 else ""
        bonded = "" if kind == GNN else f"{np.mean([runs[kind].bonded for runs in seeds]):.0%}"
        size = parameters(Model(kind, widths[kind]))
        print(f"| {kind} | {size:,} | {np.mean(errors):.3f}{spread} | {bonded} |")
    plot(seeds, title, options.plot)


if __name__ == "__main__":
    main()
