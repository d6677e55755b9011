import torch
from torch.testing import assert_close

import edgewise as ew


def test_recomputation_uses_the_parameters_of_a_functional_call():
    torch.manual_seed(0)
    core, x = ew.nn.RelationalMemory(5, 3, 4, 2).double(), torch.randn(2, 5, 5).double()
    others = {name: p.detach() + torch.randn_like(p) / 10 for name, p in core.named_parameters()}

    def loss(parameters):
        return torch.func.functional_call(core, parameters, x)[0].sin().sum()

    with ew.backend("reference"):
        expected = torch.func.grad(loss)(others)
        core.checkpoint_steps = 2
        assert_close(torch.func.grad(loss)(others), expected)
        found = loss({name: p.requires_grad_() for name, p in others.items()})
    assert_close(torch.autograd.grad(found, list(others.values())), list(expected.values()))
