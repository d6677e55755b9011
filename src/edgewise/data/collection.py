"""Many small graphs in a few flat arrays, from which a batch is gathered without a loop."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np


class Features(NamedTuple):
    """Rows of `flags` zeros and ones, kept as bits, followed by numbers."""

    bits: np.ndarray  # [rows, ⌈flags / 8⌉], uint8
    numbers: np.ndarray  # [rows, numbers], float32
    flags: int

    @classmethod
    def of(cls, numbers: np.ndarray, flags: np.ndarray | None = None) -> "Features":
        flags = np.empty((len(numbers), 0), bool) if flags is None else flags
        return cls(np.packbits(flags, axis=1), numbers.astype(np.float32), flags.shape[1])

    @classmethod
    def join(cls, parts: Sequence["Features"]) -> "Features":
        bits, numbers, flags = zip(*parts, strict=True)
        return cls(np.vstack(bits), np.vstack(numbers), flags[0])

    def gather(self, rows: np.ndarray, *beside: np.ndarray) -> np.ndarray:
        flags = np.unpackbits(self.bits.take(rows, axis=0), axis=1, count=self.flags)
        return np.hstack([flags, self.numbers.take(rows, axis=0), *beside], dtype=np.float32)


class Packed(NamedTuple):
    """Some graphs side by side."""

    nodes: np.ndarray  # [nodes, features]
    edge_index: np.ndarray  # [2, edges]
    edges: np.ndarray  # [edges, edge features]
    sizes: np.ndarray  # [graphs]


@dataclass(frozen=True)
class Collection:
    """Nodes and edges, graph after graph. A graph may be empty."""

    node_counts: np.ndarray  # [graphs]
    edge_counts: np.ndarray  # [graphs]
    nodes: Features
    edges: Features
    edge_index: np.ndarray  # [2, edges], int32, counting from each graph's first node
    shared: np.ndarray
    """`[graphs, features]` that follow the own features of each node of the graph."""

    @classmethod
    def join(cls, parts: Sequence["Collection"]) -> "Collection":
        return cls(
            np.concatenate([part.node_counts for part in parts]),
            np.concatenate([part.edge_counts for part in parts]),
            Features.join([part.nodes for part in parts]),
            Features.join([part.edges for part in parts]),
            np.hstack([part.edge_index for part in parts]),
            np.vstack([part.shared for part in parts]),
        )

    @property
    def arrays(self) -> list[np.ndarray]:
        counts = self.node_counts, self.edge_counts
        return [*counts, *self.nodes[:2], *self.edges[:2], self.edge_index, self.shared]

    @cached_property
    def _firsts(self) -> tuple[np.ndarray, np.ndarray]:
        return starts(self.node_counts), starts(self.edge_counts)

    def pack(self, graphs: np.ndarray) -> Packed:
        sizes, edge_counts = self.node_counts[graphs], self.edge_counts[graphs]
        nodes = _ranges(self._firsts[0][graphs], sizes)
        edges = _ranges(self._firsts[1][graphs], edge_counts)
        return Packed(
            self.nodes.gather(nodes, self.shared[graphs].repeat(sizes, axis=0)),
            self.edge_index.take(edges, axis=1) + starts(sizes).repeat(edge_counts),
            self.edges.gather(edges),
            sizes,
        )


def starts(counts: np.ndarray) -> np.ndarray:
    """Where each of some consecutive runs begins, given their lengths."""
    return counts.cumsum() - counts


def _ranges(firsts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    return np.arange(counts.sum()) + (firsts - starts(counts)).repeat(counts)
