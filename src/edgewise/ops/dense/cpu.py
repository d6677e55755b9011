"""Dense attention on real CPU tensors: PyTorch's fused kernel, called directly on each rectangle.

A masked pair gets a weight of zero, which still lets NaN and infinity through, and PyTorch sums
the values before it normalises, which can overflow. So a call whose result is not finite is done
again by our kernels, and gives what they give.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from edgewise.graph import Graph, band_of, packing_of
from edgewise.graph.packing import Run
from edgewise.ops.autograd import Tensors, pull_back, spread
from edgewise.ops.dense import masks
from edgewise.ops.dense.rectangles import Cover, Rectangle, Side, cover_of, needs_mask
from edgewise.ops.tables import computing_type
from edgewise.torch_compat import (
    HAS_CPU_FLASH_ATTENTION,
    are_gradients_batched,
    are_transforms_active,
    cpu_flash_attention,
    cpu_flash_attention_backward,
    get_saved_attention_inputs,
    has_cpu_instructions,
    has_saved_tensor_hooks,
    is_traced,
)

MAX_SCALAR_SCORES = 16
"""With more scores than one vector holds, PyTorch's maximum passes NaN on."""
MAX_LOG_TOTAL = 1e4
"""PyTorch keeps log Σ exp(s) for backward as one number. Beyond this, as under a bias of −10⁹ on
all of a target's edges, too few of its digits are left for the weights."""


class _Call(NamedTuple):
    cover: Cover
    scale: float
    by_edges: Callable[[Tensors], Tensor]


def serves(x: Tensor) -> bool:
    return HAS_CPU_FLASH_ATTENTION and x.is_cpu and not is_traced() and not are_transforms_active()


def _can_read_gradient(grad: Tensor) -> bool:
    return serves(grad) and not are_gradients_batched()


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    graph: Graph,
    scale: float,
    bias: Tensor | None,
    by_edges: Callable[[Tensors], Tensor],
) -> Tensor:
    packing, band, dtype = packing_of(graph), band_of(graph), computing_type(query)
    mask = None
    if band is None or bias is not None:
        band, mask = None, masks.of_edges(graph, bias, dtype, compiled=True)
    # `_review` reads saved tensors a second time, which checkpointing's hooks forbid.
    if (
        packing.num_runs == 1
        and packing.num_pairs
        and query.dtype == dtype
        and not has_saved_tensor_hooks()
    ):
        _, targets, sources = run = packing.runs[0]
        if band is None or not needs_mask(targets, sources, band):
            causal = band is not None and band.after < targets - 1
            return _at_once(query, key, value, run, mask, causal, scale, by_edges)
    call = _Call(cover_of(graph, dtype, by_pairs=band is None), scale, by_edges)
    mask = call.cover.band_mask if mask is None else mask
    if torch.is_grad_enabled() and (
        query.requires_grad or key.requires_grad or value.requires_grad
    ):
        out = _Attention.apply(call, mask, query, key, value)
    else:
        out = _forward(call, mask, query, key, value)[0]
    if out is None:
        return by_edges((query, key, value))
    return out if out.dtype == query.dtype else out.to(query.dtype)


def show_nan(out: Tensor, query: Tensor, key: Tensor) -> Tensor:
    """On the CPU, PyTorch gives zeros where all of a target's scores are NaN and they are few."""
    broken = query.detach().sum(-1, keepdim=True) + key.detach().sum((-2, -1), keepdim=True)
    return out + torch.where(broken.isnan(), broken, 0)


def heads_first(x: Tensor, items: int, length: int) -> Tensor:
    """Packed rows as `[items, heads, length, width]`."""
    x = x if x.stride(2) == 1 else x.contiguous()  # or PyTorch leaves its fused path
    _, heads, width = x.shape
    return x.view(items, length, heads, width).transpose(1, 2)


def _at_once(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    run: Run,
    mask: Tensor | None,
    causal: bool,
    scale: float,
    by_edges: Callable[[Tensors], Tensor],
) -> Tensor:
    """Leave backward to PyTorch's own nodes, which are quicker than one written in Python."""
    items, targets, sources = run
    queries, keys = heads_first(query, items, targets), heads_first(key, items, sources)
    values = heads_first(value, items, sources)
    mask = None if mask is None else mask.view(-1, *run).transpose(0, 1)
    out, log_total = cpu_flash_attention(
        queries, keys, values, 0.0, causal, attn_mask=mask, scale=scale
    )
    if out.grad_fn is not None:
        out.grad_fn.register_hook(partial(_review, by_edges, mask is not None))
    if _may_hide_nan(log_total, sources):
        out = show_nan(out, queries, keys)
    if not _finite(out.detach()) or (mask is not None and not _is_precise(log_total)):
        return by_edges((query, key, value))
    return _packed(out)


def _review(
    by_edges: Callable[[Tensors], Tensor], masked: bool, found: Tensors, grads: Tensors
) -> Any:
    """Replace PyTorch's gradients if they are to be differentiated again, or may be spoilt."""
    if grads[0] is None or not (
        torch.is_grad_enabled()
        or (masked and not (_can_read_gradient(grads[0]) and _finite(*found)))
    ):
        return None
    # A closure over the inputs would keep them alive after backward.
    inputs = [_packed(x) for x in get_saved_attention_inputs()]
    needed = [x is not None for x in found]
    again = spread(pull_back(by_edges, inputs, needed, _packed(grads[0])), needed)
    return tuple(
        None if new is None else heads_first(new, old.shape[0], old.shape[2])
        for new, old in zip(again, found, strict=True)
    )


