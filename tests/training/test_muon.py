import torch

from edgewise.training.muon import Muon, orthogonalised


def test_each_matrix_keeps_its_directions_and_gets_singular_values_near_one():
    torch.manual_seed(0)
    stack = torch.randn(3, 11, 5) * torch.tensor([1e-3, 1.0, 1e3]).view(3, 1, 1)
    left, _, right = torch.linalg.svd(stack, full_matrices=False)
    found = left.mT @ orthogonalised(stack) @ right.mT
    torch.testing.assert_close(found, torch.eye(5).expand(3, 5, 5), atol=0.35, rtol=0)
    assert not orthogonalised(torch.zeros(1, 2, 3)).any()


def test_steps_match_pytorchs_muon_and_adamw():
    torch.manual_seed(0)
    start = torch.randn(1, 7, 13), torch.randn(5, 3)
    ours = [weight.clone().requires_grad_() for weight in start]
    theirs = [weight.squeeze(0).clone().requires_grad_() for weight in start]
    optimisers = [
        Muon(ours, shrink=0.2),
        torch.optim.Muon(theirs[:1], 0.1, weight_decay=0.2, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(theirs[1:], 0.1, weight_decay=0.2),
    ]
    optimisers[0].param_groups[0]["lr"] = 0.1
    for _ in range(3):
        for one, other in zip(ours, theirs, strict=True):
            one.grad = torch.randn_like(one)
            other.grad = one.grad.squeeze(0).clone()
        for optimiser in optimisers:
            optimiser.step()
    torch.testing.assert_close(ours[0][0], theirs[0], atol=0.005, rtol=0)  # theirs is in bfloat16
    torch.testing.assert_close(ours[1], theirs[1])
