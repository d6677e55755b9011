"""The steps from prepared data to a trained, saved model that every kind of data shares."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from importlib.metadata import version
from typing import Any

import numpy as np
import torch
from torch import nn

from edgewise.data.errors import counted
from edgewise.data.splits import Split
from edgewise.data.targets import Classes, warn_of_odd_classes
from edgewise.data.writing import write_atomically
from edgewise.report.pages import REPORT, training_page
from edgewise.report.plots import Comparison
from edgewise.tasks.dataset import Dataset, Inputs
from edgewise.tasks.inheriting import fit_targets, inherit_weights
from edgewise.tasks.model import Model
from edgewise.tasks.networks import Architecture
from edgewise.tasks.resuming import open_checkpoint
from edgewise.tasks.row_keys import RowKeys
from edgewise.tasks.serialization import serialize_schedule
from edgewise.tasks.settings import Settings
from edgewise.tasks.table_model import TableModel, read_labels
from edgewise.training import objective
from edgewise.training.checkpoint import Checkpoint, digest
from edgewise.training.devices import choose_device
from edgewise.training.loop import Batches, Loss, fit
from edgewise.training.metrics import clearly_better
from edgewise.training.processes import exchange, require_same, team
from edgewise.training.schedule import Schedule

log = logging.getLogger(__name__)


_FINE_TUNING_RATE = 0.3  # of the usual learning rate, so as not to wipe out what was learnt
_PLOTTED_TARGETS = 12


@dataclass(frozen=True)
class Preset:
    """A network to try, under its name for `--model`, and how to train it."""

    name: str
    architecture: Architecture
    schedule: Schedule


@dataclass(frozen=True)
class Job[Trained: Model]:
    """What a kind of data hands to `train`."""

    model: Callable[[Architecture, nn.ModuleList], Trained]
    """Puts networks together with the inputs, targets and rows."""
    batches: Batches
    loss: Loss
    split: Split
    score: Callable[[Trained, np.ndarray], dict[str, Any]]
    compare: Callable[[Trained, np.ndarray], list[Comparison]]
    """Predicted and true values, for the report."""
    content: Sequence[Any]
    """Arrays and plain values that together decide the batches and the loss."""
    parent: Trained | None
    """The model to fine-tune."""
    choices: dict[str, Any] = field(default_factory=dict)
    """Whatever else decides the weights, under the names of its flags. JSON must hold it."""


def fine_tuning(parent: Model, usual: Preset) -> Preset:
    """The saved model's network, with a gentler form of its `usual` schedule."""
    rate = usual.schedule.learning_rate * _FINE_TUNING_RATE
    return Preset(usual.name, parent.architecture, replace(usual.schedule, learning_rate=rate))


def fit_table(
    inputs: Inputs,
    dataset: Dataset,
    target_names: list[str],
    split: Split,
    presets: Sequence[Preset],
    settings: Settings,
    parent: TableModel | None,
    choices: dict[str, Any] | None = None,
) -> TableModel:
    """Train a model with one prediction for each row of a table."""
    targets = fit_targets(dataset, target_names, split, settings, parent)
    labels = read_labels(dataset, targets)
    for target, label in zip(targets, labels.T, strict=True):
        log.info(f"Target {target.describe()}; {counted(np.isnan(label).sum(), 'unlabelled row')}.")
        if isinstance(target, Classes):
            warn_of_odd_classes(target, label[np.r_[split.val, split.test]])
    rows = RowKeys.of(dataset.keys, split, parent.keys if parent else None)

    def compare(model: TableModel, rows: np.ndarray) -> list[Comparison]:
        found = zip(targets, model.predictions(dataset, rows), labels[rows].T, strict=True)
        return [Comparison.of(*parts) for parts in found][:_PLOTTED_TARGETS]

    job = Job(
        partial(TableModel, inputs, targets, split_column=split.column, rows=rows, training={}),
        dataset.batches,
        lambda outputs, rows: objective.loss(outputs, labels[rows], targets),
        split,
        lambda model, rows: model.score(dataset, labels, rows),
        compare,
        [*dataset.content, labels, asdict(inputs), [asdict(target) for target in targets]],
        parent,
        choices or {},
    )
    outputs = {"outputs": sum(target.width for target in targets)}
    sized = [replace(p, architecture=p.architecture.with_options(**outputs)) for p in presets]
    return train(job, sized, settings)


