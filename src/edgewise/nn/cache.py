"""Keys and values of the tokens decoded so far."""

import torch
from torch import Tensor, nn

from edgewise.graph import Graph, packing_of, remember


class KeyValueCache:
    """Pass one cache to every step of a decoding run, and give each step only the new tokens.

    `Transformer` on padded input needs nothing more. On packed rows, the step's graph has the new
    tokens as targets and all tokens so far as sources:
    `Graph.complete(new_sizes, source_sizes=total_sizes, causal=True)`.
    """

    def __init__(self) -> None:
        self.sizes: list[int] = []
        """The number of tokens held for each item."""
        self._layers: dict[nn.Module, tuple[Tensor, Tensor, list[int]]] = {}

    def extend(
        self, layer: nn.Module, key: Tensor, value: Tensor, graph: Graph
    ) -> tuple[Tensor, Tensor]:
        """Add the new tokens' rows to `layer`'s, and return those of all the graph's sources."""
        packing = packing_of(graph)
        past = (packing.source_sizes - packing.target_sizes).tolist()
        old_key, old_value, held = self._layers.get(layer, (key[:0], value[:0], [0] * len(past)))
        if past != held:
            raise ValueError(
                f"the cache holds {held} tokens per item, but the graph has {past} more sources "
                "than targets; use a new cache for each decoding run"
            )
        key, value = _append(old_key, key, graph), _append(old_value, value, graph)
        self.sizes = packing.source_sizes.tolist()
        self._layers[layer] = key, value, self.sizes
        return key, value


def _append(old: Tensor, new: Tensor, graph: Graph) -> Tensor:
    packing = packing_of(graph)
    if packing.num_runs == 1:
        items, targets, sources = packing.runs[0]
        parts = old.unflatten(0, (items, sources - targets)), new.unflatten(0, (items, targets))
        return torch.cat(parts, dim=1).flatten(0, 1)

    def by_item() -> Tensor:
        sizes = packing.source_sizes - packing.target_sizes, packing.target_sizes
        return torch.cat([torch.repeat_interleave(part) for part in sizes]).argsort(stable=True)

    return torch.cat([old, new]).index_select(0, remember(graph, "cache order", by_item))
