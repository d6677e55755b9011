"""Dropout of a tensor's numbers, a line of `LANES` at a time."""

from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor

from edgewise.ops.dropout import LANES
from edgewise.ops.numba.arguments import TableOf
from edgewise.ops.numba.attention_edges import Dropout, kept
from edgewise.ops.numba.formulas import read, write_product
from edgewise.ops.numba.launch import MAX_SPANS, SPAN_WORK, Kernel, Span
from edgewise.ops.numba.part_rows import read_first, write_first
from edgewise.ops.numba.rows import scratch
from edgewise.ops.pages import fresh

Lines = Annotated[Any, TableOf(1)]


class _Layout(NamedTuple):
    dtype: torch.dtype
    heads: int = LANES


def apply(x: Tensor, seed: Tensor, rate: float) -> Tensor:
    x, out, count = x.contiguous(), fresh(x.dtype, *x.shape), x.numel()
    lines = [tensor.as_strided((1, 1), (LANES, 1)) for tensor in (x, out)]
    spans = min(count // SPAN_WORK + 1, MAX_SPANS)
    _drop(_Layout(x.dtype), spans, 1, -(-count // LANES), count, Dropout.of(seed, rate), *lines)
    return out


@Kernel
def _drop(span: Span, lines: int, count: int, dropout: Dropout, x: Lines, out: Lines) -> None:
    """A worker owns lines, of which the last may be partly filled."""
    space = scratch(x)
    for line in range(span.start, span.stop):
        filled = min(count - line * LANES, LANES)
        row = x[line] if filled == LANES else read_first(space, x[line], filled)
        factor = kept(dropout, read(row), line, 0)
        if filled == LANES:
            write_product(out[line], row, factor)
        else:
            write_first(out[line], write_product(space, row, factor), filled)
