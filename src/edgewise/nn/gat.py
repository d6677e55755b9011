"""Graph attention layers as their papers define them: additive scores on the values themselves."""

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from edgewise.graph import Graph, edges_between_nodes
from edgewise.graph.blocks import edges_stood_for
from edgewise.nn import options
from edgewise.nn.attend import Attend
from edgewise.nn.attention import project_heads, split_heads
from edgewise.nn.projections import only_weights_matter, project
from edgewise.ops import Additive, Reduction, reduce_edges
from edgewise.ops.linear import gains, has_many_rows, linear, linear_maps


class GAT(nn.Module):
    """outᵢ = b + Σⱼ softmaxⱼ(leaky_relu(a · Wxᵢ + a′ · Wxⱼ)) Wxⱼ in each head (Veličković 2018).

    The heads are joined, so the result is `heads · head_width` wide. Every node has one self-loop
    unless `self_loops` is off. With `edge_width`, edge features add to the score, and a loop's are
    the mean of its node's other edges. `dropout` applies to the attention weights, and
    `value_dropout`, as in the authors' code, to the Wxⱼ that are summed.

    With `source`, the loop of target i comes from source i, as in a `Block`.
    """

    def __init__(
        self,
        in_width: int,
        head_width: int,
        heads: int = 1,
        *,
        edge_width: int | None = None,
        dropout: float = 0.0,
        value_dropout: float = 0.0,
        self_loops: bool = True,
    ) -> None:
        super().__init__()
        self.heads, self.dropout, self.self_loops = heads, dropout, self_loops
        self.value_dropout = nn.Dropout(value_dropout)
        self.value = _glorot(in_width, heads * head_width)
        self.query_vectors = nn.Parameter(nn.init.xavier_uniform_(torch.empty(heads, head_width)))
        self.key_vectors = nn.Parameter(nn.init.xavier_uniform_(torch.empty(heads, head_width)))
        self.edge_key = _glorot(edge_width, heads) if edge_width else None
        self.bias = nn.Parameter(torch.zeros(heads * head_width))
        self.attend = Attend()

    def forward(
        self,
        x: Float[Tensor, "targets in_width"],
        graph: Graph,
        edge_features: Float[Tensor, "edges edge_width"] | None = None,
        *,
        source: Float[Tensor, "sources in_width"] | None = None,
    ) -> Float[Tensor, "targets out_width"]:
        source = options.nodes(x, source, graph)
        if source is x:
            value, query, key = with_head_products(
                x, self.value, self.query_vectors, self.key_vectors
            )
        else:
            (query,) = head_products(x, self.value, self.query_vectors)
            value, key = with_head_products(source, self.value, self.key_vectors)
        score = Additive(query.new_ones(self.heads, 1))
        value = split_heads(self.value_dropout(value), self.heads)
        return _attend(self, query, key, value, graph, score, edge_features)


class GATv2(nn.Module):
    """outᵢ = b + Σⱼ softmaxⱼ(a · leaky_relu(W′xᵢ + Wxⱼ)) Wxⱼ in each head (Brody 2022).

    The options are those of `GAT`, less `value_dropout`.
    """

    def __init__(
        self,
        in_width: int,
        head_width: int,
        heads: int = 1,
        *,
        edge_width: int | None = None,
        dropout: float = 0.0,
        self_loops: bool = True,
    ) -> None:
        super().__init__()
        self.heads, self.dropout, self.self_loops = heads, dropout, self_loops
        self.query, self.value = (_glorot(in_width, heads * head_width) for _ in range(2))
        self.score_weight = nn.Parameter(nn.init.xavier_uniform_(torch.empty(heads, head_width)))
        self.edge_key = _glorot(edge_width, heads * head_width) if edge_width else None
        self.bias = nn.Parameter(torch.zeros(heads * head_width))
        self.attend = Attend()

    def forward(
        self,
        x: Float[Tensor, "targets in_width"],
        graph: Graph,
        edge_features: Float[Tensor, "edges edge_width"] | None = None,
        *,
        source: Float[Tensor, "sources in_width"] | None = None,
    ) -> Float[Tensor, "targets out_width"]:
        source = options.nodes(x, source, graph)
        query, value = project_heads(x, source, self.heads, self.query, self.value)
        score = Additive(self.score_weight)
        return _attend(self, query, value, value, graph, score, edge_features)