def _may_hide_nan(log_total: Tensor, sources: int) -> bool:
    """A target that PyTorch takes to have no sources gets exactly zero here."""
    return sources <= MAX_SCALAR_SCORES and int(log_total.count_nonzero()) < log_total.numel()


class _Attention(torch.autograd.Function):
    """One node for the whole call, however many rectangles it has."""

    @staticmethod
    def forward(ctx: Any, call: _Call, mask: Tensor | None, *inputs: Tensor) -> Tensor | None:
        out, log_totals = _forward(call, mask, *inputs)
        ctx.call = call
        ctx.save_for_backward(*inputs, mask, out, *log_totals)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        query, key, value, mask, out, *log_totals = ctx.saved_tensors
        if not torch.is_grad_enabled() and _can_read_gradient(grad):
            found = _backward(ctx.call, mask, grad, query, key, value, out, log_totals)
            if mask is None or _finite(*found):
                return None, None, *found
        needed = ctx.needs_input_grad[2:]
        again = pull_back(ctx.call.by_edges, (query, key, value), needed, grad)
        return None, None, *spread(again, needed)


def _forward(
    call: _Call, mask: Tensor | None, query: Tensor, key: Tensor, value: Tensor
) -> tuple[Tensor | None, list[Tensor]]:
    """The result, or None if it cannot be trusted, and each rectangle's log Σ exp(s)."""
    query, key, value = _operand(query), _operand(key), _operand(value)
    rectangles, whole, _ = call.cover
    out: Any = None if whole else query.new_zeros(query.shape)
    log_totals = []
    for rectangle in rectangles:
        items, targets, sources, _, causal = rectangle
        queries, keys = _view(query, items, targets), _view(key, items, sources)
        values, cells = _view(value, items, sources), _cells(mask, rectangle)
        part, log_total = cpu_flash_attention(
            queries, keys, values, 0.0, causal, attn_mask=cells, scale=call.scale
        )
        if _may_hide_nan(log_total, sources.length):
            part = show_nan(part, queries, keys)
        log_totals.append(log_total)
        if whole:
            out = _packed(part)
        else:
            _view(out, items, targets).copy_(part)
    if mask is not None and rectangles:
        every = log_totals[0] if whole else torch.cat([x.mT.flatten() for x in log_totals])
        if not _is_precise(every):
            return None, []
    return (out, log_totals) if _finite(out) else (None, [])


def _backward(
    call: _Call,
    mask: Tensor | None,
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    log_totals: list[Tensor],
) -> list[Tensor]:
    query, key, value = _operand(query), _operand(key), _operand(value)
    rectangles, whole, _ = call.cover
    totals = [] if whole else [x.new_zeros(x.shape) for x in (query, key, value)]
    for rectangle, log_total in zip(rectangles, log_totals, strict=True):
        items, targets, sources, _, causal = rectangle
        parts = cpu_flash_attention_backward(
            _view(grad, items, targets),
            _view(query, items, targets),
            _view(key, items, sources),
            _view(value, items, sources),
            _view(out, items, targets),
            log_total,
            0.0,
            causal,
            attn_mask=_cells(mask, rectangle),
            scale=call.scale,
        )
        if whole:
            return [_packed(part) for part in parts]
        for total, rows, part in zip(totals, (targets, sources, sources), parts, strict=True):
            _view(total, items, rows).add_(part)
    return totals


def _operand(x: Tensor) -> Tensor:
    # Without the instructions for a half type, PyTorch takes four times as long as in float32.
    if x.dtype.itemsize == 2 and not has_cpu_instructions(x.dtype):
        x = x.float()
    return x if x.stride(2) == 1 else x.contiguous()


def _view(x: Tensor, items: int, rows: Side) -> Tensor:
    """As `heads_first`, for some of the rows."""
    (_, heads, width), (row, head, number) = x.shape, x.stride()
    start, length, step = rows
    return x.as_strided(
        (items, heads, length, width),
        (step * row, head, row, number),
        x.storage_offset() + start * row,
    )


def _packed(x: Tensor) -> Tensor:
    items, heads, length, width = x.shape  # `flatten` fails on batched gradients
    return x.transpose(1, 2).reshape(items * length, heads, width)


def _cells(mask: Tensor | None, rectangle: Rectangle) -> Tensor | None:
    if mask is None or rectangle.cells is None:
        return None
    start, item_step, row_step = rectangle.cells
    shape = rectangle.items, mask.shape[0], rectangle.targets.length, rectangle.sources.length
    return mask.as_strided(shape, (item_step, mask.stride(0), row_step, 1), start)


def _is_precise(log_totals: Tensor) -> bool:
    return log_totals.abs().max().item() < MAX_LOG_TOTAL


def _finite(*tensors: Tensor | None) -> bool:
    return all(x is None or math.isfinite(x.sum(dtype=computing_type(x)).item()) for x in tensors)
