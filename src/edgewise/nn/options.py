"""Checks of the options and inputs that several layers have."""

from typing import Any, get_args

from torch import Tensor

from edgewise.ops import checks


def one_of(choice: Any, name: str, choices: Any) -> None:
    """`choices` is a `Literal`."""
    if choice not in get_args(choices):
        raise ValueError(f"{name} must be one of {', '.join(get_args(choices))}; got {choice!r}")


def heads(width: int, count: int) -> None:
    if count < 1 or width % count:
        raise ValueError(f"width {width} does not divide into {count} heads")


def rows(x: Any, name: str, count: int, of: str) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
    if x.dim() != 2 or x.shape[0] != count:
        raise ValueError(f"{name} must be [{of}, width] = [{count}, any], got {list(x.shape)}")


def edge_features(features: Tensor | None, count: int, *, expected: bool) -> None:
    if features is None and expected:
        raise ValueError("this layer reads edge features; pass edge_features")
    if features is not None:
        if not expected:
            raise ValueError("got edge_features, but this layer was built without edge_width")
        rows(features, "edge_features", count, "edges")


def nodes(x: Tensor, source: Tensor | None, graph: Any) -> Tensor:
    """Check the rows of targets and sources against the graph, and return those of the sources."""
    checks.graph(graph)
    rows(x, "x", graph.num_targets, "targets")
    if source is not None:
        rows(source, "source", graph.num_sources, "sources")
    return x if source is None else source


def edge_weight(weight: Tensor, count: int) -> None:
    if weight.shape != (count,):
        raise ValueError(f"edge_weight must be [edges] = [{count}], got {list(weight.shape)}")
