"""Sums, means and extremes of messages, forward and backward.

A message is weight[e] · x[j], or relu(x[j] + edge_term[e]) given those, or x[e] if `per_edge`.
Minima are maxima with `sign` −1.
"""

import math
from typing import Annotated, Any, NamedTuple

import torch

from edgewise.ops.numba.arguments import ArrayOf, Fixed, TableOf
from edgewise.ops.numba.formulas import add_product, dot, write, write_product
from edgewise.ops.numba.lanes import Lanes, isnan, where
from edgewise.ops.numba.launch import (
    Kernel,
    Rows,
    Span,
    edge_ahead,
    edge_at,
    inlined,
)
from edgewise.ops.numba.rows import first_head, prefetch, present, row_update, scratch


class Layout(NamedTuple):
    """What a kernel is compiled for. It sees a block of columns as one head."""

    dtype: torch.dtype
    width: int
    x_dtype: torch.dtype
    extreme: bool
    heads: int = 1


Features = Annotated[Any, TableOf("width")]


class Messages(NamedTuple):
    x: Annotated[Any, TableOf("width", "x_dtype")]
    weight: Annotated[Any, ArrayOf()]
    edge_term: Annotated[Any, TableOf("width", "x_dtype")]
    per_edge: bool
    extreme: Annotated[Any, Fixed("extreme")]
    mean: bool
    sign: float


@row_update
def keep_larger(row: Lanes, weight: Lanes, x: Lanes) -> Lanes:
    message = weight * x
    return where((message > row) | isnan(message), message, row)


@row_update
def write_quotient(row: Lanes, total: Lanes, count: Lanes) -> Lanes:
    return total / where(count > 1.0, count, 1.0)


@row_update
def count_ties(row: Lanes, weight: Lanes, x: Lanes, extreme: Lanes) -> Lanes:
    return where((weight * x).equals(extreme), row + 1.0, row)


@row_update
def write_if_tied(row: Lanes, share: Lanes, weight: Lanes, x: Lanes, extreme: Lanes) -> Lanes:
    return where((weight * x).equals(extreme), share, 0.0)


@row_update
def add_rectified(row: Lanes, x: Lanes, term: Lanes) -> Lanes:
    return row + where(x + term < 0.0, 0.0, x + term)


@row_update
def write_if_positive(row: Lanes, share: Lanes, x: Lanes, term: Lanes) -> Lanes:
    return where(x + term > 0.0, share, 0.0)


@inlined
def weight_of(messages: Messages, edge: int) -> float:
    return messages.weight[edge] if present(messages.weight) else messages.sign * messages.sign


@Kernel
def forward(span: Span, rows: Rows, messages: Messages, out: Features) -> None:
    """A worker owns targets: it reads their messages and writes their results."""
    x, result = messages.x, scratch(out)
    end = rows.offsets[span.stop]
    for target in range(span.start, span.stop):
        start, stop = rows.offsets[target], rows.offsets[target + 1]
        write(result, -math.inf if messages.extreme and stop > start else 0.0)
        for position in range(start, stop):
            source, edge = edge_ahead(rows, position, end)
            prefetch(x[edge if messages.per_edge else source])
            if present(messages.edge_term):
                prefetch(messages.edge_term[edge])

            source, edge = edge_at(rows, target, position)
            row, weight = x[edge if messages.per_edge else source], weight_of(messages, edge)
            if messages.extreme:
                keep_larger(result, messages.sign * weight, row)
            elif present(messages.edge_term):
                add_rectified(result, row, messages.edge_term[edge])
            else:
                add_product(result, weight, row)
        if messages.mean:
            write_quotient(out[target], result, float(stop - start))
        else:
            write_product(out[target], result, messages.sign)


@Kernel
def share_out(
    span: Span, rows: Rows, messages: Messages, grad: Features, out: Features, shares: Features
) -> None:
    """A worker owns targets, and divides their gradient among the messages that made the result.

    It writes one share per target, or if `per_edge` the finished gradient of each message.
    """
    x, share = messages.x, scratch(out)
    for target in range(span.start, span.stop):
        start, stop = rows.offsets[target], rows.offsets[target + 1]
        if messages.extreme:
            write(share, 0.0)
            for position in range(start, stop):
                source, edge = edge_at(rows, target, position)
                row = x[edge if messages.per_edge else source]
                count_ties(share, weight_of(messages, edge), row, out[target])
            write_quotient(share, grad[target], share)
        else:
            write_quotient(share, grad[target], float(stop - start if messages.mean else 1))
        if not messages.per_edge:
            write(shares[target], share)
            continue
        for position in range(start, stop):
            edge = edge_at(rows, target, position)[1]
            if messages.extreme:
                write_if_tied(shares[edge], share, 1.0, x[edge], out[target])
            else:
                write(shares[edge], share)


@Kernel
def collect_shares(
    span: Span,
    rows: Rows,
    messages: Messages,
    out: Features,
    shares: Features,
    grad_x: Features,
    grad_term: Features,
    grad_weight: Annotated[Any, ArrayOf()],
) -> None:
    """A worker owns sources: it writes their and their edges' gradients, or adds to them."""
    x, total, space = messages.x, scratch(out), scratch(out)
    end = rows.offsets[span.stop]
    for source in range(span.start, span.stop):
        write(total, 0.0)
        for position in range(rows.offsets[source], rows.offsets[source + 1]):
            prefetch(shares[edge_ahead(rows, position, end)[0]])

            target, edge = edge_at(rows, source, position)
            share, weight = shares[target], weight_of(messages, edge)
            if messages.extreme:
                share = write_if_tied(space, share, weight, x[source], out[target])
            elif present(messages.edge_term):
                into = grad_term[edge] if present(grad_term) else space
                share = write_if_positive(into, share, x[source], messages.edge_term[edge])
            add_product(total, weight, share)
            if present(grad_weight):
                grad_weight[edge] += first_head(dot(share, x[source]))
        write(grad_x[source], total)
