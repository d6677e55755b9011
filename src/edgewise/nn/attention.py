"""Multi-head attention on any graph."""

from typing import Literal

import torch
from jaxtyping import Float
from torch import Tensor, nn

from edgewise.graph import Graph
from edgewise.nn import options
from edgewise.nn.attend import Attend
from edgewise.nn.cache import KeyValueCache
from edgewise.nn.positions import rotate_by_position
from edgewise.nn.projections import project
from edgewise.ops import Additive, Dot, Score

ScoreName = Literal["dot", "gat", "gatv2"]


class Attention(nn.Module):
    """outᵢ = O · [Σⱼ softmaxⱼ(score(Q xᵢ, K xⱼ)) · V xⱼ for each head] (Vaswani 2017).

    `score` is the scaled dot product, or additive: "gatv2" on queries and keys as wide as a head,
    "gat" on one number each. With `edge_width`, projections of the edge features are added to keys
    and values. `scale` replaces the dot product's 1/√width; `rotary` turns queries and keys by
    their position in the item. Pass `source` for cross-attention. No self-loops are added.

    >>> Attention(16, heads=2)(torch.randn(5, 16), Graph.complete([2, 3])).shape
    torch.Size([5, 16])
    """

    def __init__(
        self,
        width: int,
        heads: int,
        *,
        score: ScoreName = "dot",
        source_width: int | None = None,
        edge_width: int | None = None,
        dropout: float = 0.0,
        scale: float | None = None,
        rotary: bool = False,
    ) -> None:
        super().__init__()
        options.one_of(score, "score", ScoreName)
        options.heads(width, heads)
        if score != "dot" and (rotary or scale is not None):
            raise ValueError(f"rotary and scale apply to dot scores, not to {score!r}")
        self.heads, self.dropout, self.scale, self.rotary = heads, dropout, scale, rotary
        key_width = 1 if score == "gat" else width // heads
        self.query = nn.Linear(width, heads * key_width)
        self.key = nn.Linear(source_width or width, heads * key_width)
        self.value = nn.Linear(source_width or width, width)
        self.output = nn.Linear(width, width)
        self.edge_key = nn.Linear(edge_width, heads * key_width, bias=False) if edge_width else None
        self.edge_value = nn.Linear(edge_width, width, bias=False) if edge_width else None
        self.score_weight: nn.Parameter | None = None
        if score == "gat":
            self.score_weight = nn.Parameter(torch.ones(heads, 1))
        elif score == "gatv2":
            self.score_weight = nn.Parameter(nn.init.xavier_uniform_(torch.empty(heads, key_width)))
        self.attend = Attend()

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
        if source is not None and (self.rotary or cache is not None):
            raise ValueError("rotary and cache apply to self-attention; leave out source")
        source = options.nodes(x, source, graph)
        options.edge_features(edge_features, graph.num_edges, expected=self.edge_key is not None)
        query, key, value = project_heads(x, source, self.heads, self.query, self.key, self.value)
        if self.rotary:
            query, key = rotate_by_position(query, graph), rotate_by_position(key, graph)
        if cache is not None:
            key, value = cache.extend(self, key, value, graph)
        edge_key = edge_value = None
        if edge_features is not None:
            on_edges = project(edge_features, self.edge_key, self.edge_value)
            edge_key, edge_value = (split_heads(rows, self.heads) for rows in on_edges)
        score: Score = Dot(self.scale) if self.score_weight is None else Additive(self.score_weight)
        out = self.attend(
            query,
            key,
            value,
            graph,
            score=score,
            bias=bias,
            edge_key=edge_key,
            edge_value=edge_value,
            dropout=self.dropout if self.training else 0.0,
        )
        return project(out.flatten(1), self.output)[0]


def project_heads(
    x: Tensor, source: Tensor, heads: int, of_targets: nn.Module, *of_sources: nn.Module
) -> list[Tensor]:
    """The queries, then the projections of the sources, each as `[rows, heads, width]`."""
    if source is x:
        projected = project(x, of_targets, *of_sources)
    else:
        projected = *project(x, of_targets), *project(source, *of_sources)
    return [split_heads(rows, heads) for rows in projected]


def split_heads(x: Tensor, heads: int) -> Tensor:
    return x.view(x.shape[0], heads, x.shape[1] // heads)
