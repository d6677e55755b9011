"""Relational memories for tests. They share one shape, so that few kernels are compiled."""

import torch

import edgewise as ew

FEATURES, SLOTS, WIDTH, HEADS = 5, 3, 8, 2


def randomised(module):
    """In float64, with biases and norms that differ from their defaults."""
    with torch.no_grad():
        for parameter in module.double().parameters():
            parameter.add_(0.3 * torch.randn_like(parameter))
    return module


def make_core(slots=SLOTS, **options):
    torch.manual_seed(0)
    return randomised(ew.nn.RelationalMemory(FEATURES, slots, 4, HEADS, key_size=3, **options))


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def run_with_gradients(core, x, memory, call=None, **arguments):
    """The outputs, the last memory, and the gradients of the inputs and of every parameter."""
    x, memory = x.clone().requires_grad_(), memory.clone().requires_grad_()
    results = (core if call is None else call)(x, memory, **arguments)
    loss = sum((part * torch.arange(part.numel()).cos().view(part.shape)).sum() for part in results)
    return *results, *torch.autograd.grad(loss, [x, memory, *core.parameters()])


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-10, atol=1e-10)
