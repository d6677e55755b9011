"""Attention's backward kernels: one pass by target, then one by source.

Both recompute the weights p, so nothing is stored per edge. With ∂p the gradient of a weight and
δ = Σ p ∂p over a target's edges, a score's gradient is p (∂p − δ). The first pass knows δ only at
its end, so it computes the query's gradient as Σ p ∂p b − δ Σ p b, where b is the score's
derivative by the query. It never reads the forward result, which may be rounded to half precision.

`grad` is the gradient of the targets' results or, if there are no values, of the edges' weights.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from edgewise.ops.triton.attention_edges import (
    BACKWARD_FIELDS,
    DELTA,
    FORWARD_FIELDS,
    SCALE,
    SHIFT,
    IncomingEdge,
    add_edge_rows,
    compute_dropout_factor,
    compute_score,
    compute_slopes,
    compute_weight,
    gather_source,
    load_bias,
    load_normaliser,
    load_score_weight,
    locate_statistics,
)
from edgewise.ops.triton.launch import jit_kernel
from edgewise.ops.triton.tiles import (
    create_accumulator,
    is_chunk,
    is_whole_row,
    load_edges,
    load_rows,
    load_segments,
    store_result,
    store_rows,
    sum_columns,
    sum_partials,
    to_scalar,
)


class TargetSums(NamedTuple):
    """Σ p ∂p, Σ p ∂p b and Σ p b: as tensors, or as tables of the chunks' partial sums."""

    delta: Any
    weighted: Any
    unweighted: Any


class TargetResults(NamedTuple):
    grad_query: Any
    statistics: Any


class SourceGradients(NamedTuple):
    key: Any
    value: Any


class EdgeGradients(NamedTuple):
    bias: Any
    key: Any
    value: Any


class Target(NamedTuple):
    """What a source gathers from the target of one edge."""

    query: Any
    grad_out: Any
    shift: Any
    scale: Any
    delta: Any
    edge: Any
    """The `IncomingEdge`, as that target sees it."""


@triton.jit
def _weigh_gradient(
    x: tl.tuple,
    grad: tl.tuple,
    grad_out: tl.tensor,
    edge: tl.tuple,
    weight: tl.tensor,
    width: tl.constexpr,
    tile: tl.constexpr,
) -> Any:
    """Return p ∂p. `weight` is p times the dropout factor."""
    if x.value is None:
        grad_weight = load_rows(grad, edge.number, edge.is_kept, 1, tile)
        return tl.where(weight == 0, 0.0, weight * grad_weight)
    elif width == 0:
        return tl.zeros_like(weight)
    else:
        return tl.where(edge.is_kept, weight * sum_columns(grad_out * edge.value), 0.0)


