"""Attention's backward pass, for every option.

With the weight p of an edge as in the forward pass, and grad the gradient of its target's result:

    δ = grad · out        ∂s = p · (keep · grad·v − δ)

Nothing is kept per edge from the forward pass: p is recomputed from the shift and the scale.
"""

from typing import Annotated, Any, NamedTuple

from edgewise.ops.numba.arguments import Fixed, TableOf
from edgewise.ops.numba.attention_edges import (
    SAVED_ROWS,
    SCALE,
    SHIFT,
    Inputs,
    Keys,
    PerHead,
    Values,
    kept,
    key_on_edge,
    prefetch_edge,
    row_unless_removed,
    score_of,
    unless_removed,
    value_on_edge,
)
from edgewise.ops.numba.formulas import (
    add_product,
    dot,
    filled,
    read,
    write,
    write_product,
)
from edgewise.ops.numba.lanes import Lanes, fma, where
from edgewise.ops.numba.launch import Kernel, Rows, Span, edge_ahead, edge_at, inlined
from edgewise.ops.numba.rows import (
    per_head,
    prefetch,
    present,
    row_update,
    scratch,
)
from edgewise.ops.numba.tiles import (
    Tile,
    exponentiate,
    first_tile,
    next_tile,
    part_of,
    resume,
    slots_like,
)

# The shifts and scales are copied beside δ into four rows of `facts` for each target, so that an
# edge finds all three in the fewest cache lines.
FACT_ROWS, DELTA = 4, SAVED_ROWS


class Gradients(NamedTuple):
    """`own` is that of the keys in the pass by source, and of the queries in the pass by target."""

    own: Keys
    value: Values
    edge_key: Annotated[Any, TableOf("key_width", only_if="extras")]
    edge_value: Annotated[Any, TableOf("value_width", only_if="extras")]
    score_weight: Keys
    """One partial sum per span, from each pass."""


@row_update
def add_slopes(row: Lanes, grad: Lanes, query: Lanes, key: Lanes, slope: Lanes) -> Lanes:
    return fma(grad, where(query + key > 0.0, 1.0, slope), row)


@row_update
def add_weight_gradient(row: Lanes, slopes: Lanes, term: Lanes) -> Lanes:
    """leaky(q + k) is q + k times its slope, so the weight's gradient splits into one part for each
    term, which reuses that term's sum of slopes."""
    return where(slopes.equals(0.0), row, fma(slopes, term, row))


@Kernel
def gather_facts(
    span: Span, rows: int, grad: Values, out: Values, saved: PerHead, facts: PerHead
) -> None:
    """A worker owns targets, and writes their `facts`."""
    for target in range(span.start, span.stop):
        write(facts[FACT_ROWS * target + SHIFT], saved[SAVED_ROWS * target + SHIFT])
        write(facts[FACT_ROWS * target + SCALE], saved[SAVED_ROWS * target + SCALE])
        write(facts[FACT_ROWS * target + DELTA], dot(grad[target], out[target]))


@per_head
def weighted(weight: Lanes, number: Lanes) -> Lanes:
    return where(weight.equals(0.0), 0.0, weight * number)


@Kernel
def softmax_backward(
    span: Span, rows: Rows, grad: PerHead, weights: PerHead, scores: PerHead
) -> None:
    """A worker owns targets, and turns the gradient of their edges' weights into ∂s."""
    for target in range(span.start, span.stop):
        start, stop = rows.offsets[target], rows.offsets[target + 1]
        delta = filled(weights[0], 0.0)
        for position in range(start, stop):
            edge = edge_at(rows, target, position)[1]
            delta = delta + weighted(weights[edge], grad[edge])
        for position in range(start, stop):
            edge = edge_at(rows, target, position)[1]
            write(scores[edge], weighted(weights[edge], read(grad[edge]) - delta))


@Kernel
def backward(
    span: Span,
    rows: Rows,
    by_source: Annotated[Any, Fixed("by_source")],
    x: Inputs,
    grad: Values,
    facts: PerHead,
    grad_scores: PerHead,
    known: bool,
    grads: Gradients,
) -> None:
    """A worker owns sources in the first pass and targets in the second, so none needs atomics.

    ∂s is read from `grad_scores` if `known`. Otherwise it is computed, and left there if there is
    room, which spares the second pass the values. The first pass writes the gradients of all rows
    but the queries.
    """
    slots, grad_weight = slots_like(facts), write(scratch(x.key), 0.0)
    tile = first_tile(rows, span)
    while tile.first_row < span.stop:
        if not known:
            _rescore(span, rows, tile, slots, by_source, x, facts)
            exponentiate(slots, tile)
            _through_values(span, rows, tile, slots, by_source, x, grad, facts, grad_scores, grads)
        _through_scores(
            span, rows, tile, slots, by_source, x, grad_scores, known, grads, grad_weight
        )
        tile = next_tile(rows, span, tile)
    if present(grads.score_weight):
        write(grads.score_weight[span.number], grad_weight)


