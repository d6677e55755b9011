import pytest
import torch
from cases import listed
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import edgewise as ew
from edgewise.nn.projections import pass_through, project

pytestmark = pytest.mark.usefixtures("on_few_rows")


def perceptron():
    return nn.Sequential(nn.Linear(5, 7), nn.ReLU(inplace=True), nn.Linear(7, 5))


class Quantised(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        out = super().__torch_function__(function, types, args, kwargs)
        return 2 * out if function is nn.functional.linear else out


def test_layers_with_special_weights_or_hooks_are_called():
    x, special, hooked = torch.randn(11, 3, requires_grad=True), nn.Linear(3, 2), nn.Linear(3, 2)
    first, second = project(x, special, hooked)
    assert first.grad_fn is second.grad_fn
    special.weight = nn.Parameter(special.weight.detach().as_subclass(Quantised))
    assert torch.equal(project(x, special)[0], special(x))
    with hooked.register_forward_hook(lambda layer, inputs, out: out * 0):
        assert not project(x, hooked)[0].any()
    with nn.modules.module.register_module_forward_hook(lambda layer, inputs, out: out * 0):
        assert not project(x, hooked)[0].any()
    hooked.register_full_backward_pre_hook(lambda layer, grads: (grads[0] * 0,))
    project(x, hooked)[0].sum().backward()
    assert not x.grad.any()


def test_a_sequence_of_layers_keeps_its_hooks():
    x, network = torch.randn(11, 5), perceptron()
    assert_close(pass_through(x, network), network(x))
    for part in network, *network:
        with part.register_forward_hook(lambda layer, inputs, out: out + 1):
            assert_close(pass_through(x, network), network(x))


def test_a_checkpoint_may_be_recomputed_with_other_hooks():
    x, network = torch.randn(11, 5, requires_grad=True), ew.nn.MLP(5, 5, 5)
    out = checkpoint(network, x, use_reentrant=False)
    with FlopCounterMode(display=False):
        out.sum().backward()
    assert_close(x.grad, torch.autograd.grad(network(x).sum(), x)[0])


def test_meta_complex_and_traced_rows():
    assert ew.nn.MLP(5, 7, 3).to("meta")(torch.empty(11, 5, device="meta")).shape == (11, 3)
    x, layer = torch.randn(11, 5, dtype=torch.cfloat), nn.Linear(5, 7, dtype=torch.cfloat)
    found = [
        torch.autograd.grad(y.abs().sum(), layer.weight) for y in (*project(x, layer), layer(x))
    ]
    assert_close(*found)
    network = ew.nn.MLP(5, 7, 3)
    assert_close(torch.fx.symbolic_trace(network)(x.real), network(x.real))


def test_weights_that_change_before_backward():
    layer = nn.Linear(5, 7).double()
    x = torch.randn(11, 5, dtype=torch.float64)
    (out,) = project(x, layer)
    nn.init.zeros_(layer.weight)
    out.sum().backward()
    assert_close(layer.weight.grad, x.sum(0).expand(7, 5))
    (out,) = project(x.requires_grad_(), layer)
    layer.float()
    with pytest.raises(RuntimeError, match="dtype"):
        out.sum().backward()


def test_graph_sage_calls_a_map_that_has_hooks():
    layer, x = ew.nn.GraphSAGE(5, 7), torch.randn(13, 5)
    layer.neighbours.register_forward_hook(lambda layer, inputs, out: out * 0)
    assert_close(layer(x, listed(13, 13, 43)), layer.own(x))
