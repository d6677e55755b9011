"""Pictures of a model's results, as PNG. Matplotlib loads only when one is drawn."""

import io
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from edgewise.data.targets import Quantity, Target

_MOST_POINTS = 5000
_MOST_CLASSES = 20
_LONGEST_LABEL = 24


@dataclass(frozen=True)
class Comparison:
    """Values of one target, or for classes their indices."""

    target: Target
    predicted: np.ndarray
    true: np.ndarray

    @classmethod
    def of(cls, target: Target, predicted: np.ndarray, labels: np.ndarray) -> "Comparison":
        """From values or class probabilities, leaving out the rows with no known label."""
        if isinstance(target, Quantity):
            known = ~np.isnan(labels)
            return cls(target, predicted[known], labels[known])
        known = labels >= 0
        return cls(target, predicted[known].argmax(axis=1), labels[known].astype(int))


def predicted_against_true(comparison: Comparison, title: str) -> bytes:
    """A scatter plot with lines for a perfect model and for the mean, or a confusion matrix."""
    axes, target = _axes(5, 5), comparison.target
    if isinstance(target, Quantity):
        _scatter(axes, comparison, target.mean)
    else:
        _confusion(axes, comparison, target.classes)
    axes.set_title(title, parse_math=False)
    axes.set_xlabel(f"True {_short(target.name)}", parse_math=False)
    axes.set_ylabel(f"Predicted {_short(target.name)}", parse_math=False)
    return png(axes.figure)


def learning_curves(name: str, train: Sequence[float], val: Sequence[float]) -> bytes:
    axes, epochs = _axes(5, 3.2), np.arange(1, len(train) + 1)
    best = len(val) - 1 - int(np.argmin(val[::-1]))
    axes.plot(epochs, train, label="train")
    axes.plot(epochs, val, label="val")
    axes.plot(best + 1, val[best], "o", color="0.2", label=f"kept: epoch {best + 1}")
    axes.set(xlabel="Epoch", ylabel="Loss", title=name)
    axes.set_ylim(0, min(1.08 * max(*train, *val), 1.5 * max(train[0], val[0])) or 1)
    axes.locator_params("x", integer=True)
    axes.legend(frameon=False)
    return png(axes.figure)


def _scatter(axes: Any, comparison: Comparison, mean: float) -> None:
    chosen = np.random.default_rng(0).permutation(len(comparison.true))[:_MOST_POINTS]
    true, predicted = comparison.true[chosen], comparison.predicted[chosen]
    low, high = min(true.min(), predicted.min()), max(true.max(), predicted.max())
    margin = 0.05 * (high - low) or 1
    limits = low - margin, high + margin
    size, alpha = (22, 0.75) if len(true) < 1000 else (6, 0.35)
    label = "model" if len(true) == len(comparison.true) else f"model (sample of {len(true):,})"
    axes.scatter(true, predicted, s=size, alpha=alpha, linewidths=0, label=label, zorder=3)
    axes.plot(limits, limits, color="0.2", linewidth=1, label="perfect prediction")
    axes.axhline(mean, color="0.5", linewidth=1, linestyle="--", label="predicting the mean")
    axes.set(xlim=limits, ylim=limits, aspect="equal")
    axes.legend(loc="upper left", frameon=False)


def _confusion(axes: Any, comparison: Comparison, classes: list[str]) -> None:
    """Beyond the commonest classes, the rest count as one."""
    frequency = np.bincount(comparison.true, minlength=len(classes))
    shown = np.sort(np.argsort(-frequency, kind="stable")[:_MOST_CLASSES])
    names = [_short(classes[index]) for index in shown] + ["others"] * (len(shown) < len(classes))
    place = np.full(len(classes), len(shown))
    place[shown] = np.arange(len(shown))
    counts = np.zeros((len(names), len(names)), int)
    np.add.at(counts, (place[comparison.predicted], place[comparison.true]), 1)
    axes.imshow(counts, cmap="Blues", origin="lower", vmin=0)
    for row, column in np.argwhere(counts):
        colour = "white" if counts[row, column] > counts.max() / 2 else "black"
        axes.text(column, row, counts[row, column], ha="center", va="center", color=colour, size=8)
    turn = {"rotation": 45, "ha": "right"} if max(map(len, names)) > 3 else {}
    axes.set_xticks(range(len(names)), names, parse_math=False, **turn)
    axes.set_yticks(range(len(names)), names, parse_math=False)


def _short(text: str) -> str:
    return text if len(text) <= _LONGEST_LABEL else f"{text[: _LONGEST_LABEL - 1]}…"


def _axes(width: float, height: float) -> Any:
    return new_figure(width, height).subplots()


def new_figure(width: float, height: float) -> Any:
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), layout="constrained")


def png(figure: Any, dpi: int = 120, metadata: dict[str, str] | None = None) -> bytes:
    image = io.BytesIO()
    with warnings.catch_warnings():
        # A name in a script that the font lacks is drawn as boxes; the page has it as text too.
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        figure.savefig(image, format="png", dpi=dpi, metadata=metadata)
    return image.getvalue()
