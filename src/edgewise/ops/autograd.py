"""Autograd for kernels: first derivatives by kernel, higher ones through the reference."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from edgewise.graph.modes import are_plain
from edgewise.torch_compat import are_gradients_batched, get_direct_apply

Tensors = Sequence[Any]
"""Tensors, with None for those that are absent."""


class Operation(Protocol):
    """One call to an operator, holding everything but the tensors that may need gradients."""

    def forward(self, inputs: Tensors) -> tuple[Tensor, ...]:
        """Return the result, then any state that backward needs."""

    def keep(
        self, inputs: Tensors, outputs: Tensors, needed: Sequence[bool]
    ) -> tuple[Tensors, Tensors]:
        """Choose the inputs and outputs to save. What is saved may not be changed in place."""

    def backward(
        self, grad: Tensor, inputs: Tensors, outputs: Tensors, needed: Sequence[bool]
    ) -> list[Tensor]:
        """Return the needed gradients."""

    def reference(self, inputs: Tensors) -> Tensor:
        """Return the result, computed in plain PyTorch."""


def run(operation: Operation, *inputs: Tensor | None) -> Tensor:
    if not torch.is_grad_enabled():
        return operation.forward(inputs)[0]
    if are_plain(inputs):
        for x in inputs:
            if x is not None and x.requires_grad:
                return _apply_plainly(operation, *inputs)[0]
        return operation.forward(inputs)[0]
    if torch.compiler.is_compiling():
        if not any(x is not None and x.requires_grad for x in inputs):
            return operation.forward(inputs)[0]  # the tracer would pass `forward` a context
        # The tracer refuses one tensor in two places.
        inputs = tuple(x if x is None else x.view_as(x) for x in inputs)
    return _Kernel.apply(operation, *inputs)[0]


def spread(gradients: Sequence[Tensor], needed: Sequence[bool]) -> list[Tensor | None]:
    """Put the needed gradients in their inputs' places."""
    found = iter(gradients)
    return [next(found) if need else None for need in needed]


def pull_back(
    function: Callable[[Tensors], Any], inputs: Tensors, needed: Sequence[bool], grad: Any
) -> tuple[Tensor, ...]:
    """Return the needed gradients of `function`, themselves differentiable."""

    def of_needed(*varied: Tensor) -> Any:
        pairs = zip(spread(varied, needed), inputs, strict=True)
        return function([fixed if new is None else new for new, fixed in pairs])

    chosen = [x for x, need in zip(inputs, needed, strict=True) if need]
    return torch.func.vjp(of_needed, *chosen)[1](grad)


class _Kernel(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(operation: Operation, *inputs: Any) -> tuple[Tensor, ...]:
        return operation.forward(inputs)

    @staticmethod
    def setup_context(ctx: Any, arguments: Any, outputs: Any) -> None:
        ctx.operation, ctx.count = arguments[0], len(arguments) - 1
        inputs, kept = ctx.operation.keep(arguments[1:], outputs, ctx.needs_input_grad[1:])
        ctx.save_for_backward(*inputs, *kept)
        ctx.mark_non_differentiable(*outputs[1:])
        if not torch.compiler.is_compiling():  # or backward gets zeros as large as the state
            ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *_: Any) -> Any:
        if grad is None:
            return (None,) * (ctx.count + 1)
        needed, saved = ctx.needs_input_grad[1:], ctx.saved_tensors
        inputs, outputs = saved[: ctx.count], saved[ctx.count :]
        if are_gradients_batched():
            gradients = pull_back(ctx.operation.reference, inputs, needed, grad)
        elif torch.is_grad_enabled():
            constants = [x if x is None else x.detach() for x in outputs]
            gradients = _Gradient.apply(ctx.operation, _Needed(needed), grad, *inputs, *constants)
        else:
            gradients = ctx.operation.backward(grad, inputs, outputs, needed)
        return None, *spread(gradients, needed)


_apply_plainly = get_direct_apply(_Kernel)


class _Needed:
    """Which inputs need gradients, in a form that `torch.func` does not take apart."""

    def __init__(self, flags: Sequence[bool]) -> None:
        self.flags = flags


class _Gradient(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(operation: Operation, needed: _Needed, grad: Tensor, *saved: Any) -> Any:
        count = len(needed.flags)
        return tuple(operation.backward(grad, saved[:count], saved[count:], needed.flags))

    @staticmethod
    def setup_context(ctx: Any, arguments: Any, outputs: Any) -> None:
        ctx.operation, ctx.needed = arguments[0], arguments[1].flags
        ctx.save_for_backward(*arguments[2 : 3 + len(ctx.needed)])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        def first_derivatives(tensors: Tensors) -> tuple[Tensor, ...]:
            found = pull_back(ctx.operation.reference, tensors[1:], ctx.needed, tensors[0])
            return tuple(x.to(like.dtype) for x, like in zip(found, grads, strict=True))

        needed, saved = ctx.needs_input_grad[2:], ctx.saved_tensors
        return (
            None,
            None,
            *spread(pull_back(first_derivatives, saved, needed[: len(saved)], grads), needed),
        )
