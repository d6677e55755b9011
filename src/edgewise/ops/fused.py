"""Either backend's kernels, with the reference's signatures."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from edgewise.graph import Graph, by_source, by_target
from edgewise.ops import library, reference
from edgewise.ops.autograd import Tensors, run
from edgewise.ops.reference import Reduction
from edgewise.ops.schedule import get_scheduled_adjacency, needs_synchronisation
from edgewise.ops.scores import Additive, Dot, Score


@dataclass(frozen=True)
class Kernels:
    backend: str

    def attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor | None,
        graph: Graph,
        score: Score,
        bias: Tensor | None,
        edge_key: Tensor | None,
        edge_value: Tensor | None,
        rate: float,
        seed: Tensor | None,
    ) -> Tensor:
        if isinstance(score, Dot):
            weight, factor = None, score.scale_for(key.shape[2])
        else:
            weight, factor = score.weight, score.negative_slope
        if bias is not None and bias.shape[1] != query.shape[1]:
            bias = bias.expand(-1, query.shape[1])
        operation = _Attention(self.backend, graph, factor, rate)
        return run(operation, query, key, value, bias, edge_key, edge_value, weight, seed)

    def attention_weights(
        self,
        query: Tensor,
        key: Tensor,
        graph: Graph,
        score: Score,
        bias: Tensor | None,
        edge_key: Tensor | None,
    ) -> Tensor:
        return self.attention(query, key, None, graph, score, bias, edge_key, None, 0.0, None)

    def softmax(self, scores: Tensor, graph: Graph) -> Tensor:
        query = scores.new_empty(graph.num_targets, scores.shape[1], 0)
        key = scores.new_empty(graph.num_sources, scores.shape[1], 0)
        return self.attention_weights(query, key, graph, Dot(), scores, None)

    def aggregate(
        self, x: Tensor, graph: Graph, reduce: Reduction, weight: Tensor | None
    ) -> Tensor:
        return run(_Aggregation(self.backend, graph, reduce, per_edge=False), x, weight, None)

    def aggregate_rectified(
        self, x: Tensor, graph: Graph, reduce: Reduction, edge_term: Tensor
    ) -> Tensor:
        return run(_Aggregation(self.backend, graph, reduce, per_edge=False), x, None, edge_term)

    def reduce_edges(self, messages: Tensor, graph: Graph, reduce: Reduction) -> Tensor:
        return run(_Aggregation(self.backend, graph, reduce, per_edge=True), messages, None, None)


class _OnGraph:
    """Fetches the index forms up front: they may not be built inside a traced autograd function."""

    def __init__(self, backend: str, graph: Graph) -> None:
        self.backend, self.graph, has_backward = backend, graph, torch.is_grad_enabled()
        if backend == "triton":
            self.by_target = get_scheduled_adjacency(graph, transposed=False)
            # A graph waits for the device in its first use only, even if that has no backward.
            has_both = has_backward or needs_synchronisation(graph)
            self.by_source = get_scheduled_adjacency(graph, transposed=True) if has_both else []
        else:
            self.by_target = list(by_target(graph))
            self.by_source = list(by_source(graph)) if has_backward else []


class _Attention(_OnGraph):
    def __init__(self, backend: str, graph: Graph, factor: float, rate: float) -> None:
        super().__init__(backend, graph)
        self.factor, self.rate = factor, rate

    def forward(self, inputs: Tensors) -> tuple[Tensor, ...]:
        options = self.graph.num_edges, self.factor, self.rate
        return library.attention_forward[self.backend](list(inputs), self.by_target, *options)

    def keep(
        self, inputs: Tensors, outputs: Tensors, needed: Sequence[bool]
    ) -> tuple[Tensors, Tensors]:
        return inputs, (None, outputs[1]) if self.backend == "triton" else outputs

    def backward(
        self, grad: Tensor, inputs: Tensors, outputs: Tensors, needed: Sequence[bool]
    ) -> list[Tensor]:
        options = self.by_target, self.by_source, self.graph.num_edges, self.factor, self.rate
        return library.attention_backward[self.backend](
            grad, *outputs, list(inputs), list(needed), *options
        )

    def reference(self, inputs: Tensors) -> Tensor:
        query, key, value, bias, edge_key, edge_value, weight, seed = inputs
        score = Dot(self.factor) if weight is None else Additive(weight, self.factor)
        if value is None:
            return reference.attention_weights(query, key, self.graph, score, bias, edge_key)
        options = score, bias, edge_key, edge_value, self.rate, seed
        return reference.attention(query, key, value, self.graph, *options)


class _Aggregation(_OnGraph):
    def __init__(self, backend: str, graph: Graph, reduce: Reduction, *, per_edge: bool) -> None:
        super().__init__(backend, graph)
        self.reduce, self.per_edge = reduce, per_edge

    def forward(self, inputs: Tensors) -> tuple[Tensor, ...]:
        options = self.graph.num_edges, self.reduce, self.per_edge
        return (library.aggregation_forward[self.backend](list(inputs), self.by_target, *options),)

    def keep(
        self, inputs: Tensors, outputs: Tensors, needed: Sequence[bool]
    ) -> tuple[Tensors, Tensors]:
        if self.reduce in ("max", "min"):
            return inputs, outputs
        x, weight, edge_term = inputs
        if not needed[1] and edge_term is None:  # linear in x, so only its shape matters
            x = x.new_empty_strided(x.shape, (0, 0))
        return (x, weight, edge_term), (None,)

    def backward(
        self, grad: Tensor, inputs: Tensors, outputs: Tensors, needed: Sequence[bool]
    ) -> list[Tensor]:
        options = self.by_target, self.by_source, self.graph.num_edges, self.reduce, self.per_edge
        return library.aggregation_backward[self.backend](
            grad, *outputs, list(inputs), list(needed), *options
        )

    def reference(self, inputs: Tensors) -> Tensor:
        x, weight, edge_term = inputs
        if edge_term is not None:
            return reference.aggregate_rectified(x, self.graph, self.reduce, edge_term)
        if self.per_edge:
            return reference.reduce_edges(x, self.graph, self.reduce)
        return reference.aggregate(x, self.graph, self.reduce, weight)
