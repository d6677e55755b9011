"""How the rows of a packed batch divide into items, and which pairs a complete graph joins."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import NamedTuple

import torch
from jaxtyping import Int
from torch import Tensor

# Kernels index nodes, and the edges of an edge list, with 32 bits.
SIZE_LIMIT = 2**31 - 1


class Run(NamedTuple):
    """Consecutive items of one shape, which dense attention takes in a single call."""

    items: int
    targets: int
    sources: int


@dataclass(frozen=True, eq=False)
class Packing:
    """Items in order. Totals are kept as ints so that reading them never waits for a device."""

    target_sizes: Int[Tensor, " items"]
    source_sizes: Int[Tensor, " items"]
    num_targets: int
    num_sources: int
    num_pairs: int
    runs: tuple[Run, ...]
    num_runs: int
    """Zero where the runs are not listed. Compiled code can test it without fixing `runs`."""

    @staticmethod
    def of(targets: Sequence[int], sources: Sequence[int], device: torch.device | str) -> "Packing":
        shapes = groupby(zip(targets, sources, strict=True))
        runs = tuple(Run(len(list(alike)), *shape) for shape, alike in shapes)
        return Packing(
            torch.tensor(targets, dtype=torch.int64, device=device),
            torch.tensor(sources, dtype=torch.int64, device=device),
            sum(targets),
            sum(sources),
            sum(run.items * run.targets * run.sources for run in runs),
            runs,
            len(runs),
        )

    @staticmethod
    def uniform(items: int, targets: int, sources: int, device: torch.device | str) -> "Packing":
        sizes = torch.full((items,), targets, device=device)
        return Packing(
            sizes,
            sizes if sources == targets else torch.full_like(sizes, sources),
            items * targets,
            items * sources,
            items * targets * sources,
            (Run(items, targets, sources),),
            1,
        )

    def with_slots(self, slots: int, *, as_targets: bool) -> "Packing":
        """Pair each item's targets with `slots` rows of its own, which read them or are read."""
        nodes, count = self.target_sizes, self.num_targets
        extra, total = torch.full_like(nodes, slots), slots * nodes.shape[0]
        if as_targets:
            return Packing(extra, nodes, total, count, slots * count, (), 0)
        return Packing(nodes, extra, count, total, slots * count, (), 0)

    def to(self, device: torch.device | str) -> "Packing":
        return replace(
            self,
            target_sizes=self.target_sizes.to(device),
            source_sizes=self.source_sizes.to(device),
        )


class Band(NamedTuple):
    """A target at position p reads the sources from p − before to p + after."""

    before: int = SIZE_LIMIT
    after: int = SIZE_LIMIT

    @staticmethod
    def of(causal: bool, window: int | None) -> "Band":
        reach = SIZE_LIMIT if window is None else min(window - 1, SIZE_LIMIT)
        return Band(reach, 0 if causal else reach)

    def count_edges(self, packing: Packing) -> int:
        if self.before == SIZE_LIMIT and self.after == SIZE_LIMIT:
            return packing.num_pairs
        return sum(
            run.items * (_pairs_up_to(run, self.after) - _pairs_up_to(run, -self.before - 1))
            for run in packing.runs
        )


def _pairs_up_to(run: Run, lead: int) -> int:
    """Count one item's pairs whose source is at most `lead` positions past the target."""

    def up_to_position(end: int) -> int:
        rising = min(max(end, 0), run.sources)
        return rising * (rising + 1) // 2 + run.sources * max(end - run.sources, 0)

    return up_to_position(run.sources + lead) - up_to_position(run.sources - run.targets + lead)
