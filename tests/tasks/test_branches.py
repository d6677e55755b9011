from pathlib import Path

import numpy as np
import pytest
import torch

import edgewise as ew
from edgewise.data.targets import Classes, Quantity
from edgewise.training.objective import loss

FIXTURES = Path(__file__).parents[1] / "fixtures"
TABLE = FIXTURES / "molecules.csv"


@pytest.fixture
def model():
    return ew.load(FIXTURES / "format-1/branches", device="cpu")


@pytest.fixture
def batch(model):
    dataset = model.inputs.read(TABLE, None, "utf-8")
    return next(dataset.batches(np.flatnonzero(dataset.usable), torch.device("cpu"))).inputs


def test_a_prediction_is_the_mean_of_the_branches(model, batch):
    (network,) = model.networks
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm1d):
            module.momentum = 0.0
            module.register_forward_pre_hook(lambda norm, _: norm.eval() and None)
    apart = network.train()(*batch)
    assert apart.shape[1] == 4 and apart.std(dim=1).min() > 0
    torch.testing.assert_close(apart.mean(dim=1), network.eval()(*batch))


def test_a_branch_learns_from_its_own_loss_alone(model, batch):
    (network,) = model.networks
    network.train()(*batch)[:, 2].square().sum().backward()
    for name, weight in network.named_parameters():
        if not name.startswith("head."):
            moved = weight.grad.view(4, -1).any(dim=1)
            assert moved.tolist() == [False, False, True, False], name


def test_errors_of_branches_do_not_cancel():
    targets = [Quantity("y", 0.0, 1.0), Classes("c", ["a", "b"], [1, 1])]
    outputs = torch.tensor([[[0.0, 0, 0], [2.0, 0, 0]], [[9.0, 0, 0], [9.0, 0, 0]]])
    labels = np.array([[1.0, np.nan], [np.nan, 1.0]])
    assert loss(outputs, labels, targets).item() == pytest.approx((1 + np.log(2)) / 2)


def test_explain_shows_a_head_for_each_branch(model):
    view = model.explain(TABLE, id="OCC").data
    (layer,) = view["layers"]
    assert layer["weights"].shape == (9, 4)
    assert layer["weights"].sum(axis=0) == pytest.approx([3] * 4, abs=1e-5)
    assert all(np.abs(target["scores"]).min() > 0 for target in view["targets"])


def test_a_model_of_another_family_is_fine_tuned_as_it_is():
    tuned = ew.train_graphs(TABLE, epochs=1, fine_tune=FIXTURES / "format-1/molecules")
    assert tuned.architecture.family == "graph_stack"
    assert not tuned.training["runs"][0]["schedule"]["muon"]