@triton.jit
def _store_target(
    x: tl.tuple,
    saved: tl.tensor,
    results: tl.tuple,
    sums: tl.tuple,
    row: tl.tensor,
    mask: tl.tensor,
    width: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    grad_query = sums.weighted - sums.delta * sums.unweighted
    if x.score_weight is not None:
        grad_query *= load_score_weight(x, width, tile)
    store_rows(results.grad_query, row, grad_query, mask, width, tile)
    shift, scale = load_normaliser(saved, row, mask, FORWARD_FIELDS, tile)
    pointers, mask = locate_statistics(results.statistics, row, mask, BACKWARD_FIELDS, tile)
    tl.store(pointers + SHIFT, shift, mask)
    tl.store(pointers + SCALE, scale, mask)
    tl.store(pointers + DELTA, sums.delta, mask)


@jit_kernel
def backward_by_target(
    work: tl.tuple,
    count: tl.tensor,
    x: tl.tuple,
    factor: tl.float64,
    threshold: tl.tensor,
    gain: tl.float64,
    grad: tl.tuple,
    saved: tl.tensor,
    results: tl.tuple,
    partials: tl.tuple,
    key_width: tl.constexpr,
    value_width: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """A program owns targets, and writes their queries' gradients and their statistics."""
    segments, factor = load_segments(work, count, tile), to_scalar(factor, tile)
    query = load_rows(x.query, segments.row, segments.mask, key_width, tile)
    grad_out = load_rows(grad, segments.row, segments.mask, value_width, tile)
    score_weight = load_score_weight(x, key_width, tile)
    shift, scale = load_normaliser(saved, segments.row, segments.mask, FORWARD_FIELDS, tile)
    delta = create_accumulator(0.0, 1, tile)
    weighted = create_accumulator(0.0, key_width, tile)
    unweighted = weighted
    step, step_count = 0, tl.max(segments.length)
    while step < step_count:
        edges = load_edges(work, segments, step, tile)
        step += tile.unroll
        sources = [gather_source(x, edge, key_width, value_width, tile) for edge in edges]
        for i in tl.static_range(len(sources)):
            source = sources[i]
            score = compute_score(x, query, source, score_weight, factor, key_width)
            weight = compute_weight(score, shift, scale)
            used = weight * compute_dropout_factor(x, source.number, threshold, gain, tile)
            product = _weigh_gradient(x, grad, grad_out, source, used, value_width, tile)
            delta += product
            if x.score_weight is None:  # scaling only the sums would let them overflow
                weighted += product * factor * source.key
                unweighted += weight * factor * source.key
            else:
                slopes = compute_slopes(query + source.key, factor)
                weighted += product * slopes
                unweighted += weight * slopes
    sums, is_whole = TargetSums(delta, weighted, unweighted), is_whole_row(segments)
    _store_target(x, saved, results, sums, segments.row, is_whole, key_width, tile)
    chunk, is_partial = segments.slot, is_chunk(segments)
    store_rows(partials.delta, chunk, delta, is_partial, 1, tile)
    store_rows(partials.weighted, chunk, weighted, is_partial, key_width, tile)
    store_rows(partials.unweighted, chunk, unweighted, is_partial, key_width, tile)


@jit_kernel
def merge_by_target(
    work: tl.tuple,
    count: tl.tensor,
    x: tl.tuple,
    saved: tl.tensor,
    results: tl.tuple,
    partials: tl.tuple,
    width: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """A program owns hubs, and completes them from the sums of `backward_by_target`."""
    hubs = load_segments(work, count, tile)
    sums = TargetSums(
        sum_partials(work, hubs, partials.delta, 1, tile),
        sum_partials(work, hubs, partials.weighted, width, tile),
        sum_partials(work, hubs, partials.unweighted, width, tile),
    )
    _store_target(x, saved, results, sums, hubs.row, hubs.mask, width, tile)


@triton.jit
def _gather_target(
    x: tl.tuple,
    grad: tl.tuple,
    statistics: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    edge: tl.tuple,
    key_width: tl.constexpr,
    value_width: tl.constexpr,
    tile: tl.constexpr,
) -> Any:
    target = edge.neighbour
    bias, is_kept = load_bias(x, edge, tile)
    query = load_rows(x.query, target, is_kept, key_width, tile)
    grad_out = load_rows(grad, target, is_kept, value_width, tile)
    shift, scale = load_normaliser(statistics, target, is_kept, BACKWARD_FIELDS, tile)
    pointers, mask = locate_statistics(statistics, target, is_kept, BACKWARD_FIELDS, tile)
    delta = tl.load(pointers + DELTA, mask, 0.0)
    key = add_edge_rows(key, x.edge_key, edge.number, is_kept, key_width, tile)
    value = add_edge_rows(value, x.edge_value, edge.number, is_kept, value_width, tile)
    incoming = IncomingEdge(edge.number, is_kept, bias, key, value)
    return Target(query, grad_out, shift, scale, delta, incoming)


@jit_kernel
def backward_by_source(
    work: tl.tuple,
    count: tl.tensor,
    x: tl.tuple,
    factor: tl.float64,
    threshold: tl.tensor,
    gain: tl.float64,
    grad: tl.tuple,
    statistics: tl.tensor,
    grads: tl.tuple,
    partials: tl.tuple,
    edge_grads: tl.tuple,
    score_weight_partials: tl.tuple,
    key_width: tl.constexpr,
    value_width: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """A program owns sources, and writes their gradients and those of their edges.

    It also writes one row of `score_weight_partials`, whose sum is the score weight's gradient.
    """
    segments, factor = load_segments(work, count, tile), to_scalar(factor, tile)
    key = load_rows(x.key, segments.row, segments.mask, key_width, tile)
    value = load_rows(x.value, segments.row, segments.mask, value_width, tile)
    score_weight = load_score_weight(x, key_width, tile)
    grad_key = create_accumulator(0.0, key_width, tile)
    grad_score_weight = grad_key
    grad_value = create_accumulator(0.0, value_width, tile)
    step, step_count = 0, tl.max(segments.length)
    while step < step_count:
        edges = load_edges(work, segments, step, tile)
        step += tile.unroll
        targets = [
            _gather_target(x, grad, statistics, key, value, outgoing, key_width, value_width, tile)
            for outgoing in edges
        ]
        for i in tl.static_range(len(edges)):
            target, edge, mask = targets[i], targets[i].edge, edges[i].mask
            score = compute_score(x, target.query, edge, score_weight, factor, key_width)
            weight = compute_weight(score, target.shift, target.scale)
            used = weight * compute_dropout_factor(x, edge.number, threshold, gain, tile)
            grad_score = _weigh_gradient(x, grad, target.grad_out, edge, used, value_width, tile)
            grad_score -= weight * target.delta
            if x.value is None:
                grad_score = tl.where(weight == 0, 0.0, grad_score)
            if x.score_weight is None:
                grad_edge_key = grad_score * factor * target.query
            else:
                summed = target.query + edge.key
                sloped = grad_score * compute_slopes(summed, factor)
                grad_edge_key = sloped * score_weight
                grad_score_weight += tl.where(edge.is_kept, sloped * summed, 0.0)
            grad_edge_value = used * target.grad_out
            grad_key += grad_edge_key
            grad_value += grad_edge_value
            store_rows(edge_grads.bias, edge.number, grad_score, mask, 1, tile)
            store_rows(edge_grads.key, edge.number, grad_edge_key, mask, key_width, tile)
            store_rows(edge_grads.value, edge.number, grad_edge_value, mask, value_width, tile)
    store_result(grads.key, partials.key, segments, grad_key, key_width, tile)
    store_result(grads.value, partials.value, segments, grad_value, value_width, tile)
    total = tl.sum(grad_score_weight, 0, keep_dims=True)
    store_rows(score_weight_partials, tl.program_id(0).to(tl.int64), total, True, key_width, tile)


@jit_kernel
def merge_by_source(
    work: tl.tuple,
    count: tl.tensor,
    grads: tl.tuple,
    partials: tl.tuple,
    key_width: tl.constexpr,
    value_width: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """A program owns hubs, and adds up what `backward_by_source` wrote for their chunks."""
    hubs = load_segments(work, count, tile)
    grad_key = sum_partials(work, hubs, partials.key, key_width, tile)
    store_rows(grads.key, hubs.row, grad_key, hubs.mask, key_width, tile)
    grad_value = sum_partials(work, hubs, partials.value, value_width, tile)
    store_rows(grads.value, hubs.row, grad_value, hubs.mask, value_width, tile)
