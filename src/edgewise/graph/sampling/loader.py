"""Epochs of sampled batches, as a PyTorch `DataLoader`."""

import multiprocessing
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from edgewise.graph import checks
from edgewise.graph.sampling.sampler import (
    Edges,
    FanOut,
    NeighbourSampler,
    Nodes,
    Sample,
    distinct_nodes,
    fan_outs,
)
from edgewise.graph.sampling.stored import ArrayLike

_Order = tuple[np.ndarray, int]
"""The nodes of a batch, and the seed of its draw."""


class NeighbourLoader(DataLoader[Any]):
    """Yields a `Sample` for each batch of `nodes`, which by default are all of the graph's.

    Each pass is an epoch with draws of its own. They follow from `seed` and `epoch` alone,
    whatever the number of workers. `graph`, `features` and `edge_features` are those of
    `NeighbourSampler`, and `options` go to `DataLoader`, such as `num_workers`.

    >>> from edgewise import Graph
    >>> ring = Graph.from_edges(torch.tensor([[0, 1, 2], [1, 2, 0]]), 3)
    >>> [s.sources.tolist() for s in NeighbourLoader(ring, [5], batch_size=2, shuffle=False)]
    [[0, 1, 2], [2, 1]]
    """

    def __init__(
        self,
        graph: Edges,
        fan_out: Sequence[FanOut],
        *,
        nodes: Nodes | None = None,
        batch_size: int = 512,
        shuffle: bool = True,
        drop_last: bool = False,
        seed: int = 0,
        features: ArrayLike | None = None,
        edge_features: ArrayLike | None = None,
        **options: Any,
    ) -> None:
        counts, seed = fan_outs(fan_out), checks.whole_number(seed, "seed")
        batch_size = checks.whole_number(batch_size, "batch_size", least=1)
        for name, values in ("features", features), ("edge_features", edge_features):
            # A worker could not send such rows back, and the loader would wait for them for ever.
            if options.get("num_workers") and getattr(values, "requires_grad", False):
                raise ValueError(
                    f"{name} requires a gradient, which cannot come from workers; leave it out, "
                    "and index it by each sample's sources or each block's edges"
                )
        sampler = NeighbourSampler(graph, features=features, edge_features=edge_features)
        size = sampler.num_nodes
        chosen = np.arange(size) if nodes is None else distinct_nodes(nodes, size)
        self._orders = _Orders(chosen, batch_size, shuffle, drop_last, seed)
        self.epoch = 0
        """The number of the next pass. Set it to repeat or resume one."""
        # Without a generator of its own, each pass would draw from the caller's.
        options.setdefault("generator", torch.Generator().manual_seed(seed % 2**63))
        if options.get("num_workers") and options.get("multiprocessing_context") is None:
            options["multiprocessing_context"] = _choose_start_method(features, edge_features)
        super().__init__(_Draws(sampler, counts), batch_size=None, sampler=self._orders, **options)

    def __iter__(self) -> Any:
        self._orders.epoch = checks.whole_number(self.epoch, "epoch")
        self.epoch += 1
        return super().__iter__()


def _choose_start_method(*features: ArrayLike | None) -> str | None:
    """Return "fork" where Python would use forkserver, and otherwise None for Python's choice.

    A forkserver worker imports the caller's script again, which fails without a `__main__` guard,
    and receives a pickled copy of each array. Sampling starts no threads, so it is safe to fork,
    unless `features` are on an accelerator, whose runtime does not survive a fork.
    """
    default = multiprocessing.get_all_start_methods()[0]
    method = multiprocessing.get_start_method(allow_none=True) or default
    on_cpu = all(x.is_cpu for x in features if isinstance(x, torch.Tensor))
    return "fork" if method == "forkserver" and on_cpu else None


@dataclass
class _Orders:
    """Runs in the main process, so that workers which outlive an epoch need not know of epochs."""

    nodes: np.ndarray
    batch_size: int
    shuffle: bool
    drop_last: bool
    seed: int
    epoch: int = 0

    def __len__(self) -> int:
        full, rest = divmod(len(self.nodes), self.batch_size)
        return full + (rest > 0 and not self.drop_last)

    def __iter__(self) -> Iterator[_Order]:
        return self._of(np.random.default_rng([self.seed, self.epoch]))

    def _of(self, random: np.random.Generator) -> Iterator[_Order]:
        nodes = random.permutation(self.nodes) if self.shuffle else self.nodes
        for start in range(0, len(self) * self.batch_size, self.batch_size):
            yield nodes[start : start + self.batch_size], int(random.integers(2**63))


class _Draws(Dataset[Sample]):
    def __init__(self, sampler: NeighbourSampler, fan_out: list[FanOut]) -> None:
        self.sampler, self.fan_out = sampler, fan_out

    def __getitem__(self, order: _Order) -> Sample:
        return self.sampler.sample(order[0], self.fan_out, seed=order[1])
