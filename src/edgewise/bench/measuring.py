"""Timing every contender on random graphs of many sizes and densities, or on a file's graph."""

import logging
import os
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from edgewise import timing
from edgewise.bench import peers
from edgewise.bench.edge_file import read_alone
from edgewise.bench.results import CONTENDERS, Case, Survey, percent
from edgewise.data.errors import InputError
from edgewise.data.reading import Source
from edgewise.graph import Graph
from edgewise.graph.packing import SIZE_LIMIT
from edgewise.ops import Dot, attention, backend, dense, dispatch
from edgewise.ops.checks import MAX_HEAD_WIDTH
from edgewise.training.devices import choose_device

log = logging.getLogger(__name__)

NODES = (64, 128, 256, 512, 1024, 2048, 4096)
DENSITIES = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 0.6, 1.0)
MAP_LIMIT, FILE_LIMIT = 0.7, 10.0
"""The seconds that one call may be expected to take."""
TURN_SECONDS = 0.01
UNSTEADY = 1.5
"""A contender's slowest round over its quickest."""
PROBES = (48, 200, 1000)
"""Small graphs that compile the kernels, and from which larger ones' times are foreseen."""
PROBE_DENSITY = 0.05


def survey(
    edges: Source | None = None,
    *,
    nodes: Sequence[int] | None = None,
    densities: Sequence[float] | None = None,
    heads: int = 4,
    width: int = 16,
    inference: bool = False,
    device: str | torch.device | None = None,
    rounds: int = 3,
    limit: float | None = None,
    directed: bool = False,
    edge_columns: Sequence[str] | None = None,
    encoding: str = "utf-8",
) -> Survey:
    """Time attention on each graph as dense masked, by gather and scatter, and by our backends.

    The graphs are random, one for each of `nodes` and `densities` that gives a node at least one
    edge on average, unless `edges` names a file or is a data frame. A contender is skipped where
    one call would take over `limit` seconds, or where its memory would not fit.
    """
    for name, count in {"heads": heads, "width": width, "rounds": rounds}.items():
        if count < 1:
            raise InputError(f"--{name} must be at least 1, not {count}.")
    if width > MAX_HEAD_WIDTH:
        raise InputError(f"--width must be at most {MAX_HEAD_WIDTH:,}, not {width:,}.")
    if limit is not None and not limit > 0:
        raise InputError(f"--limit must be a positive number of seconds, not {limit}.")
    if edges is None and (directed or edge_columns):
        raise InputError("--directed and --edge-columns describe a file: name it with --edges.")
    if edges is not None and (nodes or densities):
        raise InputError("--nodes and --densities describe random graphs: leave out --edges.")
    place = choose_device(device)
    limit = limit or (MAP_LIMIT if edges is None else FILE_LIMIT)
    track = _Track(place, heads, width, inference, rounds, limit)
    graphs: list[tuple[int, float, Callable[[], Tensor]]]
    if edges is None:
        source, grid = None, _grid(nodes or NODES, densities or DENSITIES)
        graphs = [(size, share, partial(random_edges, size, share)) for size, share in grid]
    else:
        found, size = read_alone(edges, edge_columns, encoding)
        source, index = Path(found.table.name).name, found.flowing(size, directed=directed)[0]
        if not index.size:
            raise InputError(f"{found.table.name} has no edges to time.")
        graphs = [(size, index.shape[1] / size**2, partial(torch.tensor, index, dtype=torch.long))]
    with nullcontext() if place.type == "cpu" else torch.accelerator.device_index(place.index):
        log.info("Warming up. The first run with these heads compiles kernels.")
        for size in PROBES:
            if size < max(graph[0] for graph in graphs):
                track.run(size, PROBE_DENSITY, partial(random_edges, size, PROBE_DENSITY))
        cases = []
        for number, (size, share, make) in enumerate(graphs, 1):
            log.info(f"{number}/{len(graphs)}: {size:,} nodes, {percent(share)} of pairs")
            cases.append(track.run(size, share, make))
    return Survey(_describe(place), heads, width, inference, source, cases)


def random_edges(nodes: int, density: float) -> Tensor:
    """Each pair, loops included, with probability `density`; in order of source, then target."""
    expected = nodes * nodes * density
    gaps = np.random.default_rng(0).geometric(density, int(expected + 6 * expected**0.5) + 1)
    cells = gaps.cumsum() - 1
    return torch.from_numpy(np.stack(np.divmod(cells[: cells.searchsorted(nodes**2)], nodes)))


def _grid(nodes: Sequence[int], densities: Sequence[float]) -> list[tuple[int, float]]:
    for size in nodes:
        if not 1 <= size <= SIZE_LIMIT:
            raise InputError(f"--nodes must be from 1 to {SIZE_LIMIT:,}, not {size:,}.")
    for share in densities:
        if not 0 < share <= 1:
            raise InputError(f"--densities must be above 0 and at most 1, not {share}.")
    grid = [(n, d) for n in sorted(set(nodes)) for d in sorted(set(densities)) if n * d >= 1]
    if not grid:
        raise InputError("No graph would have one edge a node. Raise --nodes or --densities.")
    return grid


