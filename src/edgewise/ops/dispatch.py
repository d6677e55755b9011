"""Which backend serves a call. The choice follows from shapes and options, never from timings."""

import os
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from importlib.util import find_spec
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from edgewise.graph import Graph, band_of, packing_of
from edgewise.ops import costs, dense
from edgewise.ops.scores import Score
from edgewise.torch_compat import (
    are_transforms_active,
    is_exporting,
    is_forward_ad_active,
    is_traced,
)

Backend = Literal["reference", "numba", "triton", "dense"]

# On a GPU, and in traced or transformed code, a band gets one mask for all its pairs.
WHOLE_MASK_FILL = 0.4
"""It must keep this share of the pairs for computing them all to pay."""
WHOLE_MASK_CELLS = 2**22
"""Beyond this it goes to our kernels, whose memory stays linear."""

# Not measured on a GPU: these are a CPU's crossing points, with work scaled by memory bandwidth.
GPU_EDGES_PER_TARGET = 22
GPU_EDGES_PER_SOURCE = 4
GPU_WORK_PER_CALL = 50_000_000
"""Edges × heads × width that make up for each further call on a batch of uneven items."""

_HAS_TRITON = find_spec("triton") is not None
_remembered_verdict = lru_cache(maxsize=256)(costs.dense_is_faster)


class _Choice(threading.local):
    def __init__(self) -> None:
        # With a class attribute, Dynamo in torch 2.11 reads that and not the thread's value.
        self.forced: Backend | None = None


_choice = _Choice()


@contextmanager
def backend(name: Backend) -> Iterator[None]:
    """Force a backend for this thread. A call that it cannot serve raises `ValueError`.

    Backward uses the backend of its forward pass, wherever it runs.
    """
    if name not in get_args(Backend):
        raise ValueError(f"backend must be one of {', '.join(get_args(Backend))}; got {name!r}")
    with _forcing(name):
        yield


def with_this_backend(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make `function` choose as it would now, also when checkpointing repeats it later."""
    return function if torch.compiler.is_compiling() else _forcing(_choice.forced)(function)


@contextmanager
def _forcing(name: Backend | None) -> Iterator[None]:
    previous, _choice.forced = _choice.forced, name
    try:
        yield
    finally:
        _choice.forced = previous


def needs_plain_pytorch() -> bool:
    """Whether derivatives would be taken in a way that bypasses our autograd functions."""
    return is_forward_ad_active() or (
        torch.compiler.is_compiling() and (is_exporting() or are_transforms_active())
    )


def is_eager() -> bool:
    """Whether an autograd function that knows nothing of tracing or transforms may be called."""
    return not (is_traced() or needs_plain_pytorch() or are_transforms_active())


def kernels_for(x: Tensor) -> Backend:
    """The fastest backend that walks edges on this tensor's device."""
    return "numba" if x.is_cpu else "triton" if x.is_cuda and _HAS_TRITON else "reference"


def choose(
    x: Tensor, graph: Graph, dense_refusal: str | None = "it serves `attention` only"
) -> Backend:
    """The forced backend, or else the fastest that walks edges."""
    forced = _choice.forced
    if forced is not None:
        if refusal := _refusal(forced, x, dense_refusal):
            raise ValueError(f"the forced backend {forced!r} cannot serve this call: {refusal}")
        return forced
    if needs_plain_pytorch():
        return "reference"
    kernels = kernels_for(x)
    if kernels == "reference" and not torch.compiler.is_compiling():
        _say_once("without Triton" if x.is_cuda else f"for {x.device.type} tensors")
    return kernels


def for_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    graph: Graph,
    score: Score,
    bias: Tensor | None,
    edge_features: bool,
    rate: float,
) -> Backend:
    """The same call always gets the same answer, so results repeat and checkpointing works."""
    automatic = _choice.forced is None
    if (
        automatic
        and band_of(graph) is None
        and graph.num_edges <= costs.LEAST_FILL * packing_of(graph).num_pairs
    ):
        return choose(query, graph)
    refusal = dense.refusal(query, value, graph, score, bias, edge_features, rate)
    if automatic and refusal is None and not needs_plain_pytorch():
        training = torch.is_grad_enabled() and (
            query.requires_grad or key.requires_grad or value.requires_grad
        )
        if _dense_is_faster(query, graph, 0 if bias is None else bias.shape[1], training):
            return "dense"
    return choose(query, graph, refusal)


def _refusal(name: Backend, x: Tensor, dense_refusal: str | None) -> str | None:
    if name == "reference":
        return None
    if needs_plain_pytorch():
        return "forward mode, torch.export and compiled torch.func transforms need the reference"
    if name == "numba":
        return None if x.is_cpu else "it takes CPU tensors only"
    if name == "triton":
        if not _HAS_TRITON:
            return "Triton is not installed"
        served = x.is_cuda or (x.is_cpu and os.environ.get("TRITON_INTERPRET") == "1")
        return None if served else "it takes CUDA tensors, or CPU ones under TRITON_INTERPRET=1"
    return dense_refusal


@cache
def _say_once(circumstance: str) -> None:
    warnings.warn(f"edgewise has no kernels {circumstance}; using plain PyTorch", stacklevel=1)


def _dense_is_faster(query: Tensor, graph: Graph, bias_heads: int, training: bool) -> bool:
    _, heads, width = query.shape
    if dense.cpu.serves(query):
        call = costs.describe(graph, heads, width, bias_heads, torch.get_num_threads())
        return _remembered_verdict(call, training)
    # This form cannot look for NaN, which must not cross a missing or removed edge unasked.
    packing, band, edges = packing_of(graph), band_of(graph), graph.num_edges
    if band is None or bias_heads or edges < WHOLE_MASK_FILL * packing.num_pairs:
        return False
    if kernels_for(query) == "reference":
        return True
    if torch.compiler.is_compiling() and packing.num_runs > 1:
        return False  # each new batch's runs would be compiled afresh
    if dense.largest_mask(graph, band) > WHOLE_MASK_CELLS:
        return False
    if query.is_cpu:
        threads = costs.MEASURED_THREADS  # tracing cannot read the number
        return costs.dense_is_faster(costs.describe(graph, heads, width, 0, threads), training)
    return (
        query.dtype != torch.float64  # PyTorch has no fused kernel for this, or for odd widths
        and width % 8 == 0
        and edges >= GPU_EDGES_PER_TARGET * packing.num_targets
        and edges >= GPU_EDGES_PER_SOURCE * packing.num_sources
        and edges * heads * width >= GPU_WORK_PER_CALL * (packing.num_runs - 1)
    )


def allows_cpu_kernels() -> bool:
    return _choice.forced in (None, "numba") and not needs_plain_pytorch()


def allows_triton_kernels(x: Tensor) -> bool:
    """Return whether Triton is the forced backend, or else the default, and can run on `x`."""
    return (_choice.forced or kernels_for(x)) == "triton" and _refusal("triton", x, None) is None


def get_forced_backend() -> Backend | None:
    return _choice.forced
