"""Large buffers that are quick to write for the first time."""

import ctypes
import mmap
from functools import cache
from typing import Any

import torch
from torch import Tensor

HUGE_PAGE = 2**21
_CPU = torch.device("cpu")


def fresh(dtype: torch.dtype, *shape: int) -> Tensor:
    """`torch.empty` on the CPU, in huge pages where Linux grants them, as NumPy's arrays are.

    Faulting in ordinary pages can take longer than the arithmetic that fills them.
    """
    tensor = torch.empty(*shape, dtype=dtype, device=_CPU)
    if tensor.nbytes >= 2 * HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        skip = -tensor.data_ptr() % mmap.PAGESIZE
        # It is only advice, and may fail.
        _madvise()(tensor.data_ptr() + skip, tensor.nbytes - skip, mmap.MADV_HUGEPAGE)
    return tensor


@cache
def _madvise() -> Any:
    function = ctypes.CDLL(None).madvise
    function.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    return function
