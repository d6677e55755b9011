"""The network that forecasts every node of a graph from a window of readings."""

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn import functional as F

from edgewise.graph import Graph
from edgewise.nn import MLP, RelationalMemory
from edgewise.tasks.networks.blocks import block

_CHANNELS = 3  # of each step: the reading, its distance from the last one, and whether it is a gap


class Forecaster(nn.Module):
    """A relational memory reads each node's window, then the nodes attend along the edges.

    The memory takes `stride` readings a step, and `slots=0` leaves it out. An MLP of the whole
    window and a learned vector for each node join it. The result is a change from the last reading.
    """

    def __init__(
        self,
        *,
        nodes: int,
        edge_inputs: int,
        window: int,
        horizon: int,
        stride: int,
        slots: int,
        width: int,
        heads: int,
        layers: int,
        hidden: int,
        dropout: float,
    ) -> None:
        super().__init__()
        self.stride = stride
        self.identity = nn.Parameter(0.1 * torch.randn(nodes, width))
        self.encoder = MLP(window * _CHANNELS, hidden, width)
        self.memory = RelationalMemory(stride * _CHANNELS, slots, width // 2) if slots else None
        self.recall = nn.Linear(slots * (width // 2), width) if slots else None
        self.blocks = nn.ModuleList(
            block("transformer", width, heads, edge_width=0, hidden=hidden, dropout=dropout)
            for _ in range(layers)
        )
        self.edge_bias = nn.Linear(edge_inputs, heads, bias=False) if edge_inputs else None
        self.head = nn.Linear(width, horizon)
        self.linear = nn.Linear(window, horizon, bias=False)
        for weight in (*self.head.parameters(), self.linear.weight):
            nn.init.zeros_(weight)  # so that training starts from repeating the last reading

    def forward(
        self,
        readings: Float[Tensor, "items nodes window"],
        graph: Graph,
        edge_features: Float[Tensor, "edges edge_features"] | None,
        gaps: Float[Tensor, "items nodes window"],
    ) -> Float[Tensor, "items nodes horizon"]:
        """`graph` has a copy of the nodes for each item; `edge_features` are one copy's."""
        items, nodes, _ = readings.shape
        steps = self.steps(readings, gaps)
        x = self.encoder(steps.flatten(1)).view(items, nodes, -1) + self.identity
        x = x.flatten(0, 1)
        if self.memory is not None and self.recall is not None:
            x = x + self.recall(self.memory(self.strides(steps))[1].flatten(1))
        bias = None if self.edge_bias is None else self.edge_bias(edge_features).repeat(items, 1)
        for layer in self.blocks:
            x = layer(x, graph, bias=bias)
        return readings[..., -1:] + self.linear(readings) + self.head(x).view(items, nodes, -1)

    def steps(self, readings: Tensor, gaps: Tensor) -> Float[Tensor, "rows window channels"]:
        return torch.stack([readings, readings - readings[..., -1:], gaps], dim=-1).flatten(0, 1)

    def strides(self, steps: Tensor) -> Float[Tensor, "rows time features"]:
        """The memory's input. Zeros fill up the earliest stride."""
        padded = F.pad(steps, (0, 0, -steps.shape[1] % self.stride, 0))
        return padded.view(len(steps), -1, self.stride * _CHANNELS)
