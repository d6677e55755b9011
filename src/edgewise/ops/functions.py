"""The public operators. Each validates, chooses a backend, and computes in at least float32."""

import math
from functools import partial
from typing import Any, Literal

import torch
from jaxtyping import Float
from torch import Tensor

from edgewise.graph import Graph
from edgewise.ops import checks, dense, dispatch, reference
from edgewise.ops.dispatch import Backend
from edgewise.ops.dropout import new_seed
from edgewise.ops.fused import Kernels
from edgewise.ops.reference import Reduction
from edgewise.ops.scores import Dot, Score
from edgewise.ops.tables import widened

_DOT = Dot()
_BACKENDS: dict[str, Any] = {
    "reference": reference,
    "numba": Kernels("numba"),
    "triton": Kernels("triton"),
}


def attention(
    query: Float[Tensor, "targets heads key_width"],
    key: Float[Tensor, "sources heads key_width"],
    value: Float[Tensor, "sources heads value_width"],
    graph: Graph,
    *,
    score: Score = _DOT,
    bias: Float[Tensor, "edges #heads"] | None = None,
    edge_key: Float[Tensor, "edges heads key_width"] | None = None,
    edge_value: Float[Tensor, "edges heads value_width"] | None = None,
    dropout: float = 0.0,
) -> Float[Tensor, "targets heads value_width"]:
    """Attend along the edges of `graph`. For the edges e from sources j to target i, in each head:

        outᵢ = Σₑ dropout(softmaxₑ(score(qᵢ, kⱼ + edge_keyₑ) + biasₑ)) · (vⱼ + edge_valueₑ)

    A bias of −inf removes an edge. A target with no edge left gets zeros and passes no gradient.
    Dropout always applies, so pass zero when evaluating; it follows `torch.manual_seed`.

    >>> graph = Graph.from_edges(torch.tensor([[0, 1], [2, 2]]), 3)
    >>> same = torch.zeros(3, 1, 1)
    >>> attention(same, same, torch.tensor([1.0, 3.0, 9.0]).view(3, 1, 1), graph).flatten()
    tensor([0., 0., 2.])
    """
    checks.scoring(query, key, graph, score, bias, edge_key)
    checks.values(query, value, graph, edge_value, dropout)
    dtype = _result_type(query)
    featured = edge_key is not None or edge_value is not None
    backend = dispatch.for_attention(query, key, value, graph, score, bias, featured, dropout)

    def by_edges(inputs: Any, backend: Backend) -> Tensor:
        seed = new_seed(inputs[0].device) if dropout else None
        options = score, bias, edge_key, edge_value, float(dropout), seed
        return _cast(_BACKENDS[backend].attention(*inputs, graph, *options), dtype)

    if backend != "dense":
        return by_edges((query, key, _keep_range(value, dtype)), backend)
    assert isinstance(score, Dot)
    query, key, value = _cast(query, dtype), _cast(key, dtype), _cast(value, dtype)
    scale, again = score.scale_for(key.shape[2]), dispatch.kernels_for(query)
    return dense.attention(
        query, key, value, graph, scale, bias, dropout, partial(by_edges, backend=again)
    )


def attention_weights(
    query: Float[Tensor, "targets heads key_width"],
    key: Float[Tensor, "sources heads key_width"],
    graph: Graph,
    *,
    score: Score = _DOT,
    bias: Float[Tensor, "edges #heads"] | None = None,
    edge_key: Float[Tensor, "edges heads key_width"] | None = None,
) -> Float[Tensor, "edges heads"]:
    """The softmax weights that `attention` gives each edge, before dropout."""
    checks.scoring(query, key, graph, score, bias, edge_key)
    dtype, module = _result_type(query), _module(query, graph)
    weights = module.attention_weights(_keep_range(query, dtype), key, graph, score, bias, edge_key)
    return _cast(weights, dtype)


def softmax(scores: Float[Tensor, "edges *rest"], graph: Graph) -> Float[Tensor, "edges *rest"]:
    """Normalise `scores` over each target's edges. Edges scored −inf get zero, even if all are."""
    checks.per_edge(scores, "scores", graph)
    weights = _module(scores, graph).softmax(_as_rows(scores), graph)
    return _cast(weights, scores.dtype).view(scores.shape)


def aggregate(
    x: Float[Tensor, "sources features"],
    graph: Graph,
    *,
    reduce: Reduction = "sum",
    weight: Float[Tensor, " edges"] | None = None,
) -> Float[Tensor, "targets features"]:
    """Reduce `weight[e] · x[j]` over the edges e from sources j to each target.

    A target with no edges gets zeros. The mean divides by the number of edges, whatever their
    weights. Messages that tie for the maximum or minimum share its gradient.

    >>> graph = Graph.from_edges(torch.tensor([[0, 1], [2, 2]]), 3)
    >>> aggregate(torch.tensor([[1.0], [3.0], [9.0]]), graph, reduce="max").flatten()
    tensor([0., 0., 3.])
    """
    checks.per_source(x, graph)
    checks.reduction(reduce)
    if weight is not None:
        checks.floats(weight, "weight", graph.device)
        checks.shape(weight, "weight", "edges", graph.num_edges)
        checks.same_type(weight, "weight", x, "x", or_float32=True)
    return _cast(_module(x, graph).aggregate(x, graph, reduce, weight), x.dtype)


def aggregate_rectified(
    x: Float[Tensor, "sources features"],
    graph: Graph,
    edge_features: Float[Tensor, "edges features"],
    *,
    reduce: Literal["sum", "mean"] = "sum",
) -> Float[Tensor, "targets features"]:
    """Reduce GINE's messages, relu(x[j] + edge_features[e]), without storing them."""
    assert reduce in ("sum", "mean")
    checks.per_source(x, graph)
    checks.floats(edge_features, "edge_features", graph.device)
    checks.shape(edge_features, "edge_features", "edges, features", graph.num_edges, x.shape[1])
    dtype = torch.promote_types(x.dtype, edge_features.dtype)
    x, edge_features = _cast(x, dtype), _cast(edge_features, dtype)
    return _cast(_module(x, graph).aggregate_rectified(x, graph, reduce, edge_features), dtype)


def reduce_edges(
    messages: Float[Tensor, "edges *rest"], graph: Graph, *, reduce: Reduction = "sum"
) -> Float[Tensor, "targets *rest"]:
    """Reduce one message per edge over each target's edges, by the rules of `aggregate`."""
    checks.per_edge(messages, "messages", graph)
    checks.reduction(reduce)
    out = _cast(
        _module(messages, graph).reduce_edges(_as_rows(messages), graph, reduce), messages.dtype
    )
    return out if messages.dim() == 2 else out.view(graph.num_targets, *messages.shape[1:])


def _module(x: Tensor, graph: Graph) -> Any:
    return _BACKENDS[dispatch.choose(x, graph)]


def _as_rows(x: Tensor) -> Tensor:
    return x if x.dim() == 2 else x.reshape(x.shape[0], math.prod(x.shape[1:]))


def _result_type(query: Tensor) -> torch.dtype:
    """Attention follows autocast, as PyTorch's own does."""
    device = "cpu" if query.is_cpu or query.is_meta else query.device.type
    if torch.is_autocast_enabled(device) and query.dtype != torch.float64:
        return torch.get_autocast_dtype(device)
    return query.dtype


def _keep_range(x: Tensor, result_type: torch.dtype) -> Tensor:
    """Widen a half type other than autocast's, since a kernel may write its result in x's type."""
    return x if x.dtype == result_type else widened(x)


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype == dtype else x.to(dtype)
