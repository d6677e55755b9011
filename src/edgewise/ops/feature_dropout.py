"""Dropout of features. On a CPU, PyTorch draws its mask one number at a time, on one thread."""

from typing import Any

import torch
from torch import Tensor

from edgewise.ops.dispatch import allows_cpu_kernels, is_eager
from edgewise.ops.dropout import LANES, factors, new_seed
from edgewise.ops.library import kernel
from edgewise.torch_compat import are_ordinary_tensors

MIN_NUMBERS = 8_000
"""With fewer, PyTorch's dropout takes no longer than a backward pass in Python."""


def drop(x: Tensor, rate: float) -> Tensor:
    """Zero each number with probability `rate`, and scale up the rest. It follows the seed."""
    if (
        is_eager()
        and type(x) is Tensor
        and x.is_cpu
        and x.dtype in (torch.float32, torch.float64)
        and x.layout == torch.strided
        and not x.is_nested
        and x.numel() >= MIN_NUMBERS
        and 0 < rate < 1
    ):
        return _Drop.apply(x, new_seed(x.device), rate)
    return torch.nn.functional.dropout(x, rate)


def _dropped(x: Tensor, seed: Tensor, rate: float) -> Tensor:
    """Both ways drop the same numbers, since a checkpoint may be recomputed the other way."""
    if are_ordinary_tensors([x]) and allows_cpu_kernels():
        return kernel("numba", "feature_dropout", "apply")(x, seed, rate)
    lines = torch.empty(-(-x.numel() // LANES), LANES, dtype=x.dtype, device=x.device)
    return x * factors(seed, rate, lines).flatten()[: x.numel()].view(x.shape)


class _Drop(torch.autograd.Function):
    """The gradient is dropped just as the input was, so no mask is kept."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, seed: Tensor, rate: float) -> Tensor:
        ctx.seed, ctx.rate = seed, rate
        return _dropped(x, seed, rate)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        again = torch.is_grad_enabled() and is_eager() and are_ordinary_tensors([grad])
        return (_Drop.apply if again else _dropped)(grad, ctx.seed, ctx.rate), None, None
