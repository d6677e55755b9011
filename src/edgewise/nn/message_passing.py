"""Message passing with the user's own message, reduction and update."""

from collections.abc import Callable

import torch
from jaxtyping import Float
from torch import Tensor, nn

from edgewise.graph import Graph
from edgewise.graph.blocks import as_whole_sum
from edgewise.nn import options
from edgewise.nn.mlp import MLP
from edgewise.ops import Reduction, reduce_edges


class MessagePassing(nn.Module):
    """outᵢ = φ(xᵢ, ⊕ⱼ ψ(xᵢ, xⱼ)) over the sources j of i (Joshi 2025).

    `message` is ψ. It gets one row per edge for the targets, the sources and, if there are any, the
    edge features. `reduce` is ⊕: a name, or a function of the messages and the graph. `update` is
    φ. Those that are modules are trained with the layer.

    >>> layer = MessagePassing(lambda target, source: source - target, torch.add, reduce="mean")
    >>> layer(torch.tensor([[1.0], [3.0]]), Graph.complete(2)).flatten()
    tensor([2., 2.])
    """

    def __init__(
        self,
        message: Callable[..., Tensor],
        update: Callable[[Tensor, Tensor], Tensor],
        *,
        reduce: Reduction | Callable[[Tensor, Graph], Tensor] = "sum",
    ) -> None:
        super().__init__()
        if not callable(reduce):
            options.one_of(reduce, "reduce", Reduction)
        self.message, self.update, self.reduce = message, update, reduce

    def forward(
        self,
        x: Float[Tensor, "targets width"],
        graph: Graph,
        edge_features: Float[Tensor, "edges edge_width"] | None = None,
        *,
        source: Float[Tensor, "sources source_width"] | None = None,
    ) -> Float[Tensor, "targets ..."]:
        source = options.nodes(x, source, graph)
        options.edge_features(edge_features, graph.num_edges, expected=edge_features is not None)
        sources, targets = graph.edge_index
        ends = x.index_select(0, targets), source.index_select(0, sources)
        messages = (
            self.message(*ends) if edge_features is None else self.message(*ends, edge_features)
        )
        if callable(self.reduce):
            return self.update(x, self.reduce(messages, graph))
        reduced = reduce_edges(messages, graph, reduce=self.reduce)
        return self.update(x, as_whole_sum(reduced, graph) if self.reduce == "sum" else reduced)


class MPNN(MessagePassing):
    """Message passing in which ψ(xᵢ, xⱼ, eᵢⱼ) and φ(xᵢ, mᵢ) are MLPs (Gilmer 2017).

    The paper's best ψ is a matrix per edge and its φ a GRU; `MessagePassing` takes those.
    """

    def __init__(
        self, width: int, *, edge_width: int | None = None, reduce: Reduction = "sum"
    ) -> None:
        super().__init__(
            _Joined(2 * width + (edge_width or 0), width, width),
            _Joined(2 * width, width, width),
            reduce=reduce,
        )


class _Joined(nn.Module):
    """An MLP of several inputs side by side."""

    def __init__(self, in_width: int, hidden: int, out_width: int) -> None:
        super().__init__()
        self.mlp = MLP(in_width, hidden, out_width)

    def forward(self, *parts: Tensor) -> Tensor:
        joined, expected = torch.cat(parts, dim=-1), self.mlp.expand.in_features
        if joined.shape[-1] != expected:
            raise ValueError(
                f"the rows and edge features are {[part.shape[-1] for part in parts]} wide, "
                f"but the layer was built for {expected} in all; check width and edge_width"
            )
        return self.mlp(joined)
