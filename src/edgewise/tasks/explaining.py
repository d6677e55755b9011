"""What a prediction attended to, and what it depends on, gathered for a page.

Attention comes from the first member of an ensemble, and gradients are the mean over all members.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from edgewise.data.errors import InputError, listing
from edgewise.data.table import name_key
from edgewise.data.targets import Quantity, Target
from edgewise.nn import GPS, GraphMemory, record_attention
from edgewise.report import layouts
from edgewise.report.pages import Explanation
from edgewise.tasks.attributions import attention_in_chunks, in_chunks, on_whole_graph
from edgewise.tasks.dataset import Dataset, Scene
from edgewise.tasks.nodes.costs import Size, check_room_to_predict, is_local
from edgewise.tasks.nodes.routes import LargeGraph
from edgewise.tasks.series.inputs import Readings

if TYPE_CHECKING:
    from edgewise.tasks.series.forecasts import SeriesModel
    from edgewise.tasks.table_model import TableModel

# As many nodes as a page can show legibly, around one node and in a whole graph.
_MOST_NEIGHBOURS, _MOST_AROUND, _MOST_IN_GRAPH = 24, 48, 120
_MOST_COLUMNS = 10
_MOST_PAIRS = 4_000_000  # global attention over more pairs than this is not listed


def explain_row(model: "TableModel", dataset: Dataset, id: str) -> Explanation:
    """The score of a node is Σ gradient · input, over its inputs."""
    row = _find_row(model, dataset, id)
    scene, rows = dataset.scene(row), np.array([row])
    device = next(model.networks.parameters()).device
    inputs = next(dataset.batches(rows, device)).inputs
    networks: Any = model.networks.eval()
    large = inputs[1] if isinstance(inputs[1], LargeGraph) else None
    if large is not None:
        options = model.architecture.options
        check_room_to_predict(options, Size.of(large.arrays), device, gradients=True)
        if not is_local(options):
            inputs, large = (*large.whole, inputs[-1].to(device)), None

    targets: list[dict[str, Any]] = []
    objectives, start = [], 0
    for target, (predicted,) in zip(model.targets, model.predictions(dataset, rows), strict=True):
        if isinstance(target, Quantity):
            text, unit = f"{predicted:.4g}", f"the predicted {target.name}"
        else:
            name = target.classes[predicted.argmax()]
            text, unit = f"{name} (probability {predicted.max():.2f})", f"the log-odds of {name}"
        targets.append({"name": target.name, "prediction": text, "unit": unit})
        objectives.append(partial(_explained, target, start, int(predicted.argmax())))
        start += target.width
    by_member = [
        on_whole_graph(network, inputs, objectives, scene.focus)
        if large is None
        else in_chunks(network, large, objectives, row)
        for network in networks
    ]
    for about, members in zip(targets, zip(*by_member, strict=True), strict=True):
        own: dict[str, float] = defaultdict(float)
        for column, score in chain.from_iterable(member.inputs.items() for member in members):
            own[scene.inputs[column]] += score / len(members)
        about["scores"] = sum(member.nodes for member in members) / len(members)
        about["columns"] = sorted(own.items(), key=lambda item: -abs(item[1]))[:_MOST_COLUMNS]
    if large is None:
        _, view = _whole_view(networks[0], inputs, scene, targets)
    else:
        attention = partial(attention_in_chunks, networks[0], large)
        _, view = _view(large.edges_into, attention, scene, targets)
    return Explanation({"title": id, "members": len(networks), **view})


def _explained(target: Target, start: int, best: int, outputs: Tensor) -> Tensor:
    """The value in the user's units, or the log-odds of the class `best`."""
    own = outputs[:, start : start + target.width]
    if isinstance(target, Quantity):
        return own * target.scale
    rivals = [index for index in range(target.width) if index != best]
    return own[:, best] - own[:, rivals].logsumexp(dim=1)


def explain_forecast(
    model: "SeriesModel", readings: Readings, id: str, forecast: np.ndarray
) -> Explanation:
    """The score of a reading is its gradient times its distance from its node's training mean."""
    names, window = model.inputs.nodes, model.inputs.window
    matches = [id] if id in names else [name for name in names if name_key(name) == name_key(id)]
    if len(matches) != 1:
        raise InputError(f"The model has no node {id!r}. Its nodes are {listing(names)}.")
    focus, end = names.index(matches[0]), len(readings.values)
    device = next(model.networks.parameters()).device
    scaled, *rest = next(readings.batches(model.targets, window)(np.array([end]), device)).inputs
    scaled = scaled.clone().requires_grad_()
    targets, by_step = [], []
    with torch.enable_grad():
        outputs = torch.cat([network.eval()(scaled, *rest) for network in model.networks])
        for step, value in enumerate(forecast[focus]):
            gradient = _gradient(outputs[:, focus, step] * model.targets[focus].scale, scaled)
            by_step.append((gradient * scaled)[0].detach().cpu().numpy())
            about = {"name": f"step +{step + 1}", "prediction": f"{value:.4g}", "columns": []}
            targets.append({**about, "unit": "the forecast", "scores": by_step[-1].sum(axis=1)})

    network: Any = model.networks[0]
    shown, view = _whole_view(network, (scaled, *rest), Scene(names, focus), targets)
    timeline = readings.timeline
    steps = range(end - window, end + model.inputs.horizon)
    times = [timeline.at(step) if timeline else f"{step - end + 1:+d}" for step in steps]
    if network.memory is not None:
        strides = network.strides(network.steps(scaled.detach(), rest[-1]))[shown]
        weights = network.memory.inspect(strides).attention[:, :, 0].mean(dim=2)
        ends = range(window - 1, -1, -network.stride)[::-1]
        spans = [[max(0, last - network.stride + 1), last] for last in ends]
        view["memory"] = {"spans": spans, "weights": weights.cpu().numpy()}
    view["series"] = {
        "times": times,
        "readings": readings.values[end - window :, shown].T,
        "forecast": forecast[shown],
        "scores": np.stack(by_step)[:, shown],
    }
    return Explanation({"title": names[focus], "members": len(model.networks), **view})


