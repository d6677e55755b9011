"""Exact inference on a graph of any size: each layer runs over all its chunks before the next."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from edgewise.graph import checks
from edgewise.graph.blocks import Block
from edgewise.graph.sampling.sampler import Edges, NeighbourSampler, Nodes, distinct_nodes
from edgewise.graph.sampling.stored import ArrayLike, Stored
from edgewise.nn.gps import GPS
from edgewise.nn.graph_memory import GraphMemory
from edgewise.nn.tables import Folder, Table, join, places_of

Rows = Callable[[np.ndarray], Tensor]
"""Gives a row for each of the nodes asked for."""
Hop = Callable[[Tensor, Block], Tensor]
"""From the rows of a block's sources to those of its targets."""

CHUNK_SIZE = 2**16  # at a width of 32, the rows that a chunk reads take at most 8 MiB
MEMORY = 2**29  # two outputs are held at a time, so together they take at most 1 GiB


def infer_by_layers(
    layers: Iterable[Callable[..., Tensor]],
    x: ArrayLike,
    graph: Edges,
    *,
    edge_features: ArrayLike | None = None,
    nodes: Nodes | None = None,
    device: torch.device | str = "cpu",
    chunk_size: int = CHUNK_SIZE,
    memory: int = MEMORY,
    folder: Folder = None,
) -> Tensor:
    """What applying `layers` in turn to the whole graph gives for `nodes`, by default for all.

    Each is called as `layer(rows, block, source=rows_of_sources)`, with the block's edge features
    third if there are any, and modules are in eval mode meanwhile. A chunk has at most
    `chunk_size` targets and edges together, or else one target, and runs on `device`. Outputs of
    over `memory` bytes, the result too, are maps of nameless files in `folder`.

    >>> from edgewise import Graph, nn
    >>> path, x = Graph.from_edges(torch.tensor([[0, 1], [1, 2]]), 3), torch.randn(3, 4)
    >>> first, second = nn.GCN(4, 4), nn.GraphSAGE(4, 2)
    >>> whole = second(first(x, path), path)
    >>> torch.allclose(infer_by_layers([first, second], x, path, chunk_size=2), whole, atol=1e-6)
    True
    """
    layers = list(layers)
    modules = [m for layer in layers if isinstance(layer, nn.Module) for m in layer.modules()]
    for module in modules:
        if isinstance(module, GPS | GraphMemory):
            name = type(module).__name__
            raise ValueError(f"{name} attends to all nodes at once, so it cannot run on chunks")
    sampler = NeighbourSampler(graph, edge_features=edge_features)
    inputs = Stored.for_each(x, "x", sampler.num_nodes, "nodes")
    chunk_size = checks.whole_number(chunk_size, "chunk_size", least=1)
    memory = checks.whole_number(memory, "memory")
    sweep = Sweep(sampler, torch.device(device), chunk_size, memory, folder)
    wanted = sweep.everything() if nodes is None else distinct_nodes(nodes, sampler.num_nodes)
    modes = [module.training for module in modules]
    try:
        for module in modules:
            module.training = False
        hops = [partial(_call, layer) for layer in layers]
        with torch.no_grad():
            return sweep.run(inputs.rows, hops, wanted)
    finally:
        for module, mode in zip(modules, modes, strict=True):
            module.training = mode


def _call(layer: Callable[..., Tensor], x: Tensor, block: Block) -> Tensor:
    extras = () if block.edge_features is None else (block.edge_features,)
    out = layer(x[: block.num_targets], block, *extras, source=x)
    if len(out) != block.num_targets:
        raise ValueError(f"a layer gave {len(out)} rows for {block.num_targets} targets")
    return out


