"""Sampled edges a second on one core, with the blocks built: python -m benchmarks.sampling"""

import argparse
import statistics
import time

import numpy as np
import torch

import edgewise as ew
from benchmarks import harness

# The nodes, the mean number of edges into one, and the tail: node r has them in proportion r^−tail.
GRAPHS = [(100_000, 20, 0.0), (1_000_000, 20, 0.0), (1_000_000, 20, 0.8), (10_000_000, 20, 0.0)]
FAN_OUTS = [[10, 10], [15, 10, 5], [32, 32]]
BATCH_SIZE = 1024


def generate(nodes: int, degree: int, tail: float) -> tuple[np.ndarray, np.ndarray]:
    """`(offsets, sources)`. With a tail, nodes with many edges in have many edges out."""
    random = np.random.default_rng(0)
    popularity = random.permutation(np.arange(1, nodes + 1) ** -tail)
    degrees = random.poisson(popularity * (nodes * degree / popularity.sum()))
    if tail:
        sources = random.permutation(np.arange(nodes, dtype=np.int32).repeat(degrees))
    else:
        sources = random.integers(nodes, size=degrees.sum(), dtype=np.int32)
    return np.r_[0, degrees.cumsum()], sources


def measure(loader: ew.NeighbourLoader, batches: int) -> list[float]:
    """Millions of edges a second in each batch."""
    samples, rates = iter(loader), []
    next(samples)
    for _ in range(batches):
        start = time.perf_counter()
        edges = sum(block.num_edges for block in next(samples).blocks)
        rates.append(edges / (time.perf_counter() - start) / 1e6)
    return rates


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--batches", type=int, default=20, help="batches to time, up to 90")
    batches = options.parse_args().batches
    torch.set_num_threads(1)
    harness.describe_machine()
    harness.header("Nodes", "Edges", "Most into a node", *(f"Fan-out {f}" for f in FAN_OUTS))
    for nodes, degree, tail in GRAPHS:
        offsets, sources = graph = generate(nodes, degree, tail)
        cells = []
        for fan_out in FAN_OUTS:
            rates = measure(ew.NeighbourLoader(graph, fan_out, batch_size=BATCH_SIZE), batches)
            low, median, high = statistics.quantiles(rates, n=4)
            cells.append(f"{median:.0f} ({low:.0f}–{high:.0f})")
        harness.row(f"{nodes:,}", f"{len(sources):,}", f"{np.diff(offsets).max():,}", *cells)


if __name__ == "__main__":
    main()
