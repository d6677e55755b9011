"""Layers and operators on many shapes of input beside PyG's fastest form, worst gaps last."""

import statistics
from collections.abc import Callable
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

from torch import Tensor

from benchmarks import contenders, harness
from benchmarks.graphs import both_ways, communities, hubs, mesh


class Input(NamedTuple):
    shape: Callable[[int, int], Tensor]
    nodes: int
    degree: int
    heads: int
    head_width: int
    options: dict[str, Any]

    def __str__(self) -> str:
        extras = [name.replace("_", " ") for name in self.options]
        shape = f"{self.shape.__name__} of {self.nodes:,}"
        return ", ".join([shape, f"{self.heads} × {self.head_width}", *extras])


INPUTS = [
    Input(hubs, 50, 6, 2, 6, {}),
    Input(mesh, 900, 8, 1, 24, {}),
    Input(communities, 2_000, 16, 1, 100, {"new_graph": True}),
    Input(communities, 3_000, 30, 16, 6, {"dropout": 0.2}),
    Input(hubs, 8_000, 12, 3, 24, {"edge_width": 6}),
    Input(hubs, 15_000, 20, 2, 100, {}),
    Input(mesh, 1_000_000, 4, 2, 6, {}),
]
GROUPS = {
    "attention": list(contenders.ATTENTION_LAYERS),
    "convolutions": [kind for kind in contenders.LAYERS if kind not in contenders.ATTENTION_LAYERS],
    "operators": list(contenders.OPERATORS),
}
MODES = ("training", "inference")


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--groups", nargs="+", choices=GROUPS, default=list(GROUPS))
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--inputs", nargs="+", type=int, default=range(len(INPUTS)), metavar="N")
    harness.add_peer_forms(parser)
    options = parser.parse_args()
    harness.describe_machine()
    harness.header("What", "Input", "Mode", "Peer", "Peer, ms", "Native", "`from_pyg`")
    found: dict[tuple[str, str, str], list[tuple[float, str]]] = {}
    for given in (INPUTS[number] for number in options.inputs):
        edge_index = both_ways(given.shape(given.nodes, given.degree))
        sizes = given.nodes, given.heads, given.head_width
        usual = contenders.Setting(edge_index, *sizes, **given.options)
        for group, mode in product(options.groups, options.modes):
            setting = replace(usual, training=mode == "training", compile=options.compile)
            for kind in GROUPS[group]:
                build = contenders.operator if group == "operators" else contenders.layer
                ours, peers = build(kind, setting)
                peers = harness.shortlist(peers)
                race = harness.race(ours | peers, options.rounds)
                peer = race.fastest(peers)
                cells = [f"{race.speedup(form, peer):.2f}×" for form in ours]
                harness.row(kind, given, mode, peer, race.milliseconds(peer), *cells)
                for form in ours:
                    result = race.speedup(form, peer), f"{kind} on {given}"
                    found.setdefault((group, mode, form), []).append(result)
    harness.header("Group", "Mode", "Form", "Geometric mean", "Least")
    for key, results in sorted(found.items(), key=lambda item: min(item[1]), reverse=True):
        mean = statistics.geometric_mean(speedup for speedup, _ in results)
        harness.row(*key, f"{mean:.1f}×", "{:.2f}×, {}".format(*min(results)))


if __name__ == "__main__":
    main()
