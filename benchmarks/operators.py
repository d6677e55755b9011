"""Sparse attention, forward plus backward, against PyG's gather, softmax and scatter."""

import statistics
from functools import partial

import torch

import edgewise as ew
from benchmarks import harness
from benchmarks.contenders import pyg_attention
from benchmarks.graphs import benchmark_graphs


def bytes_moved(nodes: int, edges: int, row: int) -> int:
    """Three passes gather five rows an edge, with its indices and ∂s. Nodes add nine rows each."""
    return edges * (5 * row + 64) + 9 * nodes * row


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--heads", type=int, default=4)
    parser.add_argument("--width", type=int, default=16)
    options = parser.parse_args()
    harness.describe_machine()
    harness.header(
        "Graph", "Edges", "Ours, ms", "Eager, ms", "Compiled, ms", "Serial, ms",
        "Speed-up", "Without serial", "Ours, MB", "Peer, MB", "Of which results, MB",
        "Building the graph, ms", "Copying, GB/s", "Floor, ms",
    )  # fmt: skip
    speedups = []
    for name, edge_index, nodes in benchmark_graphs(options.data):
        torch.manual_seed(0)
        rows = [torch.randn(nodes, options.heads, options.width).requires_grad_() for _ in range(3)]
        build = partial(ew.Graph.from_edges, edge_index, nodes)
        forms = {"eager": pyg_attention} | harness.compiled(pyg_attention, harness.COMPILED)
        calls = {"ours": partial(ew.attention, *rows, build())}
        calls |= {name: partial(form, *rows, edge_index) for name, form in forms.items()}
        steps = {name: harness.with_gradients(call, rows) for name, call in calls.items()}
        for peer in forms:
            harness.check(steps["ours"](), steps[peer]())
        race = harness.race(steps | {"build": build}, options.rounds)
        best = race.fastest(forms), race.fastest(["eager", "compiled"])
        speedups.append([race.speedup("ours", peer) for peer in best])
        ours, *peers = (harness.peak_bytes(step) / 1e6 for step in steps.values())
        results = sum(x.nbytes for x in steps["ours"]()) / 1e6
        # The copy is of as much as the call's eight tensors, so it gets the same help from caches.
        bandwidth = harness.copy_bandwidth(4 * rows[0].nbytes, "cpu", options.rounds)
        floor = bytes_moved(nodes, edge_index.shape[1], rows[0][0].nbytes) / bandwidth
        harness.row(
            name, f"{edge_index.shape[1]:,}", *map(race.milliseconds, steps),
            *(race.summary("ours", peer) for peer in best),
            f"{ours:.1f}", f"{min(peers):.1f}", f"{results:.1f}",
            race.milliseconds("build"), f"{bandwidth / 1e9:.0f}", f"{1000 * floor:.3g}",
        )  # fmt: skip
    means = map(statistics.geometric_mean, zip(*speedups, strict=True))
    print("\nGeometric mean: {:.1f}×, and without serial {:.1f}×".format(*means))


if __name__ == "__main__":
    main()
