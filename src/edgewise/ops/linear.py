"""Linear maps of many rows, which take most of a layer's time on a sparse graph."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from edgewise.graph.modes import is_autocast
from edgewise.ops.dispatch import allows_cpu_kernels, is_eager
from edgewise.ops.library import kernel
from edgewise.ops.pages import fresh
from edgewise.ops.tables import dense_rows
from edgewise.torch_compat import (
    are_ordinary_tensors,
    get_direct_apply,
    has_saved_tensor_hooks,
    is_traced,
)

MIN_ROWS = 256
"""With fewer, rearranging the weights takes too large a share of the time."""
MIN_PRODUCTS = 8_000_000
"""Multiplications that make up for a backward pass in Python. A row counts for `ROW_PRODUCTS`
more, since BLAS is slow on narrow ones."""
ROW_PRODUCTS = 800
MIN_SHARED = 50_000
"""Without the kernels, an input of this size still gains from adding up its gradients in place."""
MIN_OUTPUTS = 4
MAX_WEIGHTS = 2**19
"""BLAS is better with fewer outputs, and with matrices that outgrow a core's cache."""

# Elsewhere the kernels are untimed, and BLAS may have a matrix unit to call on.
_WIDE_VECTORS = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")

Map = tuple[Tensor, Tensor | None]
"""A matrix `[outputs, inputs]`, and what to add: nothing, a bias, or a row for each row."""


def linear(x: Tensor, weight: Tensor, addend: Tensor | None = None) -> Tensor:
    """x Wᵀ + addend, by the faster means."""
    if has_many_rows(x) and gains(x, [weight]):
        return linear_maps(x, (weight, addend))[0]
    return _by_pytorch(x, weight, addend)


def has_many_rows(x: Any) -> bool:
    """The first condition for `linear_maps`, which turns small calls away in little time."""
    return not is_traced() and isinstance(x, Tensor) and x.dim() == 2 and x.shape[0] >= MIN_ROWS


def gains(x: Tensor, weights: Sequence[Tensor]) -> bool:
    """The second: whether it may stand in for a call to PyTorch for each matrix, and is faster."""
    shared = len(weights) > 1 and x.requires_grad and x.numel() >= MIN_SHARED
    return (
        (shared or (x.is_cpu and _is_long(x, weights)))
        and x.layout == torch.strided
        and x.is_floating_point()
        and not x.is_meta
        and is_eager()
        and not is_autocast(x)
        # A checkpoint may be recomputed after hooks have changed what is called. It would then
        # take PyTorch's saved tensors for ours.
        and not has_saved_tensor_hooks()
    )


def linear_maps(x: Tensor, *maps: Map) -> tuple[Tensor, ...]:
    """x Wᵀ + b for each W and b."""
    parameters = [parameter for pair in maps for parameter in pair]
    if torch.is_grad_enabled():
        return _apply(x, *parameters)
    return _forward(x, parameters, _suits_kernels(x, parameters))


def _is_long(x: Tensor, weights: Sequence[Tensor]) -> bool:
    sizes = [weight.numel() for weight in weights]
    return (
        _WIDE_VECTORS
        and x.shape[0] * (sum(sizes) + ROW_PRODUCTS) >= MIN_PRODUCTS
        and 0 < min(sizes) <= max(sizes) <= MAX_WEIGHTS
        and sum(sizes) >= MIN_OUTPUTS * x.shape[1]
    )


def _suits_kernels(x: Tensor, parameters: Sequence[Any]) -> bool:
    """Kernels check no bounds, so whatever is out of shape goes to PyTorch, to be refused there."""
    (rows, width), weights = x.shape, parameters[::2]
    for weight, addend in zip(weights, parameters[1::2], strict=True):
        outputs = weight.shape[0]
        if weight.shape != (outputs, width):
            return False
        if addend is not None and addend.shape not in ((outputs,), (rows, outputs)):
            return False
    return _can_be_read([x, *parameters]) and _is_long(x, weights) and allows_cpu_kernels()


