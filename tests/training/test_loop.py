import math

import numpy as np
import pytest
import torch

from edgewise.data.targets import UNSEEN, Classes, Quantity
from edgewise.training.loop import Batch, fit
from edgewise.training.metrics import clearly_better, score
from edgewise.training.objective import loss
from edgewise.training.schedule import Schedule

TARGETS = [Quantity("y", mean=10.0, scale=2.0), Classes("c", ["a", "b"], [1, 3])]


def test_training_stops_early_and_keeps_the_best_weights():
    # Training pulls the weight from 0 towards 5, past the 1 that validation wants.
    network = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(network.weight)
    wanted = torch.tensor([5.0, 1.0])
    history = fit(
        network,
        lambda rows, device, shuffle=None: iter([Batch((torch.ones(1, 1),), rows)]),
        lambda outputs, rows: (outputs[:, 0] - wanted[rows]).square().mean(),
        train=np.array([0]),
        val=np.array([1]),
        schedule=Schedule(epochs=100, learning_rate=0.1, patience=5),
        seed=0,
        run="line",
    )
    assert [epoch.last for epoch in history] == [False] * 14 + [True]
    assert network.weight.item() == pytest.approx(1, abs=1e-3)


def test_the_loss_skips_blank_and_unseen_labels():
    labels = np.array([[14, np.nan], [np.nan, 1], [np.nan, UNSEEN]])
    assert loss(torch.zeros(3, 3), labels, TARGETS).item() == pytest.approx((4 + math.log(2)) / 2)


def test_scores_and_baselines():
    labels = np.array([[13, 0], [6, 1], [np.nan, 1], [np.nan, UNSEEN]])
    second = np.array([0.1, 0.4, 0.9, 0.9])
    scores = score([np.array([12, 7, 0, 0]), np.c_[1 - second, second]], labels, TARGETS)
    assert [scores[name] for name in ("rmse", "mae", "accuracy", "auroc")] == [1, 1, 0.5, 1]
    assert scores["baseline"] == {"rmse": 12.5**0.5, "mae": 3.5, "accuracy": 0.5, "auroc": 0.5}
    assert scores["targets"]["y"]["rows"] == 2


def test_a_gain_within_chance_is_not_clear():
    def scores(accuracy):
        return {"rows": 100, "targets": {"c": {"accuracy": accuracy}}}

    assert clearly_better(scores(0.86), scores(0.8), TARGETS[1:])
    assert not clearly_better(scores(0.84), scores(0.8), TARGETS[1:])
