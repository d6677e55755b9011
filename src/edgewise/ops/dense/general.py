"""Attention through PyTorch's fused `scaled_dot_product_attention`, with no padding.

This form serves any device, and traced and transformed code. `cpu` is the quicker form for
real CPU tensors.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from edgewise.graph import Graph, band_of, packing_of
from edgewise.graph.modes import are_plain
from edgewise.graph.packing import Band, Run
from edgewise.ops.autograd import Tensors, pull_back, spread
from edgewise.ops.dense import cpu, masks
from edgewise.ops.dense.cpu import heads_first
from edgewise.ops.dense.rectangles import needs_mask
from edgewise.ops.scores import Dot, Score
from edgewise.ops.tables import computing_type
from edgewise.torch_compat import are_transforms_active, get_direct_apply, track_modification

MAX_MASK_CELLS = 2**28
MAX_CELLS_PER_EDGE = 16
"""A mask with a cell for every pair must keep within one of these two limits."""


def refusal(
    query: Tensor,
    value: Tensor,
    graph: Graph,
    score: Score,
    bias: Tensor | None,
    edge_features: bool,
    rate: float,
) -> str | None:
    """Why PyTorch would not fuse this call, if it would not."""
    if not isinstance(score, Dot):
        return "it has dot scores only"
    if edge_features:
        return "it takes no edge features"
    if score.scale is not None and score.scale <= 0:
        return "it needs a positive scale"
    _, heads, width = query.shape
    if width != value.shape[2] or width == 0 or heads == 0:
        return "keys and values must have one width, and not be empty"
    packing = packing_of(graph)
    if packing.num_runs == 0:
        return "the graph has no items, or joins nodes and slots"
    if rate and not query.is_cuda:
        return "it has dropout on CUDA only"
    if bias is None and band_of(graph) is not None:
        return None
    if rate and band_of(graph) is None:
        return "it has no dropout on listed edges, whose repeats would be dropped together"
    if bias is not None and bias.requires_grad and torch.is_grad_enabled():
        return "it gives a bias no gradient"
    if bias is not None and are_transforms_active():
        return "it takes no bias under torch.func, which hides whether that needs a gradient"
    cells = packing.num_pairs * (1 if bias is None else bias.shape[1])
    if cells > MAX_MASK_CELLS and packing.num_pairs > MAX_CELLS_PER_EDGE * graph.num_edges:
        return f"so sparse a graph may have a mask of at most {MAX_MASK_CELLS:,} cells"
    return None


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    graph: Graph,
    scale: float,
    bias: Tensor | None,
    rate: float,
    by_edges: Callable[[Tensors], Tensor],
) -> Tensor:
    """`by_edges` gives the same result from a query, key and value by our kernels."""
    query = _in_row_order(query)
    if bias is not None and torch.is_grad_enabled() and not torch.compiler.is_compiling():
        by_edges = _while_unchanged(bias, by_edges)
    if cpu.serves(query):
        return cpu.attention(query, key, value, graph, scale, bias, by_edges)
    out = _by_runs(query, key, value, graph, scale, bias, rate)
    if rate or not out.requires_grad or torch.compiler.is_compiling():
        return out
    apply = _apply_directly if are_plain((out,)) else _SecondDerivatives.apply
    return apply(by_edges, out, query, key, value)


def _in_row_order(query: Tensor) -> Tensor:
    """PyTorch lays its result out like the query, and gets it wrong if the heads overlap."""
    if query.is_contiguous():
        return query
    row, head, number = query.stride()
    return query if number == 1 and row > head >= query.shape[2] else query.contiguous()


def _while_unchanged(
    bias: Tensor, by_edges: Callable[[Tensors], Tensor]
) -> Callable[[Tensors], Tensor]:
    """Autograd saves the mask and not the bias, so it would miss a change before `by_edges`."""
    if bias.is_inference():
        return by_edges
    is_modified = track_modification(bias)

    def checked(inputs: Tensors) -> Tensor:
        if is_modified():
            raise RuntimeError("attention's bias was changed in place, but backward needs it")
        return by_edges(inputs)

    return checked


def _by_runs(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    graph: Graph,
    scale: float,
    bias: Tensor | None,
    rate: float,
) -> Tensor:
    """Make one call for each run of items of equal shape."""
    runs, band = packing_of(graph).runs, band_of(graph)
    rule: Any = band
    if band is None or bias is not None:
        rule = masks.of_edges(graph, bias, computing_type(query), compiled=False)
        rule = rule if query.is_cpu else rule.to(query.dtype)
    if len(runs) == 1:
        return _run(query, key, value, runs[0], rule, scale, rate)
    targets = [run.items * run.targets for run in runs]
    sources = [run.items * run.sources for run in runs]
    pairs = [run.items * run.targets * run.sources for run in runs]
    rules = rule.split(pairs, dim=1) if isinstance(rule, Tensor) else [rule] * len(runs)
    rows = query.split(targets), key.split(sources), value.split(sources)
    return torch.cat([_run(*part, scale, rate) for part in zip(*rows, runs, rules, strict=True)])


def _run(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    run: Run,
    rule: Band | Tensor,
    scale: float,
    rate: float,
) -> Tensor:
    items, targets, sources = run
    query = heads_first(query, items, targets)
    key, value = heads_first(key, items, sources), heads_first(value, items, sources)
    if targets == 0 or sources == 0:
        return (query @ key.mT @ value).transpose(1, 2).flatten(0, 1)
    idle, mask, causal = 0, None, False
    if isinstance(rule, Tensor):
        mask = rule.unflatten(1, run).transpose(0, 1)
    else:
        idle = max(targets - sources - rule.after, 0)  # leading targets that precede every source
        if idle:
            query, targets = query[:, :, idle:], targets - idle
        if needs_mask(targets, sources, rule):
            mask = query.new_ones(targets, sources, dtype=torch.bool)
            mask = mask.tril(sources - targets + rule.after).triu(sources - targets - rule.before)
        elif rule.after < targets - 1:  # a branch turns traced sizes into a plain bool
            causal = True
    out = scaled_dot_product_attention(query, key, value, mask, rate, causal, scale=scale)
    if out.is_cpu and sources <= cpu.MAX_SCALAR_SCORES:
        out = cpu.show_nan(out, query, key)
    return (pad(out, (0, 0, idle, 0)) if idle else out).transpose(1, 2).flatten(0, 1)


def largest_mask(graph: Graph, band: Band) -> int:
    """The cells of the largest mask that this form would build for a complete graph."""
    sizes = [
        (min(targets, sources + band.after), sources)
        for _, targets, sources in packing_of(graph).runs
    ]
    return max([0] + [rows * columns for rows, columns in sizes if needs_mask(rows, columns, band)])


class _SecondDerivatives(torch.autograd.Function):
    """Passes gradients on to PyTorch's kernel, unless they are to be differentiated again."""

    generate_vmap_rule = True

    @staticmethod
    def forward(function: Any, out: Tensor, *inputs: Tensor) -> Tensor:
        return out.detach()

    @staticmethod
    def setup_context(ctx: Any, arguments: Any, output: Tensor) -> None:
        ctx.function = arguments[0]
        ctx.save_for_backward(*arguments[2:])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        if not torch.is_grad_enabled():
            return None, grad, None, None, None
        needed = ctx.needs_input_grad[2:]
        return None, None, *spread(pull_back(ctx.function, ctx.saved_tensors, needed, grad), needed)


_apply_directly = get_direct_apply(_SecondDerivatives)
