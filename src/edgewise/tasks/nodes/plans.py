"""Choosing between steps on the whole graph and sampled batches, and sizing the batches."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np
import torch

from edgewise.data.errors import InputError, counted, listing
from edgewise.data.room import size_text
from edgewise.graph.sampling.sampler import FanOut, NeighbourSampler
from edgewise.tasks.networks import Architecture
from edgewise.tasks.nodes import costs
from edgewise.tasks.nodes.arrays import NodeArrays
from edgewise.tasks.nodes.costs import Size
from edgewise.tasks.settings import as_count
from edgewise.training.memory import free_memory
from edgewise.training.processes import exchange
from edgewise.training.schedule import Schedule

log = logging.getLogger(__name__)

Mode = Literal["auto", "full", "sampled"]

# The deep networks of the whole graph are often much the more accurate, so they are worth a wait.
# At this `step_work`, they take about a quarter of an hour on one thread.
_MOST_WORK = 100_000
_GPU_SPEED = 20  # a guess
# A smaller sample of neighbours is cheaper, but its noise teaches a network to trust them less.
_FAN_OUT = 32
_MOST_EDGES_FOR_A_THIRD_HOP = 100  # for each row, in two hops
_PILOT_ROWS = 256  # enough to tell the edges for each row, in a few milliseconds
# A step then takes tens of milliseconds, its inputs 64 MiB, and a batch norm has rows to go by.
_BATCH_EDGES, _BATCH_CELLS, _BATCH_ROWS = 100_000, 2**24, (32, 1024)
_EPOCHS, _STEPS_IN_EPOCH = 20, 50  # a thousand steps, or about half a minute on one thread
_MOST_EPOCHS, _PATIENCE = 100, 40  # for few rows, where an epoch is a step or two
_LEARNING_RATE = 0.01
_LEAST_SHARE_IN_EPOCH = 1 / 80  # of the training rows, so that more of them get more steps


@dataclass(frozen=True)
class Request:
    """The flags `--batches` and `--fan-out`."""

    mode: Mode
    fan_out: list[FanOut] | None

    @staticmethod
    def of(mode: Mode, fan_out: Sequence[FanOut] | None) -> "Request":
        if mode not in get_args(Mode):
            raise InputError(f"--batches must be one of {listing(get_args(Mode))}, not {mode!r}.")
        if fan_out is None:
            return Request(mode, None)
        if mode == "full":
            raise InputError("--fan-out is for sampled batches: leave out --batches full.")
        if not isinstance(fan_out, list | tuple) or not fan_out or None in fan_out:
            raise InputError(f"--fan-out needs a number or all for each layer, not {fan_out!r}.")
        counts: Any = [n if n == "all" else as_count("--fan-out", n) for n in fan_out]
        return Request("sampled", counts)


@dataclass(frozen=True)
class Sampling:
    fan_out: list[FanOut]
    """One for each layer that trains, the last layer's first."""
    batch_size: int
    batch: Size

    def epoch_rows(self, rows: int) -> int:
        """The most that an epoch draws of the training `rows`."""
        return max(_STEPS_IN_EPOCH * self.batch_size, int(_LEAST_SHARE_IN_EPOCH * rows))

    def schedule(self, rows: int) -> Schedule:
        """About a thousand steps: more for millions of `rows`, and fewer for a few batches."""
        most = self.epoch_rows(rows)
        epochs = min(math.ceil(_EPOCHS * max(most / rows, 1)), _MOST_EPOCHS)
        return Schedule(epochs, _LEARNING_RATE, patience=_PATIENCE, anneal=True, most_rows=most)


