"""The operators, their backends and the choice between them."""

from edgewise.ops.dispatch import backend
from edgewise.ops.functions import (
    aggregate,
    aggregate_rectified,
    attention,
    attention_weights,
    reduce_edges,
    softmax,
)
from edgewise.ops.reference import Reduction
from edgewise.ops.scores import Additive, Dot, Score

__all__ = [
    "Additive",
    "Dot",
    "Reduction",
    "Score",
    "aggregate",
    "aggregate_rectified",
    "attention",
    "attention_weights",
    "backend",
    "reduce_edges",
    "softmax",
]
