"""The immutable graph and its index forms. Only `Graph` is public; the rest serves the package."""

from edgewise.graph.adjacency import Adjacency
from edgewise.graph.packing import Packing
from edgewise.graph.structure import (
    Graph,
    band_of,
    by_source,
    by_target,
    edges_between_nodes,
    in_degree,
    packing_of,
    remember,
)

__all__ = [
    "Adjacency",
    "Graph",
    "Packing",
    "band_of",
    "by_source",
    "by_target",
    "edges_between_nodes",
    "in_degree",
    "packing_of",
    "remember",
]