class _Track:
    """Races the contenders on one graph after another, learning what it can afford as it goes."""

    def __init__(
        self,
        device: torch.device,
        heads: int,
        width: int,
        inference: bool,
        rounds: int,
        limit: float,
    ) -> None:
        self.device, self.heads, self.width = device, heads, width
        self.inference, self.rounds, self.limit = inference, rounds, limit
        self.largest: dict[str, tuple[float, float]] = {}  # the most work timed, and its seconds

    def run(self, nodes: int, density: float, make: Callable[[], Tensor]) -> Case:
        edges = round(nodes * nodes * density)
        work = dict.fromkeys(("masked", "dense"), nodes * nodes)
        work |= dict.fromkeys(("scatter", "kernels"), edges + nodes)
        skipped = self._unaffordable(nodes, edges, work)
        if len(skipped) == len(CONTENDERS):
            return Case(nodes, edges, density, {}, skipped, None)
        edge_index = make().to(self.device)
        with torch.set_grad_enabled(not self.inference):
            steps, automatic = self._steps(nodes, edge_index, skipped)
            race = self._race(steps)
        seconds = {name: race.seconds(name) for name in CONTENDERS if name in steps}
        for name, taken in seconds.items():
            self.largest[name] = max(self.largest.get(name, (0, 0)), (work[name], taken))
        return Case(nodes, edge_index.shape[1], density, seconds, skipped, automatic)

    def _race(self, steps: dict[str, timing.Step]) -> timing.Race:
        """Quick rounds that disagree are tripled, so that a burst of other work is outvoted."""
        race = timing.take_turns(steps, self.rounds, TURN_SECONDS)
        steady = all(max(times) <= UNSTEADY * min(times) for times in race.rounds.values())
        if steady or sum(map(min, race.rounds.values())) > timing.SETTLING_SECONDS:
            return race
        more = timing.take_turns(steps, 2 * self.rounds, TURN_SECONDS)
        return timing.Race({name: race.rounds[name] + more.rounds[name] for name in steps})

    def _unaffordable(self, nodes: int, edges: int, work: dict[str, int]) -> dict[str, str]:
        row = 4 * self.heads * self.width
        room = _usable_bytes(self.device) - 20 * nodes * row - 80 * edges  # inputs, results, graph
        needs = {
            "kernels": 4 * edges * self.heads,
            "masked": 6 * nodes * nodes,
            "dense": 4 * nodes * nodes if self.device.type == "cpu" else 20 * nodes * nodes,
            "scatter": 8 * edges * (row + 4 * self.heads),
        }
        skipped = {}
        for name, need in needs.items():
            known_work, known_seconds = self.largest.get(name, (1, 0))
            if need > room or edges > SIZE_LIMIT:
                skipped[name] = "memory"
            elif known_seconds * work[name] / known_work > self.limit:
                skipped[name] = "time"
            else:
                room -= need
        return skipped

    def _steps(
        self, nodes: int, edge_index: Tensor, skipped: dict[str, str]
    ) -> tuple[dict[str, timing.Step], str]:
        """The contenders, warm and known to agree, and the backend that is chosen unforced."""
        drawn = torch.randn(3, nodes, self.heads, self.width, generator=torch.Generator())
        rows = query, key, value = [x.to(self.device, copy=True).requires_grad_() for x in drawn]
        graph = Graph.from_edges(edge_index, nodes)
        chosen = dispatch.for_attention(query, key, value, graph, Dot(), None, False, 0.0)
        if dense.refusal(query, value, graph, Dot(), None, False, 0.0):
            skipped.setdefault("dense", "memory")

        def ours(name: dispatch.Backend) -> Callable[[], Tensor]:
            call = partial(attention, query, key, value, graph)
            return call if name == chosen else backend(name)(call)

        forms: dict[str, Callable[[], Sequence[Callable[[], Tensor]]]] = {
            "kernels": lambda: [ours(dispatch.kernels_for(query))],
            "dense": lambda: [ours("dense")],
            "masked": lambda: peers.dense_forms(query, key, value, edge_index),
            "scatter": lambda: [partial(peers.gather_and_scatter, query, key, value, edge_index)],
        }
        steps, expected, short_turn = {}, None, partial(timing.turn, seconds=TURN_SECONDS)
        for name in (name for name in forms if name not in skipped):
            ways = [f if self.inference else timing.with_gradients(f, rows) for f in forms[name]()]
            for way in ways:
                found = way()
                expected = found if expected is None else expected
                timing.check(found, expected)
            steps[name] = ways[0] if len(ways) == 1 else min(ways, key=short_turn)
        return steps, "dense" if chosen == "dense" else "kernels"


def _usable_bytes(device: torch.device) -> int:
    """Half of what a GPU has free, or a third of the machine's or its container's memory."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0] // 2
    total = 8 * 2**30  # where the system does not say
    with suppress(AttributeError, ValueError):
        total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, ValueError):
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total // 3


def _describe(device: torch.device) -> str:
    if device.type == "cpu":
        threads, vectors = torch.get_num_threads(), torch.backends.cpu.get_cpu_capability()
        name = f"{timing.processor_name()}, {vectors}, {threads} thread{'s' * (threads > 1)}"
    else:
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else str(device)
    return f"{name}; torch {torch.__version__}"