def _glorot(in_width: int, out_width: int) -> nn.Linear:
    layer = nn.Linear(in_width, out_width, bias=False)
    nn.init.xavier_uniform_(layer.weight)
    return layer


def _attend(
    layer: GAT | GATv2,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    graph: Graph,
    score: Additive,
    features: Tensor | None,
) -> Tensor:
    options.edge_features(features, graph.num_edges, expected=layer.edge_key is not None)
    bias = edge_key = None
    if layer.self_loops:
        features = None if features is None else with_loop_features(features, graph, "mean")
        graph, bias = graph.with_self_loops(), loop_bias(graph, query.dtype)
    if features is not None:
        edge_key = split_heads(project(features, layer.edge_key)[0], layer.heads)
    dropout = layer.dropout if layer.training else 0.0
    out = layer.attend(
        query, key, value, graph, score=score, bias=bias, edge_key=edge_key, dropout=dropout
    )
    return out.flatten(1) + layer.bias


def loop_bias(graph: Graph, dtype: torch.dtype) -> Tensor | None:
    """Scores for `graph.with_self_loops()` that keep a loop from outweighing sampled edges."""
    factor = edges_stood_for(graph, loops=False)
    if factor is None:
        return None
    between = graph.without_self_loops().num_edges
    return nn.functional.pad(-factor.log(), (between, 0)).to(dtype)[:, None]


def with_head_products(x: Tensor, layer: Any, *vectors: Tensor) -> tuple[Tensor, ...]:
    """`layer(x)`, and its heads' dot products with each `[heads, width]` of `vectors`.

    The products are `[rows, heads, 1]` each. They are one more linear map of `x` or of `layer(x)`.
    """
    matrix = _block_diagonal(vectors)
    widens = has_many_rows(x) and x.shape[1] <= matrix.shape[1] and _is_matrix(x, layer)
    if widens and gains(x, [layer.weight, matrix]):
        rows, products = linear_maps(x, (layer.weight, None), (matrix @ layer.weight, None))
    else:
        (rows,) = project(x, layer)
        products = linear(rows, matrix)
    return rows, *_by_vector(products, vectors)


def head_products(x: Tensor, layer: Any, *vectors: Tensor) -> tuple[Tensor, ...]:
    """The same products, where `layer(x)` itself is not needed and so need not be computed."""
    if not _is_matrix(x, layer):
        return with_head_products(x, layer, *vectors)[1:]
    return _by_vector(linear(x, _block_diagonal(vectors) @ layer.weight), vectors)


def _is_matrix(x: Tensor, layer: Any) -> bool:
    return only_weights_matter(x, layer) and layer.bias is None


def _block_diagonal(vectors: tuple[Tensor, ...]) -> Tensor:
    return torch.stack(vectors).mT.diag_embed(dim1=1, dim2=2).view(-1, vectors[0].numel())


def _by_vector(products: Tensor, vectors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return products.view(products.shape[0], len(vectors), vectors[0].shape[0], 1).unbind(1)


def with_loop_features(features: Tensor, graph: Graph, fill: Reduction | float | Tensor) -> Tensor:
    """Features for the edges of `graph.with_self_loops()`: `fill`, or a reduction, on the loops."""
    kept, loops = edges_between_nodes(graph), min(graph.num_sources, graph.num_targets)
    if kept is not None:
        features = features.index_select(0, kept)
    if isinstance(fill, str):
        on_loops = reduce_edges(features, graph.without_self_loops(), reduce=fill)[:loops]
    else:
        on_loops = torch.as_tensor(fill, dtype=features.dtype, device=features.device).expand(
            loops, *features.shape[1:]
        )
    return torch.cat([features, on_loops])
