"""The GPS block: message passing and global attention side by side."""

from jaxtyping import Float
from torch import Tensor, nn

from edgewise.graph import Graph
from edgewise.nn import options
from edgewise.nn.graph_memory import MemoryState
from edgewise.nn.mlp import MLP, Activation, dropped


class GPS(nn.Module):
    """h = N(x + local(x)) + N(x + global(x)), out = N(h + MLP(h)) (Rampášek 2022).

    `local` runs on the graph's edges, and gets the edge features if there are any. `global_` runs
    on the complete graph within each item, and gets `bias` and `memory` if they are given. The
    norms N are layer norms where the paper has batch norms, so that no item's result depends on
    the rest of its batch.

    >>> import torch
    >>> from edgewise.nn import GCN, Attention
    >>> block = GPS(16, GCN(16, 16), Attention(16, heads=2))
    >>> block(torch.randn(3, 16), Graph.from_edges(torch.tensor([[0], [1]]), 3, sizes=[2, 1])).shape
    torch.Size([3, 16])
    """

    def __init__(
        self,
        width: int,
        local: nn.Module,
        global_: nn.Module,
        *,
        activation: Activation = "relu",
        hidden: int | None = None,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.local, self.global_, self.dropout = local, global_, dropout
        self.mlp = MLP(width, hidden or 2 * width, width, activation=activation, dropout=dropout)
        self.local_norm, self.global_norm, self.mlp_norm = (nn.LayerNorm(width) for _ in range(3))

    def forward(
        self,
        x: Float[Tensor, "nodes width"],
        graph: Graph,
        edge_features: Float[Tensor, "edges edge_width"] | None = None,
        *,
        bias: Float[Tensor, "pairs #heads"] | None = None,
        memory: MemoryState | None = None,
    ) -> Float[Tensor, "nodes width"]:
        options.nodes(x, None, graph)
        near = (
            self.local(x, graph) if edge_features is None else self.local(x, graph, edge_features)
        )
        extras = {"bias": bias, "memory": memory}
        given = {name: extra for name, extra in extras.items() if extra is not None}
        far = self.global_(x, graph.completed(), **given)
        h = self.local_norm(x + dropped(near, self)) + self.global_norm(x + dropped(far, self))
        return self.mlp_norm(h + dropped(self.mlp(h), self))
