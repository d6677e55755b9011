"""Gradient × input for one prediction, on a whole graph or in chunks of a large one."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from edgewise.nn import record_attention
from edgewise.nn.attend import Attend
from edgewise.nn.layerwise import Hop, Rows, Sweep
from edgewise.tasks.networks.encoder import SparseRows
from edgewise.tasks.networks.nodes import NodeNetwork, NodeSmoother
from edgewise.tasks.nodes.routes import LargeGraph, exact_hops

Objective = Callable[[Tensor], Tensor]
"""From a network's one row of outputs to the number that is explained."""


class Attribution(NamedTuple):
    nodes: np.ndarray
    """Each node's score."""
    inputs: dict[int, float]
    """The score of each filled input of the node in focus."""


def _attribute(
    features: Tensor | SparseRows,
    compute: Callable[[Any], Tensor],
    objectives: Sequence[Objective],
    focus: int | None,
) -> list[Attribution]:
    if isinstance(features, SparseRows):
        values = features.values.clone().requires_grad_()
        owner = torch.repeat_interleave(features.offsets.diff()).cpu().numpy()
        column, size = features.positions.cpu().numpy(), len(features.offsets) - 1
        features = features._replace(values=values)
    else:
        features = values = features.clone().requires_grad_()
        (owner, column), size = np.indices(values.shape).reshape(2, -1), len(values)
    found, own = [], np.flatnonzero(owner == focus)
    with torch.enable_grad():
        outputs = compute(features)
        for objective in objectives:
            (gradient,) = torch.autograd.grad(objective(outputs).sum(), values, retain_graph=True)
            parts = (gradient * values).detach().cpu().numpy().ravel()
            inputs = dict(zip(column[own].tolist(), parts[own].tolist(), strict=True))
            found.append(Attribution(np.bincount(owner, parts, size), inputs))
    return found


def on_whole_graph(
    network: nn.Module, inputs: tuple[Any, ...], objectives: Sequence[Objective], focus: int | None
) -> list[Attribution]:
    return _attribute(inputs[0], lambda x: network(x, *inputs[1:]), objectives, focus)


def in_chunks(
    network: NodeNetwork, graph: LargeGraph, objectives: Sequence[Objective], focus: int
) -> list[Attribution]:
    """The same scores, from keeping each layer's input and going back through it in chunks."""
    sweep, hops, reach, rows = _trace(network, graph, np.array([focus]))
    found = []
    for objective in objectives:
        last = rows[-1](reach[-1]).to(graph.device).requires_grad_()
        with torch.enable_grad():
            (gradient,) = torch.autograd.grad(objective(network.finish(last)).sum(), last)
        first = sweep.gradient(rows, hops, reach, gradient.cpu())
        total = Attribution(np.zeros(sweep.sampler.num_nodes), {})
        for nodes in sweep.parts(reach[0]):
            weigh = partial(torch.mul, first.rows(nodes).to(graph.device))
            place = next(iter(np.flatnonzero(nodes == focus).tolist()), None)
            start = partial(graph.start, network, nodes)
            (part,) = _attribute(graph.features(nodes), start, [weigh], place)
            total.nodes[nodes] = part.nodes
            total.inputs.update(part.inputs)
        found.append(total)
    return found


@torch.no_grad()
def attention_in_chunks(
    network: NodeNetwork, graph: LargeGraph, place: np.ndarray
) -> dict[str, Any]:
    """Each layer's weights between the nodes that have a `place`."""
    layers: list[dict[str, Any]] = []
    if any(isinstance(module, Attend) for module in network.modules()):
        sweep, hops, reach, rows = _trace(network, graph, np.flatnonzero(place >= 0))
        unit = "hop" if isinstance(network, NodeSmoother) else "layer"
        for number, (hop, inputs) in enumerate(zip(hops, rows, strict=False), 1):
            edges, weights = [], []
            for sources, block in sweep.blocks(reach[-1]):
                with record_attention(network) as records:
                    hop(inputs(sources).to(graph.device), block)
                ((record,),) = records.values()
                ends = place[sources[record.graph.edge_index.cpu().numpy()]]
                kept = (ends >= 0).all(axis=0)
                edges.append(ends[:, kept].T)
                weights.append(record.weights.float().cpu().numpy()[kept])
            joined = {"edges": np.concatenate(edges), "weights": np.concatenate(weights)}
            layers.append({"name": f"{unit} {number}", **joined})
    return {"layers": layers, "slots": []}


@torch.no_grad()
def _trace(
    network: NodeNetwork, graph: LargeGraph, nodes: np.ndarray
) -> tuple[Sweep, list[Hop], list[np.ndarray], list[Rows]]:
    hops, sweep = exact_hops(network), graph.reporting("Explaining")
    sweep = replace(sweep, memory=2 * sweep.memory // (len(hops) + 2))  # all are kept at once
    reach = sweep.reach(nodes, len(hops))
    start = sweep.kept(partial(graph.start, network), reach[0])
    return sweep, hops, reach, sweep.trace(start, hops, reach)
