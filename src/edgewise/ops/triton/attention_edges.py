"""What every pass of attention computes for an edge: its score, weight and dropout factor.

An option is absent when its table is None, which Triton resolves at compile time. Rows gathered for
masked or removed edges are read as zero, so that their NaN cannot reach a result.
"""

from types import FunctionType
from typing import Any, NamedTuple

import triton
import triton.language as tl

from edgewise.ops import dropout
from edgewise.ops.triton.tiles import get_heads, load_rows, sum_columns, to_scalar

NEGATIVE_INFINITY = tl.constexpr(float("-inf"))

SHIFT, SCALE, DELTA = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
"""A target's statistics in one head: the highest score, 1 / Σ exp(score − shift), and Σ weight ·
∂weight. They are adjacent, so that one memory transaction gathers them."""
FORWARD_FIELDS, BACKWARD_FIELDS = tl.constexpr(2), tl.constexpr(4)
"""The length of that last axis. Forward has no delta, and backward pads for alignment."""


class Inputs(NamedTuple):
    query: Any
    key: Any
    value: Any
    bias: Any
    edge_key: Any
    edge_value: Any
    score_weight: Any
    seed: Any


class IncomingEdge(NamedTuple):
    """What a target gathers for one edge. The key and the value include the edge's features."""

    number: Any
    is_kept: Any
    """False where the edge is masked, or removed by a bias of −inf."""
    bias: Any
    key: Any
    value: Any


def _jit_shared(function: Any, **names: Any) -> Any:
    """Compile one of the dropout hash's functions, giving it Triton's form of the names it uses."""
    copy = FunctionType(
        function.__code__, {**function.__globals__, "tl": tl, "Any": tl.constexpr(None), **names}
    )
    return triton.jit(copy)


_WORD = tl.constexpr(dropout.WORD)
_draw = _jit_shared(dropout.draw, WORD=_WORD, mix=_jit_shared(dropout.mix, WORD=_WORD))


@triton.jit
def compute_dropout_factor(
    x: tl.tuple, edge: tl.tensor, threshold: tl.tensor, gain: tl.tensor, tile: tl.constexpr
) -> Any:
    if x.seed is None:
        return to_scalar(1.0, tile)
    else:
        first, second = tl.load(x.seed).to(tl.uint32), tl.load(x.seed + 1).to(tl.uint32)
        low, high = edge.to(tl.uint32), (edge >> 32).to(tl.uint32)
        drawn = _draw(first, second, low, high, get_heads(tile).to(tl.uint32))
        return tl.where(drawn >= threshold.to(tl.uint32), to_scalar(gain, tile), 0.0)


@triton.jit
def load_bias(x: tl.tuple, edge: tl.tuple, tile: tl.constexpr) -> Any:
    """Return the bias, and the edge's mask without the heads in which the bias removes it."""
    if x.bias is None:
        return to_scalar(0.0, tile), edge.mask
    else:
        bias = load_rows(x.bias, edge.number, edge.mask, 1, tile)
        return bias, edge.mask & (bias != NEGATIVE_INFINITY)


@triton.jit
def add_edge_rows(
    rows: tl.tensor,
    table: tl.tuple,
    edge: tl.tensor,
    mask: tl.tensor,
    width: tl.constexpr,
    tile: tl.constexpr,
) -> Any:
    if table is not None:
        rows += load_rows(table, edge, mask, width, tile)
    return rows


@triton.jit
def gather_source(
    x: tl.tuple,
    edge: tl.tuple,
    key_width: tl.constexpr,
    value_width: tl.constexpr,
    tile: tl.constexpr,
) -> Any:
    bias, is_kept = load_bias(x, edge, tile)
    key = load_rows(x.key, edge.neighbour, is_kept, key_width, tile)
    value = load_rows(x.value, edge.neighbour, is_kept, value_width, tile)
    key = add_edge_rows(key, x.edge_key, edge.number, is_kept, key_width, tile)
    value = add_edge_rows(value, x.edge_value, edge.number, is_kept, value_width, tile)
    return IncomingEdge(edge.number, is_kept, bias, key, value)


@triton.jit
def load_score_weight(x: tl.tuple, width: tl.constexpr, tile: tl.constexpr) -> Any:
    return load_rows(x.score_weight, 0, True, 0 if x.score_weight is None else width, tile)


@triton.jit
def compute_slopes(x: tl.tensor, negative_slope: tl.tensor) -> Any:
    return tl.where(x > 0, 1.0, negative_slope)


@triton.jit
def compute_score(
    x: tl.tuple,
    query: tl.tensor,
    edge: tl.tuple,
    score_weight: tl.tensor,
    factor: tl.tensor,
    width: tl.constexpr,
) -> Any:
    """Return −inf unless the edge is kept. `factor` is the scale, or the negative slope."""
    if width == 0:
        score = edge.bias
    elif x.score_weight is None:
        score = sum_columns(query * edge.key) * factor + edge.bias
    else:
        summed = query + edge.key
        score = sum_columns(score_weight * compute_slopes(summed, factor) * summed) + edge.bias
    return tl.where(edge.is_kept, score, NEGATIVE_INFINITY)


@triton.jit
def compute_power(score: tl.tensor, shift: tl.tensor) -> Any:
    return tl.where(score == NEGATIVE_INFINITY, 0.0, tl.exp(score - shift))


@triton.jit
def compute_weight(score: tl.tensor, shift: tl.tensor, scale: tl.tensor) -> Any:
    # Summed in another order than in the forward pass, a large score may exceed the shift.
    power = tl.exp(tl.where(score > shift, shift, score) - shift)
    return tl.where(score == NEGATIVE_INFINITY, 0.0, power * scale)


@triton.jit
def locate_statistics(
    statistics: tl.tensor,
    index: tl.tensor,
    mask: tl.tensor,
    field_count: tl.constexpr,
    tile: tl.constexpr,
) -> Any:
    """Return pointers to the first field of the rows `index`, and their mask."""
    head = get_heads(tile)
    pointers = statistics + (index * tile.head_count + head) * field_count
    return tl.broadcast(pointers, mask & (head < tile.head_count))


@triton.jit
def load_normaliser(
    statistics: tl.tensor,
    index: tl.tensor,
    mask: tl.tensor,
    field_count: tl.constexpr,
    tile: tl.constexpr,
) -> Any:
    """Return the shift and the scale of the rows `index`."""
    pointers, mask = locate_statistics(statistics, index, mask, field_count, tile)
    return tl.load(pointers + SHIFT, mask, NEGATIVE_INFINITY), tl.load(pointers + SCALE, mask, 0.0)
