"""What a fine-tuned model takes over from its parent: classes and weights."""

import logging
from collections.abc import Sequence

import numpy as np

from edgewise.data.splits import Split
from edgewise.data.table import name_key
from edgewise.data.targets import UNSEEN, Classes, Quantity, Target, Task, fit_target
from edgewise.tasks.dataset import Dataset
from edgewise.tasks.model import Model
from edgewise.tasks.settings import Settings

log = logging.getLogger(__name__)


def task_of(name: str, settings: Settings, parent: Model | None) -> Task | None:
    """The task that was asked for, or else the saved model's for this target, if any."""
    known = {name_key(target.name): target.task for target in parent.targets} if parent else {}
    return settings.task or known.get(name_key(name))


def fit_targets(
    dataset: Dataset, names: list[str], split: Split, settings: Settings, parent: Model | None
) -> list[Target]:
    """The targets as the training rows have them, with the saved model's classes if those serve."""
    table, known = dataset.table, {name_key(t.name): t for t in parent.targets} if parent else {}
    targets: list[Target] = []
    for name in names:
        old = known.get(name_key(name))
        task = task_of(name, settings, parent)
        if isinstance(old, Classes) and task == old.task:
            labels = old.labels(table)[split.train]
            if UNSEEN not in labels:
                counts = np.bincount(labels[labels >= 0].astype(int), minlength=old.width)
                targets.append(Classes(name, old.classes, counts.tolist()))
                continue
        targets.append(fit_target(table, name, split.train, task))
    return targets


def inherit_weights(model: Model, parent: Model, member: int) -> None:
    """Copy the parent's weights. Its last layer serves each target that it also predicted."""
    network = model.networks[0]
    weights = parent.networks[member % len(parent.networks)].state_dict()
    if model.targets != parent.targets:
        head = network.get_submodule("head").state_dict()
        old_rows = dict(zip(map(_meaning, parent.targets), _outputs(parent.targets), strict=True))
        for new, rows in _outputs(model.targets):
            if _meaning(new) not in old_rows:
                log.info(
                    f"Target {new.name!r} is new to the saved model: its output starts afresh."
                )
                continue
            old, source = old_rows[_meaning(new)]
            stretch, shift = 1.0, 0.0
            if isinstance(old, Quantity) and isinstance(new, Quantity):
                stretch, shift = old.scale / new.scale, (old.mean - new.mean) / new.scale
            head["weight"][rows] = weights["head.weight"][source] * stretch
            head["bias"][rows] = weights["head.bias"][source] * stretch + shift
        weights |= {f"head.{name}": value for name, value in head.items()}
    network.load_state_dict(weights)


def _meaning(target: Target) -> tuple[str, ...]:
    return name_key(target.name), *(target.classes if isinstance(target, Classes) else ())


def _outputs(targets: Sequence[Target]) -> list[tuple[Target, slice]]:
    ends = np.cumsum([target.width for target in targets])
    return [(t, slice(end - t.width, end)) for t, end in zip(targets, ends, strict=True)]