@inlined
def _rescore(
    span: Span, rows: Rows, tile: Tile, slots: Any, by_source: bool, x: Inputs, facts: Any
) -> None:
    """Fill the slots with s − m."""
    end, key_space = rows.offsets[span.stop], scratch(x.key)
    for row in range(tile.first_row, tile.stop_row):
        start, stop, _, _ = part_of(rows, row, tile)
        for position in range(start, stop):
            other, edge = edge_ahead(rows, position, end)
            prefetch(x.query[other] if by_source else x.key[other])
            prefetch(facts[FACT_ROWS * other])
            prefetch_edge(x.edge_key, edge)
            prefetch_edge(x.bias, edge)

            other, edge = edge_at(rows, row, position)
            target, source = (other, row) if by_source else (row, other)
            score = score_of(x, target, source, edge, key_space)
            write(
                slots[position - tile.start],
                score - read(facts[FACT_ROWS * target + SHIFT]),
            )


@inlined
def _through_values(
    span: Span,
    rows: Rows,
    tile: Tile,
    slots: Any,
    by_source: bool,
    x: Inputs,
    grad: Any,
    facts: Any,
    grad_scores: Any,
    grads: Gradients,
) -> None:
    """Turn the slots' powers into ∂s, and find the gradients of the values."""
    end = rows.offsets[span.stop]
    grad_value, value_space, grad_space = scratch(x.value), scratch(x.value), scratch(x.value)
    for row in range(tile.first_row, tile.stop_row):
        start, stop, begins, _ = part_of(rows, row, tile)
        if by_source:
            resume(grad_value, grads.value[row], begins)
        for position in range(start, stop):
            other, edge = edge_ahead(rows, position, end)
            prefetch(grad[other] if by_source else x.value[other])
            prefetch(grad_scores[edge])
            prefetch_edge(x.edge_value, edge)
            prefetch_edge(grads.edge_value, edge)

            other, edge = edge_at(rows, row, position)
            target, source = (other, row) if by_source else (row, other)
            slot, fact = slots[position - tile.start], FACT_ROWS * target
            weight, delta = (
                read(slot) * read(facts[fact + SCALE]),
                read(facts[fact + DELTA]),
            )
            if present(x.bias):
                bias = read(x.bias[edge])
                weight, delta = unless_removed(weight, bias), unless_removed(delta, bias)
            used = weight
            if x.dropout.threshold:
                used = weight * kept(x.dropout, weight, edge, span.head)
            grad_out = row_unless_removed(x, edge, grad[target], grad_space)
            value = value_on_edge(x, source, edge, value_space)
            grad_score = used * dot(grad_out, value) - weight * delta
            if by_source:
                add_product(grad_value, used, grad_out)
                if present(grad_scores):
                    write(grad_scores[edge], grad_score)
                if present(grads.edge_value):
                    write_product(grads.edge_value[edge], used, grad_out)
            write(slot, grad_score)
        if by_source:
            write(grads.value[row], grad_value)


@inlined
def _through_scores(
    span: Span,
    rows: Rows,
    tile: Tile,
    slots: Any,
    by_source: bool,
    x: Inputs,
    grad_scores: Any,
    known: bool,
    grads: Gradients,
    grad_weight: Any,
) -> None:
    """From ∂s to the gradients of what was scored."""
    end, grad_own = rows.offsets[span.stop], scratch(x.key)
    query_space, key_space, edge_space = scratch(x.key), scratch(x.key), scratch(x.key)
    additive, weight_row, factor = x.score.additive, x.score.weight[0], x.score.factor
    for row in range(tile.first_row, tile.stop_row):
        start, stop, begins, ends = part_of(rows, row, tile)
        resume(grad_own, grads.own[row], begins)
        for position in range(start, stop):
            other, edge = edge_ahead(rows, position, end)
            prefetch_edge(grads.edge_key, edge)
            if known:
                prefetch(x.query[other] if by_source else x.key[other])
                prefetch(grad_scores[edge])
                prefetch_edge(x.edge_key, edge)
                prefetch_edge(x.bias, edge)

            other, edge = edge_at(rows, row, position)
            target, source = (other, row) if by_source else (row, other)
            grad_score = read(grad_scores[edge] if known else slots[position - tile.start])
            query, key = x.query[target], x.key[source]
            if additive or by_source:
                query = row_unless_removed(x, edge, query, query_space)
            if additive or not by_source:
                key = row_unless_removed(
                    x, edge, key_on_edge(x, source, edge, key_space), key_space
                )
            if additive:
                add_slopes(grad_own, grad_score, query, key, factor)
            else:
                # Scaling each term keeps the sum finite wherever the gradient is.
                grad_score = grad_score * factor
                add_product(grad_own, grad_score, query if by_source else key)
            if by_source and additive and present(x.edge_key):
                add_slopes(write(edge_space, 0.0), grad_score, query, key, factor)
                add_weight_gradient(grad_weight, edge_space, x.edge_key[edge])
                if present(grads.edge_key):
                    write_product(grads.edge_key[edge], edge_space, weight_row)
            elif by_source and present(grads.edge_key):
                write_product(grads.edge_key[edge], query, grad_score)
        if ends and additive:
            write_product(grads.own[row], grad_own, weight_row)
            add_weight_gradient(grad_weight, grad_own, x.key[row] if by_source else x.query[row])
        else:
            write(grads.own[row], grad_own)
