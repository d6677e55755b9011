"""One step of a three-term recurrence with a sparse matrix, as Chebyshev polynomials take."""

from typing import Annotated, Any, NamedTuple

import torch

from edgewise.ops.numba.arguments import ArrayOf, TableOf
from edgewise.ops.numba.formulas import add_product, write
from edgewise.ops.numba.lanes import Lanes, fma
from edgewise.ops.numba.launch import Kernel, Rows, Span
from edgewise.ops.numba.rows import present, row_update, scratch

COLUMNS = 16
"""Blocks are a multiple of this wide: a cache line of float32."""

Block = Annotated[Any, TableOf(COLUMNS)]


class Layout(NamedTuple):
    dtype: torch.dtype
    heads: int = 1


@row_update
def _advance(previous: Lanes, product: Lanes, current: Lanes, scale: Lanes, shift: Lanes) -> Lanes:
    return fma(scale, product, shift * current) - previous


@Kernel
def recur(
    span: Span,
    rows: Rows,
    values: Annotated[Any, ArrayOf()],
    scale: float,
    shift: float,
    current: Block,
    previous: Block,
    push: Block,
    strengths: Block,
    step: int,
) -> None:
    """previous ← scale · matrix · current + shift · current − previous + strengths[step] ∘ push

    A worker owns rows of `previous`. The matrix has `values` in the order of `rows.neighbours`.
    """
    product = scratch(current)
    for row in range(span.start, span.stop):
        write(product, 0.0)
        for position in range(rows.offsets[row], rows.offsets[row + 1]):
            add_product(product, values[position], current[rows.neighbours[position]])
        _advance(previous[row], product, current[row], scale, shift)
        if present(push):
            add_product(previous[row], strengths[step], push[row])
