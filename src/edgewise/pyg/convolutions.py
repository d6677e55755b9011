"""PyG's convolutions on `aggregate` and `reduce_edges`."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize
from torch_geometric import nn as pyg

from edgewise.graph import Graph
from edgewise.nn.convolutions import normalised, project_and_sum
from edgewise.nn.projections import only_weights_matter, pass_through, project
from edgewise.ops import aggregate, aggregate_rectified
from edgewise.ops.linear import linear
from edgewise.pyg.fallback import (
    REDUCTIONS,
    Converted,
    input_obstacle,
    layer_obstacle,
    own_copy,
    sides,
)
from edgewise.pyg.graphs import graph_of


class GCNConv(Converted, pyg.GCNConv):
    _cached_edge_index: Any

    def obstacle(self) -> str | None:
        return layer_obstacle(self, "sum", "mean")

    def forward(self, x: Any, edge_index: Any, edge_weight: Tensor | None = None) -> Tensor:
        obstacle = input_obstacle(self, x, edge_index) or _weight_obstacle(x, edge_weight)
        if self.declines(obstacle):
            return super().forward(x, edge_index, edge_weight)
        cached = self.normalize and self._cached_edge_index is not None
        if cached:
            edge_index, edge_weight = self._cached_edge_index
        graph = graph_of(self, edge_index, x, x)
        if self.normalize and not cached:
            loop_weight = (2.0 if self.improved else 1.0) if self.add_self_loops else None
            graph, edge_weight = normalised(graph, edge_weight, x.dtype, loop_weight=loop_weight)
            if self.cached:
                ends = graph.edge_index
                ends = ends if self.flow == "source_to_target" else ends.flip(0)
                self._cached_edge_index = ends, edge_weight.to(x.dtype)
        reduce = _reduction(self)
        if only_weights_matter(x, self.lin):
            options: Any = {"reduce": reduce, "edge_weight": edge_weight}
            return project_and_sum(x, graph, self.lin.weight, self.bias, **options)
        out = aggregate(self.lin(x), graph, reduce=reduce, weight=edge_weight)
        if edge_weight is not None:
            out = out.to(torch.promote_types(out.dtype, x.dtype))
        return out if self.bias is None else out + self.bias


class SAGEConv(Converted, pyg.SAGEConv):
    def obstacle(self) -> str | None:
        return layer_obstacle(self, *REDUCTIONS.values())

    def forward(self, x: Any, edge_index: Any, size: Any = None) -> Tensor:
        if self.declines(input_obstacle(self, x, edge_index)):
            return super().forward(x, edge_index, size)
        source, target = sides(x)
        graph, reduce = graph_of(self, edge_index, source, target, size), _reduction(self)
        if self.project:
            source = project(source, self.lin)[0].relu()
        rooted = self.root_weight and target is not None
        maps = [self.lin_l, self.lin_r] if rooted else [self.lin_l]
        if reduce in ("sum", "mean") and only_weights_matter(source, *maps):
            bias = self.lin_l.bias
            addend = linear(target, self.lin_r.weight, bias) if rooted else bias
            out = project_and_sum(source, graph, self.lin_l.weight, addend, reduce=reduce)
        else:
            (out,) = project(_aggregate(source, graph, reduce), self.lin_l)
            out = out + project(target, self.lin_r)[0] if rooted else out
        return normalize(out, dim=-1) if self.normalize else out


class GINConv(Converted, pyg.GINConv):
    def obstacle(self) -> str | None:
        return layer_obstacle(self, *REDUCTIONS.values())

    def forward(self, x: Any, edge_index: Any, size: Any = None) -> Tensor:
        if self.declines(input_obstacle(self, x, edge_index)):
            return super().forward(x, edge_index, size)
        source, target = sides(x)
        graph = graph_of(self, edge_index, source, target, size)
        return _update(self, target, _aggregate(source, graph, _reduction(self)))


class GINEConv(Converted, pyg.GINEConv):
    def obstacle(self) -> str | None:
        return layer_obstacle(self, "sum", "mean")

    def forward(self, x: Any, edge_index: Any, edge_attr: Any = None, size: Any = None) -> Tensor:
        source, target = sides(x)
        obstacle = input_obstacle(self, x, edge_index)
        if edge_attr is None or (self.lin is None and edge_attr.shape[-1] != source.shape[-1]):
            obstacle = obstacle or "edge_attr is missing or of another width"
        elif not obstacle and (
            edge_attr.shape[:-1] != edge_index.shape[1:] or not edge_attr.is_floating_point()
        ):
            obstacle = "edge_attr is not a row of floats for each edge"
        if self.declines(obstacle):
            return super().forward(x, edge_index, edge_attr, size)
        graph = graph_of(self, edge_index, source, target, size)
        features = edge_attr if self.lin is None else project(edge_attr, self.lin)[0]
        return _update(
            self,
            target,
            aggregate_rectified(own_copy(source), graph, features, reduce=_reduction(self)),
        )


def _reduction(layer: Any) -> Any:
    return REDUCTIONS[type(layer.aggr_module)]


def _update(layer: Any, target: Tensor | None, summed: Tensor) -> Tensor:
    joined = summed if target is None else torch.addcmul(summed, 1 + layer.eps, target)
    return pass_through(joined, layer.nn)


def _aggregate(x: Tensor, graph: Graph, reduce: Any) -> Tensor:
    if reduce in ("sum", "mean"):
        return aggregate(x, graph, reduce=reduce)
    out = aggregate(own_copy(x), graph, reduce=reduce)
    if not out.requires_grad:
        return out
    # PyG reduces into zeros, and where the extreme is zero PyTorch counts that zero as one more
    # tie. Scaling those results changes only their gradient, to PyG's.
    ties = aggregate((x == 0).to(x.dtype), graph)
    return out * torch.where(out == 0, ties / (ties + 1), 1)


def _weight_obstacle(x: Any, weight: Tensor | None) -> str | None:
    if not isinstance(x, Tensor):
        return "it was given two sets of nodes"
    if weight is not None and (weight.dim() != 1 or not _mixable(weight, x)):
        return "edge_weight is not a vector of the features' type"
    return None


def _mixable(weight: Tensor, x: Tensor) -> bool:
    autocast = torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64
    return weight.dtype == x.dtype or (autocast and weight.dtype == torch.float32)
