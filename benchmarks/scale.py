"""Time `train nodes` and `predict` from CSV to predictions, on generated graphs of growing size.

    python benchmarks/scale.py --nodes 1000000 10000000

Each node has eight random numbers and a category, and ten edges on average, so twenty neighbours;
a few nodes have very many. Its label says which of the first four numbers is largest on average
among its neighbours, so its own row tells nothing. Flags that are not listed go to `train nodes`.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

CLASSES = ["north", "east", "south", "west"]
NUMBERS, CATEGORIES, EDGES_PER_NODE = 8, 6, 10
ROWS_AT_ONCE = 1_000_000
# Reading and preparing as `train nodes` does, without the training.
PREPARE = """
import logging, sys
from edgewise.tasks.nodes.reading import read_for_training
from edgewise.tasks.settings import Settings
logging.basicConfig(level=logging.INFO, format="%(message)s")
read_for_training(*sys.argv[1:], targets=["label"], id=None, edge_columns=None, directed=False,
    ignore=(), categorical=(), encoding="utf-8", settings=Settings(), parent=None)
"""


def generate(folder: Path, nodes: int, weights: bool = False) -> None:
    """Write nodes.csv and edges.csv. With `weights`, edges get a column that tells nothing."""
    random = np.random.default_rng(0)
    signals = random.standard_normal((len(CLASSES), nodes), np.float32).round(3)
    heard = np.zeros_like(signals)
    popular = random.permutation(nodes)

    def ids(numbers: np.ndarray) -> pl.Series:
        return "n" + pl.Series(numbers).cast(pl.String)

    with (folder / "edges.csv").open("wb") as file:
        for start in range(0, EDGES_PER_NODE * nodes, ROWS_AT_ONCE):
            count = min(ROWS_AT_ONCE, EDGES_PER_NODE * nodes - start)
            source = random.integers(nodes, size=count)
            target = popular[(nodes * random.random(count) ** 2).astype(int)]
            target = np.where(source == target, (target + 1) % nodes, target)
            for total, signal in zip(heard, signals, strict=True):
                np.add.at(total, target, signal[source])
                np.add.at(total, source, signal[target])
            columns: dict[str, Any] = {"source": ids(source), "target": ids(target)}
            if weights:
                columns["weight"] = np.random.default_rng(start).random(count)
            pl.DataFrame(columns).write_csv(file, include_header=not start, float_precision=3)
    with (folder / "nodes.partial").open("wb") as file:
        for start in range(0, nodes, ROWS_AT_ONCE):
            rows = np.arange(start, min(start + ROWS_AT_ONCE, nodes))
            noise = random.standard_normal((NUMBERS - len(CLASSES), len(rows)), np.float32)
            columns = {
                "id": ids(rows),
                **{f"x{n}": values for n, values in enumerate([*signals[:, rows], *noise])},
                "kind": "kind " + ids(random.integers(CATEGORIES, size=len(rows))),
                "label": pl.Series(CLASSES).gather(heard[:, rows].argmax(axis=0)),
            }
            pl.DataFrame(columns).write_csv(file, include_header=not start, float_precision=3)
    (folder / "nodes.partial").replace(folder / "nodes.csv")


def accuracies(folder: Path) -> tuple[float, float]:
    """Of the written predictions on the model's test rows, and of the commonest class there."""
    from edgewise import load

    truth = pl.read_csv(folder / "nodes.csv", columns=["id", "label"])
    predicted = pl.read_csv(folder / "predictions.csv", columns=["id", "label"])
    if not truth["id"].equals(predicted["id"]):
        raise ValueError("the predictions are not one for each node, in order")
    test = load(folder / "model", device="cpu").rows["test"]
    chosen = truth["id"].is_in(pl.Series(test).implode())
    labels = truth["label"].filter(chosen)
    right = (labels == predicted["label"].filter(chosen)).sum()
    return right / len(labels), labels.unique_counts().to_numpy().max() / len(labels)


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call in another process: a child's peak memory starts at its parent's."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def measure(arguments: list[Any], cache: Path) -> str:
    """Run Python, and give its seconds, its CPU seconds and the peak of its largest process."""
    start = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        stdout=sys.stderr,
        env={**os.environ, "EDGEWISE_CACHE": str(cache)},
    ) as child:
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"The command ended with status {os.waitstatus_to_exitcode(status)}.")
    peak = usage.ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)
    seconds = time.perf_counter() - start, usage.ru_utime + usage.ru_stime
    cost = f"{seconds[0]:.0f} s | {seconds[1]:.0f} s | {peak:.2f} GiB"
    print(cost, file=sys.stderr)
    return cost


def run(folder: Path, nodes: int, options: argparse.Namespace, flags: list[str]) -> list[str]:
    """The lines of the table for one size."""
    files, cache = [folder / "nodes.csv", folder / "edges.csv"], folder / "cache"
    if not files[0].exists():
        folder.mkdir(parents=True, exist_ok=True)
        apart(generate, folder, nodes, options.weights)
    shutil.rmtree(cache, ignore_errors=True)
    if options.prepare_only:
        steps = {name: ["-c", PREPARE, *files] for name in ("prepare", "prepare again")}
    else:
        torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", options.processes]
        launch = [*torchrun, "--master-addr", "127.0.0.1"] if options.processes > 1 else []
        graph = [files[0], "--edges", files[1], "--overwrite", "-o"]
        model, predictions = folder / "model", folder / "predictions.csv"
        train = ["train", "nodes", *graph, model, "--target", "label", *flags]
        steps = {
            "train": [*launch, "-m", "edgewise", *train],
            "predict": ["-m", "edgewise", "predict", model, *graph, predictions],
        }
    costs = {name: measure(arguments, cache) for name, arguments in steps.items()}
    sizes = [sum(p.stat().st_size for p in paths) / 1e9 for paths in (files, cache.glob("*/*"))]
    notes = ["CSV {:.2f} GB, cache {:.2f} GB".format(*sizes), ""]
    if not options.prepare_only:
        notes[1] = "test accuracy {:.3f}, commonest class {:.3f}".format(*apart(accuracies, folder))
    return [
        f"| {nodes:,} | {EDGES_PER_NODE * nodes:,} | {name} | {cost} | {note} |"
        for (name, cost), note in zip(costs.items(), notes, strict=True)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--nodes", type=int, nargs="+", default=[1_000_000])
    parser.add_argument("--folder", type=Path, help="keep the files here, and use them again")
    parser.add_argument("--processes", type=int, default=1, help="train under torchrun")
    parser.add_argument("--weights", action="store_true", help="give the edges a weight")
    parser.add_argument("--prepare-only", action="store_true", help="only read and prepare")
    options, flags = parser.parse_known_args()
    lines = ["| Nodes | Edges | Step | Time | CPU time | Peak memory | |", "|---" * 7 + "|"]
    for nodes in options.nodes:
        with tempfile.TemporaryDirectory() as scratch:
            name = f"{nodes}{'-weights' * options.weights}"
            lines += run(Path(options.folder or scratch, name), nodes, options, flags)
        print("\n".join(lines), flush=True)
        lines = []


if __name__ == "__main__":
    main()
