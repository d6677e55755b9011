"""Layers of width 64, forward plus backward, native and through `from_pyg`, against PyG's."""

import statistics

from benchmarks import contenders, harness
from benchmarks.graphs import benchmark_graphs

USUAL = [*contenders.ATTENTION_LAYERS, "GCN", "SAGE"]


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--layers", nargs="+", choices=contenders.LAYERS, default=USUAL)
    harness.add_peer_forms(parser)
    options = parser.parse_args()
    harness.describe_machine()
    harness.header("Layer", "Graph", "Peer", "Peer, ms", "Native", "`from_pyg`")
    means = []
    for kind in options.layers:
        speedups = []
        for name, edge_index, nodes in benchmark_graphs(options.data):
            setting = contenders.Setting(edge_index, nodes, compile=options.compile)
            ours, peers = contenders.layer(kind, setting)
            peers = harness.shortlist(peers)
            race = harness.race(ours | peers, options.rounds)
            peer = race.fastest(peers)
            speedups.append([race.speedup(form, peer) for form in ours])
            summaries = [race.summary(form, peer) for form in ours]
            harness.row(kind, name, peer, race.milliseconds(peer), *summaries)
        native_mean, converted_mean = map(statistics.geometric_mean, zip(*speedups, strict=True))
        means.append(f"{kind} {native_mean:.1f}× and {converted_mean:.1f}×")
    print("\nGeometric means, native and converted:", "; ".join(means))


if __name__ == "__main__":
    main()
