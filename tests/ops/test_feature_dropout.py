import math

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import edgewise as ew
from edgewise.ops import feature_dropout
from edgewise.ops.feature_dropout import drop


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setattr(feature_dropout, "MIN_NUMBERS", 1)
    torch.manual_seed(0)


@pytest.mark.parametrize("rate", [0.1, 0.7])
def test_numbers_are_dropped_at_the_rate_and_independently(rate):
    ones = torch.ones(4001, 48)
    first, second = drop(ones, rate), drop(ones, rate)
    assert_close(first.unique(), torch.tensor([0, 1 / (1 - rate)]))
    gone = (first == 0).float()
    assert (gone.mean(0) - rate).abs().max() < 4.5 * math.sqrt(rate * (1 - rate) / len(gone))
    for other in gone.roll(1, 0), gone.roll(1, 1), gone.roll(16, 1), (second == 0).float():
        assert torch.corrcoef(torch.stack([gone.flatten(), other.flatten()]))[0, 1].abs() < 0.01
    torch.manual_seed(0)
    assert torch.equal(drop(ones, rate), first)


@pytest.mark.parametrize("shape", [(1,), (16,), (7, 5), (3, 11, 13)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_derivatives_drop_the_same_numbers(shape, dtype):
    x = torch.rand(shape[::-1], dtype=dtype).add(1).permute(*range(len(shape))[::-1])
    out = checkpoint(lambda x: drop(x, 0.5).square(), x.requires_grad_(), use_reentrant=False)
    factor = 4 * (out != 0).to(dtype)
    assert_close(out, factor * x * x)
    (first,) = torch.autograd.grad(out.sum(), x, create_graph=True)
    assert_close(first, 2 * factor * x)
    assert_close(torch.autograd.grad(first.sum(), x)[0], 2 * factor)


def test_batched_gradients_drop_the_same_numbers():
    x, grads = torch.ones(7, 5, requires_grad=True), torch.randn(3, 7, 5)
    out = drop(x, 0.5)
    (found,) = torch.autograd.grad(
        out, x, grads.requires_grad_(), create_graph=True, is_grads_batched=True
    )
    assert_close(found, grads * out)
    assert_close(torch.autograd.grad(found.sum(), grads)[0], out.expand(3, 7, 5))


def test_the_reference_drops_the_same_numbers():
    x = torch.randn(37, 11)
    with torch.random.fork_rng(), ew.backend("reference"):
        expected = drop(x, 0.3)
    assert torch.equal(drop(x, 0.3), expected)


def test_other_rates_are_pytorchs():
    assert not drop(torch.ones(5), 1).any()
    with pytest.raises(ValueError, match="between 0 and 1"):
        drop(torch.ones(5), 1.5)
