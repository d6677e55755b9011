"""Drawing the neighbourhoods of a batch of nodes from a graph of any size."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from jaxtyping import Int64
from torch import Tensor

from edgewise.graph import checks
from edgewise.graph.blocks import Block, grouped_edges
from edgewise.graph.modes import lasting
from edgewise.graph.sampling import kernels
from edgewise.graph.sampling.stored import ArrayLike, Stored
from edgewise.graph.structure import Graph, band_of, by_target

FanOut = int | Literal["all"]
Edges = Graph | tuple[ArrayLike, ArrayLike]
Nodes = ArrayLike | Sequence[int]

_SCANNED_AT_ONCE = 2**20  # nodes or edges, so that a scan takes a few megabytes on any graph


class Sample(NamedTuple):
    """A block for each layer, in the order that the layers run."""

    blocks: list[Block]
    features: Tensor | None
    """A row for each of `sources`, if the sampler has features."""

    @property
    def sources(self) -> Int64[Tensor, " sources"]:
        """The nodes that the first layer reads."""
        return self.blocks[0].nodes

    @property
    def targets(self) -> Int64[Tensor, " targets"]:
        """The nodes of the batch, for which the last layer gives a row each."""
        return self.blocks[-1].nodes[: self.blocks[-1].num_targets]

    def to(self, device: torch.device | str) -> "Sample":
        features = None if self.features is None else self.features.to(device)
        return Sample([block.to(device) for block in self.blocks], features)


class NeighbourSampler:
    """Cuts blocks from a `Graph`, or from arrays `(offsets, sources)`, which it never copies.

    In the arrays, the edges into node i come from `sources[offsets[i]:offsets[i + 1]]`. They are
    read through once here, to check them. `features` has a row for each node and `edge_features`
    one for each edge. Any array may be a `numpy.memmap`.

    >>> path = Graph.from_edges(torch.tensor([[0, 1, 2], [1, 2, 3]]), 4)
    >>> NeighbourSampler(path).sample([3], fan_out=[5, 5], seed=0).sources.tolist()
    [3, 2, 1]
    """

    def __init__(
        self,
        graph: Edges,
        *,
        features: ArrayLike | None = None,
        edge_features: ArrayLike | None = None,
    ) -> None:
        self._edges = None
        if isinstance(graph, Graph):
            _check_graph(graph)
            offsets, sources, edges, *_ = by_target(graph)
            assert sources is not None and edges is not None
            graph, self._edges = (offsets, sources), Stored(edges, "edges")
        if not isinstance(graph, tuple | list) or len(graph) != 2:
            raise TypeError(
                f"graph must be a Graph or (offsets, sources), got {type(graph).__name__}"
            )
        self._offsets, self._sources = _index(graph[0], "offsets"), _index(graph[1], "sources")
        self.num_nodes, self.num_edges = len(graph[0]) - 1, len(graph[1])
        checks.within_limit(self.num_nodes, "nodes")
        self._features = self._edge_features = None
        if features is not None:
            self._features = Stored.for_each(features, "features", self.num_nodes, "nodes")
        if edge_features is not None:
            self._edge_features = Stored.for_each(
                edge_features, "edge_features", self.num_edges, "edges"
            )
        _check_offsets(self._offsets.array, self.num_edges)
        loops = _count_loops(self._offsets.array, self._sources.array)
        self._loops = loops if loops is None else Stored(torch.from_numpy(loops), "loops")

    def sample(self, nodes: Nodes, fan_out: Sequence[FanOut], *, seed: int) -> Sample:
        """Draw `fan_out[0]` edges into each of `nodes`, then `fan_out[1]` into each node so far...

        Draws are uniform and without replacement. What a node draws in a hop depends on `seed`
        and not on the rest of the batch.
        """
        counts, reached = fan_outs(fan_out), distinct_nodes(nodes, self.num_nodes)
        keys = np.random.SeedSequence(checks.whole_number(seed, "seed"))
        blocks: list[Block] = []
        for count, key in zip(counts, keys.generate_state(len(counts), np.uint64), strict=True):
            blocks.insert(0, self._block(reached, count, key))
            reached = blocks[0].nodes.numpy()
        return Sample(blocks, None if self._features is None else self._features.rows(reached))

    def whole_block(self, nodes: Nodes) -> Block:
        """The block with every edge into `nodes`."""
        return self._block(distinct_nodes(nodes, self.num_nodes), "all", np.uint64(0))

    def _degrees(self, nodes: np.ndarray) -> np.ndarray:
        """How many edges enter each of `nodes`."""
        return self._spans(nodes)[1]

    def chunks(self, nodes: np.ndarray, size: int) -> Iterator[np.ndarray]:
        """Cut `nodes` into runs that, with their edges, number at most `size`, or are one node."""
        for start in range(0, len(nodes), _SCANNED_AT_ONCE):
            part = nodes[start : start + _SCANNED_AT_ONCE]
            totals, first = np.r_[0, np.cumsum(self._degrees(part) + 1)], 0
            while first < len(part):
                stop = max(first + 1, int(totals.searchsorted(totals[first] + size, "right")) - 1)
                yield part[first:stop]
                first = stop

    def neighbours(self, nodes: np.ndarray) -> np.ndarray:
        """The source of each edge into `nodes`, in order."""
        return _read(self._sources, self._draw(nodes, "all", np.uint64(0))[1], np.int32)

    def _spans(self, nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        _check_range(nodes, self.num_nodes)
        starts, degrees = np.empty((2, len(nodes)), np.int64)
        kernels.read_spans(self._offsets.array, nodes, starts, degrees)
        return starts, degrees

    def _draw(self, nodes: np.ndarray, count: FanOut, key: np.uint64) -> tuple[np.ndarray, ...]:
        """The block's offsets, each edge's position in the graph, and `ends` with its targets."""
        nodes = np.require(nodes, np.int64, ["C", "W"])
        starts, degrees = self._spans(nodes)
        if ((starts < 0) | (degrees < 0) | (degrees > self.num_edges - starts)).any():
            raise ValueError("offsets changed after the sampler had checked them")
        offsets = np.zeros(len(nodes) + 1, np.int64)
        np.cumsum(degrees if count == "all" else np.minimum(degrees, count), out=offsets[1:])
        total = int(offsets[-1])
        checks.within_limit(total, "listed edges")
        positions, ends = np.empty(total, np.int64), np.empty((2, total), np.int32)
        kernels.draw_edges(nodes, starts, degrees, offsets, key, positions, ends[1])
        return offsets, positions, ends

    def _block(self, targets: np.ndarray, count: FanOut, key: np.uint64) -> Block:
        offsets, edges, ends = self._draw(targets, count, key)
        neighbours = _read(self._sources, edges, np.int32)
        nodes = np.empty(min(len(targets) + len(edges), self.num_nodes) + 1, np.int64)
        if neighbours.view(np.uint32).max(initial=0) >= max(self.num_nodes, 1):
            raise ValueError("sources changed after the sampler had checked them")
        nodes = nodes[: kernels.number_nodes(targets, neighbours, self.num_nodes, nodes, ends[0])]
        if self._edges is not None:
            edges = _read(self._edges, edges, np.int64)
        degrees = self._degrees(nodes)
        loops, num_loops = None, 0
        if self._loops is not None:
            loops = torch.from_numpy(_read(self._loops, nodes, np.int64))
            num_loops = int(np.count_nonzero(ends[0] == ends[1]))
        features = None if self._edge_features is None else self._edge_features.rows(edges)
        with lasting():
            return Block(
                *grouped_edges(
                    torch.from_numpy(offsets), torch.from_numpy(ends), len(nodes), num_loops
                ),
                torch.from_numpy(nodes),
                torch.from_numpy(edges),
                features,
                torch.from_numpy(degrees),
                loops,
                bool(degrees[: len(targets)].sum() > len(edges)),
            )


def fan_outs(fan_out: Any) -> list[FanOut]:
    listed = fan_out.tolist() if hasattr(fan_out, "tolist") else fan_out
    if not isinstance(listed, list | tuple) or not listed:
        raise TypeError(f'fan_out must list a number or "all" for each layer, got {fan_out!r}')
    name = 'each fan_out that is not "all"'
    return [
        "all" if count == "all" else min(checks.whole_number(count, name), 2**62)
        for count in listed
    ]


def distinct_nodes(nodes: Nodes, num_nodes: int) -> np.ndarray:
    """Node numbers or a mask, as a new array of different numbers that are in range."""
    array = np.asarray(nodes.cpu() if isinstance(nodes, Tensor) else nodes)
    if array.ndim != 1:
        got = list(array.shape) or type(nodes).__name__
        raise ValueError(f"nodes must be a sequence or an array with one axis, got {got}")
    if array.dtype == bool:
        if len(array) != num_nodes:
            raise ValueError(f"a mask of nodes must be [{num_nodes}], got [{len(array)}]")
        return np.flatnonzero(array).astype(np.int64, copy=False)
    if array.dtype.kind not in "iu" and len(array):
        raise TypeError(f"nodes must hold integers or be a mask, got {array.dtype}")
    _check_range(array, num_nodes)
    ordered = np.sort(array)
    if len(repeated := ordered[1:][ordered[1:] == ordered[:-1]]):
        raise ValueError(f"nodes has {repeated[0]} more than once")
    return array.astype(np.int64)


def _check_range(nodes: np.ndarray, num_nodes: int) -> None:
    for node in (nodes.min(), nodes.max()) if len(nodes) else ():
        if not 0 <= node < num_nodes:
            raise IndexError(
                f"nodes has {node}, but the graph has {num_nodes} nodes, numbered from 0"
            )


def _read(values: Stored, positions: np.ndarray, dtype: type) -> np.ndarray:
    found: np.ndarray = np.empty(len(positions), dtype)
    kernels.read_at(values.array, positions, found)
    return found


def _check_graph(graph: Graph) -> None:
    if band_of(graph) is not None:
        raise ValueError("a complete graph lists no edges to draw from; use Graph.from_edges")
    if graph.num_sources != graph.num_targets:
        raise ValueError(f"graph must have the same nodes as sources and targets, got {graph}")
    if graph.device.type != "cpu":
        raise ValueError(f"graph is on {graph.device}; sample on the CPU, and move the blocks")


def _index(values: ArrayLike, name: str) -> Stored:
    stored = Stored(values, name)
    if stored.array.dtype.kind not in "iu":
        raise TypeError(f"{name} must hold integers, got {values.dtype}")
    if values.ndim != 1:
        raise ValueError(f"{name} must have one axis, got {list(values.shape)}")
    return stored


def _check_offsets(offsets: np.ndarray, num_edges: int) -> None:
    if not len(offsets) or offsets[0] != 0 or offsets[-1] != num_edges:
        got = f"{offsets[0]} to {offsets[-1]}" if len(offsets) else "none"
        raise ValueError(f"offsets must run from 0 to len(sources) = {num_edges}, got {got}")
    for start in range(0, len(offsets), _SCANNED_AT_ONCE):
        part = offsets[start : start + _SCANNED_AT_ONCE + 1]
        if (falls := part[1:] < part[:-1]).any():
            raise ValueError(f"offsets must not fall, but do after node {start + falls.argmax()}")


def _count_loops(offsets: np.ndarray, sources: np.ndarray) -> np.ndarray | None:
    """Check that the sources are nodes, and count each node's self-loops if there are any."""
    loops, num_nodes = None, len(offsets) - 1
    for start in range(0, len(sources), _SCANNED_AT_ONCE):
        part = sources[start : start + _SCANNED_AT_ONCE]
        if part.min() < 0 or part.max() >= num_nodes:
            edge = part.argmin() if part.min() < 0 else part.argmax()
            raise IndexError(
                f"edge {start + edge} has source {part[edge]}, but the graph has {num_nodes} "
                "nodes, numbered from 0"
            )
        stop = start + len(part)
        first, last = bisect_right(offsets, start) - 1, bisect_left(offsets, stop)
        counts = np.diff(offsets[first : last + 1].astype(np.int64).clip(start, stop))
        looped = part[part == np.arange(first, last, dtype=np.int32).repeat(counts)]
        if len(looped):
            loops = np.zeros(num_nodes, np.int32) if loops is None else loops
            np.add.at(loops, looped, 1)
    return loops
