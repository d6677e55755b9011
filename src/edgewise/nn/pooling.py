"""One row for each item of a packed batch. An empty item gets zeros."""

import torch
from jaxtyping import Float
from torch import Tensor, nn

from edgewise.graph import Graph
from edgewise.nn import options
from edgewise.nn.attend import Attend
from edgewise.nn.attention import split_heads
from edgewise.nn.projections import project
from edgewise.ops import Reduction, aggregate


def pool(
    x: Float[Tensor, "nodes width"], graph: Graph, reduce: Reduction = "mean"
) -> Float[Tensor, "items width"]:
    """The sum, mean, maximum or minimum of each item's rows.

    >>> pool(torch.tensor([[1.0], [3.0], [7.0]]), Graph.complete([2, 1]))
    tensor([[2.],
            [7.]])
    """
    options.nodes(x, None, graph)
    return aggregate(x, graph.to_slots(), reduce=reduce)


class AttentionPool(nn.Module):
    """out = Σⱼ softmaxⱼ(q · K xⱼ) V xⱼ over an item's rows, with a trained q for each head."""

    def __init__(self, width: int, heads: int = 1) -> None:
        super().__init__()
        options.heads(width, heads)
        self.query = nn.Parameter(0.02 * torch.randn(heads, width // heads))
        self.key = nn.Linear(width, width, bias=False)
        self.value = nn.Linear(width, width)
        self.attend = Attend()

    def forward(
        self, x: Float[Tensor, "nodes width"], graph: Graph
    ) -> Float[Tensor, "items width"]:
        options.nodes(x, None, graph)
        readout, heads = graph.to_slots(), self.query.shape[0]
        query = self.query.expand(readout.num_targets, -1, -1)
        key, value = (split_heads(rows, heads) for rows in project(x, self.key, self.value))
        return self.attend(query, key, value, readout).flatten(1)
