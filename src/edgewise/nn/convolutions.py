"""The classic special cases of message passing: GCN, GraphSAGE, GIN and GINE."""

import torch
from jaxtyping import Float
from torch import Tensor, nn

from edgewise.graph import Graph, edges_between_nodes, remember
from edgewise.graph.blocks import Block, as_whole_sum
from edgewise.nn import options
from edgewise.nn.projections import only_weights_matter, pass_through, project
from edgewise.ops import Reduction, aggregate, aggregate_rectified, reduce_edges
from edgewise.ops.linear import linear


class GCN(nn.Module):
    """outᵢ = b + Σⱼ aᵢⱼ / √(dᵢ dⱼ) · W xⱼ, with dᵢ = Σⱼ aᵢⱼ (Kipf and Welling 2017).

    The weights a are `edge_weight`, or ones. Every node has one self-loop: of weight 1 unless the
    graph gives it one.

    With `source`, target i is source i, and d is the sources' `degrees` in the whole graph. A
    `Block` knows them unless there are weights; `GCN.degrees` computes them. The edges of a target
    are scaled to add up to its d, which makes up for those that a sample left out.
    """

    def __init__(self, in_width: int, out_width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(nn.init.xavier_uniform_(torch.empty(out_width, in_width)))
        self.bias = nn.Parameter(torch.zeros(out_width))

    def forward(
        self,
        x: Float[Tensor, "targets in_width"],
        graph: Graph,
        edge_weight: Float[Tensor, " edges"] | None = None,
        *,
        source: Float[Tensor, "sources in_width"] | None = None,
        degrees: Float[Tensor, " sources"] | None = None,
    ) -> Float[Tensor, "targets out_width"]:
        source = options.nodes(x, source, graph)
        if degrees is None and not isinstance(graph, Block):
            graph, weight = normalised(graph, edge_weight, self.weight.dtype)
        else:
            graph, weight = _normalised_part(graph, edge_weight, degrees, self.weight.dtype)
        return project_and_sum(source, graph, self.weight, self.bias, edge_weight=weight)

    @staticmethod
    def degrees(
        graph: Graph, edge_weight: Float[Tensor, " edges"] | None = None
    ) -> Float[Tensor, " targets"]:
        """Each target's d."""
        dtype = torch.float32 if edge_weight is None else edge_weight.dtype
        return reduce_edges(_with_loops(graph, edge_weight, dtype), graph.with_self_loops())


def normalised(
    graph: Graph, weight: Tensor | None, dtype: torch.dtype, *, loop_weight: float | None = 1.0
) -> tuple[Graph, Tensor]:
    """GCN's graph and edge weights. With `loop_weight` None, no loops are added."""
    if graph.num_sources != graph.num_targets:
        raise ValueError(
            f"GCN needs the same nodes as sources and targets, or their degrees; got {graph}"
        )
    used = graph if loop_weight is None else graph.with_self_loops()

    def build() -> Tensor:
        weights = _with_loops(graph, weight, dtype, loop_weight)
        return _by_degrees(used, weights, reduce_edges(weights, used))

    return used, remember(used, f"normalised {dtype}", build) if weight is None else build()


def _normalised_part(
    graph: Graph, weight: Tensor | None, degrees: Tensor | None, dtype: torch.dtype
) -> tuple[Graph, Tensor]:
    """The same for part of a larger graph, in which the sources have `degrees`."""
    if degrees is None:
        assert isinstance(graph, Block)
        if weight is not None:
            raise ValueError(
                "GCN with edge_weight needs its sources' degrees in the whole graph; "
                "pass degrees=GCN.degrees(graph, edge_weight)[block.nodes]"
            )
        degrees = graph.neighbour_counts() + 1
    if degrees.shape != (graph.num_sources,) or graph.num_sources < graph.num_targets:
        raise ValueError(
            f"degrees must be [sources], with the targets first, got {list(degrees.shape)} "
            f"for {graph}"
        )
    used, weight = graph.with_self_loops(), _with_loops(graph, weight, dtype)
    degrees = degrees.to(weight.dtype)
    if isinstance(graph, Block) and graph.sampled:
        others, targets = graph.without_self_loops(), graph.num_targets
        between, loops = weight.split([others.num_edges, targets])
        taken = reduce_edges(between, others)
        factor = (degrees[:targets] - loops) / taken.masked_fill(taken == 0, 1)
        weight = torch.cat([between * factor.index_select(0, others.edge_index[1]), loops])
    return used, _by_degrees(used, weight, degrees)


def _with_loops(
    graph: Graph, weight: Tensor | None, dtype: torch.dtype, loop_weight: float | None = 1.0
) -> Tensor:
    """The weights of the edges of `graph.with_self_loops()`, or with no `loop_weight` its own."""
    dtype = torch.promote_types(dtype, torch.float32)  # half types cannot count a hub's edges
    if weight is None:
        used = graph if loop_weight is None else graph.with_self_loops()
        return torch.ones(used.num_edges, dtype=dtype, device=graph.device)
    options.edge_weight(weight, graph.num_edges)
    weight = weight.to(dtype)
    if loop_weight is not None:
        loops = weight.new_full((graph.num_targets,), loop_weight)
        kept = edges_between_nodes(graph)
        if kept is not None:
            last = remember(graph, "last loops", lambda: _last_loops(graph))
            weight, loops = weight[kept], torch.where(last >= 0, weight[last], loops)
        weight = torch.cat([weight, loops])
    return weight


def _last_loops(graph: Graph) -> Tensor:
    """The number of each node's last self-loop, or −1."""
    source, target = graph.edge_index
    numbers = torch.where(source == target, torch.arange(graph.num_edges, device=graph.device), -1)
    return numbers.new_full((graph.num_targets,), -1).scatter_reduce(0, target, numbers, "amax")


def _by_degrees(graph: Graph, weight: Tensor, degree: Tensor) -> Tensor:
    source, target = graph.edge_index
    scale = degree.masked_fill(degree == 0, torch.inf).rsqrt()
    return scale.index_select(0, source) * weight * scale.index_select(0, target)


def project_and_sum(
    x: Tensor,
    graph: Graph,
    matrix: Tensor,
    addend: Tensor | None,
    *,
    reduce: Reduction = "sum",
    edge_weight: Tensor | None = None,
) -> Tensor:
    """`addend` plus a linear map of aggregated rows. Where the two commute, the narrower side is
    aggregated. The addend is a bias, or a row for each target."""
    out_width, in_width = matrix.shape
    if reduce in ("sum", "mean") and (out_width < in_width or x.layout != torch.strided):
        out = aggregate(linear(x, matrix), graph, reduce=reduce, weight=edge_weight)
        return out if addend is None else out + addend
    return linear(aggregate(x, graph, reduce=reduce, weight=edge_weight), matrix, addend)


class GraphSAGE(nn.Module):
    """outᵢ = W₁ xᵢ + W₂ · reduceⱼ(xⱼ) + b (Hamilton 2017), without the final normalisation."""

    def __init__(
        self,
        in_width: int,
        out_width: int,
        *,
        reduce: Reduction = "mean",
        source_width: int | None = None,
    ) -> None:
        super().__init__()
        options.one_of(reduce, "reduce", Reduction)
        self.reduce = reduce
        self.own = nn.Linear(in_width, out_width)
        self.neighbours = nn.Linear(source_width or in_width, out_width, bias=False)

    def forward(
        self,
        x: Float[Tensor, "targets in_width"],
        graph: Graph,
        *,
        source: Float[Tensor, "sources source_width"] | None = None,
    ) -> Float[Tensor, "targets out_width"]:
        source = options.nodes(x, source, graph)
        (own,) = project(x, self.own)
        if not only_weights_matter(source, self.neighbours):
            heard = self.neighbours(aggregate(source, graph, reduce=self.reduce))
        elif self.reduce == "sum" and isinstance(graph, Block):
            heard = project_and_sum(source, graph, self.neighbours.weight, None)
        else:
            return project_and_sum(source, graph, self.neighbours.weight, own, reduce=self.reduce)
        return own + (as_whole_sum(heard, graph) if self.reduce == "sum" else heard)


class _Isomorphism(nn.Module):
    def __init__(self, mlp: nn.Module, *, train_eps: bool = False) -> None:
        super().__init__()
        self.mlp = mlp
        self.eps = nn.Parameter(torch.zeros(())) if train_eps else None

    def update(self, x: Tensor, summed: Tensor) -> Tensor:
        joined = summed + x if self.eps is None else torch.addcmul(summed, 1 + self.eps, x)
        return pass_through(joined, self.mlp)


class GIN(_Isomorphism):
    """outᵢ = mlp((1 + ε) xᵢ + Σⱼ xⱼ) (Xu 2019). ε is zero unless `train_eps`."""

    def forward(
        self,
        x: Float[Tensor, "targets width"],
        graph: Graph,
        *,
        source: Float[Tensor, "sources width"] | None = None,
    ) -> Float[Tensor, "targets out_width"]:
        summed = aggregate(options.nodes(x, source, graph), graph)
        return self.update(x, as_whole_sum(summed, graph))


class GINE(_Isomorphism):
    """outᵢ = mlp((1 + ε) xᵢ + Σⱼ relu(xⱼ + eᵢⱼ)) (Hu 2020), with edge features as wide as x."""

    def forward(
        self,
        x: Float[Tensor, "targets width"],
        graph: Graph,
        edge_features: Float[Tensor, "edges width"],
        *,
        source: Float[Tensor, "sources width"] | None = None,
    ) -> Float[Tensor, "targets out_width"]:
        source = options.nodes(x, source, graph)
        options.edge_features(edge_features, graph.num_edges, expected=True)
        summed = aggregate_rectified(source, graph, edge_features)
        return self.update(x, as_whole_sum(summed, graph))
