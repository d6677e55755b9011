"""Networks with one row of outputs for each chosen node.

Each runs on a whole graph, and also in stages for a graph that is too large: `start` on each node
alone, the `stages` of each layer on blocks, and `finish` on each node alone.
"""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from edgewise.graph import Graph
from edgewise.graph.blocks import Block
from edgewise.nn.attend import Attend
from edgewise.nn.attention import split_heads
from edgewise.nn.gat import with_loop_features
from edgewise.nn.mlp import dropped
from edgewise.ops import reduce_edges
from edgewise.tasks.networks.blocks import block, block_stages
from edgewise.tasks.networks.encoder import FeatureEncoder, SparseRows

Stages = list[list[Callable[[Tensor, Block], Tensor]]]


class Route(Protocol):
    """Stands in for a graph that is too large, and takes a network through its stages."""

    def run(self, network: Any, rows: Tensor) -> Tensor: ...


class NodeSmoother(nn.Module):
    """A linear map of the inputs, x₀, spread `hops` times: x ← (1 − restart) · A x + restart · x₀.

    This is APPNP (Gasteiger et al. 2019) with attention weights for A, and no hidden layer. It
    suits graphs with few labels, in which linked nodes are alike. Edge features bias the scores.
    """

    def __init__(
        self,
        *,
        inputs: int,
        edge_inputs: int,
        outputs: int,
        width: int,
        heads: int,
        hops: int,
        restart: float,
        dropout: float,
        input_dropout: float,
        attention_dropout: float,
    ) -> None:
        super().__init__()
        self.heads, self.hops, self.restart = heads, hops, restart
        self.sizes = {"width": width, "hops": hops, "edge_inputs": edge_inputs}
        self.attention_dropout = attention_dropout
        self.encoder = FeatureEncoder(inputs, width, input_dropout)
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(width, width)
        self.edge_bias = nn.Linear(edge_inputs, heads) if edge_inputs else None
        self.attend = Attend()
        self.dropout = dropout
        self.head = nn.Linear(width, outputs)

    def forward(
        self,
        features: Float[Tensor, "nodes features"] | SparseRows | None,
        graph: Graph | Route,
        edge_features: Float[Tensor, "edges edge_features"] | None,
        rows: Int[Tensor, " rows"],
    ) -> Float[Tensor, "rows outputs"]:
        if not isinstance(graph, Graph):
            return graph.run(self, rows)
        assert features is not None
        x = start = dropped(self.encoder(features), self)
        spread = self._spreader(start, graph, edge_features)
        for _ in range(self.hops):
            x = spread(x)
        return self.head(dropped(x[rows], self))

    def _spreader(
        self, start: Tensor, graph: Graph, edge_features: Tensor | None
    ) -> Callable[[Tensor], Tensor]:
        own = start[: graph.num_targets]
        query, key = (split_heads(x, self.heads) for x in (self.query(own), self.key(start)))
        bias = None
        if self.edge_bias is not None:
            bias = with_loop_features(self.edge_bias(edge_features), graph, 0.0)
        options = {"bias": bias, "dropout": self.attention_dropout if self.training else 0.0}

        def spread(x: Tensor) -> Tensor:
            value = split_heads(x, self.heads)
            heard = self.attend(query, key, value, graph.with_self_loops(), **options)
            return torch.lerp(heard.flatten(1).to(own.dtype), own, self.restart)

        return spread

    def start(self, features: Tensor | SparseRows, edge_means: Tensor | None) -> Tensor:
        """Between stages, a node's row is x and then x₀."""
        return dropped(self.encoder(features), self).repeat(1, 2)

    def stages(self, *, exact: bool) -> Stages:
        def hop(state: Tensor, part: Block) -> Tensor:
            x, start = state.chunk(2, dim=1)
            x = self._spreader(start, part, part.edge_features)(x)
            return torch.cat([x, start[: len(x)]], dim=1)

        return [[hop]] * self.hops

    def finish(self, state: Tensor) -> Tensor:
        return self.head(dropped(state.chunk(2, dim=1)[0], self))


class NodeStack(nn.Module):
    """Residual blocks of one `layer` along the edges, which keep a node apart from its neighbours.

    A node starts from its own inputs and the mean of its edges' features. With `rectified`, a ReLU
    follows, so that even the first block can average more than linear functions of the inputs.
    `amplified` goes to each `ConvolutionBlock`.
    """

    def __init__(
        self,
        *,
        inputs: int,
        edge_inputs: int,
        outputs: int,
        layer: str,
        width: int,
        heads: int,
        layers: int,
        hidden: int,
        dropout: float,
        input_dropout: float,
        rectified: bool = False,
        amplified: bool = False,
    ) -> None:
        super().__init__()
        self.rectified = rectified
        self.sizes = {"layer": layer, "width": width, "layers": layers, "edge_inputs": edge_inputs}
        """The options that decide what it costs to run."""
        self.encoder = FeatureEncoder(inputs, width, input_dropout)
        self.edge_encoder = nn.Linear(edge_inputs, width, bias=False) if edge_inputs else None
        self.blocks = nn.ModuleList(
            block(
                layer,
                width,
                heads,
                edge_width=edge_inputs,
                hidden=hidden,
                dropout=dropout,
                amplified=amplified,
            )
            for _ in range(layers)
        )
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, outputs)

    def forward(
        self,
        features: Float[Tensor, "nodes features"] | SparseRows | None,
        graph: Graph | Route,
        edge_features: Float[Tensor, "edges edge_features"] | None,
        rows: Int[Tensor, " rows"],
    ) -> Float[Tensor, "rows outputs"]:
        if not isinstance(graph, Graph):
            return graph.run(self, rows)
        assert features is not None
        means = None if edge_features is None else reduce_edges(edge_features, graph, reduce="mean")
        x = self.start(features, means)
        for layer in self.blocks:
            x = layer(x, graph, edge_features)
        return self.finish(x[rows])

    def start(self, features: Tensor | SparseRows, edge_means: Tensor | None) -> Tensor:
        x = self.encoder(features).float()  # under autocast too, the residuals add up in float32
        if self.edge_encoder is not None and edge_means is not None:
            x = x + self.edge_encoder(edge_means)
        return x.relu_() if self.rectified else x

    def stages(self, *, exact: bool) -> Stages:
        return [block_stages(layer, exact=exact) for layer in self.blocks]

    def finish(self, x: Tensor) -> Tensor:
        return self.head(self.norm(x))


NodeNetwork = NodeSmoother | NodeStack
