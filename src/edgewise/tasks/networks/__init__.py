"""Whole networks, built from a family's name and its options.

Saved models name these families, their options and their weights. A new option needs a default
that leaves the computation as it was; any other change is a new family. Every family ends in a
linear layer called `head`, whose input is the embedding.
"""

from dataclasses import dataclass
from typing import Any

from torch import nn

from edgewise.tasks.networks.branches import GraphBranches
from edgewise.tasks.networks.graphs import GraphStack
from edgewise.tasks.networks.nodes import NodeSmoother, NodeStack
from edgewise.tasks.networks.series import Forecaster

FAMILIES = {
    "node_smoother": NodeSmoother,
    "node_stack": NodeStack,
    "graph_stack": GraphStack,
    "graph_branches": GraphBranches,
    "forecaster": Forecaster,
}


@dataclass(frozen=True)
class Architecture:
    family: str
    options: dict[str, Any]

    def with_options(self, **options: Any) -> "Architecture":
        return Architecture(self.family, {**self.options, **options})

    def build(self) -> nn.Module:
        return FAMILIES[self.family](**self.options)
