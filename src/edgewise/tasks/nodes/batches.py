"""From the arrays of a table of nodes to batches: a whole graph, or routes through a large one."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import cast

import numpy as np
import torch

from edgewise.tasks.dataset import Dataset, Scene, chunks
from edgewise.tasks.nodes.arrays import PreparedNodes
from edgewise.tasks.nodes.costs import Size
from edgewise.tasks.nodes.plans import Sampling
from edgewise.tasks.nodes.routes import LargeGraph, Sampled
from edgewise.training.loop import Batch

# Up to here, no network takes more than about a gigabyte to predict on the whole graph.
_SMALL = Size(nodes=100_000, edges=1_000_000, cells=2**26)


def node_dataset(
    nodes: PreparedNodes, *, whole: bool = False, sampling: Sampling | None = None, frozen: int = 0
) -> Dataset:
    """Training batches follow `sampling`, if given. Predictions are exact however they are made.

    They are made layer by layer, unless the graph is small or `whole` is set.
    """

    @cache
    def on_device(period: int, device: torch.device) -> LargeGraph:
        return LargeGraph(nodes.periods[period], device, frozen)

    def batches(
        rows: np.ndarray, device: torch.device, shuffle: np.random.Generator | None = None
    ) -> Iterator[Batch]:
        period, places = nodes.locate(rows)
        graph = on_device(period, device)
        if sampling is not None and shuffle is not None:
            for part in chunks(rows, sampling.batch_size, shuffle):
                route = Sampled(graph, sampling.fan_out, int(shuffle.integers(2**63)))
                own = torch.from_numpy(np.searchsorted(graph.arrays.rows, part))
                yield Batch((None, route, None, own), part)
        elif whole or (not frozen and _is_small(graph)):
            yield Batch((*graph.whole, torch.tensor(places, device=device)), rows)
        else:
            yield Batch((None, graph, None, torch.tensor(places)), rows)

    def scene(row: int) -> Scene:
        return Scene(cast(Sequence[str], nodes.ids), row, nodes.input_names)

    ids = nodes.ids
    names, errors = ids.to_frame(nodes.id), ids.clear(len(ids))
    return Dataset(nodes.table, names, ids, errors, batches, nodes.content, scene)


def _is_small(graph: LargeGraph) -> bool:
    size = Size.of(graph.arrays)
    cells = size.nodes * size.cells + graph.arrays.edge_features.size
    return size.nodes <= _SMALL.nodes and size.edges <= _SMALL.edges and cells <= _SMALL.cells
