"""Predict the next character of any text, with a relational memory, an LSTM and a Transformer.

The three have about as many parameters, and train on the same windows of the first 90% of the
file. The next 5% draws the learning curves and the last 5% is the test. Then each writes a sample.
Run `python examples/characters.py TEXT_FILE`.
"""

import argparse
import math
from functools import partial
from pathlib import Path
from typing import Any

import comparison
import numpy as np
import torch
from comparison import LSTM, MEMORY, TRANSFORMER, Recurrent, count, matching_size
from torch import Tensor, nn

import edgewise as ew

EMBEDDING, LAYERS, HELD_OUT_PART, VALIDATION_WINDOWS = 32, 2, 20, 200


class Model(nn.Module):
    """Characters in, logits for each next character out."""

    def __init__(self, characters: int, features: int, core: nn.Module, width: int) -> None:
        super().__init__()
        self.embed, self.core = nn.Embedding(characters, features), core
        self.head = nn.Linear(width, characters)

    def forward(self, text: Tensor) -> Tensor:
        return self.head(self.run(self.embed(text), None)[0])

    def run(self, x: Tensor, state: Any) -> tuple[Tensor, Any]:
        if isinstance(self.core, Recurrent):
            return self.core(x, state)
        return self.core(x, cache=state), state

    @torch.no_grad()
    def sample(self, prompt: Tensor, length: int, temperature: float) -> list[int]:
        """Continue the prompt. The state, or the cache, stands for all but the newest character."""
        state = None if isinstance(self.core, Recurrent) else ew.nn.KeyValueCache()
        new, written = prompt, []
        for _ in range(length):
            outputs, state = self.run(self.embed(new[None]), state)
            logits = self.head(outputs[0, -1]).double()
            new = torch.multinomial(((logits - logits.max()) / temperature).softmax(0), 1)
            written.append(int(new))
        return written


def models_for(characters: int, options: argparse.Namespace) -> dict[str, Any]:
    def memory() -> Model:
        sizes = options.slots, options.head_size, options.heads
        core = Recurrent(ew.nn.RelationalMemory(EMBEDDING, *sizes))
        return Model(characters, EMBEDDING, core, core.width)

    def lstm(width: int) -> Model:
        return Model(characters, EMBEDDING, comparison.lstm(EMBEDDING, width), width)

    def transformer(pairs: int, hidden: int | None = None) -> Model:
        # Rotary positions turn a head's features in pairs. They and the window let a sample run
        # on past the length that the model was trained on.
        width, reach = 2 * pairs * options.heads, {"window": options.context, "rotary": True}
        core = ew.nn.Transformer(width, options.heads, LAYERS, causal=True, hidden=hidden, **reach)
        return Model(characters, width, core, width)

    # The Transformer's width moves in coarse steps, so its MLP makes up the difference.
    sized = partial(transformer, matching_size(transformer, to=memory()))
    return {
        MEMORY: memory,
        LSTM: partial(lstm, matching_size(lstm, to=memory())),
        TRANSFORMER: partial(sized, matching_size(sized, to=memory())),
    }


def encode(text: str, alphabet: list[str]) -> Tensor:
    number = {character: place for place, character in enumerate(alphabet)}
    return torch.from_numpy(np.fromiter(map(number.get, text), np.int32, len(text)))


def split(text: Tensor, context: int) -> tuple[Tensor, Tensor, Tensor]:
    """Windows of `context` + 1 characters: all that fit the training part; end to end elsewhere."""
    held = len(text) // HELD_OUT_PART
    training, validation, test = text.split([len(text) - 2 * held, held, held])
    validation, test = (part.unfold(0, context + 1, context) for part in (validation, test))
    spacing = math.ceil(len(validation) / VALIDATION_WINDOWS)
    return training.unfold(0, context + 1, 1), validation[::spacing], test


def draw(windows: Tensor, batch: int, random: torch.Generator) -> tuple[Tensor, Tensor]:
    chosen = windows[torch.randint(len(windows), (batch,), generator=random)].long()
    return chosen[:, :-1], chosen[:, 1:]


def bits_per_character(windows: Tensor, model: nn.Module) -> float:
    """Every model starts each window knowing nothing of the text before it."""
    nats = 0.0
    for part in windows.split(50):
        logits, targets = model(part[:, :-1]).flatten(0, 1), part[:, 1:].flatten().long()
        nats += float(nn.functional.cross_entropy(logits, targets, reduction="sum"))
    return nats / windows[:, 1:].numel() / math.log(2)


def parse(arguments: list[str] | None) -> tuple[argparse.Namespace, str]:
    parser = comparison.parser_for(
        __doc__,
        **{"steps": 1500, "batch": 16, "rates": [5e-3, 2e-2, 1e-2], "plot": "characters.png"},
        **{"slots": 2, "heads": 4, "head_size": 16},
    )
    add = parser.add_argument
    add("file", type=Path, help="UTF-8 text")
    add("--context", type=count, default=64, help="characters in a window")
    add("--prompt", help="the text that samples continue; if none, the file's first characters")
    add("--sample", type=count, default=200, help="characters to write")
    add("--temperature", type=comparison.positive, default=0.8, help="lower is more cautious")
    options = parser.parse_args(arguments)
    try:
        text = options.file.read_text(encoding="utf-8-sig")
    except OSError as error:
        parser.error(f"cannot read {options.file}: {error.strerror}")
    except UnicodeDecodeError as error:
        parser.error(f"{options.file} is not UTF-8 text: see byte {error.start}")
    if len(text) < (least := HELD_OUT_PART * (options.context + 1)):
        parser.error(
            f"{options.file} has {len(text):,} characters, but holding out windows of "
            f"--context {options.context} takes at least {least:,}"
        )
    options.prompt = options.prompt or text[:15]
    if unknown := set(options.prompt) - set(text):
        parser.error(f"--prompt has characters that {options.file} lacks: {sorted(unknown)}")
    return options, text


def main(arguments: list[str] | None = None) -> None:
    options, text = parse(arguments)
    alphabet = sorted(set(text))
    training, validation, test = split(encode(text, alphabet), options.context)
    task = comparison.Task(
        partial(draw, training, options.batch),
        partial(bits_per_character, validation),
        partial(bits_per_character, test),
        measure="bits per character",
    )
    runs = comparison.compare(models_for(len(alphabet), options), task, options)
    title = f"{options.file.name}: {len(text):,} characters, {len(alphabet)} distinct"
    comparison.plot({title: runs}, task.measure, {}, options.plot)
    prompt = encode(options.prompt, alphabet)
    for name, (first, *_) in runs.items():
        torch.manual_seed(0)
        written = first.model.sample(prompt, options.sample, options.temperature)
        print(f"\n--- {name}\n{options.prompt}{''.join(alphabet[place] for place in written)}")


if __name__ == "__main__":
    main()
