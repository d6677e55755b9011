"""What the sequence examples share: models of one size, one training loop, a table and a plot."""

import argparse
import math
import sys
import time
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, repeat
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

import edgewise as ew

MEMORY, LSTM, TRANSFORMER = "Relational memory", "LSTM", "Transformer"
WARM_UP_STEPS, DECAY_SHARE = 100, 0.3

Draw = Callable[[torch.Generator], tuple[Tensor, Tensor]]
"""Makes a batch: the inputs, and the classes that the model's logits should pick."""
Score = Callable[[nn.Module], float]


class Recurrent(nn.Module):
    """A relational memory or an LSTM, giving one vector of `width` features after every step."""

    def __init__(self, core: ew.nn.RelationalMemory | nn.LSTM) -> None:
        super().__init__()
        self.core = core
        self.width = core.hidden_size if isinstance(core, nn.LSTM) else core.mem_slots * core.width

    def forward(self, x: Tensor, state: Any = None) -> tuple[Tensor, Any]:
        outputs, state = self.core(x, state)
        return outputs.flatten(2), state


def lstm(features: int, width: int) -> Recurrent:
    core = nn.LSTM(features, width, batch_first=True)
    # The memory's forget gate starts one unit open, which helps an LSTM just as much.
    nn.init.ones_(core.get_parameter("bias_hh_l0")[width : 2 * width])
    return Recurrent(core)


