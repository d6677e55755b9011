"""Encodings that tell a model about a graph's structure.

They are data, not layers: computed on the CPU with float64's accuracy, outside compiled regions and
without gradients, and returned on the graph's device. No item's result depends on its batch.
"""

from edgewise.nn.structural.degrees import degree_encoding
from edgewise.nn.structural.laplacian import laplacian_encoding
from edgewise.nn.structural.paths import ShortestPathBias, shortest_paths
from edgewise.nn.structural.walks import random_walk_encoding

__all__ = [
    "ShortestPathBias",
    "degree_encoding",
    "laplacian_encoding",
    "random_walk_encoding",
    "shortest_paths",
]
