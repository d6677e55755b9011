"""From a network's outputs to a loss, and to predictions in the user's units.

Outputs are `[rows, outputs]`, each target's columns side by side. Labels are `[rows, targets]`
float64 as `Target.labels` gives them, with NaN for a blank.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from edgewise.data.targets import Quantity, Target


def loss(outputs: Tensor, labels: np.ndarray, targets: Sequence[Target]) -> Tensor:
    """Squared error in scaled units, or cross-entropy, averaged over the labels present.

    With outputs of `[rows, branches, outputs]`, it is the mean of the branches' own losses.
    """
    if outputs.dim() == 3:
        outputs, labels = outputs.flatten(0, 1), labels.repeat(outputs.shape[1], axis=0)
    total, count = outputs.new_zeros(()), 0
    for target, output, label in zip(targets, _split(outputs, targets), labels.T, strict=True):
        if isinstance(target, Quantity):
            rows = np.flatnonzero(~np.isnan(label))
            wanted = output.new_tensor((label[rows] - target.mean) / target.scale)
            total = total + F.mse_loss(output[rows, 0], wanted, reduction="sum")
        else:
            rows = np.flatnonzero(label >= 0)
            wanted = output.new_tensor(label[rows].astype(np.int64), dtype=torch.int64)
            total = total + F.cross_entropy(output[rows], wanted, reduction="sum")
        count += len(rows)
    return total / max(count, 1)


def decode(outputs: Tensor, targets: Sequence[Target]) -> list[np.ndarray]:
    """For each target, its `[rows]` values or its `[rows, classes]` probabilities."""
    return [
        output[:, 0].numpy() * target.scale + target.mean
        if isinstance(target, Quantity)
        else output.softmax(dim=1).numpy()
        for target, output in zip(targets, _split(outputs.cpu().double(), targets), strict=True)
    ]


def _split(outputs: Tensor, targets: Sequence[Target]) -> Sequence[Tensor]:
    return outputs.split([target.width for target in targets], dim=1)
