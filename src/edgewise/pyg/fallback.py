"""When a converted layer runs PyG's own forward, and telling the user once."""

import warnings
from typing import Any

import torch
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.nn import aggr

from edgewise.nn.attend import Attend
from edgewise.ops import Reduction
from edgewise.ops.checks import FLOATS

REDUCTIONS: dict[type, Reduction] = {
    aggr.SumAggregation: "sum",
    aggr.MeanAggregation: "mean",
    aggr.MaxAggregation: "max",
    aggr.MinAggregation: "min",
}
_HOOKS = [
    f"_{step}_forward{when}_hooks"
    for step in ("propagate", "message", "aggregate", "message_and_aggregate", "edge_update")
    for when in ("_pre", "")
]
_METHODS = frozenset(["message", "aggregate", "message_and_aggregate", "edge_update", "update"])


class Notices:
    """The reasons for falling back that a model's layers have already reported."""

    def __init__(self) -> None:
        self.reported: set[str] = set()

    @torch.compiler.disable
    def warn(self, obstacles: list[tuple[str, str]]) -> None:
        new = [f"{name}, as {reason}" for name, reason in obstacles if reason not in self.reported]
        self.reported.update(reason for _, reason in obstacles)
        if new:
            warnings.warn(f"PyG's own, slower code runs for {'; '.join(new)}", stacklevel=1)


class Converted:
    """What every adapter adds to the PyG class that it extends."""

    attends = False

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.adopt(type(self).__name__, Notices())

    def adopt(self, name: str, notices: Notices) -> None:
        """Add our own attributes to a layer that PyG's constructor has built."""
        self.edgewise_name, self.edgewise_notices = name, notices
        if self.attends:
            self.attend = Attend()

    def obstacle(self) -> str | None:
        """What stands in the way in the layer's own state, which may change at any time."""
        raise NotImplementedError

    def declines(self, call_obstacle: str | None) -> bool:
        """Whether this call must go to PyG."""
        reason = self.obstacle() or call_obstacle
        if reason:
            self.edgewise_notices.warn([(self.edgewise_name, reason)])
        return reason is not None

    def _set_jittable_templates(self, raise_on_error: bool = False) -> None:
        """Keep the parent's `propagate`. PyG would generate another, and lose explain mode."""


def layer_obstacle(layer: Any, *reductions: Reduction) -> str | None:
    state = vars(layer)
    if layer.explain:
        return "it is in explain mode"
    if any(state[hooks] for hooks in _HOOKS):
        return "it has message hooks"
    if not _METHODS.isdisjoint(state):
        return "one of its methods was replaced"
    if REDUCTIONS.get(type(layer.aggr_module)) not in reductions:
        return f"it aggregates with {layer.aggr_module}"
    return None


def input_obstacle(layer: Any, x: Any, edge_index: Any, weights: bool = False) -> str | None:
    if weights:
        return "return_attention_weights was passed (edgewise.nn.record_attention is faster)"
    if not isinstance(edge_index, Tensor) or edge_index.layout != torch.strided:
        return "the adjacency is sparse"
    source, target = sides(x)
    if source is not target and layer.flow != "source_to_target":
        return "a bipartite graph flows from target to source"
    if target is None and isinstance(edge_index, EdgeIndex):
        return "an EdgeIndex alone gives the number of targets"
    for rows in (source,) if target is None else (source, target):
        if not isinstance(rows, Tensor) or rows.dim() != 2 or rows.dtype not in FLOATS:
            return "the node features are not a matrix of floats"
    return None


def own_copy(x: Tensor) -> Tensor:
    """For a tensor that our backward needs and PyG's does not, so that callers may change it."""
    return x.clone() if torch.is_grad_enabled() else x


def sides(x: Any) -> tuple[Any, Any]:
    """The rows of the sources and of the targets; the latter may be None."""
    return (x[0], x[1]) if isinstance(x, tuple | list) else (x, x)
