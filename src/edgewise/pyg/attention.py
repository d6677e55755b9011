"""PyG's attention layers on `attention`."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import dropout
from torch_geometric import nn as pyg

from edgewise.graph import Graph
from edgewise.nn.attention import split_heads
from edgewise.nn.gat import head_products, with_head_products, with_loop_features
from edgewise.nn.projections import pass_through, project
from edgewise.ops import Additive
from edgewise.ops.linear import linear
from edgewise.pyg.fallback import (
    REDUCTIONS,
    Converted,
    input_obstacle,
    layer_obstacle,
    own_copy,
    sides,
)
from edgewise.pyg.graphs import complete_graph_of, graph_of
from edgewise.torch_compat import has_forward_hooks


class GATConv(Converted, pyg.GATConv):
    attends = True

    def obstacle(self) -> str | None:
        return _gat_obstacle(self)

    def forward(
        self,
        x: Any,
        edge_index: Any,
        edge_attr: Any = None,
        size: Any = None,
        return_attention_weights: bool | None = None,
    ) -> Any:
        if self.declines(input_obstacle(self, x, edge_index, bool(return_attention_weights))):
            return super().forward(x, edge_index, edge_attr, size, return_attention_weights)
        source, target = sides(x)
        graph = graph_of(self, edge_index, source, target, size)
        graph, features = _with_loops(self, graph, None if self.lin_edge is None else edge_attr)
        if source is target and self.lin is not None:
            value, query, key = with_head_products(
                source, self.lin, self.att_dst[0], self.att_src[0]
            )
        else:
            value, key = with_head_products(source, self.lin or self.lin_src, self.att_src[0])
            query = key.new_zeros(graph.num_targets, self.heads, 1)
            if target is not None:
                (query,) = head_products(target, self.lin or self.lin_dst, self.att_dst[0])
        edge_key = None
        if features is not None:
            (edge_key,) = head_products(features, self.lin_edge, self.att_edge[0])
        score = Additive(key.new_ones(self.heads, 1), self.negative_slope)
        value = split_heads(value, self.heads)
        out = _attend(self, query, key, value, graph, score=score, edge_key=edge_key)
        return _finish_gat(self, out.to(self.att_src.dtype), target)


class GATv2Conv(Converted, pyg.GATv2Conv):
    attends = True

    def obstacle(self) -> str | None:
        return _gat_obstacle(self)

    def forward(
        self,
        x: Any,
        edge_index: Any,
        edge_attr: Any = None,
        return_attention_weights: bool | None = None,
    ) -> Any:
        source, target = sides(x)
        obstacle = input_obstacle(self, x, edge_index, bool(return_attention_weights))
        if target is None or (edge_attr is not None and self.lin_edge is None):
            obstacle = obstacle or "its targets or edge_dim are missing"
        if self.declines(obstacle):
            return super().forward(x, edge_index, edge_attr, return_attention_weights)
        graph, features = _with_loops(self, graph_of(self, edge_index, source, target), edge_attr)
        if source is not target:
            value, query = *project(source, self.lin_l), *project(target, self.lin_r)
        elif self.share_weights:
            value = query = project(source, self.lin_l)[0]
        else:
            value, query = project(source, self.lin_l, self.lin_r)
        query, value = split_heads(query, self.heads), split_heads(value, self.heads)
        edge_key = _on_edges(self, features)
        score = Additive(self.att[0], self.negative_slope)
        out = _attend(self, query, value, value, graph, score=score, edge_key=edge_key)
        return _finish_gat(self, out.to(self.att.dtype), target)


class TransformerConv(Converted, pyg.TransformerConv):
    attends = True

    def obstacle(self) -> str | None:
        return layer_obstacle(self, "sum")

    def forward(
        self,
        x: Any,
        edge_index: Any,
        edge_attr: Any = None,
        return_attention_weights: bool | None = None,
    ) -> Any:
        obstacle = input_obstacle(self, x, edge_index, return_attention_weights is not None)
        if (edge_attr is None) != (self.lin_edge is None):
            obstacle = obstacle or "it has only one of edge_attr and edge_dim"
        if self.declines(obstacle):
            return super().forward(x, edge_index, edge_attr, return_attention_weights)
        source, target = sides(x)
        graph = graph_of(self, edge_index, source, target)
        skip_layers = [self.lin_skip] if self.root_weight else []
        if source is target:
            layers = self.lin_query, self.lin_key, self.lin_value, *skip_layers
            query, key, value, *skips = project(source, *layers)
        else:
            (query,) = project(target, self.lin_query)  # lazy layers draw weights in PyG's order
            key, value = project(source, self.lin_key, self.lin_value)
            skips = [project(target, layer)[0] for layer in skip_layers]
        query, key, value = (split_heads(rows, self.heads) for rows in (query, key, value))
        on_edges = _on_edges(self, edge_attr)
        out = _attend(self, query, key, value, graph, edge_key=on_edges, edge_value=on_edges)
        if not self.root_weight:
            return own_copy(out)
        (skip,) = skips
        if self.lin_beta is None:
            return out + skip
        gate = self.lin_beta(torch.cat([out, skip, out - skip], dim=-1)).sigmoid()
        return out + gate * (skip - out)


class GPSConv(Converted, pyg.GPSConv):
    """Its inner `conv` is converted like any other layer."""

    attends = True

    def obstacle(self) -> str | None:
        attn = self.attn
        if type(attn) is not torch.nn.MultiheadAttention:
            return f"its attention is a {type(attn).__name__}"
        if attn.in_proj_weight is None or attn.bias_k is not None or attn.add_zero_attn:
            return "its attention has kdim, vdim, add_bias_kv or add_zero_attn"
        if has_forward_hooks(attn):
            return "its attention has hooks"
        return None

    def forward(
        self, x: Tensor, edge_index: Any, batch: Tensor | None = None, **kwargs: Any
    ) -> Tensor:
        graph = complete_graph_of(batch, x)
        if self.declines(None if graph else "batch is not sorted"):
            return super().forward(x, edge_index, batch, **kwargs)

        def norm(module: Any, h: Tensor) -> Tensor:
            if module is None:
                return h
            return module(h, batch=batch) if self.norm_with_batch else module(h)

        def branch(module: Any, h: Tensor) -> Tensor:
            return norm(module, x + dropout(h, self.dropout, self.training))

        near = None if self.conv is None else branch(self.norm1, self.conv(x, edge_index, **kwargs))
        far = branch(self.norm2, self._global_attention(x, graph))
        h = far if near is None else near + far
        return norm(self.norm3, h + pass_through(h, self.mlp))

    def _global_attention(self, x: Tensor, graph: Graph) -> Tensor:
        attn = self.attn
        projected = linear(x, attn.in_proj_weight, attn.in_proj_bias)
        query, key, value = projected.view(-1, 3, attn.num_heads, attn.head_dim).unbind(1)
        out = self.attend(query, key, value, graph, dropout=attn.dropout if attn.training else 0.0)
        return linear(out.flatten(1), attn.out_proj.weight, attn.out_proj.bias)


def _gat_obstacle(layer: Any) -> str | None:
    if layer.flow != "source_to_target":
        return "it flows from target to source"
    if isinstance(layer.fill_value, str) and _fill(layer) not in REDUCTIONS.values():
        return f"its fill_value is {layer.fill_value!r}"
    return layer_obstacle(layer, "sum")


def _fill(layer: Any) -> Any:
    fill = layer.fill_value
    return 1.0 if fill is None else "sum" if isinstance(fill, str) and fill == "add" else fill


def _with_loops(layer: Any, graph: Graph, edge_attr: Tensor | None) -> tuple[Graph, Tensor | None]:
    """The graph to attend over, and its edges' attributes."""
    if edge_attr is not None:
        edge_attr = edge_attr[:, None] if edge_attr.dim() == 1 else edge_attr.flatten(1)
        if layer.add_self_loops:
            edge_attr = with_loop_features(edge_attr, graph, _fill(layer))
    return graph.with_self_loops() if layer.add_self_loops else graph, edge_attr


def _on_edges(layer: Any, features: Tensor | None) -> Tensor | None:
    if features is None:
        return None
    return project(features, layer.lin_edge)[0].view(-1, layer.heads, layer.out_channels)


def _attend(layer: Any, *inputs: Any, **options: Any) -> Tensor:
    out = layer.attend(*inputs, dropout=layer.dropout if layer.training else 0.0, **options)
    return out.flatten(1) if layer.concat else out.mean(dim=1)


def _finish_gat(layer: Any, out: Tensor, target: Tensor | None) -> Tensor:
    if layer.res is not None and target is not None:
        out = out + layer.res(target)
    return own_copy(out) if layer.bias is None else out + layer.bias