@dataclass(frozen=True)
class Sweep:
    """Passes over a graph in chunks that hold every edge into their targets."""

    sampler: NeighbourSampler
    device: torch.device
    chunk_size: int = CHUNK_SIZE
    memory: int = MEMORY
    folder: Folder = None
    on_chunk: Callable[[int], None] | None = None
    """Is told the number of edges in each chunk."""

    def everything(self) -> np.ndarray:
        return np.arange(self.sampler.num_nodes)

    def run(
        self, start: Rows, hops: Sequence[Hop], nodes: np.ndarray, *, keep_start: bool = False
    ) -> Tensor:
        """The last hop's rows for `nodes`, in their order, on the CPU.

        `keep_start` asks `start` for each node once, and not in every chunk that reads it.
        """
        reach = self.reach(nodes, len(hops) - 1 + keep_start)
        if keep_start:
            start = self.kept(start, reach.pop(0))
        for hop, targets in zip(hops[:-1], reach, strict=False):
            start = self.table(self.outputs(start, hop, targets), targets).rows
        parts = self.outputs(start, hops[-1], nodes) if hops else map(start, self.parts(nodes))
        return join(parts, len(nodes), self.memory, self.folder)

    def reach(self, nodes: np.ndarray, hops: int) -> list[np.ndarray]:
        """The nodes within `hops` edges of `nodes`, then within one fewer, down to none, sorted.

        Where that is most nodes, it is all: looking further would cost more than it saves.
        """
        found, size = [np.sort(nodes)], self.sampler.num_nodes
        marks, new = np.zeros(size, bool), found[0]
        marks[new] = True
        for _ in range(hops):
            if 2 * len(found[0]) > size:
                found.insert(0, found[0] if len(found[0]) == size else self.everything())
                continue
            before = marks.copy()
            for part in self.sampler.chunks(new, self.chunk_size):
                marks[self.sampler.neighbours(part)] = True
            new = np.flatnonzero(marks & ~before)
            found.insert(0, np.flatnonzero(marks))
        return found

    def parts(self, nodes: np.ndarray) -> list[np.ndarray]:
        """Chunks for work that reads no edges."""
        return np.array_split(nodes, max(1, -(-len(nodes) // self.chunk_size)))

    def blocks(self, nodes: np.ndarray) -> Iterator[tuple[np.ndarray, Block]]:
        """Each chunk's sources, and its block on the device."""
        for part in self.sampler.chunks(nodes, self.chunk_size) if len(nodes) else [nodes]:
            block = self.sampler.whole_block(part)
            yield block.nodes.numpy(), block.to(self.device)
            if self.on_chunk is not None:
                self.on_chunk(block.num_edges)

    def outputs(self, inputs: Rows, hop: Hop, nodes: np.ndarray) -> Iterator[Tensor]:
        for sources, block in self.blocks(nodes):
            with torch.no_grad():
                out = hop(inputs(sources).to(self.device), block)
            yield out

    def table(self, parts: Iterator[Tensor], nodes: np.ndarray) -> Table:
        """The rows of `nodes`, which ascend."""
        values = join(parts, len(nodes), self.memory, self.folder)
        return Table(values, places_of(nodes, self.sampler.num_nodes))

    def kept(self, rows: Rows, nodes: np.ndarray) -> Rows:
        return self.table(map(rows, self.parts(nodes)), nodes).rows

    def trace(self, start: Rows, hops: Sequence[Hop], reach: Sequence[np.ndarray]) -> list[Rows]:
        """The input of each hop and the output of the last, for the nodes of `reach`."""
        rows = [start]
        for hop, targets in zip(hops, reach[1:], strict=True):
            rows.append(self.table(self.outputs(rows[-1], hop, targets), targets).rows)
        return rows

    def gradient(
        self, rows: Sequence[Rows], hops: Sequence[Hop], reach: Sequence[np.ndarray], last: Tensor
    ) -> Table:
        """Carry `last`, a gradient of a trace's output, back to its input, chunk by chunk."""
        after = self.table(iter([last]), reach[-1])
        for number in reversed(range(len(hops))):
            like = rows[number](reach[number][:1])
            zeros = (like.new_zeros(len(p), *like.shape[1:]) for p in self.parts(reach[number]))
            before = self.table(zeros, reach[number])
            for sources, block in self.blocks(reach[number + 1]):
                x = rows[number](sources).detach().to(self.device).requires_grad_()
                upstream = after.rows(sources[: block.num_targets]).to(self.device)
                with torch.enable_grad():
                    (found,) = torch.autograd.grad(hops[number](x, block), x, upstream)
                before.values.index_add_(0, before.index(sources), found.cpu())
            after = before
        return after
