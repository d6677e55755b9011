"""How long a network trains, by which optimiser, and at what rate."""

import math
from dataclasses import dataclass

import torch
from torch import nn

from edgewise.training.muon import Muon

_WARM_UP = 0.05  # the share of an annealed run during which the learning rate rises


@dataclass(frozen=True)
class Schedule:
    epochs: int
    learning_rate: float
    weight_decay: float = 0.0
    """The L2 penalty that Adam adds to each gradient. Muon shrinks the weights instead."""
    patience: int | None = None
    """Stop after this many epochs without a lower validation loss."""
    anneal: bool = False
    """Warm up, then lower the rate along a cosine to zero at the last epoch."""
    most_rows: int | None = None
    """An epoch draws at most this many training rows, and validates on a fixed quarter as many."""
    muon: bool = False
    """Use Muon in place of Adam."""

    def rate(self, done: float) -> float:
        """The learning rate once the share `done` of the run is over."""
        if not self.anneal:
            return self.learning_rate
        return self.learning_rate * min(done / _WARM_UP, (1 + math.cos(math.pi * done)) / 2)

    def optimiser(self, network: nn.Module) -> torch.optim.Optimizer:
        if self.muon:
            return Muon(network.parameters(), shrink=self.weight_decay)
        return torch.optim.Adam(network.parameters(), weight_decay=self.weight_decay, fused=True)
