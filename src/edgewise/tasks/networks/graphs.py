"""The network with one row of outputs for each graph of a batch."""

import torch
from jaxtyping import Float
from torch import Tensor, nn

from edgewise.graph import Graph
from edgewise.nn import pool
from edgewise.tasks.networks.blocks import block

# Sums over nodes are divided by a typical molecule's size, to start out as large as means.
TYPICAL_SIZE = 25


class GraphStack(nn.Module):
    """Residual blocks, then one prediction for each graph from the mean and sum of its nodes.

    `layers` blocks of one `layer` run along the edges. Then `global_layers` Transformer blocks
    attend to all nodes of the same graph.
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
        global_layers: int,
        hidden: int,
        dropout: float,
    ) -> None:
        super().__init__()
        self.encoder = nn.Linear(inputs, width)
        self.blocks = nn.ModuleList(
            block(layer, width, heads, edge_width=edge_inputs, hidden=hidden, dropout=dropout)
            for _ in range(layers)
        )
        self.global_blocks = nn.ModuleList(
            block("transformer", width, heads, edge_width=0, hidden=hidden, dropout=dropout)
            for _ in range(global_layers)
        )
        self.norm = nn.LayerNorm(width)
        self.readout = nn.Sequential(nn.Linear(2 * width, hidden), nn.GELU())
        self.head = nn.Linear(hidden, outputs)

    def forward(
        self,
        features: Float[Tensor, "nodes features"],
        graph: Graph,
        edge_features: Float[Tensor, "edges edge_features"] | None,
    ) -> Float[Tensor, "items outputs"]:
        x = self.encoder(features).float()  # under autocast too, the residuals add up in float32
        for layer in self.blocks:
            x = layer(x, graph, edge_features)
        for layer in self.global_blocks:
            x = layer(x, graph.completed())
        x = self.norm(x)
        mean, total = pool(x, graph, reduce="mean"), pool(x, graph, reduce="sum")
        return self.head(self.readout(torch.cat([mean, total / TYPICAL_SIZE], dim=1)))
