"""Tensors as kernels want them: tables, whose rows are contiguous and may lie at any stride."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

BLOCK_WIDTH = 128
"""Wider rows are aggregated in blocks of this many columns, which share one compiled kernel."""


def computing_type(x: Tensor) -> torch.dtype:
    return torch.float64 if x.dtype == torch.float64 else torch.float32


def widened(x: Any) -> Any:
    """A half-precision tensor in float32. Others, and None, pass unchanged."""
    return x.float() if x is not None and x.dtype.itemsize == 2 else x


def dense_rows(tensor: Any) -> Any:
    """Make a tensor a table, copying it only if a row is not contiguous in itself."""
    if tensor is None or tensor.is_contiguous():
        return tensor
    if tensor.stride(-1) == 1 and (tensor.dim() == 2 or tensor.stride(1) == tensor.shape[2]):
        return tensor
    return tensor.contiguous()


def column_blocks(*tables: Any) -> Iterator[tuple[int, int, Sequence[Any]]]:
    """Yield the width, the count and the tables' columns: for whole blocks, then for the rest."""
    width = tables[0].shape[1]
    whole = width - width % BLOCK_WIDTH
    if whole in (0, width):
        if width:
            yield min(width, BLOCK_WIDTH), max(1, whole // BLOCK_WIDTH), tables
        return
    yield BLOCK_WIDTH, whole // BLOCK_WIDTH, [x if x is None else x[:, :whole] for x in tables]
    yield width - whole, 1, [x if x is None else x[:, whole:] for x in tables]
