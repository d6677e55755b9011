"""Seconds an epoch, validation included, in one process and in all that torchrun starts.

torchrun --nproc-per-node 2 -m benchmarks.processes
"""

import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

import edgewise as ew
from benchmarks import harness, scale
from edgewise.tasks.demo import TARGET, read_molecules
from edgewise.training.processes import apart, exchange, together

NODES, SENSORS, STEPS = 200_000, 200, 300


def epoch_seconds(train: Callable[..., object], epochs: int) -> float:
    """The median over the epochs after the first."""
    ends: list[float] = []
    train(epochs=epochs + 1, on_epoch=lambda _: ends.append(time.perf_counter()))
    return statistics.median(np.diff(ends))


def jobs(folder: Path) -> dict[str, Callable[..., object]]:
    scale.generate(folder, NODES)
    names = [f"sensor {number}" for number in range(SENSORS)]
    walks = np.random.default_rng(0).standard_normal((STEPS, SENSORS)).cumsum(axis=0)
    ring = pl.DataFrame({"source": names, "target": [*names[1:], names[0]]})
    graph = {"edges": folder / "edges.csv", "target": "label", "batches": "sampled"}
    return {
        f"{NODES:,} nodes, sampled": partial(ew.train_nodes, folder / "nodes.csv", **graph),
        f"{SENSORS} sensors": partial(ew.train_series, pl.DataFrame(walks, names), edges=ring),
        "The demo's molecules": partial(ew.train_graphs, read_molecules(), target=TARGET),
    }


def main() -> None:
    epochs = harness.parser(__doc__).parse_args().rounds
    with together() as team, tempfile.TemporaryDirectory() as folder:
        if team.first:
            harness.describe_machine()
            harness.header("Data", "One process, s", f"{team.size} processes, s", "Speed-up")
        for name, train in jobs(Path(folder)).items():
            with apart():
                alone = epoch_seconds(train, epochs) if team.first else None
            alone, shared = exchange(alone)[0], epoch_seconds(train, epochs)
            if team.first:
                harness.row(name, f"{alone:.2f}", f"{shared:.2f}", f"{alone / shared:.2f}")


if __name__ == "__main__":
    main()
