"""Race the CPU kernels against the dense backend, and fit the prices of `edgewise/ops/costs.py`.

Prints how far today's automatic choice falls behind the faster backend, and how far it would with
prices fitted to these timings. Another `--seed` draws graphs that the prices were not fitted to.
"""

import json
import math
import random
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.optimize import nnls
from torch import Tensor

import edgewise as ew
from benchmarks import harness
from edgewise.bench.measuring import random_edges
from edgewise.ops import costs
from edgewise.timing import take_turns

SHAPES = [(1, 8), (1, 64), (2, 24), (3, 5), (3, 100), (4, 16), (8, 8), (8, 64), (16, 6)]
KINDS = ["listed", "listed batch", "full"] * 2 + ["large", "bias", "causal", "window", "uneven"]
MOST_WORK = 2e8
"""Pairs × heads × (width + 16), which keeps a call to some tens of milliseconds."""
TARGET = 1.2


class Timing(NamedTuple):
    label: str
    kind: str
    work: tuple[tuple[float, ...], tuple[float, ...]]
    nanoseconds: tuple[float, float]
    """Both pairs are for the kernels, then for the dense backend."""


def draw_graph(
    draw: random.Random, kind: str, most_pairs: float
) -> tuple[str, Callable[[], ew.Graph]]:
    """Densities and windows are drawn from the range in which either backend may win."""

    def between(low: float, high: float) -> int:
        return round(math.exp(draw.uniform(math.log(low), math.log(high))))

    density, largest = min(between(6, 110) / 100, 1), most_pairs**0.5
    if kind in ("listed", "large", "bias"):
        nodes = between(32, largest)
        if kind == "large":  # beyond the caches
            nodes, density = between(largest, 2.5 * largest), between(40, 100) / 100
        build = partial(ew.Graph.from_edges, random_edges(nodes, density), nodes)
        return f"{nodes} nodes, {density:.0%}", build
    if kind == "window":
        tokens, window = between(200, most_pairs / 200), between(8, 400)
        build = partial(ew.Graph.complete, tokens, window=window, causal=draw.random() < 0.5)
        return f"{tokens} tokens, window {window}", build
    size = between(6, min(largest, 200 if kind in ("listed batch", "uneven") else 1500))
    items = between(1, min(most_pairs / size**2, 128))
    uneven = kind == "uneven" or (kind == "listed batch" and draw.random() < 0.5)
    sizes = [draw.randint(size // 2, size * 3 // 2) if uneven else size for _ in range(items)]
    label = f"{items} × {'about ' * uneven}{size}"
    if kind != "listed batch":
        return label, partial(ew.Graph.complete, sizes, causal=kind == "causal")
    batch = ew.Graph.batch(ew.Graph.from_edges(random_edges(n, density), n) for n in sizes)
    build = partial(ew.Graph.from_edges, batch.edge_index, sum(sizes), sizes=sizes)
    return f"{label}, {density:.0%}", build


def measure(count: int, seed: int, rounds: int, *, fresh: bool) -> Iterator[tuple[bool, Timing]]:
    draw = random.Random(seed)
    for number in range(count):
        (heads, width), kind = draw.choice(SHAPES), KINDS[number % len(KINDS)]
        label, build = draw_graph(draw, kind, min(MOST_WORK / heads / (width + 16), 2e6))
        graph, bias_heads = build(), draw.choice([1, heads]) if kind == "bias" else 0
        bias = torch.randn(graph.num_edges, bias_heads) if bias_heads else None
        rows = [torch.randn(graph.num_targets, heads, width, requires_grad=True) for _ in range(3)]
        shape = costs.describe(graph, heads, width, bias_heads, torch.get_num_threads())
        work = costs.kernel_work(shape), costs.dense_work(shape)
        for training in (True, False):
            steps = {}
            for name in ("numba", "dense"):
                call = partial(attend, name, rows, build if fresh else graph, bias)
                steps[name] = harness.with_gradients(call, rows) if training else call
            with torch.set_grad_enabled(training):
                harness.check(steps["numba"](), steps["dense"]())
                race = take_turns(steps, rounds, seconds=0.004)
            times = 1e9 * race.seconds("numba"), 1e9 * race.seconds("dense")
            yield training, Timing(f"{label}, {heads} heads of {width}", kind, work, times)


def attend(backend: str, rows: list[Tensor], graph: Any, bias: Tensor | None) -> Tensor:
    with ew.backend(backend):
        return ew.attention(*rows, graph() if callable(graph) else graph, bias=bias)


def fit(timings: list[Timing]) -> list[np.ndarray]:
    """Least relative error, above all in the ratio of the two times where they are close."""
    times = np.array([timing.nanoseconds for timing in timings])
    kernels, dense = (
        np.array([t.work[side] for t in timings]) / times[:, [side]] for side in (0, 1)
    )
    closeness = (times.min(1) / times.max(1))[:, None]
    own = np.block([[kernels, 0 * dense], [0 * kernels, dense]])
    system = np.vstack([own, 3 * closeness * np.hstack([kernels, -dense])])
    scale = system.std(0) + 1e-30
    prices = nnls(system / scale, np.r_[np.ones(len(own)), np.zeros(len(times))])[0] / scale
    return np.split(prices, [kernels.shape[1]])


def report(title: str, timings: list[Timing], prices: list[np.ndarray]) -> None:
    def behind(timing: Timing) -> float:
        choice = np.argmin([np.dot(*pair) for pair in zip(timing.work, prices, strict=True)])
        return timing.nanoseconds[choice] / min(timing.nanoseconds)

    harness.header(title, "Cases", "Dense wins", "Over 20% behind", "Mean", "Worst", "Where")
    for kind in dict.fromkeys(KINDS):
        alike = [timing for timing in timings if timing.kind == kind]
        ratios, worst = np.array([behind(timing) for timing in alike]), max(alike, key=behind)
        wins = sum(dense < kernels for kernels, dense in (t.nanoseconds for t in alike))
        harness.row(
            kind, len(alike), wins, (ratios > TARGET).sum(), f"{ratios.mean() - 1:.1%}",
            f"{ratios.max() - 1:.0%}", worst.label,
        )  # fmt: skip


def write(mode: str, prices: list[np.ndarray]) -> None:
    price_list = json.loads(costs.PRICE_LIST.read_bytes())
    for listed, fitted in zip(price_list[costs.PROCESSOR][mode].values(), prices, strict=True):
        listed.update(zip(listed, [float(f"{price:.3g}") for price in fitted], strict=True))
    costs.PRICE_LIST.write_text(json.dumps(price_list, indent=2) + "\n", "utf-8")


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--graphs", type=int, default=300, help="how many to draw")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--fresh", action="store_true", help="build the graph anew in every call")
    parser.add_argument("--write", action="store_true", help="keep the prices for such processors")
    parser.set_defaults(rounds=3)
    options = parser.parse_args()
    if options.graphs < len(KINDS):
        parser.error(f"--graphs must be at least {len(KINDS)}")
    harness.describe_machine()
    measured = list(measure(options.graphs, options.seed, options.rounds, fresh=options.fresh))
    for name, training in [("training", True), ("inference", False)]:
        timings = [timing for mode, timing in measured if mode == training]
        report(f"{name.title()}, today", timings, costs.PRICES[name])
        if options.fresh:
            continue  # building the graph has no price
        prices = fit(timings)
        report(f"{name.title()}, refitted", timings, prices)
        if options.write:
            write(name, prices)


if __name__ == "__main__":
    main()
