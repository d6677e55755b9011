"""Attention's forward pass, for every option.

For an edge with score s, whose target has the shift m and the scale 1/Σ exp(s − m):

    weight p = exp(s − m) · scale        out = Σ p · keep · v

With no value the result is the weights themselves, and with no key either a softmax of the bias.
"""

from typing import Any

from edgewise.ops.numba.attention_edges import (
    SAVED_ROWS,
    SCALE,
    SHIFT,
    Inputs,
    PerEdge,
    PerHead,
    Values,
    kept,
    prefetch_edge,
    score_of,
    unless_removed,
    value_on_edge,
)
from edgewise.ops.numba.formulas import (
    add_product,
    filled,
    inverse_or_zero,
    larger,
    lowest,
    read,
    shifted_exp,
    write,
    write_product,
)
from edgewise.ops.numba.lanes import Lanes, fabs, where
from edgewise.ops.numba.launch import Kernel, Rows, Span, edge_ahead, edge_at, inlined
from edgewise.ops.numba.rows import (
    any_head,
    per_head,
    prefetch,
    present,
    scratch,
)
from edgewise.ops.numba.tiles import (
    Tile,
    exponentiate,
    first_tile,
    next_tile,
    part_of,
    slots_like,
)

UNSHIFTED = 16.0
"""A target whose highest score is this near zero needs no shift, which spares most a loop."""


@per_head
def shift_for(highest: Lanes) -> Lanes:
    return where(fabs(highest) > UNSHIFTED, highest, 0.0)


@per_head
def divide_or_zero(numerator: Lanes, denominator: Lanes) -> Lanes:
    return where(denominator.equals(0.0), 0.0, numerator / denominator)


@any_head
def differ(first: Lanes, second: Lanes) -> Lanes:
    return fabs(first - second) > 0.0


@Kernel
def forward(
    span: Span, rows: Rows, x: Inputs, out: Values, weights: PerEdge, saved: PerHead
) -> None:
    """A worker owns targets: it reads their sources, and writes their results and normalisers."""
    slots, highest = slots_like(saved), filled(saved[0], 0.0)
    tile = first_tile(rows, span)
    while tile.first_row < span.stop:
        highest = _score(span, rows, tile, slots, x, weights, saved, highest)
        exponentiate(slots, tile)
        _add_up(span, rows, tile, slots, x, out, weights, saved)
        tile = next_tile(rows, span, tile)


@inlined
def _score(
    span: Span,
    rows: Rows,
    tile: Tile,
    slots: Any,
    x: Inputs,
    weights: Any,
    saved: Any,
    highest: Any,
) -> Any:
    """Fill the slots with s − m. `highest` carries a long row's highest score to its next tile."""
    end, key_space = rows.offsets[span.stop], scratch(x.key)
    for target in range(tile.first_row, tile.stop_row):
        start, stop, begins, _ = part_of(rows, target, tile)
        highest = lowest(highest) if begins else highest
        for position in range(start, stop):
            source, edge = edge_ahead(rows, position, end)
            prefetch(x.key[source])
            prefetch_edge(x.edge_key, edge)
            prefetch_edge(x.bias, edge)

            source, edge = edge_at(rows, target, position)
            score = score_of(x, target, source, edge, key_space)
            highest = larger(score, highest)
            write(slots[position - tile.start], score)
            if present(weights):
                write(weights[edge], score)
        shift, before = shift_for(highest), saved[SAVED_ROWS * target + SHIFT]
        if differ(shift, 0.0):
            for slot in range(start - tile.start, stop - tile.start):
                write(slots[slot], read(slots[slot]) - shift)
        if not begins and differ(shift, before):
            shrink, so_far = shifted_exp(before, shift), saved[SAVED_ROWS * target + SCALE]
            write_product(so_far, so_far, shrink)
        write(before, shift)
    return highest


@inlined
def _add_up(
    span: Span, rows: Rows, tile: Tile, slots: Any, x: Inputs, out: Any, weights: Any, saved: Any
) -> None:
    """Sum the weighted values. Until a row ends, its total stands in for its scale.

    Powers are normalised before they multiply the values, so `summed` is always a weighted mean. A
    sum of unnormalised terms would overflow or underflow where the result does not.
    """
    end, summed, value_space = rows.offsets[span.stop], scratch(x.value), scratch(x.value)
    for target in range(tile.first_row, tile.stop_row):
        start, stop, begins, ends = part_of(rows, target, tile)
        saved_scale = saved[SAVED_ROWS * target + SCALE]
        total = filled(saved_scale, 0.0) if begins else read(saved_scale)
        for slot in range(start - tile.start, stop - tile.start):
            total = total + read(slots[slot])
        scale = inverse_or_zero(total)
        if begins:
            write(summed, 0.0)
        else:
            write_product(summed, out[target], divide_or_zero(saved_scale, total))
        for position in range(start, stop):
            source, edge = edge_ahead(rows, position, end)
            prefetch(x.value[source])
            prefetch_edge(x.edge_value, edge)

            source, edge = edge_at(rows, target, position)
            weight = read(slots[position - tile.start]) * scale
            if x.dropout.threshold:
                weight = weight * kept(x.dropout, weight, edge, span.head)
            add_product(summed, weight, value_on_edge(x, source, edge, value_space))
        write(out[target], summed)
        write(saved_scale, scale if ends else total)
        if ends and present(weights):
            _normalise(rows, target, weights, saved[SAVED_ROWS * target + SHIFT], scale)


@inlined
def _normalise(rows: Rows, target: int, weights: Any, shift: Any, scale: Any) -> None:
    """Turn the scores of one target's edges into their weights."""
    for position in range(rows.offsets[target], rows.offsets[target + 1]):
        weight = weights[edge_at(rows, target, position)[1]]
        score = read(weight)
        write(weight, unless_removed(shifted_exp(score, shift) * scale, score))