def parameters(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def matching_size(build: Callable[[int], nn.Module], to: nn.Module) -> int:
    """The size at which `build(size)` has the nearest number of parameters to that of `to`."""
    goal = parameters(to)

    def excess(size: int) -> int:
        with torch.device("meta"):
            return parameters(build(size)) - goal

    above = bisect_left(range(goal), 0, lo=1, key=excess)
    return min(max(above - 1, 1), above, key=lambda size: abs(excess(size)))


@dataclass(frozen=True)
class Task:
    draw: Draw
    validate: Score
    test: Score
    measure: str
    goal: float = math.inf
    """Training stops once the validation score is at least this."""
    lead_in: Sequence[Draw] = ()
    """Easier batches for the first steps, one a step."""


def held_out_accuracy(draw: Draw, batches: tuple[int, int]) -> tuple[Score, Score]:
    """The share of right answers on fixed batches: some for validation, others for the test."""

    def accuracy(seed: int, number: int, model: nn.Module) -> float:
        random = torch.Generator().manual_seed(seed)
        drawn = (draw(random) for _ in range(number))
        return mean(float((model(x).argmax(-1) == answer).float().mean()) for x, answer in drawn)

    # Training seeds count up from zero.
    return partial(accuracy, -1, batches[0]), partial(accuracy, -2, batches[1])


class Point(NamedTuple):
    step: int
    seconds: float
    """CPU time spent on training so far, summed over threads; scoring is left out."""
    score: float


class Run(NamedTuple):
    model: nn.Module
    curve: list[Point]
    test: float


def train(build: Callable[[], nn.Module], task: Task, rate: float, steps: int, seed: int) -> Run:
    """Adam with a warm-up, a steady rate and a final decay. The seed alone fixes the batches."""
    torch.manual_seed(seed)
    model, batches = build(), torch.Generator().manual_seed(seed)
    optimiser = torch.optim.Adam(model.parameters(), betas=(0.9, 0.99), fused=True)
    # The first call compiles kernels, which is not training time.
    model(task.draw(torch.Generator())[0]).sum().backward()
    curve, seconds = [], 0.0
    for step, draw in zip(
        range(1, steps + 1), chain(task.lead_in, repeat(task.draw)), strict=False
    ):
        start = time.process_time()
        share = min(1, step / WARM_UP_STEPS, (steps + 1 - step) / (DECAY_SHARE * steps))
        optimiser.param_groups[0]["lr"] = rate * share
        inputs, targets = draw(batches)
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(inputs).flatten(0, -2), targets.flatten()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        seconds += time.process_time() - start
        if step % min(math.ceil(steps / 20), 500) == 0 or step == steps:
            with torch.no_grad():
                score = task.validate(model.eval())
            model.train()
            curve.append(Point(step, seconds, score))
            print(f"  step {step:,}, {seconds:.0f} s: {task.measure} {score:.3f}", file=sys.stderr)
            if score >= task.goal:
                break
    with torch.no_grad():
        return Run(model, curve, task.test(model.eval()))


def compare(
    models: dict[str, Callable[[], nn.Module]], task: Task, options: argparse.Namespace
) -> dict[str, list[Run]]:
    """Train each model on each seed, print a row for each model, and return the runs."""
    runs: dict[str, list[Run]] = {name: [] for name in models}
    for seed in range(options.seeds):
        for (name, build), rate in zip(models.items(), options.rates, strict=True):
            print(f"{name}, seed {seed}", file=sys.stderr)
            runs[name].append(train(build, task, rate, options.steps, seed))
    print(f"| Model | Parameters | Test {task.measure} | Steps | Mean CPU seconds |")
    print("|---|---|---|---|---|")
    for name, seeds in runs.items():
        scores = ", ".join(f"{run.test:.3f}" for run in seeds)
        steps = " / ".join(f"{run.curve[-1].step:,}" for run in seeds)
        seconds = mean(run.curve[-1].seconds for run in seeds)
        print(f"| {name} | {parameters(seeds[0].model):,} | {scores} | {steps} | {seconds:.0f} |")
    return runs


def plot(
    rows: dict[str, dict[str, list[Run]]], measure: str, lines: dict[str, float], path: Path
) -> None:
    """A titled row for each comparison: every run against steps, and against CPU time."""
    figure = Figure(figsize=(9, 0.4 + 2.8 * len(rows)), layout="constrained")
    grid = figure.subplots(len(rows), 2, sharey=True, squeeze=False)
    for (title, runs), (left, right) in zip(rows.items(), grid, strict=True):
        for colour, (name, seeds) in enumerate(runs.items()):
            for run in seeds:
                steps, seconds, scores = zip(*run.curve, strict=True)
                left.plot(steps, scores, f"C{colour}", lw=1.2, label=name)
                right.plot(seconds, scores, f"C{colour}", lw=1.2)
        for (label, score), style in zip(lines.items(), ["--", ":"], strict=False):
            for axes in (left, right):
                axes.axhline(score, color="grey", ls=style, lw=1, label=label)
        left.set(xlabel="Training steps", ylabel=f"Validation {measure}")
        left.set_title(title, loc="left", fontsize=10)
        right.set_xlabel("CPU seconds")
    legend = {line.get_label(): line for line in grid[0, 0].lines}
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, dpi=90)
    print(f"Saved {path}", file=sys.stderr)


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of at least 1, got {text!r}")
    return int(text)


def positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"expected a number above 0, got {text!r}")
    return float(text)


def picture(text: str) -> Path:
    path = Path(text)
    if path.suffix not in (".png", ".svg", ".pdf") or path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(
            f"expected a .png, .svg or .pdf file in a folder that exists, got {text!r}"
        )
    return path


def parser_for(description: str | None, **defaults: Any) -> argparse.ArgumentParser:
    """The options that every example takes, with that example's defaults."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.set_defaults(**defaults)
    add, models = parser.add_argument, ("MEMORY", "LSTM", "TRANSFORMER")[: len(defaults["rates"])]
    add("--steps", type=count, help="the most training steps of a run")
    add("--batch", type=count, help="sequences in a step")
    add("--seeds", type=count, default=3, help="runs of each model")
    add("--rates", type=positive, nargs=len(models), metavar=models, help="learning rates")
    add("--slots", type=count, help="slots of the memory; the other models match its parameters")
    add("--heads", type=count, help="attention heads")
    add("--head-size", type=count, help="features of a slot in each head")
    add("--plot", type=picture, help="where to save the learning curves")
    return parser
