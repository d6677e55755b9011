"""Muon (Jordan et al. 2024) for stacks of matrices, with AdamW for all other weights.

`torch.optim.Muon` takes only single matrices, and works in bfloat16, which most CPUs emulate.
"""

from collections.abc import Iterable
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from torch.optim.adamw import adamw

_MOMENTUM = 0.95
_ROUNDS = 5
_POLYNOMIAL = 3.4445, -4.775, 2.0315  # the authors': steep at 0, so that few rounds are enough
_ADAM_SIZE = 0.2  # the root mean square of Adam's steps, so that one rate serves (Liu et al. 2025)


class Muon(torch.optim.Optimizer):
    """A weight with three axes is a stack of matrices, each of which steps along its momentum
    with all singular values made about equal. Each step shrinks all weights by `lr · shrink`."""

    def __init__(self, weights: Iterable[Tensor], shrink: float) -> None:
        # With "fused", loading a state puts the counts of steps on the weights' device.
        super().__init__(weights, {"lr": 0.0, "shrink": shrink, "fused": True})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        assert closure is None
        for group in self.param_groups:
            used = [weight for weight in group["params"] if weight.grad is not None]
            for stack in (weight for weight in used if weight.dim() == 3):
                self._step_stack(stack, group["lr"], group["shrink"])
            self._step_others([w for w in used if w.dim() != 3], group["lr"], group["shrink"])

    def _step_stack(self, stack: Any, rate: float, shrink: float) -> None:
        if not (state := self.state[stack]):
            state["mean"] = torch.zeros_like(stack)
        ahead = stack.grad.lerp(state["mean"].lerp_(stack.grad, 1 - _MOMENTUM), _MOMENTUM)
        size = _ADAM_SIZE * max(stack.shape[1:]) ** 0.5
        stack.mul_(1 - rate * shrink).sub_(orthogonalised(ahead), alpha=rate * size)

    def _step_others(self, weights: list[Any], rate: float, shrink: float) -> None:
        states = [self.state[weight] for weight in weights]
        for weight, state in zip(weights, states, strict=True):
            if not state:
                state.update(mean=torch.zeros_like(weight), square=torch.zeros_like(weight))
                state["step"] = torch.zeros((), device=weight.device)
        adamw(
            params=weights,
            grads=[weight.grad for weight in weights],
            exp_avgs=[state["mean"] for state in states],
            exp_avg_sqs=[state["square"] for state in states],
            max_exp_avg_sqs=[],
            state_steps=[state["step"] for state in states],
            fused=True,
            amsgrad=False,
            beta1=0.9,
            beta2=0.999,
            lr=rate,
            weight_decay=shrink,
            eps=1e-8,
            maximize=False,
        )


def orthogonalised(x: Float[Tensor, "stack rows columns"]) -> Float[Tensor, "stack rows columns"]:
    """Each matrix with its singular values moved towards 1, by Newton–Schulz iteration."""
    if x.shape[1] > x.shape[2]:
        return orthogonalised(x.mT).mT
    first, third, fifth = _POLYNOMIAL
    x = x / (torch.linalg.matrix_norm(x, keepdim=True) + 1e-7)
    for _ in range(_ROUNDS):
        gram = x @ x.mT
        x = x.baddbmm(gram.baddbmm(gram, gram, beta=third, alpha=fifth), x, beta=first)
    return x