def needs_sampling(
    mode: Mode,
    architectures: Sequence[Architecture],
    size: Size,
    device: torch.device,
    *,
    obstacle: str | None,
) -> bool:
    """Whether these networks train on `size` in sampled batches. An `obstacle` rules that out."""
    needed = max(costs.step_bytes(architecture.options, size) for architecture in architectures)
    free = min(exchange(free_memory(device), "free memory"))
    work = max(costs.step_work(architecture.options, size) for architecture in architectures)
    slow = work > _MOST_WORK * (1 if device.type == "cpu" else _GPU_SPEED)
    slow = any(exchange(slow, "work"))
    memory = f"about {size_text(needed)} of the {size_text(free)} free"
    if mode == "sampled" and obstacle:
        raise InputError(obstacle)
    if mode == "full" or obstacle:
        advice = obstacle or "Try --batches sampled."
        costs.check_memory("Training on the whole graph at once", needed, free, advice)
    elif mode == "sampled" or needed > free or slow:
        log.info(f"Training on sampled batches. The whole graph would take {memory}.")
        if mode == "auto" and needed <= free:
            log.info("--batches full takes far longer, but its deeper networks may predict better.")
        return True
    log.info(f"Training on the whole graph in each step, which takes {memory}.")
    return False


def size_batches(
    arrays: NodeArrays, nodes: np.ndarray, fan_out: list[FanOut] | None, most_hops: int | None
) -> Sampling:
    """Judge by a trial batch of the training `nodes`. The machine has no say, so runs repeat."""
    sampler, cells = NeighbourSampler((arrays.offsets, arrays.sources)), Size.of(arrays).cells
    pilot = np.random.default_rng(0).choice(nodes, min(len(nodes), _PILOT_ROWS), replace=False)

    def per_row(fan_out: list[FanOut]) -> tuple[float, float]:
        blocks = sampler.sample(pilot, fan_out, seed=0).blocks if fan_out else []
        sources = blocks[0].num_sources if blocks else len(pilot)
        return sources / len(pilot), sum(block.num_edges for block in blocks) / len(pilot)

    if fan_out is None:
        hops = 3 if per_row([_FAN_OUT] * 2)[1] <= _MOST_EDGES_FOR_A_THIRD_HOP else 2
        fan_out = [_FAN_OUT] * (hops if most_hops is None else min(hops, most_hops))
    sources, edges = per_row(fan_out)
    fitting = min(_BATCH_EDGES / max(edges, 1), _BATCH_CELLS / max(sources * cells, 1))
    rows = int(np.clip(fitting, *_BATCH_ROWS))
    # However many rows it has, a batch reads no node twice, nor an edge twice in one hop.
    most_edges = len(fan_out) * sampler.num_edges
    batch = Size(min(rows * sources, sampler.num_nodes), min(rows * edges, most_edges), cells)
    return Sampling(fan_out, rows, batch)


def check_room_to_train(
    architecture: Architecture, sampling: Sampling, size: Size, device: torch.device
) -> None:
    frozen = len(sampling.fan_out) < costs.depth(architecture.options)
    host, disk = costs.sweep_bytes(architecture.options, size, 2 + frozen)
    # The blocks of a batch together hold its edges once.
    step = costs.step_bytes(architecture.options, sampling.batch, 1)
    job = "Training on sampled batches"
    advice = "Use fewer processes, a smaller --fan-out or a larger machine."
    if device.type == "cuda":
        costs.check_memory(f"{job} on {device}", step, free_memory(device), advice)
        step = 0
    costs.check_memory(job, host + step, free_memory(torch.device("cpu")), advice)
    costs.check_disk(job, disk)


def describe(sampling: Sampling, layers: int, rows: int) -> None:
    hops = len(sampling.fan_out)
    drawn = f", with --fan-out {' '.join(map(str, sampling.fan_out))}" if hops else ""
    log.info(
        f"A batch has {counted(min(sampling.batch_size, rows), 'row')}{drawn}. An epoch draws "
        f"{min(sampling.epoch_rows(rows), rows):,} of the {counted(rows, 'training row')}."
    )
    if hops < layers:
        log.info(
            f"The first {layers - hops} of the saved model's {layers} layers stay as they are."
        )
