"""Read a sequence of random symbols, then write it out from memory: in order, or backwards.

While it writes, a model sees only blanks, never its own answers or the right ones. A relational
memory and an LSTM with as many parameters train on the same batches, each until it gets 99% of
the symbols right or runs out of steps. Run `python examples/copy_and_reverse.py`.
"""

import argparse
from functools import partial

import comparison
import torch
from comparison import LSTM, MEMORY, Recurrent, count
from torch import Tensor, nn

import edgewise as ew

SOLVED = 0.99


def draw(
    batch: int, length: int, symbols: int, reverse: bool, random: torch.Generator
) -> tuple[Tensor, Tensor]:
    """The input is the sequence and then as many blanks, one-hot; the blank is the last class."""
    sequence = torch.randint(symbols, (batch, length), generator=random)
    shown = torch.cat([sequence, torch.full_like(sequence, symbols)], dim=1)
    return nn.functional.one_hot(shown).float(), sequence.flip(1) if reverse else sequence


class Model(nn.Module):
    """Names one symbol for each blank."""

    def __init__(self, core: Recurrent, symbols: int) -> None:
        super().__init__()
        self.core, self.head = core, nn.Linear(core.width, symbols)

    def forward(self, x: Tensor) -> Tensor:
        outputs, _ = self.core(x)
        return self.head(outputs[:, x.shape[1] // 2 :])


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = comparison.parser_for(
        __doc__,
        **{"steps": 2000, "batch": 32, "rates": [1e-2, 4e-2], "plot": "copy_and_reverse.png"},
        **{"slots": 4, "heads": 2, "head_size": 16},
    )
    parser.add_argument("--length", type=count, default=10, help="symbols in a sequence")
    parser.add_argument("--symbols", type=count, default=8, help="the size of the alphabet")
    options = parser.parse_args(arguments)
    if options.symbols < 2:
        parser.error("--symbols must be at least 2, or there is nothing to remember")
    return options


def main(arguments: list[str] | None = None) -> None:
    options = parse(arguments)
    length, symbols = options.length, options.symbols

    def memory() -> Model:
        core = ew.nn.RelationalMemory(symbols + 1, options.slots, options.head_size, options.heads)
        return Model(Recurrent(core), symbols)

    def lstm(width: int) -> Model:
        return Model(comparison.lstm(symbols + 1, width), symbols)

    models = {MEMORY: memory, LSTM: partial(lstm, comparison.matching_size(lstm, to=memory()))}
    rows = {}
    for verb, reverse in {"Copy": False, "Reverse": True}.items():
        title = f"{verb} {length} symbols from an alphabet of {symbols}"
        print(f"\n{title}\n", flush=True)
        task = comparison.Task(
            partial(draw, options.batch, length, symbols, reverse),
            *comparison.held_out_accuracy(partial(draw, 250, length, symbols, reverse), (1, 8)),
            measure="accuracy",
            goal=SOLVED,
        )
        rows[title] = comparison.compare(models, task, options)
    comparison.plot(rows, task.measure, {"Guessing": 1 / symbols}, options.plot)


if __name__ == "__main__":
    main()
