"""Scores in the user's units, each beside that of a model that learnt nothing from the inputs."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from edgewise.data.targets import Classes, Quantity, Target

METRICS = ("rmse", "mae", "accuracy", "auroc")


def score(
    predictions: Sequence[np.ndarray], labels: np.ndarray, targets: Sequence[Target]
) -> dict[str, Any]:
    """Each metric as a mean over the targets that have it, then "baseline" and "targets".

    The baseline predicts the training rows' mean, or their commonest class. AUROC is given for
    two classes, where both occur among the labels.
    """
    by_target: dict[str, dict[str, Any]] = {}
    for target, predicted, label in zip(targets, predictions, labels.T, strict=True):
        known = ~np.isnan(label)
        if not known.any():
            continue
        predicted, label = predicted[known], label[known]
        trivial = target.counts if isinstance(target, Classes) else target.mean
        by_target[target.name] = {
            "task": target.task,
            "rows": len(label),
            **_metrics(target, predicted, label),
            "baseline": _metrics(target, np.broadcast_to(trivial, predicted.shape), label),
        }
    scores = list(by_target.values())
    return {
        **_means(scores),
        "baseline": _means([entry["baseline"] for entry in scores]),
        "rows": len(labels),
        "targets": by_target,
    }


def score_forecasts(
    predicted: np.ndarray, last: np.ndarray, actual: np.ndarray, nodes: Sequence[str]
) -> dict[str, Any]:
    """As `score`, for `[origins, nodes, horizon]` forecasts. The baseline repeats `last`.

    The overall figures pool every reading, and "steps" gives them for each step ahead.
    """
    last = np.broadcast_to(last, actual.shape)

    def entry(*part: Any) -> dict[str, Any]:
        known = ~np.isnan(actual[part])
        if not known.any():
            return {}
        true = actual[part][known]
        baseline = _errors(last[part][known], true)
        return {**_errors(predicted[part][known], true), "baseline": baseline}

    by_node = {name: entry(slice(None), index) for index, name in enumerate(nodes)}
    return {
        **entry(...),
        "rows": len(actual),
        "steps": [entry(..., step) for step in range(actual.shape[2])],
        "targets": {name: found for name, found in by_node.items() if found},
    }


def clearly_better(
    first: dict[str, Any], second: dict[str, Any], targets: Sequence[Target]
) -> bool:
    """Whether `first` beats `second`, on the same rows, by more than chance would explain.

    The margin is 0.5 / √rows, the largest standard error that an accuracy can have.
    """

    def merit(entry: dict[str, Any], target: Target) -> float:
        if isinstance(target, Quantity):
            return -entry["rmse"] / target.scale
        return entry.get("auroc", entry["accuracy"])

    gains = [
        merit(first["targets"][target.name], target) - merit(second["targets"][target.name], target)
        for target in targets
        if target.name in first["targets"]
    ]
    return sum(gains) > len(gains) * 0.5 / np.sqrt(first["rows"])


def _errors(predicted: np.ndarray, label: np.ndarray) -> dict[str, float]:
    error = predicted - label
    return {"rmse": float(np.sqrt(np.mean(error**2))), "mae": float(np.abs(error).mean())}


def _metrics(target: Target, predicted: np.ndarray, label: np.ndarray) -> dict[str, float]:
    if isinstance(target, Quantity):
        return _errors(predicted, label)
    metrics = {"accuracy": float(np.mean(predicted.argmax(axis=1) == label))}
    if target.width == 2 and np.isin([0, 1], label).all():
        from sklearn.metrics import roc_auc_score  # takes a second to import

        seen = label >= 0
        metrics["auroc"] = float(roc_auc_score(label[seen], predicted[seen, 1]))
    return metrics


def _means(scores: Sequence[dict[str, Any]]) -> dict[str, float]:
    values = {name: [entry[name] for entry in scores if name in entry] for name in METRICS}
    return {name: float(np.mean(found)) for name, found in values.items() if found}
