"""Predicting a column of a table of nodes, given the edges between them."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Unpack

from edgewise.data.errors import InputError, counted
from edgewise.data.features import total_width
from edgewise.data.reading import Source
from edgewise.graph.sampling.sampler import FanOut
from edgewise.tasks.fitting import Preset, fine_tuning, fit_table
from edgewise.tasks.loading import load_parent
from edgewise.tasks.model import Model
from edgewise.tasks.networks import Architecture
from edgewise.tasks.networks.blocks import CONVOLUTIONS, TRANSFORMERS
from edgewise.tasks.nodes.batches import node_dataset
from edgewise.tasks.nodes.costs import Size, depth, is_local
from edgewise.tasks.nodes.inputs import NodeInputs
from edgewise.tasks.nodes.plans import (
    Mode,
    Request,
    Sampling,
    check_room_to_train,
    describe,
    needs_sampling,
    size_batches,
)
from edgewise.tasks.nodes.reading import read_for_training
from edgewise.tasks.resuming import saved_job
from edgewise.tasks.settings import Options, Settings, as_names
from edgewise.training.devices import choose_device
from edgewise.training.processes import together
from edgewise.training.schedule import Schedule

log = logging.getLogger(__name__)

MODELS = ("smoother", *CONVOLUTIONS, *TRANSFORMERS)
_TRIED = ("smoother", "gat")
# Among this many inputs, dropping some hides little; among a few, each one matters.
_MANY_INPUTS = 100
_MOST_NODES_FOR_GPS = 20_000
# Sampled training tries the smoother too on up to this many rows, where it is cheap and may win:
# with Cora's 140 rows it reached an accuracy of 0.83, and `sage` 0.76.
_FEW_LABELS = 2_000
_FEW_PASSES = 3  # over the training rows: too few to learn them by heart, so dropout only slows
_MOST_SAMPLED_DROPOUT = {"dropout": 0.2, "input_dropout": 0.5}  # sampling is noise of its own


def preset(name: str, inputs: NodeInputs) -> Preset:
    """The network that `--model` calls `name`."""
    shared = {
        "inputs": inputs.width,
        "edge_inputs": total_width(inputs.edge_columns),
        "input_dropout": 0.8 if inputs.width >= _MANY_INPUTS else 0.0,
    }
    if name == "smoother":
        options = {"width": 64, "heads": 4, "hops": 5, "restart": 0.1, "dropout": 0.5}
        return Preset(
            name,
            Architecture("node_smoother", {**shared, **options, "attention_dropout": 0.3}),
            Schedule(epochs=200, learning_rate=0.01, weight_decay=0.01, patience=40),
        )
    if name in TRANSFORMERS:
        options = {"width": 64, "heads": 4, "layers": 3, "hidden": 64, "dropout": 0.1}
        schedule = Schedule(epochs=300, learning_rate=0.005, patience=30)
    else:
        options = {"width": 32, "heads": 2, "layers": 10, "hidden": 32, "dropout": 0.3}
        schedule = Schedule(epochs=400, learning_rate=0.02, patience=100, anneal=True)
    return Preset(name, Architecture("node_stack", {**shared, "layer": name, **options}), schedule)


@together()
def train_nodes(
    nodes: Source,
    *,
    target: str | Sequence[str],
    edges: Source | None = None,
    id: str | None = None,
    edge_columns: Sequence[str] | None = None,
    directed: bool = False,
    ignore: str | Sequence[str] = (),
    categorical: str | Sequence[str] = (),
    batches: Mode = "auto",
    fan_out: Sequence[FanOut] | None = None,
    encoding: str = "utf-8",
    **options: Unpack[Options],
) -> Model:
    """Learn the column `target` of `nodes` from its other columns and from `edges`.

    Both tables are paths or data frames; a GraphML, GML or GEXF file holds both. Rows with a blank
    target take part in the graph but not in the loss. The arguments are the flags of
    `edgewise train nodes`, with `out` for `-o`.
    """
    settings, targets = Settings(**options), as_names(target)
    ignore, categorical = as_names(ignore), as_names(categorical)
    settings.check_model(MODELS)
    request = Request.of(batches, fan_out)
    if not targets:
        raise InputError("Name the column to predict with --target.")
    parent = load_parent(settings, NodeInputs.kind)
    inputs, prepared, split = read_for_training(
        nodes,
        edges,
        targets=targets,
        id=id,
        edge_columns=edge_columns,
        directed=directed,
        ignore=ignore,
        categorical=categorical,
        encoding=encoding,
        settings=settings,
        parent=parent,
    )
    if parent is None:
        presets = [preset(name, inputs) for name in as_names(settings.model) or _TRIED]
    else:
        presets = [fine_tuning(parent, preset(parent.name, inputs))]
    if presets[0].name == "gps" and len(prepared.ids) > _MOST_NODES_FOR_GPS:
        raise InputError(
            f"gps attends between all pairs of nodes, and takes up to {_MOST_NODES_FOR_GPS:,}. "
            "--model memory has the same reach at linear cost."
        )
    job = saved_job(settings)
    if request.mode == "auto" and job is not None:  # free memory may have changed since
        request = replace(request, mode="full" if job.get("--fan-out") is None else "sampled")
    size, device = Size.of(prepared.periods[-1]), choose_device(settings.device)
    architectures, obstacle = [p.architecture for p in presets], _obstacle(presets[-1])
    if needs_sampling(request.mode, architectures, size, device, obstacle=obstacle):
        period, train = prepared.locate(split.train)
        most_hops = _most_hops(parent, request)
        sampling = size_batches(prepared.periods[period], train, request.fan_out, most_hops)
        presets = _sampled_presets(sampling, len(train), inputs, settings, parent)
        for tried in presets:
            check_room_to_train(tried.architecture, sampling, size, device)
        layers = depth(presets[0].architecture.options)
        describe(sampling, layers, len(train))
        dataset = node_dataset(prepared, sampling=sampling, frozen=layers - len(sampling.fan_out))
        choices: dict[str, Any] = {"--fan-out": sampling.fan_out}
    else:
        dataset, choices = node_dataset(prepared, whole=True), {"--fan-out": None}
    return fit_table(inputs, dataset, targets, split, presets, settings, parent, choices)


def _obstacle(preset: Preset) -> str | None:
    """Why this network cannot train on sampled batches, if it cannot."""
    if is_local(preset.architecture.options):
        return None
    return f"{preset.name} reaches too far to train on sampled batches. Choose another network."


def _most_hops(parent: Model | None, request: Request) -> int | None:
    """How many of a saved model's layers can train on sampled batches."""
    if parent is None:
        return None
    # The smoother's hops share their weights, so none can train while others stay.
    most = 0 if parent.name == "smoother" else depth(parent.architecture.options)
    if len(request.fan_out or ()) > most:
        raise InputError(
            f"--fan-out has too many hops: {counted(most, 'layer')} of the saved model "
            "can train on sampled batches."
        )
    return most


