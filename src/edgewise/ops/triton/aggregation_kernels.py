"""Sums and extremes of messages, forward and backward. A block of columns is one head of a tile.

A message is weight[e] · x[j], or relu(x[j] + edge_term[e]) given those, or x[e] if `per_edge`.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from edgewise.ops.triton.launch import jit_kernel
from edgewise.ops.triton.tiles import (
    create_accumulator,
    load_edges,
    load_rows,
    load_segments,
    store_result,
    store_rows,
    sum_columns,
    sum_partials,
    to_scalar,
    widen,
)

INFINITY = tl.constexpr(float("inf"))


class Messages(NamedTuple):
    x: Any
    weight: Any
    edge_term: Any


class Message(NamedTuple):
    x: Any
    weight: Any
    value: Any


@triton.jit
def _load_message(
    messages: tl.tuple,
    source: tl.tensor,
    edge: tl.tuple,
    per_edge: tl.constexpr,
    width: tl.constexpr,
    tile: tl.constexpr,
) -> Any:
    row = edge.number if per_edge else source
    x = load_rows(messages.x, row, edge.mask, 0 if messages.x is None else width, tile)
    weight = to_scalar(1.0, tile)
    if messages.weight is not None:
        weight = widen(tl.load(messages.weight + edge.number, edge.mask, 0.0), tile)
    value = weight * x
    if messages.edge_term is not None:
        value += load_rows(messages.edge_term, edge.number, edge.mask, width, tile)
        value = tl.where(value < 0, 0.0, value)
    return Message(x, weight, value)


@triton.jit
def _update_maximum(maximum: tl.tensor, candidates: tl.tensor, mask: tl.tensor) -> Any:
    """Return the largest of `maximum` and the masked `candidates`, or NaN if there is one."""
    candidates = tl.where(mask, candidates, -INFINITY)
    return tl.where((maximum > candidates) | (maximum != maximum), maximum, candidates)


@jit_kernel
def reduce_messages(
    work: tl.tuple,
    count: tl.tensor,
    messages: tl.tuple,
    extremes: tl.tuple,
    out: tl.tuple,
    partials: tl.tuple,
    is_mean: tl.constexpr,
    sign: tl.constexpr,
    per_edge: tl.constexpr,
    width: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """A program owns targets, and writes the sum or mean of their messages.

    With `sign` 1 or −1 it writes the maximum or minimum. Given `extremes`, it counts their ties.
    """
    segments = load_segments(work, count, tile)
    result = create_accumulator(0.0 if sign == 0 else -INFINITY, width, tile)
    extreme = load_rows(
        extremes, segments.row, segments.mask, 0 if extremes is None else width, tile
    )
    step, step_count = 0, tl.max(segments.length)
    while step < step_count:
        edges = load_edges(work, segments, step, tile)
        step += tile.unroll
        loaded = [
            _load_message(messages, edge.neighbour, edge, per_edge, width, tile) for edge in edges
        ]
        for i in tl.static_range(len(edges)):
            if sign != 0:
                result = _update_maximum(result, sign * loaded[i].value, edges[i].mask)
            elif extremes is not None:
                result += widen(edges[i].mask & (loaded[i].value == extreme), tile)
            else:
                result += loaded[i].value
    if sign != 0:
        result = tl.where(segments.length > 0, sign * result, 0.0)
    if is_mean:
        result /= widen(tl.maximum(segments.degree, 1), tile)
    store_result(out, partials, segments, result, width, tile)


@jit_kernel
def merge_reductions(
    work: tl.tuple,
    count: tl.tensor,
    out: tl.tuple,
    partials: tl.tuple,
    sign: tl.constexpr,
    width: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """A program owns hubs, and writes the sum of their partial results, or by `sign` an extreme."""
    hubs = load_segments(work, count, tile)
    if sign == 0:
        result = sum_partials(work, hubs, partials, width, tile)
    else:
        result = create_accumulator(-INFINITY, width, tile)
        step, step_count = 0, tl.max(hubs.length)
        while step < step_count:
            chunks = load_edges(work, hubs, step, tile)
            step += tile.unroll
            rows = [load_rows(partials, chunk.number, chunk.mask, width, tile) for chunk in chunks]
            for i in tl.static_range(len(rows)):
                result = _update_maximum(result, sign * rows[i], chunks[i].mask)
        result *= sign
    store_rows(out, hubs.row, result, hubs.mask, width, tile)


@triton.jit
def _load_gradient(
    grad: tl.tuple,
    extremes: tl.tuple,
    target_offsets: tl.tensor,
    messages: tl.tuple,
    row: tl.tensor,
    edge: tl.tuple,
    per_edge: tl.constexpr,
    width: tl.constexpr,
    tile: tl.constexpr,
) -> Any:
    """Return the gradient of the edge's message before any ReLU, and the `Message`."""
    target = row if per_edge else edge.neighbour
    gradient = load_rows(grad, target, edge.mask, width, tile)
    message = _load_message(messages, row, edge, per_edge, width, tile)
    if target_offsets is not None:
        pointers = target_offsets + target
        degree = tl.load(pointers + 1, edge.mask, 1) - tl.load(pointers, edge.mask, 0)
        gradient *= 1 / widen(degree.to(tl.int32), tile)
    if extremes is not None:
        is_tied = message.value == load_rows(extremes, target, edge.mask, width, tile)
        gradient = tl.where(is_tied, gradient, 0.0)
    if messages.edge_term is not None:
        gradient = tl.where(message.value > 0, gradient, 0.0)
    return gradient, message


@jit_kernel
def distribute_gradient(
    work: tl.tuple,
    count: tl.tensor,
    messages: tl.tuple,
    grad: tl.tuple,
    extremes: tl.tuple,
    target_offsets: tl.tensor,
    grads: tl.tuple,
    partials: tl.tuple,
    per_edge: tl.constexpr,
    width: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """Pass each target's gradient to the messages that made its result.

    A program owns sources or, if `per_edge`, targets. Given `target_offsets`, the gradient is that
    of a mean. The weights get a sum for each block of columns. `messages.x` is None if unused.
    """
    segments = load_segments(work, count, tile)
    total = create_accumulator(0.0, width, tile)
    step, step_count = 0, tl.max(segments.length)
    while step < step_count:
        edges = load_edges(work, segments, step, tile)
        step += tile.unroll
        loaded = [
            _load_gradient(
                grad, extremes, target_offsets, messages, segments.row, edge, per_edge, width, tile
            )
            for edge in edges
        ]
        for i in tl.static_range(len(edges)):
            gradient, message = loaded[i]
            number, mask = edges[i].number, edges[i].mask
            if per_edge:
                store_rows(grads.x, number, gradient, mask, width, tile)
            else:
                total += message.weight * gradient
            store_rows(grads.edge_term, number, gradient, mask, width, tile)
            store_rows(grads.weight, number, sum_columns(gradient * message.x), mask, 1, tile)
    if not per_edge:
        store_result(grads.x, partials, segments, total, width, tile)
