"""The inputs of the attention kernels, and what one edge makes of them."""

import math
from typing import Annotated, Any, NamedTuple

import torch

from edgewise.ops import dropout
from edgewise.ops.numba.arguments import Fixed, TableOf
from edgewise.ops.numba.formulas import (
    dot,
    read,
    write_sum,
)
from edgewise.ops.numba.lanes import Lanes, where
from edgewise.ops.numba.launch import inlined
from edgewise.ops.numba.rows import (
    any_head,
    head_sums,
    per_head,
    prefetch,
    present,
    row_update,
)


class Layout(NamedTuple):
    """What a kernel is compiled for."""

    dtype: torch.dtype
    heads: int
    key_width: int
    value_width: int
    edge_key_dtype: torch.dtype
    edge_value_dtype: torch.dtype
    additive: bool
    extras: bool
    """Whether there is a bias, an edge feature or a result for each edge. Testing for them at
    every edge would slow a call that has none by up to a quarter."""
    by_source: bool = False


Keys = Annotated[Any, TableOf("key_width")]
Values = Annotated[Any, TableOf("value_width")]
PerHead = Annotated[Any, TableOf(1)]
PerEdge = Annotated[Any, TableOf(1, only_if="extras")]


class Score(NamedTuple):
    additive: Annotated[Any, Fixed("additive")]
    weight: Keys
    factor: float
    """The scale of dot scores, or the negative slope of additive ones."""


class Dropout(NamedTuple):
    first_seed: int
    second_seed: int
    threshold: int
    gain: float

    @staticmethod
    def of(seed: torch.Tensor, rate: float) -> "Dropout":
        first_seed, second_seed = seed.tolist()
        return Dropout(first_seed, second_seed, dropout.threshold(rate), dropout.gain(rate))


class Inputs(NamedTuple):
    query: Keys
    key: Keys
    value: Values
    bias: PerEdge
    edge_key: Annotated[Any, TableOf("key_width", "edge_key_dtype", only_if="extras")]
    edge_value: Annotated[Any, TableOf("value_width", "edge_value_dtype", only_if="extras")]
    score: Score
    dropout: Dropout


SAVED_ROWS = 2
"""Forward leaves backward two rows for each target: its shifts and its scales."""
SHIFT, SCALE = range(SAVED_ROWS)


def _leaky(x: Lanes, slope: Lanes) -> Lanes:
    return where(x > 0.0, x, x * slope)


@head_sums
def additive_score(weight: Lanes, query: Lanes, key: Lanes, slope: Lanes) -> tuple[Lanes, Lanes]:
    return weight, _leaky(query + key, slope)


@any_head
def removes_any(bias: Lanes) -> Lanes:
    return bias.equals(-math.inf)


@row_update
def write_unless_removed(row: Lanes, new: Lanes, bias: Lanes) -> Lanes:
    return where(bias.equals(-math.inf), 0.0, new)


@per_head
def unless_removed(number: Lanes, bias: Lanes) -> Lanes:
    return where(bias.equals(-math.inf), 0.0, number)


@per_head
def dropout_factor(
    shape: Lanes,
    first_seed: Lanes,
    second_seed: Lanes,
    threshold: Lanes,
    gain: Lanes,
    edge_low: Lanes,
    edge_high: Lanes,
    first_head: Lanes,
) -> Lanes:
    head = first_head + list(range(shape.count))
    drawn = dropout.draw(first_seed, second_seed, edge_low, edge_high, head)
    return where(drawn >= threshold, gain, 0.0)


@inlined
def kept(drop: Dropout, shape: Any, edge: int, head: int) -> Any:
    first_seed, second_seed, threshold, gain = drop
    return dropout_factor(shape, first_seed, second_seed, threshold, gain, edge, edge >> 32, head)


@per_head
def _biased(score: Lanes, bias: Lanes) -> Lanes:
    return where(bias.equals(-math.inf), bias, score + bias)


@inlined
def key_on_edge(x: Inputs, source: int, edge: int, space: Any) -> Any:
    key = x.key[source]
    return write_sum(space, key, x.edge_key[edge]) if present(x.edge_key) else key


@inlined
def value_on_edge(x: Inputs, source: int, edge: int, space: Any) -> Any:
    value = x.value[source]
    value = write_sum(space, value, x.edge_value[edge]) if present(x.edge_value) else value
    return row_unless_removed(x, edge, value, space)


@inlined
def row_unless_removed(x: Inputs, edge: int, row: Any, space: Any) -> Any:
    """The row, with zeros in the heads for which the edge is removed: 0 × NaN would not do."""
    if present(x.bias) and removes_any(x.bias[edge]):
        return write_unless_removed(space, row, read(x.bias[edge]))
    return row


@inlined
def score_of(x: Inputs, target: int, source: int, edge: int, space: Any) -> Any:
    query, key = x.query[target], key_on_edge(x, source, edge, space)
    if x.score.additive:
        score = additive_score(x.score.weight[0], query, key, x.score.factor)
    else:
        score = dot(query, key) * x.score.factor
    return _biased(score, x.bias[edge]) if present(x.bias) else score


@inlined
def prefetch_edge(table: Any, edge: int) -> None:
    if present(table):
        prefetch(table[edge])
