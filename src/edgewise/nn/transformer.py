"""The Transformer block on any graph, and a stack of them that also takes padded sequences."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Literal

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from edgewise.graph import Graph, Packing, checks
from edgewise.graph.modes import lasting
from edgewise.graph.packing import Band
from edgewise.graph.structure import banded
from edgewise.nn import options
from edgewise.nn.attention import Attention
from edgewise.nn.cache import KeyValueCache
from edgewise.nn.mlp import MLP, Activation, dropped
from edgewise.torch_compat import is_traced

Norm = Literal["pre", "post", "joshi"]


class TransformerBlock(nn.Module):
    """Attention A along the graph's edges, then an MLP on each node. With N a layer norm:

        "pre"    h = x + A(N(x)),  out = h + MLP(N(h))     (Xiong 2020)
        "post"   h = N(x + A(x)),  out = N(h + MLP(h))     (Vaswani 2017)
        "joshi"  out = MLP(N(x + A(x)))                    (Joshi 2025, who also takes scale=1)

    `hidden` defaults to four times the width. Other options go to `Attention`.

    >>> TransformerBlock(16, heads=2)(torch.randn(5, 16), Graph.complete(5, causal=True)).shape
    torch.Size([5, 16])
    """

    def __init__(
        self,
        width: int,
        heads: int,
        *,
        norm: Norm = "pre",
        activation: Activation = "gelu",
        hidden: int | None = None,
        dropout: float = 0.0,
        attention_dropout: float = 0.0,
        **attention: Any,
    ) -> None:
        super().__init__()
        options.one_of(norm, "norm", Norm)
        self.norm, self.dropout = norm, dropout
        self.attention = Attention(width, heads, dropout=attention_dropout, **attention)
        self.attention_norm = nn.LayerNorm(width)
        self.mlp = MLP(width, hidden or 4 * width, width, activation=activation)
        self.mlp_norm = nn.Identity() if norm == "joshi" else nn.LayerNorm(width)

    def forward(
        self,
        x: Float[Tensor, "targets width"],
        graph: Graph,
        edge_features: Float[Tensor, "edges edge_width"] | None = None,
        *,
        source: Float[Tensor, "sources source_width"] | None = None,
        bias: Float[Tensor, "edges #heads"] | None = None,
        cache: KeyValueCache | None = None,
    ) -> Float[Tensor, "targets width"]:
        """With "pre", a `source` as wide as `x` passes through the same norm."""
        h = x
        if self.norm == "pre":
            h = self.attention_norm(x)
            if source is not None and source.shape[-1] == x.shape[-1]:
                source = self.attention_norm(source)
        h = self.attention(h, graph, edge_features, source=source, bias=bias, cache=cache)
        h = x + dropped(h, self)
        if self.norm == "pre":
            return h + dropped(self.mlp(self.mlp_norm(h)), self)
        h = self.attention_norm(h)
        return (
            self.mlp(h) if self.norm == "joshi" else self.mlp_norm(h + dropped(self.mlp(h), self))
        )


class Transformer(nn.Module):
    """`layers` of `TransformerBlock`, which takes the other options; pre-norm ones end in a norm.

    Call it on packed rows with a graph, or on padded `[batch, time, width]` with any `lengths`.
    For padded input it builds the graph from `causal` and `window`. Padding costs nothing, is never
    read, and comes back as zeros.

    >>> Transformer(16, heads=2, layers=3, causal=True)(torch.randn(2, 5, 16), lengths=[5, 3]).shape
    torch.Size([2, 5, 16])
    """

    def __init__(
        self,
        width: int,
        heads: int,
        layers: int,
        *,
        causal: bool = False,
        window: int | None = None,
        norm: Norm = "pre",
        **block: Any,
    ) -> None:
        super().__init__()
        self.causal = causal
        self.window = None if window is None else checks.whole_number(window, "window", least=1)
        self.blocks = nn.ModuleList(
            TransformerBlock(width, heads, norm=norm, **block) for _ in range(layers)
        )
        self.final_norm = nn.LayerNorm(width) if norm == "pre" else nn.Identity()

    def forward(
        self,
        x: Float[Tensor, "*rows width"],
        graph: Graph | None = None,
        edge_features: Float[Tensor, "edges edge_width"] | None = None,
        *,
        lengths: Int[Tensor, " batch"] | Sequence[int] | None = None,
        bias: Float[Tensor, "edges #heads"] | None = None,
        cache: KeyValueCache | None = None,
    ) -> Float[Tensor, "*rows width"]:
        if graph is not None:
            if lengths is not None or self.causal or self.window is not None:
                raise ValueError(
                    "lengths, causal and window describe padded input; with packed rows, "
                    "build them into the graph with Graph.complete"
                )
            return self._packed(x, graph, edge_features, bias, cache)
        if x.dim() != 3:
            raise ValueError(
                f"without a graph, x must be [batch, time, width], got {list(x.shape)}"
            )
        graph = self._sequence_graph(x, lengths, cache)
        rows = x.flatten(0, 1)
        if graph.num_targets == rows.shape[0]:
            return self._packed(rows, graph, edge_features, bias, cache).view(x.shape)
        real = torch.arange(x.shape[1], device=x.device) < graph.sizes[:, None]
        index = real.flatten().nonzero()[:, 0]
        out = self._packed(rows.index_select(0, index), graph, edge_features, bias, cache)
        return out.new_zeros(rows.shape).index_copy(0, index, out).view(x.shape)

    def _packed(
        self,
        x: Tensor,
        graph: Graph,
        edge_features: Tensor | None,
        bias: Tensor | None,
        cache: KeyValueCache | None,
    ) -> Tensor:
        for block in self.blocks:
            x = block(x, graph, edge_features, bias=bias, cache=cache)
        return self.final_norm(x)

    def _sequence_graph(self, x: Tensor, lengths: Any, cache: KeyValueCache | None) -> Graph:
        batch, time, _ = x.shape
        if lengths is None and cache is None:
            checks.within_limit(batch * time, "nodes")
            build = _uniform_graph if is_traced() else _kept_uniform_graph
            return build(batch, time, Band.of(self.causal, self.window), x.device)
        sizes = [time] * batch if lengths is None else checks.size_list(lengths, "lengths")
        if len(sizes) != batch or max(sizes, default=0) > time:
            raise ValueError(f"lengths must be {batch} numbers of at most {time}, got {sizes}")
        past = cache.sizes if cache is not None and cache.sizes else [0] * batch
        if len(past) != batch:
            raise ValueError(f"the cache holds {len(past)} sequences, but x has {batch}")
        totals = [held + new for held, new in zip(past, sizes, strict=True)]
        graph = Graph.complete(sizes, source_sizes=totals, causal=self.causal, window=self.window)
        return graph.to(x.device)


def _uniform_graph(batch: int, time: int, band: Band, device: torch.device) -> Graph:
    return banded(Packing.uniform(batch, time, time, device), band)


@lru_cache(maxsize=4)
def _kept_uniform_graph(batch: int, time: int, band: Band, device: torch.device) -> Graph:
    with lasting():
        return _uniform_graph(batch, time, band, device)
