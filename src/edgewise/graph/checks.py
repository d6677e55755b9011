"""What a graph's constructors refuse. Kernels read memory on the strength of these checks."""

from operator import index
from typing import Any

import torch
from torch import Tensor

from edgewise.graph.packing import SIZE_LIMIT, Packing


def within_limit(count: int, what: str) -> None:
    if count > SIZE_LIMIT:
        raise ValueError(f"a graph holds at most {SIZE_LIMIT:,} {what}, got {count:,}")


def whole_number(number: Any, name: str, *, least: int = 0) -> int:
    if type(number) is int and number >= least:
        return number
    if isinstance(number, bool) or not hasattr(number, "__index__"):
        raise TypeError(f"{name} must be a whole number, got {number!r}")
    if index(number) < least:
        raise ValueError(f"{name} must be at least {least}, got {number}")
    return index(number)


def node_counts(num_nodes: Any) -> tuple[int, int]:
    pair = num_nodes if isinstance(num_nodes, tuple | list) else (num_nodes, num_nodes)
    if len(pair) != 2:
        raise ValueError(f"num_nodes must be an int or (sources, targets), got {num_nodes!r}")
    sources, targets = whole_number(pair[0], "num_nodes"), whole_number(pair[1], "num_nodes")
    within_limit(max(sources, targets), "nodes")
    return sources, targets


def size_list(sizes: Any, name: str) -> list[int]:
    """Read one size or several, from an int, a sequence, an array or a tensor."""
    plain = sizes.tolist() if hasattr(sizes, "tolist") else sizes
    listed = plain if isinstance(plain, list | tuple | range) else [plain]
    counts = [whole_number(size, name) for size in listed]
    within_limit(sum(counts), "nodes")
    return counts


def edge_ends(edge_index: Any) -> Tensor:
    """Return `edge_index` as a `[2, edges]` tensor of 32 or 64 bits."""
    if not isinstance(edge_index, Tensor):
        edge_index = torch.tensor(edge_index)
        edge_index = edge_index if edge_index.numel() else edge_index.long()
    if edge_index.layout != torch.strided:
        raise TypeError(f"edge_index must be a dense [2, edges] tensor, got {edge_index.layout}")
    if edge_index.is_floating_point() or edge_index.is_complex() or edge_index.dtype == torch.bool:
        raise TypeError(f"edge_index must hold integers, got {edge_index.dtype}")
    if edge_index.dim() != 2 or edge_index.shape[0] != 2:
        raise ValueError(f"edge_index must be [2, edges], got {list(edge_index.shape)}")
    within_limit(edge_index.shape[1], "listed edges")
    return edge_index if edge_index.dtype in (torch.int64, torch.int32) else edge_index.long()


def ends_in_range(edge_index: Tensor, num_sources: int, num_targets: int) -> None:
    for row, (role, count) in enumerate([("source", num_sources), ("target", num_targets)]):
        nodes = edge_index[row]
        low, high = map(int, nodes.aminmax()) if len(nodes) else (0, -1)
        if low < 0 or high >= count:
            edge = int(nodes.argmin() if low < 0 else nodes.argmax())
            raise IndexError(
                f"edge {edge} has {role} {int(nodes[edge])}, but the graph has {count} {role}s, "
                "numbered from 0; check edge_index and num_nodes"
            )


def edges_stay_in_items(ends: Tensor, packing: Packing) -> None:
    items = torch.repeat_interleave(packing.target_sizes, output_size=packing.num_targets)
    source_item, target_item = items.index_select(0, ends.view(-1)).view(ends.shape)
    if not torch.equal(source_item, target_item):
        edge = int((source_item != target_item).nonzero()[0])
        raise ValueError(
            f"edge {edge} joins node {int(ends[0, edge])} of item {int(source_item[edge])} to node "
            f"{int(ends[1, edge])} of item {int(target_item[edge])}; no edge may cross items"
        )
