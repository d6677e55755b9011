"""Taking a network through a graph that is too large to run whole: sampled, or layer by layer."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from edgewise.data.progress import Progress
from edgewise.graph import Graph
from edgewise.graph.blocks import Block
from edgewise.graph.sampling.sampler import FanOut, NeighbourSampler
from edgewise.nn.layerwise import CHUNK_SIZE, Hop, Rows, Sweep
from edgewise.nn.tables import Table, join
from edgewise.ops import reduce_edges
from edgewise.tasks.edge_inputs import edge_tensor
from edgewise.tasks.networks.encoder import SparseRows, feature_rows
from edgewise.tasks.networks.nodes import NodeNetwork
from edgewise.tasks.nodes.arrays import NodeArrays
from edgewise.tasks.nodes.costs import Size, check_room_to_predict, is_local
from edgewise.training.batch_norm import rows_are
from edgewise.training.checkpoint import digest

_MOST_CELLS_IN_A_CHUNK = 2**24  # 64 MiB of inputs, however wide the tables are


@dataclass(eq=False)
class LargeGraph:
    """One graph's arrays on one device. As a `Route`, it gives a network's exact outputs.

    The first `frozen` layers of each network that it meets never change, so it keeps their result.
    """

    arrays: NodeArrays
    device: torch.device
    frozen: int = 0
    _kept: tuple[NodeNetwork, Rows] | None = field(default=None, repr=False)
    _latest: dict[str, Tensor] = field(default_factory=dict, repr=False)

    @cached_property
    def whole(self) -> tuple[Any, ...]:
        """The features, `Graph` and edge features with which a network runs on all of it."""
        arrays = self.arrays
        size = len(arrays.rows)
        targets = np.repeat(np.arange(size, dtype=np.int32), np.diff(arrays.offsets))
        graph = Graph.from_edges(torch.from_numpy(np.stack([arrays.sources, targets])), size)
        edge_features = edge_tensor(np.array(arrays.edge_features), self.device)
        return self.features(np.arange(size)), graph.to(self.device), edge_features

    @cached_property
    def sweep(self) -> Sweep:
        arrays = self.arrays
        on_edges = arrays.edge_features if arrays.edge_features.shape[1] else None
        sampler = NeighbourSampler((arrays.offsets, arrays.sources), edge_features=on_edges)
        widest = max(Size.of(arrays).cells, arrays.edge_features.shape[1], 1)
        size = int(np.clip(_MOST_CELLS_IN_A_CHUNK / widest, 1, CHUNK_SIZE))
        return Sweep(sampler, self.device, size)

    @cached_property
    def _edge_means(self) -> Rows | None:
        def means(_: Tensor, block: Block) -> Tensor:
            assert block.edge_features is not None
            return reduce_edges(block.edge_features, block, reduce="mean")

        if not self.arrays.edge_features.shape[1]:
            return None
        sweep = self.reporting("Averaging edge inputs")
        return Table(sweep.run(lambda _: torch.empty(0), [means], sweep.everything()), None).rows

    def reporting(self, step: str) -> Sweep:
        return replace(self.sweep, on_chunk=Progress(step, "edges").advance)

    def edges_into(self, nodes: np.ndarray) -> np.ndarray:
        block = self.sweep.sampler.whole_block(nodes)
        return block.nodes[block.edge_index].numpy()

    def features(self, nodes: np.ndarray) -> Tensor | SparseRows:
        features = self.arrays.features
        if sparse.issparse(features):
            return feature_rows(features[nodes], self.device)
        return torch.from_numpy(np.asarray(features).take(nodes, axis=0)).to(self.device)

    def start(
        self, network: NodeNetwork, nodes: np.ndarray, features: Tensor | SparseRows | None = None
    ) -> Tensor:
        means = self._edge_means and self._edge_means(nodes).to(self.device)
        return network.start(self.features(nodes) if features is None else features, means)

    def unfrozen(self, network: NodeNetwork) -> Rows:
        """What the first layer that is not frozen reads."""
        start = partial(self.start, network)
        if not self.frozen:
            return start
        if self._kept is None or self._kept[0] is not network:
            self._kept, training = None, network.training
            hops = exact_hops(network.eval(), stop=self.frozen)
            sweep = self.reporting("Running the layers that stay as they are")
            with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
                found = sweep.run(start, hops, sweep.everything(), keep_start=True)
            self._kept = network.train(training), Table(found, None).rows
        return self._kept[1]

    def run(self, network: NodeNetwork, rows: Tensor) -> Tensor:
        check_room_to_predict(network.sizes, Size.of(self.arrays), self.device)
        if not is_local(network.sizes):
            return network(*self.whole, rows.to(self.device))
        # Scores, plots and embeddings ask for the same rows one after the other.
        sweep, nodes = self.reporting("Running the network layer by layer"), rows.numpy()
        weights = (tensor.cpu().numpy() for tensor in network.state_dict().values())
        key = digest([nodes, *weights, torch.is_autocast_enabled(self.device.type)])
        if key not in self._latest:
            self._latest.clear()
            start, hops = self.unfrozen(network), exact_hops(network, first=self.frozen)
            self._latest[key] = sweep.run(start, hops, nodes, keep_start=not self.frozen)
        parts = (
            network.finish(x.to(self.device)) for x in self._latest[key].split(sweep.chunk_size)
        )
        return join(parts, len(rows), sweep.memory, sweep.folder)


@dataclass(frozen=True)
class Sampled:
    """A `Route` for one training batch."""

    graph: LargeGraph
    fan_out: Sequence[FanOut]
    seed: int

    def run(self, network: NodeNetwork, rows: Tensor) -> Tensor:
        graph = self.graph
        sampler = graph.sweep.sampler
        blocks = sampler.sample(rows, self.fan_out, seed=self.seed).blocks if self.fan_out else []
        x = graph.unfrozen(network)((blocks[0].nodes if blocks else rows).numpy()).to(graph.device)
        stages = network.stages(exact=False)[graph.frozen :]
        for (hop,), block in zip(stages, blocks, strict=True):
            with rows_are(block.nodes[: block.num_targets]):
                x = hop(x, block.to(graph.device))
        return network.finish(x)


def exact_hops(network: NodeNetwork, first: int = 0, stop: int | None = None) -> list[Hop]:
    return list(chain.from_iterable(network.stages(exact=True)[first:stop]))
