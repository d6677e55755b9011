"""Bad input is refused before any kernel runs."""

import pytest
import torch
from cases import GRAPHS, attention_inputs

import edgewise as ew

GRAPH = GRAPHS["bipartite"]  # 13 sources, 7 targets, 43 edges


def zeros(*shape, **options):
    return torch.zeros(shape, **{"dtype": torch.float64} | options)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"query": zeros(13, 3, 5)}, ValueError, r"query must be .* = \[7, any, any\], got \[13"),
        ({"query": zeros(7, 15)}, ValueError, "query must be"),
        ({"key": zeros(12, 3, 5)}, ValueError, r"key must be .* = \[13, 3, 5\]"),
        ({"key": zeros(13, 3, 4)}, ValueError, "key must be"),
        ({"value": zeros(13, 2, 7)}, ValueError, "value must be"),
        ({"value": zeros(13, 3, 8193)}, ValueError, "the limit is 8192"),
        ({"bias": zeros(43)}, ValueError, "bias must be"),
        ({"bias": zeros(42, 1)}, ValueError, "bias must be"),
        ({"edge_key": zeros(43, 3, 7)}, ValueError, "edge_key must be"),
        ({"edge_value": zeros(43, 3, 5)}, ValueError, "edge_value must be"),
        ({"score": ew.Additive(zeros(3, 1))}, ValueError, "score.weight must be"),
        ({"score": "dot"}, TypeError, "score must be"),
        ({"score": ew.Dot(zeros(1))}, TypeError, "score.scale must be a number"),
        ({"key": zeros(13, 3, 5).float()}, TypeError, "key is torch.float32 but query is"),
        ({"bias": zeros(43, 3).bool()}, TypeError, "bias must be float"),
        ({"value": zeros(13, 3, 7).to_sparse()}, TypeError, "dense tensor"),
        ({"value": zeros(13, 3, 7).numpy()}, TypeError, "value must be a tensor"),
        ({"key": zeros(13, 3, 5, device="meta")}, ValueError, "key is on meta"),
        ({"graph": GRAPH.edge_index}, TypeError, "Graph.from_edges"),
        ({"dropout": 1.5}, ValueError, "between 0 and 1"),
        ({"dropout": float("nan")}, ValueError, "between 0 and 1"),
    ],
)
def test_attention(change, error, message):
    with pytest.raises(error, match=message):
        ew.attention(**attention_inputs(GRAPH) | {"graph": GRAPH} | change)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ew.aggregate(zeros(7, 2), GRAPH), "x must be"),
        (lambda: ew.aggregate(zeros(13), GRAPH), "x must be"),
        (lambda: ew.aggregate(zeros(13, 2), GRAPH, weight=zeros(42)), "weight must be"),
        (lambda: ew.aggregate(zeros(13, 2), GRAPH, reduce="add"), "sum, mean, max, min"),
        (lambda: ew.reduce_edges(zeros(42, 2), GRAPH), "messages must be"),
        (lambda: ew.softmax(zeros(), GRAPH), "scores must be"),
        (lambda: ew.backend("cuda").__enter__(), "backend must be one of"),
    ],
)
def test_other_operators(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(
    ("name", "change", "reason"),
    [
        ("bipartite", {"edge_key": zeros(43, 3, 5)}, "edge features"),
        ("complete", {"dropout": 0.1}, "dropout"),
        ("complete", {"bias": zeros(121, 1).requires_grad_()}, "bias no gradient"),
        ("complete", {"value": zeros(11, 3, 7)}, "one width"),
        ("complete", {"score": ew.Additive(zeros(3, 5))}, "dot scores"),
    ],
)
def test_a_forced_backend_that_cannot_serve_says_why(name, change, reason):
    inputs = attention_inputs(GRAPHS[name], value_width=5) | change
    with ew.backend("dense"), pytest.raises(ValueError, match=reason):
        ew.attention(graph=GRAPHS[name], **inputs)
