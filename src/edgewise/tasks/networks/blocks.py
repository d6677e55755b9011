"""One residual block around each of the library's layers, all called alike."""

from collections.abc import Callable
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn import functional as F

from edgewise import nn as layers
from edgewise.graph import Graph
from edgewise.graph.blocks import Block
from edgewise.nn.convolutions import project_and_sum
from edgewise.nn.mlp import dropped
from edgewise.nn.projections import project
from edgewise.ops import reduce_edges

CONVOLUTIONS = ("gat", "gatv2", "gcn", "sage", "gin", "mpnn")
TRANSFORMERS = ("transformer", "gps", "memory")

_MEMORY_SLOTS = 4


class _Mean(nn.Module):
    """GraphSAGE without the node's own term."""

    def __init__(self, in_width: int, out_width: int) -> None:
        super().__init__()
        self.neighbours = nn.Linear(in_width, out_width, bias=False)

    def forward(self, x: Tensor, graph: Graph, *, source: Tensor | None = None) -> Tensor:
        rows = x if source is None else source
        return project_and_sum(rows, graph, self.neighbours.weight, None, reduce="mean")


class ConvolutionBlock(nn.Module):
    """x + dropout(relu(norm(layer(x) + W x))), which trains in deep stacks (Luo et al. 2024).

    A prediction does not depend on the rest of its batch, since the batch norm then uses the
    statistics that it saved in training.

    With `amplified`, the norm takes layer(x) alone. A mean over many neighbours varies little, and
    beside W x what lies two hops away may go unnoticed for thousands of steps.
    """

    def __init__(
        self,
        layer: str,
        width: int,
        heads: int,
        edge_width: int,
        dropout: float,
        amplified: bool = False,
    ) -> None:
        super().__init__()
        self.name, self.amplified, edges = layer, amplified, edge_width or None
        self.layer: nn.Module
        self.edge_encoder = None
        if layer in ("gat", "gatv2"):
            kind = layers.GAT if layer == "gat" else layers.GATv2
            self.layer = kind(width, width // heads, heads, edge_width=edges, self_loops=False)
        elif layer == "gcn":
            self.layer = layers.GCN(width, width)
            self.edge_encoder = nn.Linear(edges, 1) if edges else None
        elif layer == "gin":
            self.layer = (layers.GINE if edges else layers.GIN)(layers.MLP(width, width, width))
            self.edge_encoder = nn.Linear(edges, width) if edges else None
        elif layer == "mpnn":
            self.layer = layers.MPNN(width, edge_width=edges)
        else:
            self.layer = {"sage": _Mean if amplified else layers.GraphSAGE}[layer](width, width)
        self.own = nn.Linear(width, width, bias=False)
        self.norm = nn.BatchNorm1d(width)
        self.dropout = dropout

    def forward(
        self,
        x: Float[Tensor, "targets width"],
        graph: Graph,
        edge_features: Float[Tensor, "edges edge_width"] | None = None,
        **sources: Tensor,
    ) -> Float[Tensor, "targets width"]:
        """`sources` go to the layer: `source`, and for GCN `degrees`."""
        if edge_features is None or self.name == "sage":
            heard = self.layer(x, graph, **sources)
        else:
            heard = self.layer(x, graph, self.encode_edges(edge_features, x.dtype), **sources)
        self.norm.train(self.training and len(x) > 1)  # one node has no variance
        (own,) = project(x, self.own)
        mixed = self.norm(heard) + own if self.amplified else self.norm(heard + own)
        return x + dropped(mixed.relu_(), self)

    def encode_edges(self, features: Tensor, dtype: torch.dtype) -> Tensor:
        if self.edge_encoder is not None:
            features = self.edge_encoder(features).to(dtype)
        return F.softplus(features[:, 0]) if self.name == "gcn" else features


def block_stages(module: nn.Module, *, exact: bool) -> list[Callable[[Tensor, Block], Tensor]]:
    """The passes over blocks that make up a local `module`: just one, unless it has to be exact.

    A GCN that learns its edges' weights needs each source's sum of them. An exact result takes a
    pass of its own for that. Otherwise it is estimated from the mean weight in the block.
    """

    def plain(x: Tensor, part: Block, **degrees: Tensor) -> Tensor:
        return module(x[: part.num_targets], part, part.edge_features, source=x, **degrees)

    if not (isinstance(module, ConvolutionBlock) and module.name == "gcn" and module.edge_encoder):
        return [plain]

    def weights(x: Tensor, part: Any) -> Tensor:
        return module.encode_edges(part.edge_features, x.dtype)

    def add_degrees(x: Tensor, part: Block) -> Tensor:
        degrees = layers.GCN.degrees(part, weights(x, part))
        return torch.column_stack([x[: part.num_targets], degrees])

    def estimated(x: Tensor, part: Block) -> Tensor:
        weight, count = weights(x, part), part.num_targets
        whole = part.neighbour_counts().to(x.dtype)
        taken = reduce_edges((part.edge_index[0] != part.edge_index[1]).to(x.dtype), part)
        missing = (whole[:count] - taken) * reduce_edges(weight, part, reduce="mean")
        others = 1 + whole[count:] * weight.sum() / max(len(weight), 1)
        own = layers.GCN.degrees(part, weight) + missing
        return plain(x, part, degrees=torch.cat([own, others]))

    if exact:
        return [add_degrees, lambda x, part: plain(x[:, :-1], part, degrees=x[:, -1].detach())]
    return [estimated]


def block(
    layer: str,
    width: int,
    heads: int,
    *,
    edge_width: int,
    hidden: int,
    dropout: float,
    amplified: bool = False,
) -> nn.Module:
    """A module called as `block(x, graph, edge_features)`. `edge_width` is 0 for no features."""
    edges = edge_width or None
    if layer == "transformer":
        return layers.TransformerBlock(
            width, heads, edge_width=edges, hidden=hidden, dropout=dropout
        )
    if layer in ("gps", "memory"):
        near = layers.Attention(width, heads, edge_width=edges)
        far = (
            layers.Attention(width, heads)
            if layer == "gps"
            else layers.GraphMemory(width, _MEMORY_SLOTS, heads)
        )
        return layers.GPS(width, near, far, hidden=hidden, dropout=dropout)
    return ConvolutionBlock(layer, width, heads, edge_width, dropout, amplified)
