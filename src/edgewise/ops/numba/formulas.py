"""Row arithmetic that several kernels share."""

import torch

from edgewise.ops.numba.lanes import Lanes, exp, fma, where
from edgewise.ops.numba.rows import head_sums, per_head, row_update


@per_head
def read(row: Lanes) -> Lanes:
    return row


@row_update
def write(row: Lanes, new: Lanes) -> Lanes:
    return new


@row_update
def write_sum(row: Lanes, first: Lanes, second: Lanes) -> Lanes:
    return first + second


@row_update
def write_product(row: Lanes, first: Lanes, second: Lanes) -> Lanes:
    return first * second


@row_update
def add_product(row: Lanes, first: Lanes, second: Lanes) -> Lanes:
    return fma(first, second, row)


@head_sums
def dot(first: Lanes, second: Lanes) -> tuple[Lanes, Lanes]:
    return first, second


@per_head
def filled(shape: Lanes, number: Lanes) -> Lanes:
    """`number` for each head. `shape` lends its type, and is not read."""
    return number


@per_head
def inverse_or_zero(total: Lanes) -> Lanes:
    return where(total.equals(0.0), 0.0, 1.0 / total)


@per_head
def lowest(shape: Lanes) -> Lanes:
    return shape.like(torch.finfo(torch.float64 if shape.is_double else torch.float32).min)


@per_head
def larger(first: Lanes, second: Lanes) -> Lanes:
    return where(first > second, first, second)


@per_head
def shifted_exp(score: Lanes, shift: Lanes) -> Lanes:
    return exp(score - shift)
