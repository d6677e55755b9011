"""The `Graph` of an `edge_index`, prepared once and shared between layers and steps.

A tensor's version counter misses writes through NumPy, `.data` and DLPack, so its contents are
compared with a copy. On a GPU that waits for the device, so within one call of a converted model
only the first use compares, and later uses read the version counter.
"""

import threading
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary
from torch_geometric import EdgeIndex, Index

from edgewise.graph import Graph
from edgewise.graph.modes import lasting
from edgewise.torch_compat import track_modification

MAX_TENSORS = 256
"""An entry goes with its tensor. This bounds them when a whole data set stays alive."""

_prepared = WeakIdKeyDictionary()


class _ForwardPass(threading.local):
    compared: dict[int, Callable[[], bool]] | None = None
    """By the id of each copy that has matched its tensor, whether the tensor was modified since.
    None outside a call of a converted model."""


_forward_pass = _ForwardPass()


@torch.compiler.disable
def begin_forward_pass(*_: Any) -> None:
    _forward_pass.compared = {}


@torch.compiler.disable
def end_forward_pass(*_: Any) -> None:
    _forward_pass.compared = None


@torch.compiler.disable
def graph_of(
    layer: Any, edge_index: Tensor, source: Tensor, target: Tensor | None, size: Any = None
) -> Graph:
    """Like PyG, count the nodes from `size` where it is given, and from the features otherwise."""
    sources, targets = size or (None, None)
    sources = source.shape[0] if sources is None else sources
    if targets is None:
        targets = sources if target is None else target.shape[0]
    flipped = layer.flow != "source_to_target"

    def build(ends: Tensor) -> Graph:
        return Graph.from_edges(ends.flip(0) if flipped else ends, (sources, targets))

    return _prepare(edge_index, (sources, targets, flipped), build)


@torch.compiler.disable
def complete_graph_of(batch: Tensor | None, x: Tensor) -> Graph | None:
    """The complete graph within each item, or None if the rows are not in order of their items."""
    if batch is None:
        return Graph.complete(x.shape[0]).to(x.device)

    def build(items: Tensor) -> Graph | None:
        return None if (items.diff() < 0).any() else Graph.complete(items.bincount())

    return _prepare(batch, "complete", build)


def _prepare(tensor: Tensor, purpose: Hashable, build: Callable[[Tensor], Any]) -> Any:
    plain = tensor.as_tensor() if isinstance(tensor, EdgeIndex | Index) else tensor
    with lasting():
        seen, built = _prepared.get(tensor, (None, None))
        compared = _forward_pass.compared if _can_skip_comparison(tensor) else None
        is_modified = compared.get(id(seen)) if compared else None
        if is_modified is None or is_modified():
            if seen is None or not _same(seen, plain):
                if len(_prepared) >= MAX_TENSORS:
                    _prepared.clear()
                seen, built = _prepared[tensor] = plain.clone(), {}
            if compared is not None:
                compared[id(seen)] = track_modification(tensor)
        if purpose not in built:
            built[purpose] = build(seen)
        return built[purpose]


def _can_skip_comparison(tensor: Tensor) -> bool:
    """Inference tensors have no version counter, and a subclass's may miss writes to its data."""
    return _waits_for_device(tensor) and type(tensor) is Tensor and not tensor.is_inference()


def _waits_for_device(tensor: Tensor) -> bool:
    return not tensor.is_cpu


def _same(first: Tensor, second: Tensor) -> bool:
    return (
        first.device == second.device and first.dtype == second.dtype and torch.equal(first, second)
    )
