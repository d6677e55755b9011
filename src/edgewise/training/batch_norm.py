"""Batch normalisation by the statistics of a batch that is spread over several processes.

PyTorch's SyncBatchNorm refuses tensors on the CPU, and would count twice a node that is in the
sampled neighbourhoods of two shares.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from edgewise.training.processes import Team

_nodes: ContextVar[Tensor | None] = ContextVar("nodes", default=None)


@contextmanager
def joint_statistics(norms: list[nn.BatchNorm1d], team: Team) -> Iterator[None]:
    """Inside it, each of `norms` trains on the rows of all the processes.

    The norms have PyTorch's default options, and read `[rows, width]` with at least one row.
    """
    for norm in norms:
        vars(norm)["forward"] = partial(_normalise, norm, team)
    try:
        yield
    finally:
        for norm in norms:
            del norm.forward


@contextmanager
def rows_are(nodes: Tensor) -> Iterator[None]:
    """Inside it, a norm's rows are these nodes, each of which counts once among the processes."""
    token = _nodes.set(nodes)
    try:
        yield
    finally:
        _nodes.reset(token)


def _normalise(norm: nn.BatchNorm1d, team: Team, x: Tensor) -> Tensor:
    # A block puts its norm in evaluation mode for a single row, but the other shares have more.
    frozen = not all(weight.requires_grad for weight in norm.parameters())
    if not norm.training and (len(x) > 1 or frozen or not torch.is_grad_enabled()):
        return nn.BatchNorm1d.forward(norm, x)
    precise = x.to(torch.promote_types(x.dtype, torch.float32))
    nodes = _nodes.get()
    weights = torch.ones(len(x)) if nodes is None else 1 / _copies(nodes.cpu(), team)
    with torch.autocast(x.device.type, enabled=False):
        y = _Standardise.apply(precise, weights.to(precise), norm, team)
    return torch.addcmul(norm.bias, y, norm.weight).to(x.dtype)


def _copies(nodes: Tensor, team: Team) -> Tensor:
    """How many processes hold each of this one's distinct `nodes`."""
    lengths = torch.zeros(team.size, dtype=torch.int64)
    lengths[team.rank] = len(nodes)
    every = nodes.new_zeros(int(team.add_up(lengths).sum()))
    own = slice(start := int(lengths[: team.rank].sum()), start + len(nodes))
    every[own] = nodes
    _, which, counts = np.unique(team.add_up(every), return_inverse=True, return_counts=True)
    return torch.from_numpy(counts[which[own]])


class _Standardise(torch.autograd.Function):
    """y = (x − μ) / σ, for the mean and deviation of the rows x of all processes under weights w.

    For a gradient g of y, that of x is (g − w (Σ g + y Σ g y) / Σ w) / σ.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor, norm: Any, team: Team) -> Tensor:
        # Squares are summed about this process's own mean, then moved to zero in float64.
        count = weights.sum(dtype=torch.float64)
        centre = weights @ x / count.to(x.dtype)
        squares, centre = weights @ (x - centre).square_(), centre.double()
        own = [count.expand_as(centre), count * centre, squares + count * centre**2]
        count, total, squares = team.add_up(torch.stack(own))
        mean = total / count
        scatter = (squares - total * mean).clamp_(min=0)
        norm.num_batches_tracked += 1
        norm.running_mean.lerp_(mean.to(x.dtype), norm.momentum)
        norm.running_var.lerp_((scatter / (count - 1)).to(x.dtype), norm.momentum)
        scale = (scatter / count + norm.eps).rsqrt().to(x.dtype)
        y = (x - mean.to(x.dtype)).mul_(scale)
        ctx.team = team
        ctx.save_for_backward(y, scale, (weights / count[0]).to(x.dtype))
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        y, scale, parts = ctx.saved_tensors
        total, slope = ctx.team.add_up(torch.stack([gradient.sum(0), (gradient * y).sum(0)]))
        through_statistics = torch.addcmul(total, y, slope).mul_(parts[:, None])
        return (gradient - through_statistics).mul_(scale), None, None, None