def _find_row(model: "TableModel", dataset: Dataset, id: str) -> int:
    """By the id, by the molecule in any spelling, or by a name that one row alone has."""
    (key,) = model.inputs.current_keys([id])
    columns = dataset.table.columns.values() if model.inputs.kind == "molecules" else ()
    names = [cells == id for cells in columns]
    exact = [*(column == id for column in dataset.names), dataset.keys == key]
    unique = [marks for marks in names if marks.sum() == 1]
    for marks in (*exact, *unique):
        if marks.any():
            row = marks.arg_true()[0]
            if dataset.errors[row] is not None:
                raise InputError(
                    f"{dataset.table.name}: {id!r} has no prediction: {dataset.errors[row]}."
                )
            return row
    known = listing(dataset.names.to_series().drop_nulls())
    raise InputError(f"{dataset.table.name} has no row {id!r}. Its rows are {known}.")


def _gradient(outputs: Tensor, inputs: Tensor) -> Tensor:
    return torch.autograd.grad(outputs.mean(), inputs, retain_graph=True)[0]


def _whole_view(
    network: nn.Module, inputs: tuple[Any, ...], scene: Scene, targets: list[dict[str, Any]]
) -> tuple[np.ndarray, dict[str, Any]]:
    ends, attention = inputs[1].edge_index.cpu().numpy(), partial(_attention, network, inputs)
    return _view(lambda nodes: ends[:, np.isin(ends[1], nodes)], attention, scene, targets)


def _view(
    edges_into: Callable[[np.ndarray], np.ndarray],
    attention: Callable[[np.ndarray], dict[str, Any]],
    scene: Scene,
    targets: list[dict[str, Any]],
) -> tuple[np.ndarray, dict[str, Any]]:
    """Choose the nodes to show, and keep the edges, weights and scores that concern them."""
    importance = np.abs([target["scores"] for target in targets]).sum(axis=0)
    if scene.focus is None:
        shown = np.sort(np.argsort(-importance, kind="stable")[:_MOST_IN_GRAPH])
    else:
        shown = _neighbourhood(edges_into, scene.focus, importance)
    place = np.full(len(importance), -1)
    place[shown] = np.arange(len(shown))
    links = place[edges_into(shown)]
    links = np.unique(links[:, (links >= 0).all(axis=0)], axis=1)
    if scene.drawing is not None:
        points = scene.drawing.points[shown]
    else:
        points = (layouts.spread if scene.focus is None else layouts.rings)(len(shown), links)
    return shown, {
        "labels": [scene.labels[node] for node in shown.tolist()],
        "points": points,
        "picture": scene.drawing and scene.drawing.svg,
        "links": links.T,
        "total": len(place),
        "centred": scene.focus is not None,
        "targets": [{**target, "scores": target["scores"][shown]} for target in targets],
        **attention(place),
    }


def _neighbourhood(
    edges_into: Callable[[np.ndarray], np.ndarray], focus: int, importance: np.ndarray
) -> np.ndarray:
    """The node, the sources of its edges that matter most, and then theirs."""
    shown = reached = np.array([focus])
    for most in (_MOST_NEIGHBOURS + 1, _MOST_AROUND):
        ring = np.setdiff1d(edges_into(shown)[0], reached)
        reached = np.r_[reached, ring]
        shown = np.r_[shown, ring[np.argsort(-importance[ring], kind="stable")]][:most]
    return shown


@torch.no_grad()
def _attention(network: nn.Module, inputs: tuple[Any, ...], place: np.ndarray) -> dict[str, Any]:
    """Each layer's weights between the nodes that have a `place`, and what memory slots read."""
    size, watched = len(place), nn.ModuleDict()
    blocks = [*getattr(network, "blocks", [network]), *getattr(network, "global_blocks", [])]
    for number, block in enumerate(blocks, 1):
        listable = size**2 <= _MOST_PAIRS
        if not isinstance(block, GPS):
            if listable or block not in getattr(network, "global_blocks", []):
                watched[f"{number}"] = block
            continue
        watched[f"{number}"] = block.local
        if isinstance(block.global_, GraphMemory):
            watched[f"{number} slots"] = block.global_.core
        elif listable:
            watched[f"{number} global"] = block.global_
    with record_attention(watched) as records:
        network(*inputs)

    layers, slots = [], []
    for path, calls in records.items():
        name = path.partition(".")[0]
        for call, (graph, tensor) in enumerate(calls, 1):
            weights = tensor.float().cpu().numpy()
            if name.endswith("slots"):  # the slots read one another, and then every node
                read = weights.reshape(graph.num_targets, -1, weights.shape[1])[:, -size:]
                shown = np.flatnonzero(place >= 0)
                slots.append(
                    {"name": name.split()[0], "weights": read[:, shown[place[shown].argsort()]]}
                )
                continue
            ends = place[graph.edge_index.cpu().numpy()]
            kept = (ends >= 0).all(axis=0)
            title = f"hop {call}" if len(calls) > 1 else f"layer {name}"
            layers.append({"name": title, "edges": ends[:, kept].T, "weights": weights[kept]})
    return {"layers": layers, "slots": slots}
