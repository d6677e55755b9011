"""Attention along the edges of any graph, and the models built on it.

Names load on first use, so that the command line can answer without importing PyTorch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from edgewise import nn
    from edgewise.graph import Graph
    from edgewise.graph.blocks import Block
    from edgewise.graph.sampling.loader import NeighbourLoader
    from edgewise.graph.sampling.sampler import NeighbourSampler, Sample
    from edgewise.nn.layerwise import infer_by_layers
    from edgewise.ops import (
        Additive,
        Dot,
        aggregate,
        attention,
        attention_weights,
        backend,
        reduce_edges,
        softmax,
    )
    from edgewise.pyg import from_pyg
    from edgewise.tasks import load, train_graphs, train_nodes, train_series

__all__ = [
    "Additive",
    "Block",
    "Dot",
    "Graph",
    "NeighbourLoader",
    "NeighbourSampler",
    "Sample",
    "aggregate",
    "attention",
    "attention_weights",
    "backend",
    "from_pyg",
    "infer_by_layers",
    "load",
    "nn",
    "reduce_edges",
    "softmax",
    "train_graphs",
    "train_nodes",
    "train_series",
]

_OUTSIDE_OPS = {
    "Block": "graph.blocks",
    "Graph": "graph",
    "NeighbourLoader": "graph.sampling.loader",
    "NeighbourSampler": "graph.sampling.sampler",
    "Sample": "graph.sampling.sampler",
    "from_pyg": "pyg",
    "infer_by_layers": "nn.layerwise",
    "load": "tasks",
    "train_graphs": "tasks",
    "train_nodes": "tasks",
    "train_series": "tasks",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'edgewise' has no attribute {name!r}")
    if name == "nn":
        return import_module("edgewise.nn")
    found = getattr(import_module(f"edgewise.{_OUTSIDE_OPS.get(name, 'ops')}"), name)
    globals()[name] = found
    return found


def __dir__() -> list[str]:
    return __all__
