"""Several narrow networks over whole graphs, computed side by side and averaged.

A row holds the features of every branch, one branch after another. No branch reads another's, and
each has its own loss, so that their errors differ as an ensemble's do. Wide rows take fewer calls
than separate networks would, and are large enough to share among threads.
"""

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn import functional as F

from edgewise.graph import Graph
from edgewise.nn import pool
from edgewise.nn.attend import Attend
from edgewise.ops import aggregate, aggregate_rectified
from edgewise.tasks.networks.graphs import TYPICAL_SIZE


def _matrices(branches: int, inputs: int, outputs: int) -> nn.Parameter:
    bound = inputs**-0.5
    return nn.Parameter(torch.empty(branches, outputs, inputs).uniform_(-bound, bound))


def _multiply(matrices: Tensor, *parts: Tensor) -> Tensor:
    """Multiply each branch's share of the `parts`, joined, by its own matrix."""
    rows, branches = len(parts[0]), len(matrices)
    shares = [part.view(rows, branches, -1).transpose(0, 1) for part in parts]
    blocks = matrices.mT.split([share.shape[2] for share in shares], dim=1)
    out = shares[0] @ blocks[0]
    for share, block in zip(shares[1:], blocks[1:], strict=True):
        out = out.baddbmm(share, block)
    return out.transpose(0, 1).reshape(rows, -1)


def _normalised(norm: nn.Module, x: Tensor, training: bool) -> Tensor:
    return norm.train(training and len(x) > 1)(x)  # one row has no variance


class _AlongEdges(nn.Module):
    """xᵢ + relu(norm(W [xᵢ, Σⱼ m])), where m is xⱼ, or relu(xⱼ + E eᵢⱼ) with edge features."""

    def __init__(self, branches: int, width: int, edge_inputs: int) -> None:
        super().__init__()
        self.edge_encoder = nn.Linear(edge_inputs, branches * width) if edge_inputs else None
        self.weight = _matrices(branches, 2 * width, width)
        self.norm = nn.BatchNorm1d(branches * width)

    def forward(self, x: Tensor, graph: Graph, edge_features: Tensor | None = None) -> Tensor:
        if self.edge_encoder is None:
            heard = aggregate(x, graph)
        else:
            heard = aggregate_rectified(x, graph, self.edge_encoder(edge_features))
        return x + _normalised(self.norm, _multiply(self.weight, x, heard), self.training).relu_()


class _AcrossGraph(nn.Module):
    """x + attention to all nodes of the same graph, with one head for each branch."""

    def __init__(self, branches: int, width: int, head_width: int) -> None:
        super().__init__()
        self.projection = _matrices(branches, width, 3 * head_width)
        self.output = nn.Parameter(torch.zeros(branches, width, head_width))
        self.attend = Attend()

    def forward(self, x: Tensor, graph: Graph) -> Tensor:
        heads = _multiply(self.projection, x).view(len(x), len(self.projection), 3, -1).unbind(2)
        return x + _multiply(self.output, self.attend(*heads, graph.completed()).flatten(1))


class GraphBranches(nn.Module):
    """In each branch: `layers` blocks along the edges, attention over the whole graph, one more
    block, and an MLP on the sum and the maximum of the nodes. The first block reads edge features.

    While training, the result has each branch's outputs. Otherwise it is their mean.
    """

    def __init__(
        self,
        *,
        inputs: int,
        edge_inputs: int,
        outputs: int,
        branches: int,
        width: int,
        layers: int,
        head_width: int,
        hidden: int,
    ) -> None:
        super().__init__()
        self.encoder = _matrices(branches, inputs, width)
        self.blocks = nn.ModuleList(
            _AlongEdges(branches, width, 0 if layer else edge_inputs) for layer in range(layers)
        )
        self.global_blocks = nn.ModuleList([_AcrossGraph(branches, width, head_width)])
        self.last_block = _AlongEdges(branches, width, 0)
        self.norms = nn.ModuleList(nn.BatchNorm1d(branches * width) for _ in range(2))
        self.readout = _matrices(branches, 2 * width, hidden)
        self.readout_bias = nn.Parameter(torch.zeros(branches * hidden))
        self.head = nn.Linear(branches * hidden, outputs)

    def forward(
        self,
        features: Float[Tensor, "nodes features"],
        graph: Graph,
        edge_features: Float[Tensor, "edges edge_features"] | None,
    ) -> Float[Tensor, "items *branches outputs"]:
        x = F.linear(features, self.encoder.flatten(0, 1)).float()  # float32 under autocast too
        for block in self.blocks:
            x = block(x, graph, edge_features)
        for block in self.global_blocks:
            x = block(x, graph)
        x = self.last_block(x, graph)
        pooled = pool(x, graph, reduce="sum") / TYPICAL_SIZE, pool(x, graph, reduce="max")
        parts = (_normalised(*pair, self.training) for pair in zip(self.norms, pooled, strict=True))
        hidden = F.silu(_multiply(self.readout, *parts) + self.readout_bias)
        branches = len(self.readout)
        if not self.training:
            return self.head(hidden / branches)
        matrices = self.head.weight.unflatten(1, (branches, -1)).transpose(0, 1)
        return _multiply(matrices, hidden).view(len(hidden), branches, -1) + self.head.bias