def _sampled_presets(
    sampling: Sampling, rows: int, inputs: NodeInputs, settings: Settings, parent: Model | None
) -> list[Preset]:
    """Networks with a layer for each hop that is sampled, or else the saved one."""
    schedule = sampling.schedule(rows)
    if parent is not None:
        return [fine_tuning(parent, Preset(parent.name, parent.architecture, schedule))]
    stack = "gat" if inputs.edge_columns else "sage"
    names = as_names(settings.model) or (["smoother", stack] if rows <= _FEW_LABELS else [stack])
    return [_shallow(preset(name, inputs), len(sampling.fan_out), schedule, rows) for name in names]


def _shallow(deep: Preset, hops: int, schedule: Schedule, rows: int) -> Preset:
    options = deep.architecture.options
    changes: dict[str, Any]
    if deep.name == "smoother":
        changes = {"hops": hops}
        schedule = replace(schedule, weight_decay=deep.schedule.weight_decay)
    else:
        passes = schedule.epochs * min((schedule.most_rows or rows) / rows, 1)
        changes = {"layers": hops}
        for key, most in _MOST_SAMPLED_DROPOUT.items():
            changes[key] = min(options[key], most) if passes > _FEW_PASSES else 0.0
        if deep.name in CONVOLUTIONS:
            changes |= {"rectified": True, "amplified": True}
    return Preset(deep.name, deep.architecture.with_options(**changes), schedule)
