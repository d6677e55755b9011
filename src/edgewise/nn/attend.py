"""The place where every layer calls the attention operator, and reading the weights off there."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor, nn

from edgewise.graph import Graph
from edgewise.ops import attention, attention_weights


class Attend(nn.Module):
    """`edgewise.attention` as a module without parameters, which `record_attention` can find."""

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, graph: Graph, **options: Any
    ) -> Tensor:
        return attention(query, key, value, graph, **options)


class AttentionRecord(NamedTuple):
    """The weights of one call, before dropout, in the order of `graph.edge_index`.

    The graph is the one attended over, which may have gained self-loops or be a complete graph.
    """

    graph: Graph
    weights: Float[Tensor, "edges heads"]


@contextmanager
def record_attention(model: nn.Module) -> Iterator[dict[str, list[AttentionRecord]]]:
    """Collect the attention weights of `model`'s layers: for each layer's name, one record a call.

    >>> from edgewise.nn import Transformer
    >>> model = Transformer(16, heads=2, layers=1)
    >>> with record_attention(model) as records:
    ...     _ = model(torch.randn(1, 3, 16))
    >>> records["blocks.0.attention"][0].weights.shape
    torch.Size([9, 2])
    """
    records: dict[str, list[AttentionRecord]] = {}

    def record(layer: str, _: nn.Module, arguments: Any, options: dict[str, Any]) -> None:
        query, key, _, graph = arguments
        scoring = {name: options[name] for name in ("score", "bias", "edge_key") if name in options}
        with torch.no_grad():
            weights = attention_weights(query, key, graph, **scoring)
        records.setdefault(layer, []).append(AttentionRecord(graph, weights))

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if isinstance(module, Attend):
                hook = partial(record, name.rpartition(".")[0])
                hooks.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
        yield records
