"""Which vector is the nth farthest from the one labelled m? (Santoro 2018)

Labelled vectors arrive one at a time, so a model must keep them all and then compare their
distances. A relational memory and an LSTM with as many parameters train on the same batches, each
until it gets 90% right or runs out of steps. Training opens with a lead-in that asks only for the
farthest vector; without it, a model long learns nothing about distances. Scores always cover
every n. Run `python examples/nth_farthest.py`.
"""

import argparse
from functools import partial

import comparison
import torch
from comparison import LSTM, MEMORY, Recurrent, count
from torch import Tensor, nn
from torch.nn.functional import one_hot

import edgewise as ew

SOLVED = 0.9
PAPER = {
    **{"vectors": 8, "dimensions": 16, "slots": 8, "heads": 8, "head_size": 32},
    **{"layers": 4, "hidden": 256, "batch": 1600, "rates": [1e-4, 1e-4], "steps": 1_000_000},
    "lead_in": 0,
}


def draw(
    batch: int,
    vectors: int,
    dimensions: int,
    random: torch.Generator,
    *,
    farthest_only: bool = False,
) -> tuple[Tensor, Tensor]:
    """Each step holds a vector and one-hots of its label, n and m. The answer is a label."""
    points = 2 * torch.rand(batch, vectors, dimensions, generator=random) - 1
    points *= 3**0.5  # for a variance of one; it changes no answer
    labels = torch.rand(batch, vectors, generator=random).argsort(1)
    n, m = torch.randint(vectors, (2, batch, 1), generator=random)
    if farthest_only:
        n.zero_()
    distances = (points - points[labels == m][:, None]).norm(dim=2)
    farthest_first = labels.gather(1, distances.argsort(dim=1, descending=True))
    codes = one_hot(torch.stack(torch.broadcast_tensors(labels, n, m), dim=2), vectors)
    return torch.cat([points, codes.flatten(2)], dim=2), farthest_first.gather(1, n)[:, 0]


def score_without_distances(vectors: int) -> float:
    """The best accuracy of a model that ignores the vectors.

    With k vectors, one question in k asks for the kth farthest, which is m itself. For the others,
    each of the k − 1 remaining labels is as likely: 1/k + (k − 1)/k · 1/(k − 1) = 2/k.
    """
    return 2 / vectors


class Model(nn.Module):
    """The core reads the sequence, and ReLU layers turn its last output into an answer."""

    def __init__(self, core: Recurrent, options: argparse.Namespace) -> None:
        super().__init__()
        self.core, self.head, width = core, nn.Sequential(), core.width
        for _ in range(options.layers):
            self.head.extend([nn.Linear(width, options.hidden), nn.ReLU()])
            width = options.hidden
        self.head.append(nn.Linear(width, options.vectors))

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.core(x)[0][:, -1])


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = comparison.parser_for(
        __doc__,
        **{"steps": 10_000, "batch": 128, "rates": [2e-3, 4e-3], "plot": "nth_farthest.png"},
        **{"slots": 4, "heads": 2, "head_size": 16},
    )
    parser.add_argument("--vectors", type=count, default=4, help="vectors in a sequence")
    parser.add_argument("--dimensions", type=count, default=2, help="numbers in a vector")
    parser.add_argument("--lead-in", type=int, default=1200, help="steps that ask only for n = 1")
    parser.add_argument("--layers", type=count, default=3, help="ReLU layers after the core")
    parser.add_argument("--hidden", type=count, default=128, help="the width of those layers")
    parser.add_argument(
        "--paper", action="store_true", help="start from the paper's sizes, which take GPU-days"
    )
    if parser.parse_args(arguments).paper:
        parser.set_defaults(**PAPER)
    options = parser.parse_args(arguments)
    if options.vectors < 3:
        parser.error("--vectors must be at least 3, or there are no distances to compare")
    if not 0 <= options.lead_in < options.steps:
        parser.error(f"--lead-in must be at least 0 and below --steps, got {options.lead_in}")
    return options


def main(arguments: list[str] | None = None) -> None:
    options = parse(arguments)
    sizes, features = (
        (options.vectors, options.dimensions),
        options.dimensions + 3 * options.vectors,
    )

    def memory() -> Model:
        core = ew.nn.RelationalMemory(features, options.slots, options.head_size, options.heads)
        return Model(Recurrent(core), options)

    def lstm(width: int) -> Model:
        return Model(comparison.lstm(features, width), options)

    task = comparison.Task(
        partial(draw, options.batch, *sizes),
        *comparison.held_out_accuracy(partial(draw, 250, *sizes), batches=(8, 40)),
        measure="accuracy",
        goal=SOLVED,
        lead_in=[partial(draw, options.batch, *sizes, farthest_only=True)] * options.lead_in,
    )
    models = {MEMORY: memory, LSTM: partial(lstm, comparison.matching_size(lstm, to=memory()))}
    runs = comparison.compare(models, task, options)
    floor = score_without_distances(options.vectors)
    print(f"\nComparing no distances scores {floor:.3f}.")
    title = "Nth farthest of {} vectors in {} dimensions".format(*sizes)
    lines = {"No comparison of distances": floor, "Solved": SOLVED}
    comparison.plot({title: runs}, task.measure, lines, options.plot)


if __name__ == "__main__":
    main()