def train[Trained: Model](
    job: Job[Trained], presets: Sequence[Preset], settings: Settings
) -> Trained:
    """Train each preset, keep one, add the rest of the ensemble, test it and save it.

    Presets come simplest first, and a later one must be clearly better on the validation rows.
    """
    if settings.epochs is not None:
        presets = [
            replace(p, schedule=replace(p.schedule, epochs=settings.epochs)) for p in presets
        ]
    if job.parent is not None and (members := len(job.parent.networks)) > settings.ensemble:
        log.warning(
            f"Fine-tuning {settings.ensemble} of the saved model's {members} networks. "
            f"For all of them, use --ensemble {members}."
        )
    description = _describe(job, presets, settings)
    if team().size > 1:
        device = choose_device(settings.device)
        schedules = digest(asdict(preset.schedule) for preset in presets)
        require_same({**description, "the schedule": schedules, "--device": device.type})
        log.info(f"Training in {team().size} processes.")
    checkpoint, finished = open_checkpoint(description, settings)
    if finished is not None:
        return finished

    models, runs = zip(*(_run(job, p, 0, settings, checkpoint) for p in presets), strict=True)
    best = 0
    for index, run in enumerate(runs):
        if index and clearly_better(run["val"], runs[best]["val"], models[0].targets):
            best = index
    best = exchange(best, "preset")[0]
    if len(models) > 1:
        log.info(f"Kept {presets[best].name}, judging by the validation rows.")
    model = models[best]
    for member in range(1, settings.ensemble):
        another, run = _run(job, presets[best], member, settings, checkpoint)
        model.networks.extend(another.networks)
        runs += (run,)

    held_out = {part: rows for part, rows in job.split.parts().items() if part != "train"}
    scores = {part: job.score(model, rows) for part, rows in held_out.items() if len(rows)}
    record = {"model": presets[best].name, "job": description, "scores": scores, "runs": [*runs]}
    model = replace(model, training=record)
    if checkpoint is not None:
        model.save(checkpoint.path.parent, overwrite=checkpoint.overwrite)
    if any(exchange(checkpoint is not None, "report")):
        shown = "test" if "test" in scores else "val"
        comparisons = job.compare(model, held_out[shown])  # every process predicts its share
        if checkpoint is not None:
            page = training_page(record, shown, comparisons)
            write_atomically(checkpoint.path.with_name(REPORT), page.encode())
            checkpoint.remove()
    return model


def _describe(job: Job, presets: Sequence[Preset], settings: Settings) -> dict[str, Any]:
    """All that decides the weights, under the names that a message can give."""
    parent = job.parent.networks.state_dict().values() if job.parent else []
    return {
        "the data": digest(job.content),
        "the split": digest(job.split.parts().values()),
        "the network": digest(asdict(preset.architecture) for preset in presets),
        "--epochs": settings.epochs,
        "--seed": settings.seed,
        "--ensemble": settings.ensemble,
        "--precision": settings.precision,
        "--fine-tune": job.parent and digest(weight.cpu().numpy() for weight in parent),
        **job.choices,
        "the version of edgewise": version("edgewise"),
    }


def _run[Trained: Model](
    job: Job[Trained],
    preset: Preset,
    member: int,
    settings: Settings,
    checkpoint: Checkpoint | None,
) -> tuple[Trained, dict[str, Any]]:
    """Train one network, and return it as a model of its own with the record of its run."""
    seed = settings.seed
    if member:
        seed = int(np.random.default_rng([seed, 0, member]).integers(2**63))
    name = f"{preset.name} {member + 1}" if member else preset.name
    device = choose_device(settings.device)
    gpus = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(devices=gpus):  # leave the caller's random numbers as they were
        torch.manual_seed(seed)
        network = preset.architecture.build()
        model = job.model(preset.architecture, nn.ModuleList([network]))
        if job.parent is not None:
            inherit_weights(model, job.parent, member)
        history = fit(
            network.to(device),
            job.batches,
            job.loss,
            train=job.split.train,
            val=job.split.val,
            schedule=preset.schedule,
            seed=seed,
            run=name,
            precision=settings.precision,
            checkpoint=checkpoint,
            on_epoch=settings.on_epoch,
        )
    return model, {
        "name": name,
        "schedule": serialize_schedule(preset.schedule),
        "val": job.score(model, job.split.val),
        "train_loss": [round(epoch.train_loss, 5) for epoch in history],
        "val_loss": [round(epoch.val_loss, 5) for epoch in history],
    }