def _can_be_read(tensors: Sequence[Any]) -> bool:
    dtype = tensors[0].dtype
    return (
        dtype in (torch.float32, torch.float64)
        and are_ordinary_tensors(tensors)
        and all(x is None or (x.is_cpu and x.dtype == dtype) for x in tensors)
    )


def _by_pytorch(x: Tensor, weight: Tensor, addend: Tensor | None) -> Tensor:
    if addend is None or addend.dim() == 1:
        return torch.nn.functional.linear(x, weight, addend)
    return torch.addmm(addend, x, weight.T)


def _forward(x: Tensor, parameters: Sequence[Any], kernels: bool) -> tuple[Tensor, ...]:
    maps = list(zip(parameters[::2], parameters[1::2], strict=True))
    if not kernels:
        return tuple(_by_pytorch(x, *pair) for pair in maps)
    x = dense_rows(x)
    orders = [
        (fresh(x.dtype, x.shape[0], weight.shape[0]), x, weight.contiguous(), dense_rows(addend))
        for weight, addend in maps
    ]
    kernel("numba", "linear", "apply")(orders, transposed=True)
    return tuple(order[0] for order in orders)


def _input_gradient(grads: Sequence[Tensor], weights: Sequence[Tensor], kernels: bool) -> Tensor:
    pairs = zip(grads, weights, strict=True)
    if not kernels:
        total = torch.mm(*next(pairs))
        # Under `vmap`, the zero gradient of an unused output is not batched like the others.
        addmm = Tensor.addmm_ if are_ordinary_tensors(grads) else Tensor.addmm
        for pair in pairs:
            total = addmm(total, *pair)
        return total
    total = fresh(grads[0].dtype, grads[0].shape[0], weights[0].shape[1])
    orders = [
        (total, grad, weight.contiguous(), total if number else None)
        for number, (grad, weight) in enumerate(pairs)
    ]
    kernel("numba", "linear", "apply")(orders, transposed=False)
    return total


def _summed_products(pairs: Sequence[tuple[Any, Any]], kernels: bool) -> list[Tensor]:
    if kernels and pairs:
        return kernel("numba", "linear", "summed_products")(pairs)
    return [right.sum(0) if left is None else left.T @ right for left, right in pairs]


class _LinearMaps(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *parameters: Any) -> tuple[Tensor, ...]:
        needed = ctx.needs_input_grad
        weights = parameters[::2] if needed[0] else ()
        ctx.save_for_backward(x if any(needed[1::2]) else None, *weights)
        ctx.are_biases = [addend is not None and addend.dim() == 1 for addend in parameters[1::2]]
        ctx.kernels = _suits_kernels(x, parameters)
        return _forward(x, parameters, ctx.kernels)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        (x, *weights), needed = ctx.saved_tensors, ctx.needs_input_grad
        kernels = (
            ctx.kernels and not torch.is_grad_enabled() and _can_be_read([*grads, x, *weights])
        )
        if kernels:
            x, grads = dense_rows(x), tuple(map(dense_rows, grads))
        found: list[Any] = [None] * len(needed)
        pairs = {}
        for number, (grad, is_bias) in enumerate(zip(grads, ctx.are_biases, strict=True)):
            weight, addend = 2 * number + 1, 2 * number + 2
            if needed[weight]:
                pairs[weight] = grad, x
            if needed[addend] and is_bias:
                pairs[addend] = None, grad
            elif needed[addend]:
                found[addend] = grad
        with nullcontext() if kernels else torch.autocast(grads[0].device.type, enabled=False):
            if needed[0]:
                found[0] = _input_gradient(grads, weights, kernels)
            totals = _summed_products([*pairs.values()], kernels)
        for place, total in zip(pairs, totals, strict=True):
            found[place] = total
        return tuple(found)


_apply = get_direct_apply(_LinearMaps)
