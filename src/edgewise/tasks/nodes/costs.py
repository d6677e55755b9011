"""Estimates of the memory and the work that a network takes on a graph."""

import shutil
import tempfile
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from scipy import sparse

from edgewise.data.errors import InputError
from edgewise.data.room import size_text
from edgewise.nn.layerwise import MEMORY
from edgewise.tasks.nodes.arrays import NodeArrays
from edgewise.training.memory import free_memory

NetworkOptions = Mapping[str, Any]
"""Those of a network's architecture."""

# The peak of a training step in PyTorch's profiler, in bytes per layer and unit of width: for a
# node, for an edge, and for an edge that has inputs.
_STEP_BYTES = {
    "smoother": (15.3, 0.15, 0.25),
    "gat": (26.3, 0.0, 0.3),
    "gatv2": (29.8, 0.0, 4.4),
    "gcn": (22.8, 0.1, 1.4),
    "sage": (21.3, 0.0, 0.0),
    "gin": (25.3, 0.0, 4.4),
    "mpnn": (28.6, 13.7, 14.0),
    "transformer": (52.9, 0.0, 10.7),
    "gps": (81.3, 0.0, 10.5),
    "memory": (97.9, 0.0, 10.3),
}
_ALLOCATOR = 1.5  # resident memory over the tensors' own
_GRAPH_BYTES = 60  # for an edge of a `Graph` and of its form with loops, while they are built
_INPUT_BYTES = 16  # for a cell of the inputs, with its dropout
_INDEX_BYTES = 40  # for a node, in the lists of those that each layer needs
_CHUNK_BYTES = 2**28  # an allowance for one chunk: its inputs, its block and a layer's work
# In a step of ten `gat` blocks, a node takes roughly as long as this many edges or input cells.
_EDGES_PER_NODE, _CELLS_PER_NODE = 80, 2000


class Size(NamedTuple):
    """A graph, or the part of one that a step reads."""

    nodes: float
    edges: float
    cells: float
    """A node's filled inputs."""

    @staticmethod
    def of(arrays: NodeArrays) -> "Size":
        features, nodes = arrays.features, len(arrays.rows)
        cells = features.size / max(nodes, 1) if sparse.issparse(features) else features.shape[1]
        return Size(nodes, len(arrays.sources), cells)


def depth(options: NetworkOptions) -> int:
    return options.get("layers") or options["hops"]


def _layer_bytes(options: NetworkOptions) -> tuple[float, float]:
    node, *edge = _STEP_BYTES[options.get("layer", "smoother")]
    return node * options["width"], edge[options["edge_inputs"] > 0] * options["width"]


def step_bytes(options: NetworkOptions, size: Size, layers: int | None = None) -> float:
    """For a step forward and backward, in which each layer runs on all of `size`."""
    node, edge = _layer_bytes(options)
    kept = (layers or depth(options)) * (size.nodes * node + size.edges * edge)
    cells = size.nodes * size.cells + size.edges * options["edge_inputs"]
    return _ALLOCATOR * kept + _INPUT_BYTES * cells + _GRAPH_BYTES * size.edges


def step_work(options: NetworkOptions, size: Size) -> float:
    """The number of nodes without edges on which a step would take about as long."""
    node, edge = _layer_bytes(options)
    per_node = 1 + size.cells / _CELLS_PER_NODE
    return size.nodes * per_node + size.edges * max(edge / node, 1 / _EDGES_PER_NODE)


def sweep_bytes(options: NetworkOptions, size: Size, tables: int = 2) -> tuple[float, float]:
    """The memory and the disk for inference that keeps this many layers' outputs at a time."""
    columns = options["width"] * (1 if "layer" in options else 2)
    table = 4 * size.nodes * columns
    fixed = _CHUNK_BYTES + _INDEX_BYTES * size.nodes
    return (fixed + tables * table, 0) if table <= MEMORY else (fixed, tables * table)


def check_memory(job: str, needed: float, free: float, advice: str) -> None:
    if needed > free:
        raise InputError(
            f"{job} needs about {size_text(needed)} of memory, and {size_text(free)} is free. "
            + advice
        )


def check_disk(job: str, needed: float) -> None:
    if needed and needed > (free := shutil.disk_usage(tempfile.gettempdir()).free):
        raise InputError(
            f"{job} needs {size_text(needed)} for temporary files, and {tempfile.gettempdir()} "
            f"has {size_text(free)} free. Set TMPDIR to a folder on a larger disk."
        )


def is_local(options: NetworkOptions) -> bool:
    """Whether a node's output depends only on the nodes within `depth` edges of it."""
    return options.get("layer") not in ("gps", "memory")


def check_room_to_predict(
    options: NetworkOptions, size: Size, device: torch.device, *, gradients: bool = False
) -> None:
    job = f"{'Explaining' if gradients else 'Predicting'} on {size.nodes:,} nodes"
    if is_local(options):
        check_disk(job, sweep_bytes(options, size, 2 + gradients * depth(options))[1])
        return
    name = options["layer"]
    check_memory(
        f"{job} with {name}, which reads them all at once,",
        step_bytes(options, size, None if gradients else 1),
        free_memory(device),
        "Any network but gps and memory runs in chunks.",
    )
