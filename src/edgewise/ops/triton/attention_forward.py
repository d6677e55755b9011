"""Attention's forward kernels. The CPU's kernels give the formulas."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from edgewise.ops.triton.attention_edges import (
    FORWARD_FIELDS,
    NEGATIVE_INFINITY,
    SCALE,
    SHIFT,
    compute_dropout_factor,
    compute_power,
    compute_score,
    compute_weight,
    gather_source,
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
    store_rows,
    to_scalar,
)


class Results(NamedTuple):
    """A table of weighted means, and a tensor of statistics. A chunk has both, like a row."""

    out: Any
    statistics: Any


class RunningSoftmax(NamedTuple):
    shift: Any
    total: Any
    mean: Any
    """It stays normalised, since a sum could overflow where the result is finite."""


class Term(NamedTuple):
    """It adds `gain · value` to the mean, with the weight `size · exp(score)`."""

    score: Any
    size: Any
    gain: Any
    value: Any


@triton.jit
def _start_softmax(width: tl.constexpr, tile: tl.constexpr) -> Any:
    return RunningSoftmax(
        create_accumulator(NEGATIVE_INFINITY, 1, tile),
        create_accumulator(0.0, 1, tile),
        create_accumulator(0.0, width, tile),
    )


@triton.jit
def _invert(x: tl.tensor) -> Any:
    return tl.where(x == 0, 0.0, 1 / x)


@triton.jit
def _update_softmax(state: tl.tuple, terms: tl.tuple) -> Any:
    shift = state.shift
    for i in tl.static_range(len(terms)):
        shift = tl.where(terms[i].score > shift, terms[i].score, shift)
    powers = [term.size * compute_power(term.score, shift) for term in terms]
    previous = state.total * compute_power(state.shift, shift)
    total = previous
    for i in tl.static_range(len(terms)):
        total += powers[i]
    scale = _invert(total)
    # A segment that has ended must not collect rounding errors while the others continue.
    mean = state.mean * tl.where(previous == total, 1.0, previous * scale)
    for i in tl.static_range(len(terms)):
        mean += powers[i] * scale * terms[i].gain * terms[i].value
    return RunningSoftmax(shift, total, mean)


@triton.jit
def _store_softmax(
    results: tl.tuple,
    index: tl.tensor,
    state: tl.tuple,
    mask: tl.tensor,
    width: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    store_rows(results.out, index, state.mean, mask, width, tile)
    pointers, mask = locate_statistics(results.statistics, index, mask, FORWARD_FIELDS, tile)
    tl.store(pointers + SHIFT, state.shift, mask)
    tl.store(pointers + SCALE, _invert(state.total), mask)


@jit_kernel
def attend(
    work: tl.tuple,
    count: tl.tensor,
    x: tl.tuple,
    factor: tl.float64,
    threshold: tl.tensor,
    gain: tl.float64,
    results: tl.tuple,
    partials: tl.tuple,
    key_width: tl.constexpr,
    value_width: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """A program owns targets: it gathers their sources, and writes their results and statistics."""
    segments, factor = load_segments(work, count, tile), to_scalar(factor, tile)
    query = load_rows(x.query, segments.row, segments.mask, key_width, tile)
    score_weight = load_score_weight(x, key_width, tile)
    state = _start_softmax(value_width, tile)
    step, step_count = 0, tl.max(segments.length)
    while step < step_count:
        edges = load_edges(work, segments, step, tile)
        step += tile.unroll
        sources = [gather_source(x, edge, key_width, value_width, tile) for edge in edges]
        terms = [
            Term(
                compute_score(x, query, source, score_weight, factor, key_width),
                to_scalar(1.0, tile),
                compute_dropout_factor(x, source.number, threshold, gain, tile),
                source.value,
            )
            for source in sources
        ]
        state = _update_softmax(state, terms)
    _store_softmax(results, segments.row, state, is_whole_row(segments), value_width, tile)
    if partials.statistics is not None:
        _store_softmax(partials, segments.slot, state, is_chunk(segments), value_width, tile)


@triton.jit
def _load_partial(
    partials: tl.tuple, chunk: tl.tuple, width: tl.constexpr, tile: tl.constexpr
) -> Any:
    index, mask = chunk.number, chunk.mask
    shift, scale = load_normaliser(partials.statistics, index, mask, FORWARD_FIELDS, tile)
    mean = load_rows(partials.out, index, mask, width, tile)
    return Term(shift, _invert(scale), to_scalar(1.0, tile), mean)


@jit_kernel
def merge_attention(
    work: tl.tuple,
    count: tl.tensor,
    results: tl.tuple,
    partials: tl.tuple,
    width: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """A program owns hubs, and combines what `attend` wrote for their chunks."""
    hubs = load_segments(work, count, tile)
    state = _start_softmax(width, tile)
    step, step_count = 0, tl.max(hubs.length)
    while step < step_count:
        chunks = load_edges(work, hubs, step, tile)
        step += tile.unroll
        terms = [_load_partial(partials, chunk, width, tile) for chunk in chunks]
        state = _update_softmax(state, terms)
    _store_softmax(results, hubs.row, state, hubs.mask, width, tile)


@jit_kernel
def write_weights(
    work: tl.tuple,
    count: tl.tensor,
    x: tl.tuple,
    factor: tl.float64,
    statistics: tl.tensor,
    out: tl.tuple,
    key_width: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """A program owns targets, and writes their edges' weights from `attend`'s statistics."""
    segments, factor = load_segments(work, count, tile), to_scalar(factor, tile)
    query = load_rows(x.query, segments.row, segments.mask, key_width, tile)
    score_weight = load_score_weight(x, key_width, tile)
    shift, scale = load_normaliser(statistics, segments.row, segments.mask, FORWARD_FIELDS, tile)
    step, step_count = 0, tl.max(segments.length)
    while step < step_count:
        edges = load_edges(work, segments, step, tile)
        step += tile.unroll
        sources = [gather_source(x, edge, key_width, 0, tile) for edge in edges]
        for i in tl.static_range(len(edges)):
            score = compute_score(x, query, sources[i], score_weight, factor, key_width)
            weight = compute_weight(score, shift, scale)
            store_rows(out, edges[i].number, weight, edges[i].mask, 1, tile)
