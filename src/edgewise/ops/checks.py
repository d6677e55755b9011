"""What the operators refuse, before any kernel runs."""

from numbers import Real
from typing import Any, get_args

import torch
from torch import Tensor

from edgewise.graph import Graph
from edgewise.ops.reference import Reduction
from edgewise.ops.scores import Additive, Dot

MAX_HEAD_WIDTH = 8192
"""Kernels keep a few rows of one head on the stack."""

FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
_REDUCTIONS = get_args(Reduction)


def graph(argument: Any) -> None:
    if not isinstance(argument, Graph):
        raise TypeError(
            f"graph must be a Graph, got {type(argument).__name__}; "
            "build one with Graph.from_edges(edge_index, num_nodes)"
        )


def floats(x: Any, name: str, device: torch.device) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
    if x.dtype not in FLOATS:
        raise TypeError(f"{name} must be float32, float64, float16 or bfloat16, got {x.dtype}")
    if x.layout != torch.strided or x.is_nested:
        raise TypeError(f"{name} must be an ordinary dense tensor, not a sparse or nested one")
    if x.device != device:
        raise ValueError(f"{name} is on {x.device} but the graph is on {device}; use .to(device)")


def shape(x: Tensor, name: str, axes: str, *expected: int | None) -> None:
    """None stands for any length."""
    if x.shape == expected:
        return
    if x.dim() == len(expected) and all(
        want is None or want == got for want, got in zip(expected, x.shape, strict=True)
    ):
        return
    lengths = ", ".join("any" if length is None else str(length) for length in expected)
    raise ValueError(f"{name} must be [{axes}] = [{lengths}], got {list(x.shape)}")


def same_type(
    x: Tensor, name: str, like: Tensor, like_name: str, *, or_float32: bool = False
) -> None:
    """Under autocast, and for weights and biases beside half types, float32 may be mixed in."""
    if x.dtype == like.dtype:
        return
    mixable = torch.is_autocast_enabled(x.device.type) or (or_float32 and x.dtype == torch.float32)
    if not mixable or torch.float64 in (x.dtype, like.dtype):
        raise TypeError(f"{name} is {x.dtype} but {like_name} is {like.dtype}; convert one of them")


def per_edge(x: Any, name: str, on: Graph) -> None:
    graph(on)
    floats(x, name, on.device)
    shape(x, name, "edges, ...", on.num_edges, *x.shape[1:])


def per_source(x: Any, on: Graph) -> None:
    graph(on)
    floats(x, "x", on.device)
    shape(x, "x", "sources, features", on.num_sources, x.shape[1] if x.dim() == 2 else None)


def reduction(reduce: Any) -> None:
    if reduce not in _REDUCTIONS:
        raise ValueError(f"reduce must be one of {', '.join(_REDUCTIONS)}; got {reduce!r}")


def number(x: Any, name: str) -> None:
    if not isinstance(x, (float, int, Real)):
        raise TypeError(f"{name} must be a number, got {type(x).__name__}")


def _head_width(x: Tensor, name: str) -> None:
    if x.shape[2] > MAX_HEAD_WIDTH:
        raise ValueError(
            f"{name} has heads of width {x.shape[2]}, and the limit is {MAX_HEAD_WIDTH}; "
            "use more, narrower heads"
        )


def scoring(query: Any, key: Any, on: Graph, score: Any, bias: Any, edge_key: Any) -> None:
    graph(on)
    device = on.device
    floats(query, "query", device)
    if query.dim() != 3 or query.shape[0] != on.num_targets:
        shape(query, "query", "targets, heads, key_width", on.num_targets, None, None)
    _head_width(query, "query")
    _, heads, width = query.shape
    floats(key, "key", device)
    shape(key, "key", "sources, heads, key_width", on.num_sources, heads, width)
    same_type(key, "key", query, "query")
    if edge_key is not None:
        floats(edge_key, "edge_key", device)
        shape(edge_key, "edge_key", "edges, heads, key_width", on.num_edges, heads, width)
        same_type(edge_key, "edge_key", query, "query")
    if bias is not None:
        floats(bias, "bias", device)
        shared = bias.dim() == 2 and bias.shape[1] == 1
        shape(bias, "bias", "edges, heads or 1", on.num_edges, 1 if shared else heads)
        same_type(bias, "bias", query, "query", or_float32=True)
    if isinstance(score, Additive):
        floats(score.weight, "score.weight", device)
        shape(score.weight, "score.weight", "heads, key_width", heads, width)
        same_type(score.weight, "score.weight", query, "query", or_float32=True)
        number(score.negative_slope, "score.negative_slope")
    elif not isinstance(score, Dot):
        raise TypeError(f"score must be Dot() or Additive(weight), got {score!r}")
    elif score.scale is not None:
        number(score.scale, "score.scale")


def values(query: Tensor, value: Any, on: Graph, edge_value: Any, dropout: Any) -> None:
    floats(value, "value", query.device)
    width = value.shape[2] if value.dim() == 3 else None
    shape(value, "value", "sources, heads, value_width", on.num_sources, query.shape[1], width)
    _head_width(value, "value")
    same_type(value, "value", query, "query")
    if edge_value is not None:
        floats(edge_value, "edge_value", query.device)
        shape(edge_value, "edge_value", "edges, heads, value_width", on.num_edges, *value.shape[1:])
        same_type(edge_value, "edge_value", query, "query")
    number(dropout, "dropout")
    if not 0 <= dropout <= 1:
        raise ValueError(f"dropout must be between 0 and 1, got {dropout}")
